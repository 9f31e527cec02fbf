/* Gives a block graph the indices that suit tiles, whatever views it was written with. */
#ifndef FATA_TILE_NORMALIZE_H
#define FATA_TILE_NORMALIZE_H

#include "tile/tile.h"

/* A copy in `a` with the same parameters and results. It has no dead nodes and no subscripts. An
 * index that is divided becomes two, indices that only occur together become one, and a reducer
 * takes the index of a store where both then load the same tile. */
block_graph *tile_normalize(const block_graph *b, const tile_machine *machine, arena *a);

/* Whether two indices of the stores may become one, at the price of divisions. */
bool tile_can_merge(const block_graph *b, const tile_machine *machine, int outer, int inner);
/* A copy in which `inner` counts both. */
block_graph *tile_merge(const block_graph *b, int outer, int inner, arena *a);
/* A copy in which this reducer has an index of its own. */
block_graph *tile_rebind(const block_graph *b, expr_id reducer, arena *a);

/* Of all stores. */
index_set block_domain(const block_graph *b);
bool block_reads_own_stores(const block_graph *b);
/* Those that reducers bind. */
index_set block_reduced(const block_graph *b);

#endif
