/* What the rules of the canonical form share.
 *
 * A rule looks at one node. It builds a replacement at the end of the same graph, from that node's
 * ancestors, and returns it; or it returns 0. The replacement has the node's shape, values and
 * precision. Nodes never change, so a pointer to one stays good while the graph grows. */
#ifndef FATA_PASSES_CANONICAL_REWRITER_H
#define FATA_PASSES_CANONICAL_REWRITER_H

#include "ir/precision.h"

/* The arrays are by node, and cover the first `count`: those that no rule has added. */
typedef struct {
    arena arena;
    graph *graph;
    int count;
    const node_precision *precisions;
    int *users; /* An output is one. */
    /* It passes between ranks, or reads what does. No rule replaces it or looks into it. */
    bool *sealed;
    node_id *replacements;
    bool is_step; /* The graph has step fields among its inputs. */
} rewriter;

static inline const node *node_at(const rewriter *r, node_id id) {
    return graph_node(r->graph, id);
}

static inline const shape *shape_at(const rewriter *r, node_id id) {
    return &node_at(r, id)->shape;
}

static inline node_id arg_at(const rewriter *r, node_id id, int which) {
    return node_at(r, id)->args[which];
}

/* Whether the node is this operator, and a rule may look into it. */
static inline bool is_op(const rewriter *r, node_id id, op_kind op) {
    return id && node_at(r, id)->op == op && !(id < r->count && r->sealed[id]);
}

/* The extent of an axis that is counted from the last, which is 1. Missing axes have extent 1. */
static inline int64_t extent_back(const shape *s, int64_t back) {
    return back <= s->rank ? s->dims[s->rank - back] : 1;
}

/* rebuild.c */
typedef enum { MERGE_EQUAL, KEEP_APART } merging;

/* Fills in a zeroed rewriter. Rules add their nodes to `g`. */
void rewriter_begin(rewriter *r, graph *g);
/* The graph with its replacements made and without dead nodes, in `a`. `moved_to` gets the new
 * number of each node, or 0. */
graph *rewriter_rebuild(const rewriter *r, merging mode, arena *a, node_id *moved_to);

/* views.c */
node_id join_reshapes(rewriter *r, node_id id);
node_id join_transposes(rewriter *r, node_id id);
node_id join_slices(rewriter *r, node_id id);
node_id drop_single_repeat(rewriter *r, node_id id);
node_id drop_idle_cast(rewriter *r, node_id id);
shape order_of(const node *transpose);
/* These add no node where none is needed, and join a view of a view. */
node_id reshaped(rewriter *r, node_id x, shape s);
node_id transposed(rewriter *r, node_id x, shape order);

/* attention.c */
node_id separate_softmax(rewriter *r, node_id id);

#endif
