/* Edges that stay in the shared memory of the blocks that write them (CUDA's distributed shared
 * memory). Consecutive blocks form a cluster, and a block can read only what its own cluster
 * holds. */
#ifndef FATA_IR_CLUSTER_H
#define FATA_IR_CLUSTER_H

#include "ir/mugraph.h"

/* Which block holds each element of an edge, its home. That block's number is the sum over the axes
 * of subscript / share * block_stride. */
typedef struct {
    int64_t share[MAX_RANK];
    int block_stride[MAX_RANK];
    int64_t elements; /* That each block holds. */
} edge_homes;

/* Fails unless all blocks store equal boxes of the parameter. */
bool cluster_homes(const block_graph *writer, int param, edge_homes *out);
/* Whether each block of `reader` loads only elements of the parameter that its cluster holds. */
bool cluster_reaches(const block_graph *reader, int param, const edge_homes *homes, int cluster);

/* The homes of one of a µGraph's edges. */
bool cluster_tensor_homes(const mugraph *m, int tensor, edge_homes *out);
/* Each stage is one kernel of whole clusters, there is no state, and every edge is in reach. */
fata_status cluster_check(const mugraph *m, fata_error *err);

#endif
