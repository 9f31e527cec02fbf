/* Chains of views become one view, and views and casts that change nothing go. */
#include <math.h>

#include "passes/canonical/rewriter.h"

node_id reshaped(rewriter *r, node_id x, shape s) {
    while (!shape_equal(shape_at(r, x), &s) && is_op(r, x, OP_RESHAPE)) {
        x = arg_at(r, x, 0);
    }
    return shape_equal(shape_at(r, x), &s) ? x : graph_reshape(r->graph, x, s);
}

static bool keeps_order(const shape *order) {
    bool keeps = true;
    for (int i = 0; i < order->rank; i++) {
        keeps &= order->dims[i] == i;
    }
    return keeps;
}

node_id transposed(rewriter *r, node_id x, shape order) {
    for (; !keeps_order(&order) && is_op(r, x, OP_TRANSPOSE); x = arg_at(r, x, 0)) {
        for (int i = 0; i < order.rank; i++) {
            order.dims[i] = node_at(r, x)->order[order.dims[i]];
        }
    }
    return keeps_order(&order) ? x : graph_transpose(r->graph, x, order);
}

shape order_of(const node *transpose) {
    shape order = {.rank = transpose->shape.rank};
    for (int i = 0; i < order.rank; i++) {
        order.dims[i] = transpose->order[i];
    }
    return order;
}

node_id join_reshapes(rewriter *r, node_id id) {
    node_id x = arg_at(r, id, 0);
    bool joins = is_op(r, x, OP_RESHAPE) || shape_equal(shape_at(r, x), shape_at(r, id));
    return joins ? reshaped(r, x, *shape_at(r, id)) : 0;
}

node_id join_transposes(rewriter *r, node_id id) {
    node_id x = arg_at(r, id, 0);
    shape order = order_of(node_at(r, id));
    return is_op(r, x, OP_TRANSPOSE) || keeps_order(&order) ? transposed(r, x, order) : 0;
}

node_id join_slices(rewriter *r, node_id id) {
    const node *n = node_at(r, id);
    node_id x = n->args[0];
    if (shape_equal(shape_at(r, x), &n->shape)) {
        return x;
    }
    if (!is_op(r, x, OP_SLICE) || node_at(r, x)->axis != n->axis) {
        return 0;
    }
    return graph_slice(r->graph, arg_at(r, x, 0), n->axis, node_at(r, x)->start + n->start,
                       n->shape.dims[n->axis]);
}

node_id drop_single_repeat(rewriter *r, node_id id) {
    node_id x = arg_at(r, id, 0);
    return shape_equal(shape_at(r, x), shape_at(r, id)) ? x : 0;
}

/* A cast to the operand's own type still does something if it rounds, or sets a precision. */
node_id drop_idle_cast(rewriter *r, node_id id) {
    node_id x = arg_at(r, id, 0);
    const node_precision *from = &r->precisions[x];
    const node_precision *to = &r->precisions[id];
    bool idle = node_at(r, x)->type == node_at(r, id)->type && from->type == to->type &&
                from->weak == to->weak && !to->rounds;
    return idle ? x : 0;
}

shape swapping_order(int64_t rank) {
    shape order = {.rank = rank};
    for (int64_t i = 0; i < rank; i++) {
        order.dims[i] = i < rank - 2 ? i : 2 * rank - 3 - i;
    }
    return order;
}

node_id swapped(rewriter *r, node_id x) {
    return transposed(r, x, swapping_order(shape_at(r, x)->rank));
}

shape shape_padded(const shape *s, int64_t rank) {
    shape padded = {.rank = rank};
    for (int64_t i = 0; i < rank; i++) {
        padded.dims[i] = extent_back(s, rank - i);
    }
    return padded;
}

node_id operand_transposed(rewriter *r, node_id x, const shape *order) {
    shape from = shape_padded(shape_at(r, x), order->rank);
    shape to = {.rank = order->rank};
    int64_t last_wide = -1;
    bool moves = false;
    for (int i = 0; i < order->rank; i++) {
        to.dims[i] = from.dims[order->dims[i]];
        moves |= to.dims[i] > 1 && order->dims[i] < last_wide;
        last_wide = to.dims[i] > 1 ? order->dims[i] : last_wide;
    }
    if (shape_equal(&from, &to) && !moves) {
        return x;
    }
    bool is_whole = shape_at(r, x)->rank == order->rank && !is_op(r, x, OP_RESHAPE);
    return moves || is_whole ? transposed(r, reshaped(r, x, from), *order) : reshaped(r, x, to);
}

bool is_real_cast(const rewriter *r, node_id id) {
    return is_op(r, id, OP_CAST) && !is_integer(r, id) && !is_integer(r, arg_at(r, id, 0));
}

bool is_plain_cast(const rewriter *r, node_id id) {
    return is_real_cast(r, id) && !r->precisions[id].rounds;
}

node_id uncast(const rewriter *r, node_id id) {
    while (is_plain_cast(r, id)) {
        id = arg_at(r, id, 0);
    }
    return id;
}

bool is_number(const rewriter *r, node_id id, double *value) {
    node_id source = id;
    while (is_op(r, source, OP_CAST) || is_op(r, source, OP_RESHAPE) ||
           is_op(r, source, OP_REPEAT) || is_op(r, source, OP_NEG)) {
        source = arg_at(r, source, 0);
    }
    const node *n = node_at(r, source);
    *value = dtype_is_integer(n->type) ? (double)n->number : n->value;
    bool exact = n->op == OP_CONSTANT;
    for (; id != source && exact; id = arg_at(r, id, 0)) {
        const node *step = node_at(r, id);
        *value = step->op == OP_NEG ? -*value : *value;
        /* Every type holds small whole numbers. */
        exact = (fabs(*value) <= INT8_MAX && *value == floor(*value)) ||
                (!dtype_is_integer(step->type) &&
                 (step->op != OP_CAST || dtype_round(step->type, *value) == *value));
    }
    return exact;
}

bool is_exactly(const rewriter *r, node_id id, double expected) {
    double value;
    return is_number(r, id, &value) && value == expected;
}

node_id as_precise_as(rewriter *r, node_id x, node_id was, node_id like) {
    const node_precision *own = &r->precisions[was];
    const node_precision *wanted = &r->precisions[like];
    bool same = own->type == wanted->type && (!own->weak || wanted->weak);
    return same ? x : graph_cast(r->graph, x, wanted->type);
}
