/* Fast hashing, not cryptographic, and the same on every run. */
#ifndef FATA_BASE_HASH_H
#define FATA_BASE_HASH_H

#include <stddef.h>
#include <stdint.h>

uint64_t hash_bytes(const void *bytes, size_t size, uint64_t seed);

#endif
