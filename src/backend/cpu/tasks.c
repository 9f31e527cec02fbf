#include "backend/cpu/tasks.h"

#include "backend/cpu/attention.h"
#include "backend/cpu/product.h"
#include "backend/cpu/reducer.h"
#include "backend/cpu/routed.h"
#include "base/util.h"

/* A contraction's scratch has its operands, its products, and then one decoded tile. */
static int64_t decoded_at(const block_graph *b, const contraction_form *form) {
    return ROW_TILE * (b->extents[form->k] + (int64_t)form->count * RUN_LIMIT);
}

task_code task_prepare(const block_graph *b) {
    task_code code = {.block = b};
    const contraction_form *c = &code.contraction;
    const attention_form *a = &code.attention;
    if (form_contraction(b, &code.contraction)) {
        code.kind = product_fits(b, c) ? SHAPED_CONTRACTION : SHAPED_ANY;
        code.scratch_floats = decoded_at(b, c) + QBLOCK_ROWS * b->extents[c->k];
    } else if (form_routed(b, &code.contraction) && product_fits(b, c) &&
               block_share_points(b, c->rows) <= MOST_ROUTED_PAIRS) {
        code.kind = SHAPED_ROUTED;
        code.scratch_floats = routed_scratch_floats(b, c);
    } else if (form_attention(b, &code.attention) && a->split->tile <= RUN_LIMIT) {
        code.kind = SHAPED_ATTENTION;
        code.scratch_floats = attention_scratch_floats(b, a);
    }
    return code;
}

static void finish_run(const task_context *c, const contraction_form *form, int64_t begin,
                       int count, accumulator *best) {
    eval_run(c->ev, form->n, begin, count);
    for (int i = 0; i < c->block->stores.count; i++) {
        if (c->block->stores.at[i].domain & index_bit(form->n)) {
            eval_store_run(c->ev, &c->block->stores.at[i]);
        }
    }
    if (form->ranked) {
        const float *terms = eval_reals(c->ev, form->ranked);
        bool improves = !best->started || op_tops(c->simd->max(terms, count), best->top);
        for (int i = 0; i < count && improves; i++) {
            accumulator_add(best, OP_ARGMAX, terms[i], 0, begin + i);
        }
    }
}

static void store_best(const task_context *c, const contraction_form *form,
                       const accumulator *best) {
    for (int i = 0; i < c->block->stores.count; i++) {
        const store *s = &c->block->stores.at[i];
        if (!(s->domain & index_bit(form->n))) {
            bool place = block_expr(c->block, s->value)->op == OP_ARGMAX;
            eval_store_value(c->ev, s, place ? (double)best->chosen : best->top);
        }
    }
}

static void contract_rows(const task_context *c, const contraction_form *form, int64_t first,
                          int rows) {
    float_rows x = {c->scratch, c->block->extents[form->k]};
    float(*products)[ROW_TILE][RUN_LIMIT] = (void *)(x.at + ROW_TILE * x.pitch);
    accumulator best[ROW_TILE];
    for (int r = 0; r < rows; r++) {
        eval_bind_point(c->ev, form->rows, first + r);
        eval_along(c->ev, form->operand, form->k, x.at + r * x.pitch);
        best[r] = ACCUMULATOR_EMPTY;
    }
    span outputs = eval_span(c->ev, form->n);
    for (int64_t begin = outputs.begin; begin < outputs.end; begin += RUN_LIMIT) {
        int count = (int)MIN(outputs.end - begin, RUN_LIMIT);
        for (int m = 0; m < form->count; m++) {
            product_of_few_rows(c, form, form->weights[m], begin, count, x, rows,
                                (float_rows){products[m][0], RUN_LIMIT},
                                c->scratch + decoded_at(c->block, form));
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

void task_run(const task_code *code, const task_context *c) {
    const block_graph *b = code->block;
    if (code->kind == SHAPED_CONTRACTION) {
        int64_t rows = eval_points(c->ev, code->contraction.rows);
        for (int64_t first = 0; first < rows; first += ROW_TILE) {
            contract_rows(c, &code->contraction, first, (int)MIN(rows - first, ROW_TILE));
        }
        return;
    }
    if (code->kind == SHAPED_ROUTED) {
        routed_run(c, &code->contraction);
        return;
    }
    bool attends = code->kind == SHAPED_ATTENTION;
    for (const store *s = b->stores.at;
         s < b->stores.at + (attends ? code->attention.appends : b->stores.count); s++) {
        eval_store_block(c->ev, s);
    }
    if (attends) {
        attention_run(c, &code->attention);
    }
}
