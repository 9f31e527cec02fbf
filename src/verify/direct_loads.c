#include "verify/direct_loads.h"

static bool add_product(int64_t *sum, int64_t a, int64_t b) {
    int64_t product;
    return !__builtin_mul_overflow(a, b, &product) && !__builtin_add_overflow(*sum, product, sum);
}

/* Adds the node, times `factor`, to the sum. Fails if it is not linear. */
static bool add_linear(const block_graph *b, expr_id id, int64_t factor, direct_load *sum) {
    const expr *e = block_expr(b, id);
    int64_t scaled = 0;
    if (!e->integer) {
        return false;
    }
    switch (e->op) {
    case OP_CONSTANT:
        return add_product(&sum->first, factor, e->number);
    case OP_INDEX:
        return add_product(&sum->steps[e->index], factor, 1);
    case OP_ADD:
    case OP_SUB:
        return add_product(&scaled, factor, e->op == OP_ADD ? 1 : -1) &&
               add_linear(b, e->args[0], factor, sum) && add_linear(b, e->args[1], scaled, sum);
    case OP_MUL: {
        int side = block_expr(b, e->args[1])->op == OP_CONSTANT;
        const expr *by = block_expr(b, e->args[side]);
        return by->op == OP_CONSTANT && by->integer && add_product(&scaled, factor, by->number) &&
               add_linear(b, e->args[!side], scaled, sum);
    }
    default:
        return false;
    }
}

static bool is_in_range(const block_graph *b, expr_id subscript, int64_t extent) {
    direct_load sum = {0};
    bool fits = add_linear(b, subscript, 1, &sum);
    interval range = {sum.first, sum.first};
    for (int i = 0; i < b->index_count && fits; i++) {
        fits = add_product(sum.steps[i] < 0 ? &range.low : &range.high, sum.steps[i],
                           b->extents[i] - 1);
    }
    return fits && range.low >= 0 && range.high < extent;
}

const direct_load *direct_load_find(const block_graph *b, const expr *load,
                                    const tensor_layout *layout, arena *a) {
    direct_load place = {0};
    direct_load error = {0};
    bool direct = !layout->page_length && add_linear(b, load->args[0], -1, &error);
    int64_t elements = 1;
    for (int64_t axis = layout->shape.rank - 1; axis >= 0 && direct; axis--) {
        int64_t stride = layout->strides[axis];
        expr_id subscript = load->subscripts[axis];
        /* Along a stride of 0, all elements are one. */
        direct = stride != RUN_TIME_STRIDE && is_in_range(b, subscript, layout->shape.dims[axis]) &&
                 add_linear(b, subscript, stride, &error) &&
                 add_linear(b, subscript, stride ? elements : 0, &place);
        elements *= layout->shape.dims[axis];
    }
    /* An index with one value is always 0. */
    for (int i = 0; i < b->index_count; i++) {
        direct &= error.steps[i] == 0 || b->extents[i] == 1;
    }
    return direct && error.first == 0 ? arena_copy(a, &place, sizeof place) : NULL;
}
