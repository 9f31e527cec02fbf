/* A seeded random graph over every operator. Its outputs are well conditioned, and it applies
 * discontinuous operators only to exact values, save for an argmax that is an output. */
#ifndef FATA_TESTS_SAMPLE_RANDOM_H
#define FATA_TESTS_SAMPLE_RANDOM_H

#include "sample.h"

sample *sample_random(uint64_t seed);

/* The same sample, or NULL as soon as a move would take its nodes past so many elements in all. */
sample *sample_random_within(uint64_t seed, int64_t most_elements);

#endif
