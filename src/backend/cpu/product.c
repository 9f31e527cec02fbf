#include "backend/cpu/product.h"

#include "base/util.h"
#include "ir/expr.h"

/* Rows of a [K, N] matrix that are read side by side. */
enum { DEPTH_TILE = 16 };

/* In elements, of a load that is linear in the index. */
static int64_t load_stride(const block_graph *b, expr_id load, int index) {
    int64_t stride = 0;
    expr_stride(b, block_expr(b, load)->args[0], index, &stride);
    return stride;
}

static bool load_is_coded(const block_graph *b, expr_id load) {
    return b->params.at[block_expr(b, load)->param].format.kind != FORMAT_PLAIN;
}

bool product_fits(const block_graph *b, const contraction_form *form) {
    for (const expr_id *w = form->weights; w < form->weights + form->count; w++) {
        if (load_stride(b, *w, form->k) != 1 &&
            (load_stride(b, *w, form->n) != 1 || load_is_coded(b, *w))) {
            return false;
        }
    }
    return true;
}

void product_of_few_rows(const task_context *c, const contraction_form *form, expr_id weight,
                         int64_t begin, int count, float_rows x, int rows, float_rows out,
                         float *decoded) {
    int64_t depth = c->block->extents[form->k];
    int64_t k_stride = load_stride(c->block, weight, form->k);
    int64_t n_stride = load_stride(c->block, weight, form->n);
    eval_bind(c->ev, form->n, begin);
    eval_bind(c->ev, form->k, 0);
    if (load_is_coded(c->block, weight)) {
        for (int n = 0; n < count; n += QBLOCK_ROWS) {
            eval_bind(c->ev, form->n, begin + n);
            matrix w =
                eval_decode(c->ev, weight, n_stride, MIN(count - n, QBLOCK_ROWS), depth, decoded);
            c->simd->dot_rows(&w, x, rows, (float_rows){out.at + n, out.pitch});
        }
        return;
    }
    if (k_stride == 1) {
        matrix w = eval_matrix(c->ev, weight, n_stride, count, depth);
        c->simd->dot_rows(&w, x, rows, out);
        return;
    }
    memset(out.at, 0, sizeof(float) * (size_t)(rows * out.pitch));
    for (int64_t k = 0; k < depth; k += DEPTH_TILE) {
        eval_bind(c->ev, form->k, k);
        matrix w = eval_matrix(c->ev, weight, k_stride, MIN(depth - k, DEPTH_TILE), count);
        w.ahead_bytes = DEPTH_TILE * k_stride * dtype_table[w.type].bytes;
        c->simd->add_rows(&w, (float_rows){x.at + k, x.pitch}, rows, out);
    }
}

void product_of_many_rows(const task_context *c, const contraction_form *form, expr_id weight,
                          gemm_job job, span outputs) {
    const block_graph *b = c->block;
    int64_t depth = b->extents[form->k];
    int64_t k_stride = load_stride(b, weight, form->k);
    int64_t n_stride = load_stride(b, weight, form->n);
    for (int64_t n = outputs.begin; n < outputs.end; n += PACKED_COLUMNS) {
        eval_bind(c->ev, form->n, n);
        for (int64_t k = 0; k < depth; k += PACKED_DEPTH) {
            eval_bind(c->ev, form->k, k);
            gemm_job block = job;
            block.columns = MIN(outputs.end - n, PACKED_COLUMNS);
            block.w.words = block.depth = MIN(depth - k, PACKED_DEPTH);
            matrix w = load_is_coded(b, weight)
                           ? eval_decode(c->ev, weight, n_stride, block.columns, block.depth,
                                         job.w.at + PRODUCT_SCRATCH_FLOATS / 2)
                       : k_stride == 1
                           ? eval_matrix(c->ev, weight, n_stride, block.columns, block.depth)
                           : eval_matrix(c->ev, weight, k_stride, block.depth, block.columns);
            c->simd->pack(&w, k_stride == 1, &block.w, 0, 0);
            block.x += k * (int64_t)sizeof(float);
            block.out.at += n - outputs.begin;
            block.adds = k > 0;
            c->simd->multiply(&block);
        }
    }
    eval_bind(c->ev, form->k, 0);
}
