/* Makes one graph of programs that are already sharded, one for each rank. It is like the result of
 * shard_graph: each node has an owner, and an allreduce is every rank's sum of all shares. */
#ifndef FATA_PASSES_SHARD_MERGE_H
#define FATA_PASSES_SHARD_MERGE_H

#include "ir/graph.h"

/* The graphs are unpaged and have passed graph_check. A rank's inputs keep their order, and so do
 * its outputs; rank 0's come first. The result lives in `a`. */
fata_status merge_graphs(graph *const *graphs, int count, arena *a, graph **out, fata_error *err);

#endif
