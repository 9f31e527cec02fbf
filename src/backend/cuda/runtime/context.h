/* An open GPU: its context and its stream, and the loading, capture and timing of work on them. */
#ifndef FATA_CUDA_RUNTIME_CONTEXT_H
#define FATA_CUDA_RUNTIME_CONTEXT_H

#include "backend/cuda/cuda.h"
#include "backend/cuda/runtime/libraries/driver.h"
#include "base/pool.h"

typedef struct {
    backend base;
    const driver *cu;
    cuda_device device;
    int handle;
    bool integrated; /* As in gpu_facts. */
    void *context, *stream;
    void *tools;   /* The module of tools.c, once it is needed. */
    void *patcher; /* That of cuda_patch, likewise. Every model needs it, so it is tiny. */
    char *staging; /* Of upload.c, likewise. */
    pool *stagers;
    void *nccl;  /* Where ranks are processes: NCCL's communicator, if it has started. */
    char *relay; /* Without NCCL: pinned memory that MPI's messages pass through. */
    int64_t relay_bytes;
    char nccl_failure[160]; /* Why NCCL failed to start; or empty. */
} cuda_backend;

static inline cuda_backend *cuda_rank(const backend *first, int rank) {
    return (cuda_backend *)first->ranks[rank];
}

/* How many of the plan's ranks are in this process. */
static inline int cuda_own_ranks(const backend *b, const plan *p) {
    return b->processes.count ? 1 : mugraph_ranks(p->mugraph);
}

/* Makes the GPU current on this thread. */
fata_status cuda_enter(const cuda_backend *gpu, fata_error *err);
/* Checks a call that queued work, and then waits for that work. */
fata_status cuda_finish(const cuda_backend *gpu, int result, const char *doing, fata_error *err);
/* Compiles a source, or takes it from the cache, and loads it. */
fata_status cuda_load_module(const cuda_backend *gpu, const char *source, void **module,
                             fata_error *err);

/* Queues one launch on the back end's stream, and returns the driver's result. */
typedef int (*launch_fn)(void *user, int ordinal);

/* Captures `count` launches as a CUDA graph. */
fata_status cuda_capture(const cuda_backend *gpu, launch_fn launch, void *user, int count,
                         void **instance, fata_error *err);
/* The median time of a launch, over at most 16 runs. */
fata_status cuda_time(const cuda_backend *gpu, launch_fn launch, void *user, int runs, double *ms,
                      fata_error *err);

#endif
