/* How precisely each real node of a graph must be computed.
 *
 * Kernels compute in f32, and may keep more precision than a type has. They may also round to a
 * 16-bit type, on tensor cores and between kernels, but only where the program computes in that
 * type. A node's `type` does not tell: `x * 0.5` is stored as f32 whatever `x` is. So here, as in
 * PyTorch, numbers and integers take the precision of the tensors that they meet. */
#ifndef FATA_IR_PRECISION_H
#define FATA_IR_PRECISION_H

#include "ir/graph.h"

typedef struct {
    dtype type; /* That eager PyTorch would compute it in. */
    bool weak;  /* It is made of numbers and integers, and takes the precision of what it meets. */
    /* A narrowing cast whose result is widened or compared later, as in `x - f16(x)`. Other casts
     * only set the type of what follows. */
    bool rounds;
    /* It needs every bit of an f32 when it passes from one kernel to another. */
    bool exact_edge;
    /* It is a factor of a product in f32, so what it is multiplied by may not be rounded. */
    bool exact_factor;
    /* It may hold a finite mask, such as -1e9 or an input that is added to attention's scores. */
    bool may_be_huge;
} node_precision;

/* One for each node, in `a`. */
const node_precision *precision_infer(const graph *g, arena *a);

/* The type with the fewest bits that the graph computes any real in. */
dtype precision_coarsest(const graph *g, const node_precision *all);
/* The relative error that a result may have where eager PyTorch's has this one: twice that for
 * 16-bit types and ten times for f32. It is never less than that of rounding the result. */
double precision_allowed_error(dtype type, double eager_error);

#endif
