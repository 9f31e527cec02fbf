/* Checks a file against its etag, which is its SHA-256 (64 digits) or Git's hash of it (40). Some
 * mirrors give other etags, and those match anything. */
#ifndef FATA_MODEL_HUB_CHECKSUM_H
#define FATA_MODEL_HUB_CHECKSUM_H

#include "base/error.h"

typedef struct hub_checksum hub_checksum;

/* Borrows `etag`. `size` is that of the whole file. */
hub_checksum *hub_checksum_new(const char *etag, int64_t size);
void hub_checksum_free(hub_checksum *c);

void hub_checksum_add(hub_checksum *c, const char *bytes, size_t size);
bool hub_checksum_matches(const hub_checksum *c);

#endif
