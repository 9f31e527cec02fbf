/* Tells a machine without a GPU from a GPU that Fata fails to use. */
#ifndef FATA_TESTS_GPU_H
#define FATA_TESTS_GPU_H

#include "backend/cuda/runtime/libraries/driver.h"

/* The exit status after cuda_open has failed. Only 77 counts as skipped. */
static inline int gpu_failure_status(void) {
    gpu_facts facts;
    return driver_describe(0, &facts, NULL) == FATA_OK ? 1 : 77;
}

#endif
