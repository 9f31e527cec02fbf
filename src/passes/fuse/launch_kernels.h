/* What the launch fuser's parts share. */
#ifndef FATA_PASSES_FUSE_LAUNCH_KERNELS_H
#define FATA_PASSES_FUSE_LAUNCH_KERNELS_H

#include "passes/fuse/fuser.h"

typedef struct {
    const block_graph *block;
    double ns;
    int parts; /* The best split of its longest reducer, or 1. */
} priced_kernel;

/* Each distinct kernel is priced once. */
typedef struct {
    const cost_model *model;
    arena arena;
    LIST(priced_kernel) known;
    int estimates; /* That the model has made. */
} price_list;

/* launch_kernels.c: adds the edges and the kernels that the fuser's choices call for. Returns their
 * time, which is infinite if they cannot be built. */
double build_launches(fuser *f, price_list *prices);

/* split.c. A kernel's outermost reducers over one index can leave partial results, which a second
 * kernel merges. This gives the most parts that they can have, or 1. */
int split_limit(const block_graph *b);
/* Adds the partial results' tensors to the fuser, and gives the two kernels. */
void split_kernel(const kernel_builder *whole, int parts, kernel_builder halves[2]);

#endif
