/* The state that shard.c and parts.c share. */
#ifndef FATA_PASSES_SHARD_SHARDER_H
#define FATA_PASSES_SHARD_SHARDER_H

#include "passes/shard/shard.h"

/* Some elements of a node. Axes past its rank are zero. */
typedef struct {
    int64_t begin[MAX_RANK], count[MAX_RANK];
} box;

typedef struct made_part {
    struct made_part *next;
    int owner;
    box box;
    node_id node;
} made_part;

typedef struct {
    int users;
    /* It depends on a cuttable matrix's outputs, and no matmul has summed over them yet. */
    bool wide;
    bool partial; /* Is a sum of the ranks' shares. */
    bool cut;     /* Each rank makes some of its last axis, and rank 0 joins them. */
    /* Where each rank's part begins: columns of a cut node or a summed operand, rows of a table. */
    int64_t bounds[MAX_RANKS + 1];
    node_id shares[MAX_RANKS];
    made_part *parts;
} node_sharding;

typedef struct {
    const graph *whole;
    sharded_graph *out;
    node_sharding *nodes;
    int ranks;
} sharder;

/* parts.c. New nodes go to the graph's current owner. */
box box_whole(const shape *s);
node_id shard_whole(sharder *s, node_id id);
/* All of a node but along one axis, which counts from the end. */
node_id shard_range(sharder *s, node_id id, int back, int64_t begin, int64_t end);
/* Like the whole graph's node, on these operands. */
node_id shard_copy(sharder *s, node_id id, const node_id *args);
/* Notes what a new node stands for. */
void shard_record(sharder *s, node_id id, box part, node_id made);

#endif
