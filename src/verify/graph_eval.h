/* Evaluates single elements of a graph in a world, at the graph's real sizes. Only what an element
 * depends on is computed, and what is costly or shared is kept. */
#ifndef FATA_VERIFY_GRAPH_EVAL_H
#define FATA_VERIFY_GRAPH_EVAL_H

#include "ir/point.h"
#include "verify/world.h"

typedef struct graph_eval graph_eval;

typedef struct {
    /* By node, or NULL. A node with a name here is treated as an input of that name. */
    const char *const *cuts;
    /* All elements will be asked for, so a matmul computes whole columns. */
    bool dense;
    /* Of a sharded graph, or NULL. A node with an origin is then drawn as that part of its origin,
     * which `cuts` names among the nodes of `whole`. */
    const node_origin *origins;
    const graph *whole;
} graph_eval_options;

graph_eval *graph_eval_new(const graph *g, world *w, const graph_eval_options *options);
void graph_eval_free(graph_eval *e);

number graph_eval_at(graph_eval *e, node_id id, const point *p);
/* Computes the node from its operands, even if it is otherwise treated as an input. */
number graph_eval_anew(graph_eval *e, node_id id, const point *p);

/* The append to a state, or the state itself if there is none. */
node_id last_version_of(const graph *g, node_id state);

#endif
