#include "backend/cpu/attention.h"

#include <float.h>

#include "backend/cpu/reducer.h"
#include "base/util.h"

/* Of a prefill chunk: the queries that share one read of the cache. */
enum { QUERY_TILE = 16 * GEMM_ROWS };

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
    c->simd->exp_shifted(weights, accumulator_shift(f->top), count);
    f->total += c->simd->sum(weights, count);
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

/* Turns the products with `count` keys into weights, which are 0 from each query's limit on. */
static void weigh_to_limits(const task_context *c, const attention_form *form, const query_rows *q,
                            int64_t begin, int count, int r, int64_t limit, accumulator *f) {
    float *weights = q->weights.at + r * q->weights.pitch;
    int own = (int)MAX(0, MIN(limit - begin, count));
    if (own) {
        eval_run(c->ev, form->t, begin, own);
        weigh(c, form, weights, own, f, q->sums.at + r * q->sums.pitch);
    }
    memset(weights + own, 0, sizeof(float) * (size_t)(count - own));
}

/* Multiplies by a run of keys or of values, a tile at a time, since pages lie anywhere. */
static void multiply_cache(const task_context *c, const attention_form *form, const query_rows *q,
                           int rows, int64_t begin, int count, bool keys) {
    int tile = form->split->tile;
    for (int at = 0; at < count; at += tile) {
        float_rows weights = {q->weights.at + at, q->weights.pitch};
        c->simd->gemm(&(gemm_job){
            .w = cache_rows(c, form, keys ? &form->key : &form->value, begin + at,
                            MIN(count - at, tile)),
            .transposed = keys,
            .x = keys ? q->queries : weights,
            .count = rows,
            .out = keys ? weights : q->sums,
            .adds = !keys,
            .panels = c->scratch,
        });
    }
}

/* Returns whether all sums are finite. */
static bool attend_prefill_members(const task_context *c, const attention_form *form,
                                   index_set members, int64_t first, int rows) {
    accumulator accumulators[QUERY_TILE];
    int64_t limits[QUERY_TILE];
    int64_t start = INT64_MAX;
    int64_t end = 0;
    query_rows q =
        begin_queries(c, form, members, first, rows, c->scratch + GEMM_PANEL_FLOATS, accumulators);
    for (int r = 0; r < rows; r++) {
        eval_bind_point(c->ev, members, first + r);
        limits[r] = bound_limit(c, form);
        start = MIN(start, bound_start(c, form));
        end = MAX(end, limits[r]);
    }
    int run = RUN_LIMIT - RUN_LIMIT % form->split->tile;
    for (int64_t begin = start / run * run; begin < end; begin += run) {
        int count = (int)MIN(end - begin, run);
        multiply_cache(c, form, &q, rows, begin, count, true);
        for (int r = 0; r < rows; r++) {
            eval_bind_point(c->ev, members, first + r);
            weigh_to_limits(c, form, &q, begin, count, r, limits[r], &accumulators[r]);
        }
        multiply_cache(c, form, &q, rows, begin, count, false);
    }
    end_queries(c, form, members, first, rows, &q, accumulators);
    return isfinite(c->simd->sum(q.sums.at, (int)(rows * q.sums.pitch)));
}

/* The indices along which only queries and limits differ. */
static index_set prefill_members(const attention_form *form) {
    return form->members | (form->serial & ~form->caches);
}

void attention_run_prefill(const task_context *c, const attention_form *form) {
    index_set members = prefill_members(form);
    index_set serial = form->serial & ~members;
    int64_t count = eval_points(c->ev, members);
    for (int64_t point = 0; point < eval_points(c->ev, serial); point++) {
        eval_bind_point(c->ev, serial, point);
        for (int64_t first = 0; first < count; first += QUERY_TILE) {
            int rows = (int)MIN(count - first, QUERY_TILE);
            bool finite = attend_prefill_members(c, form, members, first, rows);
            /* A weight of 0 does not cancel a later row's NaN, so then each query goes alone. */
            for (int r = 0; r < rows && !finite; r++) {
                attend_prefill_members(c, form, members, first + r, 1);
            }
        }
    }
}

int64_t attention_prefill_rows(const block_graph *b, const attention_form *form) {
    index_set heads = prefill_members(form) & ~index_bit(PREFILL_ROW_INDEX);
    return MAX(1, QUERY_TILE / block_points(b, heads));
}

int64_t attention_prefill_scratch_floats(const block_graph *b, const attention_form *form) {
    return GEMM_PANEL_FLOATS + QUERY_TILE * floats_a_query(b, form);
}
