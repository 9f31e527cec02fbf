#include "cpu/tasks.h"

#include "base/util.h"
#include "cpu/fold.h"
#include "ir/expr.h"

enum {
    ROW_TILE = 16,   /* Rows that share one read of a matrix. */
    DEPTH_TILE = 16, /* Rows of a [K, N] matrix that are read side by side. */
};

typedef struct {
    const block_graph *block;
    evaluator *ev;
    const tile_routines *tiles;
    float *scratch;
} context;

static int64_t stride_along(const block_graph *b, expr_id load, int index) {
    int64_t stride = 0;
    expr_stride(b, block_expr(b, load)->args[0], index, &stride);
    return stride;
}

task_code task_prepare(const block_graph *b) {
    task_code code = {.block = b};
    const contraction_form *c = &code.contraction;
    const attention_form *a = &code.attention;
    if (form_contraction(b, &code.contraction)) {
        code.kind = SHAPED_CONTRACTION;
        code.scratch_floats = ROW_TILE * (b->extents[c->k] + (int64_t)c->count * RUN_LIMIT);
        for (int m = 0; m < c->count; m++) {
            if (stride_along(b, c->weights[m], c->k) != 1 &&
                stride_along(b, c->weights[m], c->n) != 1) {
                code.kind = SHAPED_ANY;
            }
        }
    } else if (form_attention(b, &code.attention) && a->split->tile <= RUN_LIMIT) {
        code.kind = SHAPED_ATTENTION;
        code.scratch_floats =
            ROW_TILE * (b->extents[a->key.column] + b->extents[a->value.column] + RUN_LIMIT);
    }
    return code;
}

static void multiply(const context *c, const contraction_form *form, expr_id weight, int64_t begin,
                     int count, float_rows x, int rows, float_rows out) {
    int64_t depth = c->block->extents[form->k];
    int64_t k_stride = stride_along(c->block, weight, form->k);
    eval_bind(c->ev, form->n, begin);
    eval_bind(c->ev, form->k, 0);
    if (k_stride == 1) {
        matrix w =
            eval_matrix(c->ev, weight, stride_along(c->block, weight, form->n), count, depth);
        c->tiles->dot_rows(&w, x, rows, out);
        return;
    }
    memset(out.at, 0, sizeof(float) * (size_t)(rows * out.pitch));
    for (int64_t k = 0; k < depth; k += DEPTH_TILE) {
        eval_bind(c->ev, form->k, k);
        matrix w = eval_matrix(c->ev, weight, k_stride, MIN(depth - k, DEPTH_TILE), count);
        w.ahead_bytes = DEPTH_TILE * k_stride * dtype_table[w.type].bytes;
        c->tiles->add_rows(&w, (float_rows){x.at + k, x.pitch}, rows, out);
    }
}

static void finish_run(const context *c, const contraction_form *form, int64_t begin, int count,
                       fold *best) {
    eval_run(c->ev, form->n, begin, count);
    for (int i = 0; i < c->block->stores.count; i++) {
        if (c->block->stores.at[i].domain & index_bit(form->n)) {
            eval_store_run(c->ev, &c->block->stores.at[i]);
        }
    }
    if (form->ranked) {
        const float *terms = eval_reals(c->ev, form->ranked);
        bool improves = !best->started || c->tiles->max(terms, count) > best->top;
        for (int i = 0; i < count && improves; i++) {
            fold_add(best, OP_ARGMAX, terms[i], 0, begin + i);
        }
    }
}

static void store_best(const context *c, const contraction_form *form, const fold *best) {
    for (int i = 0; i < c->block->stores.count; i++) {
        const store *s = &c->block->stores.at[i];
        if (!(s->domain & index_bit(form->n))) {
            bool place = block_expr(c->block, s->value)->op == OP_ARGMAX;
            eval_store_value(c->ev, s, place ? (double)best->chosen : best->top);
        }
    }
}

static void contract_rows(const context *c, const contraction_form *form, int64_t first, int rows) {
    float_rows x = {c->scratch, c->block->extents[form->k]};
    float(*products)[ROW_TILE][RUN_LIMIT] = (void *)(x.at + ROW_TILE * x.pitch);
    fold best[ROW_TILE];
    for (int r = 0; r < rows; r++) {
        eval_bind_point(c->ev, form->rows, first + r);
        eval_along(c->ev, form->operand, form->k, x.at + r * x.pitch);
        best[r] = FOLD_EMPTY;
    }
    span outputs = eval_span(c->ev, form->n);
    for (int64_t begin = outputs.begin; begin < outputs.end; begin += RUN_LIMIT) {
        int count = (int)MIN(outputs.end - begin, RUN_LIMIT);
        for (int m = 0; m < form->count; m++) {
            multiply(c, form, form->weights[m], begin, count, x, rows,
                     (float_rows){products[m][0], RUN_LIMIT});
        }
        for (int r = 0; r < rows; r++) {
            eval_bind_point(c->ev, form->rows, first + r);
            for (int m = 0; m < form->count; m++) {
                eval_give(c->ev, form->products[m], products[m][r]);
            }
            finish_run(c, form, begin, count, &best[r]);
        }
    }
    for (int m = 0; m < form->count; m++) {
        eval_give(c->ev, form->products[m], NULL);
    }
    for (int r = 0; r < rows; r++) {
        eval_bind_point(c->ev, form->rows, first + r);
        store_best(c, form, &best[r]);
    }
}

