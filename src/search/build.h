/* Turns a piece's recipe into block graphs. */
#ifndef FATA_SEARCH_BUILD_H
#define FATA_SEARCH_BUILD_H

#include "search/piece.h"
#include "search/recipe.h"

typedef struct {
    kernel_builder builder;
    index_set cuttable;        /* The piece's indices that a grid may cut. */
    int index_of[MAX_INDICES]; /* The block graph's index for each of those. */
    cut split;                 /* With 0 parts if there is none. */
} built_kernel;

/* Builds each kernel but for its grid, and adds the edges to `f`, whose first tensors are those of
 * the piece's own fuser. Fails if the kernels do not fit the formula. */
bool build_kernels(fuser *f, const piece *p, const formula_facts *facts, const piece_recipe *r,
                   built_kernel *out);
/* Fails if an axis cannot be cut. */
bool build_grid(built_kernel *k, const kernel_recipe *r);

#endif
