/* Spreads a graph over ranks. The result is one graph, in which each node has an owner.
 *
 * A product that sums over the outputs of a cuttable matrix is cut along that sum, and so is a
 * lookup in a cuttable table. Each rank makes a share, and every rank adds all shares in the same
 * order: an allreduce. Outputs of a cuttable matrix are cut along their last axis, and joined on
 * rank 0. All else follows from what those cuts need, down to parts of weights and caches. So no
 * layer is known by name, and what cannot be cut is computed by each rank that needs it. */
#ifndef FATA_PASSES_SHARD_SHARD_H
#define FATA_PASSES_SHARD_SHARD_H

#include "ir/graph.h"

/* In a part of an input's name, it follows the whole's name. */
#define SHARD_MARK "#"

typedef struct {
    graph *graph;
    /* By node. Inputs have one, and so have the products and real sums, where the verifier cuts. */
    LIST(node_origin) origins;
} sharded_graph;

/* `g` has passed graph_check. `cuttable` marks weights, by node. The result lives in `a`. */
fata_status shard_graph(const graph *g, const bool *cuttable, int ranks, arena *a,
                        sharded_graph *out, fata_error *err);

/* One rank's part of an allreduce: it adds a share of each rank, in their order. */
node_id shard_sum(graph *g, const node_id *shares);

#endif
