/* A search's result: how some of a program's pieces are computed, cut into kernels and dealt to
 * blocks. It names no size but those of grids, so it also fits graphs with other rows. */
#ifndef FATA_SEARCH_RECIPE_H
#define FATA_SEARCH_RECIPE_H

#include "passes/fuse/fuse.h"
#include "search/formula.h"

enum { MAX_PIECE_KERNELS = 4 };

typedef struct {
    int index; /* The piece's. */
    int parts, tile;
} grid_axis;

typedef struct {
    int step; /* That it stores. */
    /* Unless 0, the step is a reducer, and the kernel stores this many partial results, which
     * their readers merge. With a tile, blocks take runs of that length in turn; else the parts
     * divide the extent. */
    int parts, tile;
    int axis_count;
    grid_axis axes[MAX_RANK]; /* Outermost first. With none, the default fuser picks the grid. */
} kernel_recipe;

typedef struct {
    node_id root; /* Of the first of the equal pieces that it serves. */
    formula formula;
    int kernel_count; /* By step, a split before its merge. The last stores the result. */
    kernel_recipe kernels[MAX_PIECE_KERNELS];
} piece_recipe;

/* A zeroed one gives the default fuser's µGraph. */
typedef struct {
    LIST(piece_recipe) pieces;
    int most_splits; /* As in fuse_target. */
    /* The roots are nodes of the graph as it was written, and not of its canonical form. */
    bool as_written;
} recipe;

/* `g` is the graph whose nodes the recipe names, and the result lives in `a`. The recipe is not
 * trusted: this fails unless each formula has its piece's normal form. mugraph_check judges the
 * grids. */
fata_status recipe_apply(const recipe *r, const graph *g, const fuse_target *target, arena *a,
                         mugraph *out, fata_error *err);

#endif
