/* Proves a kernel's store equal to its node of the graph, for all elements and at any size. Values
 * are compared with small extents (see unknowns.h). The tiling is proved from the cuts:
 *
 *   - A reducer over a cut index is stored by its part, and merged over all parts of the same cut.
 *   - A block that reads a cache which its kernel appends to has itself appended what it reads.
 *
 * mugraph_check has shown that the blocks write each element once. */
#ifndef FATA_VERIFY_SMALL_KERNEL_H
#define FATA_VERIFY_SMALL_KERNEL_H

#include "ir/precision.h"
#include "verify/block_eval.h"

/* False means only that there is no such proof. The world has `cases`. */
bool small_kernel_proves(const block_eval *e, const node_precision *precisions, int tensor);

#endif
