/* Runs one block of a block graph: by a tuned loop nest where it has a known form. */
#ifndef FATA_CPU_TASKS_H
#define FATA_CPU_TASKS_H

#include "backend/cpu/eval.h"
#include "ir/forms.h"

typedef struct {
    const block_graph *block;
    enum {
        SHAPED_ANY,
        SHAPED_CONTRACTION,
        SHAPED_ROUTED,
        SHAPED_ATTENTION,
        SHAPED_GEMM,    /* A prefill chunk's bare contraction. */
        SHAPED_GROUPED, /* A prefill chunk's routed one. */
    } kind;
    contraction_form contraction;
    attention_form attention;
    int64_t scratch_floats;
} task_code;

task_code task_prepare(const block_graph *b);

/* After eval_begin. */
void task_run(const task_code *code, const task_context *c);

/* As estimate_ns of compile_target, for a grid with a thread for each block. */
double task_estimate_ns(const void *device, const block_graph *b, const launch_shape *launch);

#endif
