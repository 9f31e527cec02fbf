/* A plan's compiled kernel on a GPU. */
#ifndef FATA_CUDA_RUNTIME_KERNEL_H
#define FATA_CUDA_RUNTIME_KERNEL_H

#include "backend/cuda/runtime/context.h"

/* The first member of every kind of program. Prefill uses only the first three fields. */
typedef struct {
    cuda_backend *gpu;
    const plan *plan;
    void *module, *function;
    unsigned threads;
    int shared_bytes, record_words;
} cuda_kernel;

/* Fills in all but the first two fields. */
fata_status cuda_kernel_load(cuda_kernel *k, bool profile, fata_error *err);
void cuda_kernel_unload(cuda_kernel *k);
/* As `prepare` of backend_calls. */
void cuda_kernel_prepare(const backend *b, const plan *p);

#endif
