#include "backend/cpu/attention.h"

#include <float.h>

#include "backend/cpu/reducer.h"
#include "base/util.h"

/* The scratch memory of some queries. */
typedef struct {
    float_rows queries, sums, weights;
} query_rows;

static int64_t floats_a_query(const block_graph *b, const attention_form *form) {
    return b->extents[form->key.column] + b->extents[form->value.column] + RUN_LIMIT;
}

/* Computes the queries of `rows` points from `first` on, and empties their sums. */
static query_rows begin_queries(const task_context *c, const attention_form *form,
                                index_set members, int64_t first, int rows, float *scratch,
                                accumulator *accumulators) {
    query_rows q = {.weights.pitch = RUN_LIMIT};
    q.weights.at = scratch;
    q.queries = (float_rows){scratch + rows * q.weights.pitch, c->block->extents[form->key.column]};
    q.sums =
        (float_rows){q.queries.at + rows * q.queries.pitch, c->block->extents[form->value.column]};
    memset(q.sums.at, 0, sizeof(float) * (size_t)(rows * q.sums.pitch));
    for (int r = 0; r < rows; r++) {
        eval_bind_point(c->ev, members, first + r);
        eval_along(c->ev, form->query, form->key.column, q.queries.at + r * q.queries.pitch);
        accumulators[r] = ACCUMULATOR_EMPTY;
    }
    return q;
}

static int64_t bound_limit(const task_context *c, const attention_form *form) {
    int64_t end = eval_span(c->ev, form->t).end;
    int64_t limit = form->limit ? eval_integer(c->ev, form->limit) : end;
    return MIN(limit, end);
}

/* The first position that the mask leaves. */
static int64_t bound_start(const task_context *c, const attention_form *form) {
    return form->before ? MAX(eval_integer(c->ev, form->before) + 1, 0) : 0;
}

static matrix cache_rows(const task_context *c, const attention_form *form,
                         const attention_cache *cache, int64_t begin, int count) {
    eval_bind(c->ev, form->t, begin);
    eval_bind(c->ev, cache->column, 0);
    return eval_matrix(c->ev, cache->load, cache->pitch, count, c->block->extents[cache->column]);
}

static int64_t distance(const matrix *from, const matrix *to) {
    return (int64_t)((uintptr_t)to->bytes - (uintptr_t)from->bytes);
}

/* Turns one member's products into weights, in place, and rescales its sums so far. */
static void weigh(const task_context *c, const attention_form *form, float *weights, int count,
                  accumulator *f, float *sums) {
    eval_give(c->ev, form->product, weights);
    memmove(weights, eval_reals(c->ev, form->score), sizeof(float) * (size_t)count);
    float factor = accumulator_raise(f, c->simd->max(weights, count));
    f->total += c->simd->weigh(weights, accumulator_shift(f->top), 1, count);
    for (int64_t d = 0; d < c->block->extents[form->value.column] && factor != 1; d++) {
        sums[d] *= factor;
    }
}

static void store_member(const task_context *c, const attention_form *form, const accumulator *f,
                         float *sums) {
    int64_t width = c->block->extents[form->value.column];
    float scale = accumulator_scale(f, true);
    for (int64_t d = 0; d < width; d++) {
        sums[d] *= scale;
    }
    if (form->shift) {
        eval_store_value(c->ev, form->shift, fmaxf(f->top, -FLT_MAX));
        eval_store_value(c->ev, form->total, log(f->total));
    } else {
        eval_store_value(c->ev, form->total, accumulator_real(f, OP_LOGSUMEXP, true));
    }
    for (int64_t begin = 0; begin < width; begin += RUN_LIMIT) {
        eval_run(c->ev, form->value.column, begin, (int)MIN(width - begin, RUN_LIMIT));
        eval_give(c->ev, form->mean->value, sums + begin);
        eval_store_run(c->ev, form->mean);
    }
    eval_give(c->ev, form->mean->value, NULL);
}

static void end_queries(const task_context *c, const attention_form *form, index_set members,
                        int64_t first, int rows, const query_rows *q,
                        const accumulator *accumulators) {
    eval_give(c->ev, form->product, NULL);
    for (int r = 0; r < rows; r++) {
        eval_bind_point(c->ev, members, first + r);
        store_member(c, form, &accumulators[r], q->sums.at + r * q->sums.pitch);
    }
}

static void attend_members(const task_context *c, const attention_form *form, int64_t first,
                           int rows) {
    accumulator accumulators[ROW_TILE];
    query_rows q = begin_queries(c, form, form->members, first, rows, c->scratch, accumulators);
    span positions = eval_span(c->ev, form->t);
    int64_t limit = bound_limit(c, form);
    int64_t start = bound_start(c, form);
    for (int64_t begin = positions.begin; begin < limit; begin += positions.stride) {
        if (begin + positions.tile <= start) {
            continue;
        }
        int count = (int)MIN(limit - begin, positions.tile);
        matrix keys = cache_rows(c, form, &form->key, begin, count);
        matrix values = cache_rows(c, form, &form->value, begin, count);
        /* Pages lie anywhere, so each tile asks for the one that is read next. */
        int64_t next = begin + positions.stride < limit ? begin + positions.stride : begin;
        keys.ahead_bytes = distance(&keys, &values);
        matrix next_keys = cache_rows(c, form, &form->key, next, 1);
        values.ahead_bytes = distance(&values, &next_keys);
        c->simd->dot_rows(&keys, q.queries, rows, q.weights);
        eval_run(c->ev, form->t, begin, count);
        for (int r = 0; r < rows; r++) {
            eval_bind_point(c->ev, form->members, first + r);
            weigh(c, form, q.weights.at + r * q.weights.pitch, count, &accumulators[r],
                  q.sums.at + r * q.sums.pitch);
        }
        c->simd->add_rows(&values, q.weights, rows, q.sums);
    }
    end_queries(c, form, form->members, first, rows, &q, accumulators);
}

void attention_run(const task_context *c, const attention_form *form) {
    eval_bind_point(c->ev, form->points, 0);
    int64_t members = eval_points(c->ev, form->members);
    for (int64_t point = 0; point < eval_points(c->ev, form->serial); point++) {
        eval_bind_point(c->ev, form->serial, point);
        for (int64_t first = 0; first < members; first += ROW_TILE) {
            attend_members(c, form, first, (int)MIN(members - first, ROW_TILE));
        }
    }
}

int64_t attention_scratch_floats(const block_graph *b, const attention_form *form) {
    return ROW_TILE * floats_a_query(b, form);
}
