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

#include "ir/rewrite.h"
#include "tile/tile.h"

enum { GROUPING_PASSES = 3 };

typedef struct {
    const block_graph *block; /* As tile_normalize gave it. */
    expr_id route;
    index_set rows; /* That the route depends on. */
    int64_t matrices, count;
} routing;

/* Returns false if the rows of `b` pick no matrices. */
bool routing_find(const block_graph *b, const tile_machine *machine, arena *a, routing *out);
/* From here on the copy is of the row with this number. */
void routing_choose_row(const routing *r, rewriter *copy, expr_id number);
/* The only parameter that the block graph loads, or -1. */
int block_only_param(const block_graph *b);

/* Gives those three block graphs, or returns false if `b` is no such product. They have its
 * parameters and then one more, the table of counts and rows. `route` is the only parameter that
 * the first two read, or -1 if they read several. */
bool tile_group(const block_graph *b, const tile_machine *machine, arena *a,
                const block_graph *passes[GROUPING_PASSES], int *route);

#endif
