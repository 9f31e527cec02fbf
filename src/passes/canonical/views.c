/* Chains of views become one view, and views and casts that change nothing go. */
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
