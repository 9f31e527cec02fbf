/* Counts what one block of a kernel does, for the back ends' cost models. */
#ifndef FATA_IR_WORK_H
#define FATA_IR_WORK_H

#include "ir/block.h"

/* Counts the operations that a node takes in a loop over `outer` around a loop over `inner`, with
 * loop-invariant work hoisted. The `given` nodes cost nothing. */
double work_operations(const block_graph *b, expr_id id, index_set outer, index_set inner,
                       const expr_id *given, int given_count);

typedef struct {
    double block;  /* That one block reads. */
    double edges;  /* Of those, from edges. */
    double kernel; /* That all blocks together read from other tensors, each byte once. */
} work_bytes;

work_bytes work_reads(const block_graph *b);

#endif
