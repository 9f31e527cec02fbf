/* What the lowering needs to know of each reducer: whether it is a matrix product, which of its
 * terms are masked away, and which softmax it is a part of. */
#ifndef FATA_TILE_REDUCERS_H
#define FATA_TILE_REDUCERS_H

#include "tile/tile.h"

typedef struct {
    expr_id term; /* Of a softmax's part: the scores, which `factor` then multiplies. */
    double factor;
    /* It is a softmax's mean, its log-sum-exp or its total, or the max beside them. Those with one
     * term share their weights. */
    bool weighs;
    expr_id shift; /* What a log-sum-exp takes from its scores: their max, or near it. Or 0. */
    tile_bounds bounds;
    /* Of a product, the sum of left(rows, index) x right(columns, index). A softmax has no `left`,
     * since its weights are that. Without `right` it is no product. */
    expr_id left, right;
    int columns;
    dtype type; /* That the operands are rounded to. */
} reducer_facts;

typedef struct {
    const block_graph *block;
    int rows;             /* As in tile_schedule. */
    reducer_facts *nodes; /* By node. */
    index_set columns;    /* The products' other indices. */
} tile_source;

/* Adds the nodes of terms and bounds to `b`, after all others. With `rows`, it also finds the
 * products whose left operands have that index. */
tile_source tile_survey(block_graph *b, int rows, arena *a);

/* A page table has no valid entry past a row's own limit, so such rows share no loop. */
index_set reducer_paged_by(const block_graph *b, const expr *reducer);

/* Another index that all left operands have and no right one, as the heads of a group; or none. */
int find_more_rows(const tile_source *source, const tile_machine *machine);

/* Of a store that is done only where index < n: n. Else 0. */
expr_id store_limit(const block_graph *b, const store *s, int index);

/* Whether an operand can go to shared memory as it lies, with no arithmetic. */
bool tile_is_copyable(const block_graph *b, expr_id operand, int index);

#endif