static matrix cache_rows(const context *c, const attention_form *form, const attention_cache *cache,
                         int64_t begin, int count) {
    eval_bind(c->ev, form->t, begin);
    eval_bind(c->ev, cache->column, 0);
    return eval_matrix(c->ev, cache->load, cache->pitch, count, c->block->extents[cache->column]);
}

static int64_t distance(const matrix *from, const matrix *to) {
    return (int64_t)((uintptr_t)to->bytes - (uintptr_t)from->bytes);
}

/* Turns one member's products into weights, in place, and rescales its sums so far. */
static void weigh(const context *c, const attention_form *form, float *weights, int count, fold *f,
                  float *sums) {
    eval_give(c->ev, form->product, weights);
    memmove(weights, eval_reals(c->ev, form->score), sizeof(float) * (size_t)count);
    float factor = fold_raise(f, c->tiles->max(weights, count));
    c->tiles->exp_shifted(weights, fold_shift(f->top), count);
    f->total += c->tiles->sum(weights, count);
    for (int64_t d = 0; d < c->block->extents[form->value.column] && factor != 1; d++) {
        sums[d] *= factor;
    }
}

static void store_member(const context *c, const attention_form *form, const fold *f, float *sums) {
    int64_t width = c->block->extents[form->value.column];
    float scale = fold_scale(f);
    for (int64_t d = 0; d < width; d++) {
        sums[d] *= scale;
    }
    eval_store_value(c->ev, form->total, fold_real(f, OP_LOGSUMEXP));
    for (int64_t begin = 0; begin < width; begin += RUN_LIMIT) {
        eval_run(c->ev, form->value.column, begin, (int)MIN(width - begin, RUN_LIMIT));
        eval_give(c->ev, form->mean->value, sums + begin);
        eval_store_run(c->ev, form->mean);
    }
    eval_give(c->ev, form->mean->value, NULL);
}

static void attend_members(const context *c, const attention_form *form, int64_t first, int rows) {
    float_rows queries = {c->scratch, c->block->extents[form->key.column]};
    float_rows sums = {queries.at + ROW_TILE * queries.pitch,
                       c->block->extents[form->value.column]};
    float_rows weights = {sums.at + ROW_TILE * sums.pitch, RUN_LIMIT};
    fold folds[ROW_TILE];
    memset(sums.at, 0, sizeof(float) * (size_t)(rows * sums.pitch));
    for (int r = 0; r < rows; r++) {
        eval_bind_point(c->ev, form->members, first + r);
        eval_along(c->ev, form->query, form->key.column, queries.at + r * queries.pitch);
        folds[r] = FOLD_EMPTY;
    }
    span positions = eval_span(c->ev, form->t);
    int64_t limit = form->limit ? eval_integer(c->ev, form->limit) : positions.end;
    limit = MIN(limit, positions.end);
    for (int64_t begin = positions.begin; begin < limit; begin += positions.stride) {
        int count = (int)MIN(limit - begin, positions.tile);
        matrix keys = cache_rows(c, form, &form->key, begin, count);
        matrix values = cache_rows(c, form, &form->value, begin, count);
        /* Pages lie anywhere, so each tile asks for the one that is read next. */
        int64_t next = begin + positions.stride < limit ? begin + positions.stride : begin;
        keys.ahead_bytes = distance(&keys, &values);
        matrix next_keys = cache_rows(c, form, &form->key, next, 1);
        values.ahead_bytes = distance(&values, &next_keys);
        c->tiles->dot_rows(&keys, queries, rows, weights);
        eval_run(c->ev, form->t, begin, count);
        for (int r = 0; r < rows; r++) {
            eval_bind_point(c->ev, form->members, first + r);
            weigh(c, form, weights.at + r * weights.pitch, count, &folds[r],
                  sums.at + r * sums.pitch);
        }
        c->tiles->add_rows(&values, weights, rows, sums);
    }
    eval_give(c->ev, form->product, NULL);
    for (int r = 0; r < rows; r++) {
        eval_bind_point(c->ev, form->members, first + r);
        store_member(c, form, &folds[r], sums.at + r * sums.pitch);
    }
}

static void attend(const context *c, const attention_form *form) {
    eval_bind_point(c->ev, form->points, 0);
    int64_t members = eval_points(c->ev, form->members);
    for (int64_t point = 0; point < eval_points(c->ev, form->serial); point++) {
        eval_bind_point(c->ev, form->serial, point);
        for (int64_t first = 0; first < members; first += ROW_TILE) {
            attend_members(c, form, first, (int)MIN(members - first, ROW_TILE));
        }
    }
}

void task_run(const task_code *code, evaluator *ev, const tile_routines *tiles, float *scratch) {
    const block_graph *b = code->block;
    context c = {.block = b, .ev = ev, .tiles = tiles};
    c.scratch = scratch;
    if (code->kind == SHAPED_CONTRACTION) {
        int64_t rows = eval_points(ev, code->contraction.rows);
        for (int64_t first = 0; first < rows; first += ROW_TILE) {
            contract_rows(&c, &code->contraction, first, (int)MIN(rows - first, ROW_TILE));
        }
        return;
    }
    bool attends = code->kind == SHAPED_ATTENTION;
    for (const store *s = b->stores.at;
         s < (attends ? code->attention.total : b->stores.at + b->stores.count); s++) {
        eval_store_block(ev, s);
    }
    if (attends) {
        attend(&c, &code->attention);
    }
}
