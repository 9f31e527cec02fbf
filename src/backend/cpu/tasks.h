/* Runs one block of a block graph: by a tuned loop nest where it has a known form. */
#ifndef FATA_CPU_TASKS_H
#define FATA_CPU_TASKS_H

#include "backend/cpu/eval.h"
#include "ir/forms.h"

/* Rows that share one read of a matrix. */
enum { ROW_TILE = 16 };

typedef struct {
    const block_graph *block;
    enum {
        SHAPED_ANY,
        SHAPED_CONTRACTION,
        SHAPED_ROUTED,
        SHAPED_ATTENTION,
        SHAPED_GEMM,    /* A chunk's bare contraction. */
        SHAPED_GROUPED, /* A chunk's routed one. */
    } kind;
    contraction_form contraction;
    attention_form attention;
    int64_t scratch_floats;
} task_code;

/* What one thread runs a block with. */
typedef struct {
    const block_graph *block;
    evaluator *ev;
    const simd_routines *simd;
    float *scratch; /* Has room for the code's `scratch_floats`. */
} task_context;

/* In elements, of a load that is linear in the index. */
int64_t load_stride(const block_graph *b, expr_id load, int index);
bool load_is_coded(const block_graph *b, expr_id load);

/* Whether the SIMD routines can read the form's matrices. */
bool task_can_multiply(const block_graph *b, const contraction_form *form);
/* out = x by `count` of the matrix's outputs from `begin`, at the bound point. `decoded` has room
 * for QBLOCK_ROWS of its rows. */
void task_multiply(const task_context *c, const contraction_form *form, expr_id weight,
                   int64_t begin, int count, float_rows x, int rows, float_rows out,
                   float *decoded);

task_code task_prepare(const block_graph *b);

/* After eval_begin. */
void task_run(const task_code *code, const task_context *c);

/* As estimate_ns of compile_target, for a grid with a thread for each block. */
double task_estimate_ns(const void *device, const block_graph *b, const launch_shape *launch);

#endif
