/* Compositions of graph operators, shared by programs and model families. */
#ifndef FATA_IR_COMPOSE_H
#define FATA_IR_COMPOSE_H

#include "ir/graph.h"

/* Swaps the last two axes. */
node_id graph_transpose_matrix(graph *g, node_id x);
/* x [..., M, K] by a weight [..., N, K]. */
node_id graph_linear(graph *g, node_id x, node_id weight);
/* The axis stays, with extent 1. */
node_id graph_mean(graph *g, node_id x, int axis);
node_id graph_softmax(graph *g, node_id x, int axis);
/* Over the last axis, without a gain. */
node_id graph_rms_norm(graph *g, node_id x, double epsilon);

typedef struct {
    node_id indices, values; /* Both are [..., k]. The indices are i32. */
} top_k;

/* The k largest elements along the last axis, in descending order; the first of equal ones wins.
 * The indices are always in range. If x holds a NaN, the first value is NaN. */
top_k graph_top_k(graph *g, node_id x, int64_t k);
/* The same, but the values are those of `values`, which has the shape of `keys`. */
top_k graph_top_k_by(graph *g, node_id keys, node_id values, int64_t k);
/* Each element's place in that order, as a real. */
node_id graph_ranks(graph *g, node_id x);

#endif
