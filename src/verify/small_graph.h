/* Evaluates a graph at unknown subscripts, with small extents (see unknowns.h). */
#ifndef FATA_VERIFY_SMALL_GRAPH_H
#define FATA_VERIFY_SMALL_GRAPH_H

#include "ir/precision.h"
#include "verify/unknowns.h"

typedef struct {
    unknowns *unknowns;
    const graph *graph;
    const node_precision *precisions;
    /* By node, or NULL. A node with a name here is treated as an input of that name. */
    const char *const *cuts;
    /* A cast of an i64 to an i32 may drop bits. Kernels do not tell it from an overflow. */
    bool narrows;
    /* Of a sharded graph, or NULL, as in graph_eval.h. `cuts` is then by the nodes of `whole`. */
    const node_origin *origins;
    const graph *whole;
} small_graph;

unknown small_graph_at(const small_graph *e, node_id id, const unknown_point *p);
/* Computes the node from its operands, even if it is otherwise treated as an input. */
unknown small_graph_anew(const small_graph *e, node_id id, const unknown_point *p);
/* Any element of a tensor. */
unknown_point small_graph_any_point(const small_graph *e, node_id id);
/* The point of the whole graph's node that a part's point is. */
unknown_point small_graph_in_whole(const small_graph *e, node_id id, unknown_point p);

/* What one row of an append does. */
typedef struct {
    unknown request, position; /* Clamped. */
    unknown is_kept;           /* 1 if both were in range, and else 0. */
} appended_row;

appended_row small_graph_row(const small_graph *e, const node *append, unknown row);
/* The row's value for the point `p` of the cache. */
unknown small_graph_appended(const small_graph *e, const node *append, unknown row,
                             const unknown_point *p);

#endif
