/* A product whose rows each pick a matrix, as a token picks its experts, reads that matrix again
 * for every row. Grouped by matrix, it is an ordinary batched product whose rows are gathered:
 *
 *     counts[matrix] = the rows that pick it
 *     rows[matrix, slot] = the slot-th of those
 *     for slot < counts[matrix]: the same stores, at rows[matrix, slot]
 *
 * No row's sums depend on another's. */
#ifndef FATA_TILE_GROUPING_H
#define FATA_TILE_GROUPING_H

#include "tile/tile.h"

enum { GROUPING_PASSES = 3 };

/* Gives those three block graphs, or returns false if `b` is no such product. They have its
 * parameters and then one more, the table of counts and rows. `route` is the only parameter that
 * the first two read, or -1 if they read several. */
bool tile_group(const block_graph *b, const tile_machine *machine, arena *a,
                const block_graph *passes[GROUPING_PASSES], int *route);

#endif
