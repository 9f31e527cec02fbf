/* Tensor parallelism: spreads a graph over ranks. The result is one graph, in which each node has
 * an owner.
 *
 * A matmul that sums over the outputs of a cuttable matrix is cut along that sum (row-parallel),
 * and so is a lookup in a cuttable table. Each rank computes a share, and every rank adds all
 * shares in the same order: an all-reduce. A graph output of a cuttable matrix is cut along its
 * last axis, and joined on rank 0.
 *
 * All other cuts follow from what those need, down to the parts of weights and caches. So no layer
 * is known by name. What cannot be cut is computed by each rank that needs it. */
#ifndef FATA_PASSES_SHARD_SHARD_H
#define FATA_PASSES_SHARD_SHARD_H

#include "ir/graph.h"

/* Separates an input's name from the description of its part. */
#define SHARD_MARK "#"

typedef struct {
    graph *graph;
    /* By node. Inputs have an origin, and so have matmuls and real sums: the verifier compares the
     * graphs there. */
    LIST(node_origin) origins;
} sharded_graph;

/* `g` has passed graph_check. `cuttable` marks weights, by node. The result lives in `a`. */
fata_status shard_graph(const graph *g, const bool *cuttable, int ranks, arena *a,
                        sharded_graph *out, fata_error *err);

/* One rank's part of an allreduce: it adds a share of each rank, in their order. */
node_id shard_sum(graph *g, const node_id *shares);

#endif
