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

node_id graph_rms_norm(graph *g, node_id x, double epsilon) {
    node_id square = graph_mean(g, graph_binary(g, OP_MUL, x, x), -1);
    node_id padded = graph_binary(g, OP_ADD, square, graph_real(g, epsilon));
    return graph_binary(g, OP_MUL, x, graph_unary(g, OP_RSQRT, padded));
}
