/* A plan's compiled kernel on a GPU. */
#ifndef FATA_CUDA_RUNTIME_KERNEL_H
#define FATA_CUDA_RUNTIME_KERNEL_H

#include "backend/cuda/codegen/wide/jobs.h"
#include "backend/cuda/runtime/context.h"

/* The first member of every kind of program. Separate launches use only the first three fields. */
typedef struct {
    cuda_backend *gpu;
    const plan *plan;
    void *module, *function;
    unsigned threads;
    int shared_bytes, record_words;
    int64_t workspace_bytes;
    const wide_step *wide; /* NULL unless it is a wide step. */
    arena arena;
} cuda_kernel;

/* Fills in all but the first two fields. */
fata_status cuda_kernel_load(cuda_kernel *k, bool profile, fata_error *err);
void cuda_kernel_unload(cuda_kernel *k);
/* As `prepare` of backend_calls. */
void cuda_kernel_prepare(const backend *b, const plan *p);

/* A word of host memory in which a kernel reports that a wait has run out, and how long one may be.
 */
fata_status cuda_fault_open(const cuda_backend *gpu, int **fault, long long *patience_cycles,
                            fata_error *err);
void cuda_fault_close(const cuda_backend *gpu, int *fault);
/* Reports the fault, if there is one, and clears it. */
fata_status cuda_fault_take(const cuda_kernel *k, volatile int *fault, fata_error *err);

#endif
