#include "ir/order.h"

#include "base/util.h"
#include "ir/expr.h"
#include "ir/runs.h"

enum {
    LONGEST_SERIAL_SUM = 16,
    LONGEST_SERIAL_PRODUCT = 64,
    SHORT_CHAIN = ORDER_BLOCK / 2,
    GROUP_OUTPUTS = 128, /* That a worker of a wide step multiplies at once. */
    /* From this many weights on, a stage is long enough to hide a narrow step's long chains. */
    LONG_CHAIN_WEIGHTS = 12 << 20,
    ROUND_BYTES = 16 << 10,
    LONGEST_ROW =
        640, /* Of a cache. Above 512, as in MLA, the shortest round needs a larger slot. */
};

bool suits_tensor_cores(const block_graph *b, expr_id load, dtype type) {
    const tensor_layout *layout = &b->params.at[block_expr(b, load)->param];
    return dtype_is_half(type) && layout->type == type && (!layout->exact || layout->format.kind);
}

/* A block's share must be whole rows, from the start of a tile. */
static bool qblocks_are_copyable(const block_graph *b, const contraction_form *form,
                                 const expr *matrix) {
    const tensor_layout *layout = &b->params.at[matrix->param];
    const cut *c = block_cut(b, form->n);
    int64_t pitch = layout_pitch(layout);
    affine offset = expr_affine(b, matrix->args[0]);
    bool fits = b->extents[form->k] == layout->shape.dims[layout_inner_axis(layout)] &&
                (c->tile % QBLOCK_ROWS == 0 || c->parts == 1) &&
                offset.constant % (QBLOCK_ROWS * pitch) == 0;
    for (int i = 0; i < offset.count; i++) {
        index_set free = block_expr(b, offset.terms[i].atom)->free;
        int64_t factor = offset.terms[i].factor;
        fits &= free == index_bit(form->k)   ? factor == 1
                : free == index_bit(form->n) ? factor == pitch
                                             : factor % (QBLOCK_ROWS * pitch) == 0;
    }
    return fits;
}

static bool rows_are_copyable(const block_graph *b, const contraction_form *form, expr_id weight) {
    const expr *matrix = block_expr(b, weight);
    const tensor_layout *layout = &b->params.at[matrix->param];
    if (layout->format.kind) {
        return qblocks_are_copyable(b, form, matrix);
    }
    int64_t depth = b->extents[form->k];
    int64_t stride;
    /* A copy takes whole groups of eight. What it takes past the row must be the layout's zeros. */
    bool ends_well = depth % 8 == 0;
    if (layout->padded && !layout->page_length) {
        int inner = layout_inner_axis(layout);
        ends_well |= layout->shape.dims[inner] == depth &&
                     block_expr(b, matrix->subscripts[inner])->free == index_bit(form->k);
    }
    return ends_well && expr_stride(b, matrix->args[0], form->k, &stride) && stride == 1 &&
           expr_rest_divisible(b, matrix->args[0], form->k,
                               VECTOR_BYTES / dtype_table[layout->type].bytes);
}

bool matrix_streams(const block_graph *b, const contraction_form *form, expr_id matrix, dtype type,
                    weight_format format) {
    return suits_tensor_cores(b, matrix, type) &&
           format_equal(b->params.at[block_expr(b, matrix)->param].format, format) &&
           rows_are_copyable(b, form, matrix);
}

bool product_streams(const block_graph *b, const contraction_form *form) {
    const tensor_layout *first = &b->params.at[block_expr(b, form->weights[0])->param];
    bool streams = true;
    for (int m = 0; m < form->count; m++) {
        streams &= matrix_streams(b, form, form->weights[m], first->type, first->format);
    }
    return streams;
}

sum_order order_of_product(const block_graph *b, const contraction_form *form, int64_t outputs,
                           int workers) {
    weight_format format = b->params.at[block_expr(b, form->weights[0])->param].format;
    sum_order order = {SHORT_CHAIN, .groups = 1};
    if (format_is_lossy(format.kind)) {
        order.chain = format_chain(format);
    } else if (outputs * form->count * b->extents[form->k] >= LONG_CHAIN_WEIGHTS) {
        order.chain = 0;
    }
    while (!form->route && order.groups < ORDER_SEGMENTS &&
           2 * outputs * order.groups <= (int64_t)GROUP_OUTPUTS * workers) {
        order.groups *= 2;
    }
    return order;
}

int64_t cache_row_pitch(const block_graph *b, const attention_cache *cache) {
    return round_up(b->extents[cache->column], ORDER_STEP);
}

static bool cache_streams(const block_graph *b, const attention_cache *cache, dtype type) {
    const expr *row = block_expr(b, cache->load);
    const tensor_layout *layout = &b->params.at[row->param];
    int64_t pitch = cache_row_pitch(b, cache);
    return suits_tensor_cores(b, cache->load, type) &&
           (pitch == b->extents[cache->column] ||
            (layout->padded && pitch == cache->pitch &&
             layout->shape.dims[layout->shape.rank - 1] == b->extents[cache->column])) &&
           expr_rest_divisible(b, row->args[0], cache->column, VECTOR_BYTES / 2);
}

sum_order order_of_attention(const block_graph *b, const attention_form *form) {
    const expr *key = block_expr(b, form->key.load);
    int64_t pitch = MAX(cache_row_pitch(b, &form->key), cache_row_pitch(b, &form->value));
    int tile = form->split->tile;
    int round = MIN(tile * ORDER_STRIPS, ORDER_ROUND);
    while (round * pitch * 2 > ROUND_BYTES && (round > ORDER_STEP || pitch > LONGEST_ROW)) {
        round /= 2;
    }
    dtype type = b->params.at[key->param].type;
    bool streams = cache_streams(b, &form->key, type) && cache_streams(b, &form->value, type) &&
                   round >= ORDER_STEP && !(tile & (tile - 1)) && tile <= round &&
                   (key->param != block_expr(b, form->value.load)->param ||
                    b->params.at[key->param].page_length);
    return streams ? (sum_order){SHORT_CHAIN, .round = round} : (sum_order){0};
}

/* The layout of the term's factor that is a matrix or a cache, or NULL. */
static const tensor_layout *matrix_in(const block_graph *b, const expr *term) {
    for (int i = 0; i < 2 && term->op == OP_MUL && term->args[0] != term->args[1]; i++) {
        const expr *factor = block_expr(b, term->args[i]);
        const tensor_layout *layout = factor->op == OP_LOAD ? &b->params.at[factor->param] : NULL;
        if (layout && layout->role != ROLE_EDGE && layout->shape.rank > 1) {
            return layout;
        }
    }
    return NULL;
}

sum_kind order_of_sum(const block_graph *b, const expr *reducer) {
    int64_t extent = b->extents[reducer->index];
    if (reducer->op != OP_SUM || reducer->args[ARG_LIMIT] || block_cut(b, reducer->index)) {
        return SUM_OTHER;
    }
    const tensor_layout *matrix = matrix_in(b, block_expr(b, reducer->args[ARG_TERM]));
    bool is_thin = matrix && matrix->role == ROLE_WEIGHT && extent <= LONGEST_SERIAL_PRODUCT;
    return is_thin || extent <= LONGEST_SERIAL_SUM ? SUM_SERIAL : matrix ? SUM_OTHER : SUM_TREE;
}
