/* The fuser for programs whose kernels are launches of their own. It has no rules for where a
 * kernel ends. It starts with every product and reducer stored, and then keeps each change that the
 * back end's cost model prefers: computing a stored node where it is used, storing several from one
 * kernel, or splitting a long reducer over blocks. It tries a fixed number, so the result repeats.
 */
#ifndef FATA_PASSES_FUSE_LAUNCHES_H
#define FATA_PASSES_FUSE_LAUNCHES_H

#include "passes/fuse/fuse.h"

/* As fuse_graph. */
void fuse_launches(const graph *g, const fuse_target *target, const cost_model *model, arena *a,
                   mugraph *out);

#endif
