#include "backend/cpu/prefill.h"

#include "backend/cpu/attention.h"
#include "backend/cpu/product.h"
#include "backend/cpu/routed.h"
#include "base/util.h"
#include "ir/expr.h"

/* More than one, so that a thread that falls behind gets less to do. */
enum { SHARES_A_THREAD = 2 };

/* Whether the offset is that of a matrix of floats, with a prefill chunk's rows along `inner`. */
static bool is_float_rows(const block_graph *b, int param, expr_id offset, int inner) {
    int64_t stride;
    return b->params.at[param].type == DTYPE_F32 &&
           expr_stride(b, offset, PREFILL_ROW_INDEX, &stride) &&
           expr_stride(b, offset, inner, &stride) && stride == 1;
}

static bool is_bare_product(const block_graph *b, const contraction_form *form) {
    const store *s = b->stores.at;
    const expr *operand = block_expr(b, form->operand);
    return b->stores.count == 1 && s->value == form->products[0] && block_count(b) == 1 &&
           form->rows == index_bit(PREFILL_ROW_INDEX) && operand->op == OP_LOAD &&
           is_float_rows(b, operand->param, operand->args[0], form->k) &&
           is_float_rows(b, s->param, s->offset, form->n);
}

static bool can_group(const block_graph *b, contraction_form *form) {
    return form_routed(b, form) && product_fits(b, form) && block_count(b) == 1 &&
           form->choice == NO_INDEX && form->rows & index_bit(PREFILL_ROW_INDEX);
}

task_code prefill_prepare(const block_graph *b) {
    task_code code = task_prepare(b);
    contraction_form routed;
    if (code.kind == SHAPED_CONTRACTION && is_bare_product(b, &code.contraction)) {
        code.kind = SHAPED_GEMM;
        code.scratch_floats = PRODUCT_SCRATCH_FLOATS;
    } else if (code.kind != SHAPED_CONTRACTION && can_group(b, &routed)) {
        code.kind = SHAPED_GROUPED;
        code.contraction = routed;
        code.scratch_floats = routed_prefill_scratch_floats(b, &routed);
    } else if (code.kind == SHAPED_ATTENTION) {
        code.scratch_floats = attention_prefill_scratch_floats(b, &code.attention);
    }
    return code;
}

/* A product's tiles are counted down each strip of columns in turn. */
static int64_t gemm_tiles(const task_code *code, int rows) {
    return ceil_div(code->block->extents[code->contraction.n], GEMM_COLUMNS) *
           ceil_div(rows, GEMM_ROWS);
}

int prefill_shares(const task_code *code, int rows, int threads) {
    int blocks = block_count(code->block);
    int wanted = threads > 1 ? threads * SHARES_A_THREAD : 1;
    if (code->kind == SHAPED_GEMM) {
        return (int)MIN(wanted, gemm_tiles(code, rows));
    }
    if (code->kind == SHAPED_GROUPED) {
        return wanted;
    }
    int64_t parts = ceil_div(wanted, blocks);
    if (code->kind == SHAPED_ATTENTION) {
        parts = MAX(parts, ceil_div(rows, attention_prefill_rows(code->block, &code->attention)));
    }
    return blocks * (int)MIN(parts, rows);
}

static float_rows rows_at(const task_context *c, char *memory, expr_id offset) {
    float_rows rows = {(float *)memory + eval_integer(c->ev, offset), 0};
    expr_stride(c->block, offset, PREFILL_ROW_INDEX, &rows.pitch);
    return rows;
}

static void multiply(const task_context *c, const contraction_form *form, char *const *params,
                     span rows, span outputs) {
    const block_graph *b = c->block;
    const expr *operand = block_expr(b, form->operand);
    eval_bind(c->ev, PREFILL_ROW_INDEX, rows.begin);
    eval_bind(c->ev, form->n, outputs.begin);
    gemm_job job = {
        .x = rows_at(c, params[operand->param], operand->args[0]),
        .count = (int)(rows.end - rows.begin),
        .out = rows_at(c, params[b->stores.at[0].param], b->stores.at[0].offset),
        .panels = c->scratch,
    };
    product_of_many_rows(c, form, form->weights[0], job, outputs);
}

/* A run of tiles is the end of one strip, whole strips, and the start of another. */
static void multiply_tiles(const task_context *c, const contraction_form *form, char *const *params,
                           int rows, int64_t tile, int64_t end) {
    int64_t height = ceil_div(rows, GEMM_ROWS);
    while (tile < end) {
        int64_t strip = tile / height;
        int64_t top = tile % height;
        int64_t bottom = MIN(height, top + end - tile);
        int64_t strips = bottom - top == height ? (end - tile) / height : 1;
        multiply(c, form, params,
                 (span){.begin = top * GEMM_ROWS, .end = MIN(bottom * GEMM_ROWS, rows)},
                 (span){.begin = strip * GEMM_COLUMNS,
                        .end = MIN((strip + strips) * GEMM_COLUMNS, c->block->extents[form->n])});
        tile += strips * (bottom - top);
    }
}

/* The index along which glue is done a run at a time, for all rows, so that they share the
 * divisions in its subscripts. There is none without those, or if each run would repeat a row's
 * reducer. */
static int shared_run_index(const block_graph *b) {
    int inner = b->stores.count == 1 ? store_inner_index(b, b->stores.at) : NO_INDEX;
    bool divides = false;
    for (expr_id id = 1; id < b->exprs.count; id++) {
        op_kind op = block_expr(b, id)->op;
        if (op_table[op].kind == CLASS_REDUCER && !expr_uses(b, id, inner)) {
            return NO_INDEX;
        }
        divides |= (op == OP_QUOTIENT || op == OP_REMAINDER) && expr_uses(b, id, inner);
    }
    return divides && inner != PREFILL_ROW_INDEX ? inner : NO_INDEX;
}

void prefill_run_share(const task_code *code, const task_context *c, char *const *params, int rows,
                       int share, int shares) {
    const block_graph *b = code->block;
    int blocks = block_count(b);
    eval_begin(c->ev, b, share % blocks, params);
    if (code->kind == SHAPED_GEMM) {
        int64_t tiles = gemm_tiles(code, rows);
        multiply_tiles(c, &code->contraction, params, rows, tiles * share / shares,
                       tiles * (share + 1) / shares);
        return;
    }
    if (code->kind == SHAPED_GROUPED) {
        eval_set_span(c->ev, PREFILL_ROW_INDEX, 0, rows);
        routed_run_share(c, &code->contraction, share, shares);
        return;
    }
    /* From the last rows, which attend to most. */
    int64_t parts = shares / blocks;
    int64_t part = parts - 1 - share / blocks;
    span own = eval_span(c->ev, PREFILL_ROW_INDEX);
    int64_t begin = MAX(own.begin, rows * part / parts);
    int64_t end = MIN(own.end, rows * (part + 1) / parts);
    if (begin >= end) {
        return;
    }
    eval_set_span(c->ev, PREFILL_ROW_INDEX, begin, end);
    int inner = code->kind == SHAPED_ANY ? shared_run_index(b) : NO_INDEX;
    if (code->kind == SHAPED_ATTENTION) {
        attention_run_prefill(c, &code->attention);
    } else if (inner == NO_INDEX) {
        task_run(code, c);
    } else {
        span along = eval_span(c->ev, inner);
        for (int64_t at = along.begin; at < along.end; at += RUN_LIMIT) {
            eval_set_span(c->ev, inner, at, MIN(at + RUN_LIMIT, along.end));
            task_run(code, c);
        }
    }
}
