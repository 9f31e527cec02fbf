/* Runs one block of a block graph: by a tuned loop nest where it has a known form. */
#ifndef FATA_CPU_TASKS_H
#define FATA_CPU_TASKS_H

#include "backend/cpu/eval.h"
#include "backend/cpu/tiles/kernel.h"
#include "ir/forms.h"

typedef struct {
    const block_graph *block;
    enum {
        SHAPED_ANY,
        SHAPED_CONTRACTION,
        SHAPED_ROUTED,
        SHAPED_ATTENTION,
        SHAPED_GROUPED, /* A prefill chunk's routed contraction. */
        SHAPED_TILES,
    } kind;
    contraction_form contraction;
    attention_form attention;
    const cpu_kernel *tiles;
    int64_t scratch_floats;
} task_code;

task_code task_prepare(const block_graph *b);

/* After eval_begin. */
void task_run(const task_code *code, const task_context *c);

/* As estimate_ns of compile_target. The device is its number of threads, an int. */
double task_estimate_ns(const void *device, const block_graph *b, const launch_shape *launch);

#endif
