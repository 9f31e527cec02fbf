#include "ir/compose.h"

node_id graph_transpose_matrix(graph *g, node_id x) {
    shape order = {.rank = graph_node(g, x)->shape.rank};
    for (int64_t i = 0; i < order.rank; i++) {
        order.dims[i] = i < order.rank - 2 ? i : 2 * order.rank - 3 - i;
    }
    return graph_transpose(g, x, order);
}

node_id graph_linear(graph *g, node_id x, node_id weight) {
    return graph_matmul(g, x, graph_transpose_matrix(g, weight));
}

node_id graph_mean(graph *g, node_id x, int axis) {
    node_id total = graph_reduce(g, OP_SUM, x, axis);
    int64_t count = graph_node(g, x)->shape.dims[graph_node(g, total)->axis];
    return graph_binary(g, OP_DIV, total, graph_real(g, (double)count));
}

node_id graph_softmax(graph *g, node_id x, int axis) {
    node_id shifted = graph_binary(g, OP_SUB, x, graph_reduce(g, OP_MAX, x, axis));
    node_id e = graph_unary(g, OP_EXP, shifted);
    return graph_binary(g, OP_DIV, e, graph_reduce(g, OP_SUM, e, axis));
}

/* Reshapes the last axis into two. */
static node_id widen(graph *g, node_id x, int64_t outer, int64_t inner) {
    shape s = graph_node(g, x)->shape;
    if (s.rank == 0 || s.rank == MAX_RANK) {
        return graph_reshape(g, x, (shape){0});
    }
    s.dims[s.rank - 1] = outer;
    s.dims[s.rank++] = inner;
    return graph_reshape(g, x, s);
}

static int64_t last_extent(const graph *g, node_id x) {
    const shape *s = &graph_node(g, x)->shape;
    return s->dims[s->rank ? s->rank - 1 : 0];
}

/* An element's position in the order is the number of elements that beat it. So nothing is sorted,
 * and all elements are counted in parallel. `own` is [..., count, 1], as the result is, and
 * `others` is [..., 1, count]. */
static node_id count_before(graph *g, node_id own, node_id others) {
    int64_t count = last_extent(g, others);
    node_id indices = graph_iota(g, count);
    node_id earlier = graph_binary(g, OP_LESS, indices, widen(g, indices, count, 1));
    node_id before =
        graph_ternary(g, OP_SELECT, earlier, graph_binary(g, OP_LESS_EQUAL, own, others),
                      graph_binary(g, OP_LESS, own, others));
    return graph_reduce(g, OP_SUM, graph_cast(g, before, DTYPE_F32), -1);
}

node_id graph_ranks(graph *g, node_id x) {
    shape s = graph_node(g, x)->shape;
    node_id own = widen(g, x, last_extent(g, x), 1);
    return graph_reshape(g, count_before(g, own, widen(g, x, 1, last_extent(g, x))), s);
}

top_k graph_top_k_by(graph *g, node_id keys, node_id values, int64_t k) {
    shape s = graph_node(g, keys)->shape;
    int64_t count = last_extent(g, keys);
    node_id own = widen(g, keys, count, 1);
    node_id others = widen(g, keys, 1, count);
    node_id ranks = count_before(g, own, others);
    node_id holds = graph_binary(g, OP_EQUAL, graph_transpose_matrix(g, ranks),
                                 widen(g, graph_iota(g, k), k, 1));
    values = values == keys ? others : widen(g, values, 1, count);
    node_id value = graph_ternary(g, OP_SELECT, holds, values, graph_real(g, 0));
    s.dims[s.rank ? s.rank - 1 : 0] = k;
    return (top_k){graph_reshape(g, graph_reduce(g, OP_ARGMAX, holds, -1), s),
                   graph_reshape(g, graph_reduce(g, OP_SUM, value, -1), s)};
}

top_k graph_top_k(graph *g, node_id x, int64_t k) {
    return graph_top_k_by(g, x, x, k);
}

node_id graph_rms_norm(graph *g, node_id x, double epsilon) {
    node_id square = graph_mean(g, graph_binary(g, OP_MUL, x, x), -1);
    node_id padded = graph_binary(g, OP_ADD, square, graph_real(g, epsilon));
    return graph_binary(g, OP_MUL, x, graph_unary(g, OP_RSQRT, padded));
}
