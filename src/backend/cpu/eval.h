/* Evaluates the nodes of a block graph on one thread, a run of one index at a time; the other
 * indices are bound to single values. A node is computed again only after something that it
 * depends on has changed, so whatever a loop leaves alone is hoisted out of it. */
#ifndef FATA_CPU_EVAL_H
#define FATA_CPU_EVAL_H

#include "backend/cpu/simd/simd.h"
#include "ir/mugraph.h"

enum { RUN_LIMIT = 256 };

typedef struct evaluator evaluator;

/* Sized for every block graph of `m`. Lives in `a`. */
evaluator *eval_new(const mugraph *m, const simd_routines *simd, arena *a);
/* `params` has each parameter's memory, and must last as long as the block. */
void eval_begin(evaluator *ev, const block_graph *b, int block, char *const *params);

/* The block's share of an index. */
span eval_span(const evaluator *ev, int index);
/* Replaces it, until the next block begins. No reducer may run over that index. */
void eval_set_span(evaluator *ev, int index, int64_t begin, int64_t end);
void eval_bind(evaluator *ev, int index, int64_t value);
/* The points of the block over these indices, and the binding to one of them. */
int64_t eval_points(const evaluator *ev, index_set indices);
void eval_bind_point(evaluator *ev, index_set indices, int64_t point);

/* Makes `count` values of the index, at most RUN_LIMIT, the run of the calls below. */
void eval_run(evaluator *ev, int index, int64_t begin, int count);
/* Supplies a node's values over the run. NULL takes that back. */
void eval_give(evaluator *ev, expr_id id, const float *values);
/* Valid until the run or a binding changes. */
const float *eval_reals(evaluator *ev, expr_id id);
/* All of a node's values along an index, which becomes the run's. */
void eval_along(evaluator *ev, expr_id id, int index, float *out);
/* For a node whose free indices are all bound. */
int64_t eval_integer(evaluator *ev, expr_id id);

/* Does a store over the run, or for the whole block. */
void eval_store_run(evaluator *ev, const store *s);
void eval_store_block(evaluator *ev, const store *s);
/* Stores a value computed elsewhere at the bound point. */
void eval_store_value(evaluator *ev, const store *s, double value);

/* The rows of a load, from the bound point on. */
matrix eval_matrix(evaluator *ev, expr_id load, int64_t pitch, int64_t rows, int64_t columns);
/* Likewise, of a load of qblocks. The result is the `rows` x `columns` floats at `to`. */
matrix eval_decode(evaluator *ev, expr_id load, int64_t pitch, int64_t rows, int64_t columns,
                   float *to);

static inline float eval_sum(const simd_routines *simd, const float *x, int count) {
    double sum = 0;
    simd->sum_rows((strip){x, 0, true}, (strip){0}, 1, count, &sum);
    return (float)sum;
}

/* Rows that share one read of a matrix. */
enum { ROW_TILE = 16 };

/* What one thread runs a block with. */
typedef struct {
    const block_graph *block;
    evaluator *ev;
    const simd_routines *simd;
    float *scratch; /* Has room for the task_code's `scratch_floats`. */
} task_context;

#endif
