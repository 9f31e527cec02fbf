/* Searches a sample, and checks candidates whether or not they would win. The verifier must accept
 * each, and each must match the reference: as a call, and as a model's step. */
#ifndef FATA_TESTS_SEARCHED_H
#define FATA_TESTS_SEARCHED_H

#include "backend/backend.h"
#include "sample.h"

/* Checks the best candidates and a few others. Seeds take turns with the CPU's and an H100's grids.
 */
fata_status searched_run_cpu(sample *s, uint64_t seed, fata_error *err);
/* Checks the best candidates and one other set, which the seed picks with its launch settings. */
fata_status searched_run_cuda(sample *s, uint64_t seed, backend *gpu, fata_error *err);
/* Checks every candidate of a program as a call, and takes turns with the launch settings. */
fata_status searched_run_all(graph *g, backend *gpu, fata_error *err);

#endif
