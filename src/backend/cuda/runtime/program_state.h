/* What loading a program and running it share. */
#ifndef FATA_CUDA_RUNTIME_PROGRAM_STATE_H
#define FATA_CUDA_RUNTIME_PROGRAM_STATE_H

#include "backend/cuda/codegen/records.h"
#include "backend/cuda/runtime/link.h"
#include "backend/cuda/runtime/program.h"

/* One rank's program. The first of a process is the handle, and owns the mailbox that its ranks
 * use. Only rank 0 posts tokens. */
typedef struct cuda_program {
    cuda_kernel kernel;
    struct cuda_program *ranks[MAX_RANKS]; /* Of the first: those of this process. */
    int rank_count;
    arena arena;
    record_table records;
    void *graph;            /* Of one step, a launch a stage; or NULL. */
    stage_traffic *traffic; /* Of ranks that are apart; or NULL. */
    launch_args args;
    step_shape shape;
    int *packed;   /* The descriptor, as the kernel has it. */
    void *entries; /* Of a wide step: room for attention's tables. */
    bool unloads_together;
    bool has_tokens; /* On any rank. */
    bool failed;     /* The last run failed. Its kernel may still be queued. */
} cuda_program;

static inline int program_workers(const cuda_program *p) {
    return plan_rank_workers(p->kernel.plan);
}

/* The control block ends in the bucket's own descriptor. */
enum { CONTROL_HEAD_BYTES = offsetof(control_block, step) };

/* Allocates device memory, stores its address at `address`, and fills it unless `from` is NULL. */
fata_status program_place(backend *b, const void *from, int64_t bytes, void *address,
                          fata_error *err);

/* Sets the control block as it is before the first step. */
fata_status program_begin_counts(const cuda_program *p, fata_error *err);

/* A launch_fn, for one of a step's launches. */
int program_launch(void *user, int which);

#endif
