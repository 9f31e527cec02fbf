/* A sample with an output for each elementwise operator and each kind of operand that it takes. */
#ifndef FATA_TESTS_SAMPLE_OPERATORS_H
#define FATA_TESTS_SAMPLE_OPERATORS_H

#include "sample.h"

sample *sample_operators(uint64_t seed);

#endif
