/* Builds the nodes of a block graph. Integer arithmetic is kept in one affine form with known
 * ranges, so that the index arithmetic of views cancels and needless clamps vanish. Real
 * arithmetic is never reordered here. */
#ifndef FATA_IR_EXPR_H
#define FATA_IR_EXPR_H

#include "ir/block.h"

/* An edge's word has room for an integer of this magnitude beside its tag. */
enum { EDGE_INTEGER_LIMIT = (1 << 23) - 1 };

expr_id expr_real(block_graph *b, double value);
expr_id expr_integer(block_graph *b, int64_t value);
expr_id expr_index(block_graph *b, int index);
/* Elementwise. Unused operands are 0. */
expr_id expr_apply(block_graph *b, op_kind op, expr_id x, expr_id y, expr_id z);
/* Applies a binary operator to an integer and a constant. */
expr_id expr_with(block_graph *b, op_kind op, expr_id x, int64_t constant);
/* Clamps x to the subscripts of an axis with this extent. */
expr_id expr_clamp(block_graph *b, expr_id x, int64_t extent);
expr_id expr_cast(block_graph *b, expr_id x, bool integer);
expr_id expr_reduce(block_graph *b, op_kind op, int index, expr_id term, expr_id value,
                    expr_id limit);
/* Where a mask puts all of a row's scores near -1e9, max + log(sum) rounds to the max, and a
 * softmax's splits would lose their weights. Such a split hands over this shift, its max, and its
 * log-sum-exp less the shift. The shift stays finite in a split with no keys. */
expr_id expr_split_shift(block_graph *b, int index, expr_id score, expr_id limit);
/* The term that merges those two over the splits' index. */
expr_id expr_merge_shifted(block_graph *b, int index, expr_id shift, expr_id total);
expr_id expr_load(block_graph *b, int param, const expr_id *subscripts, expr_id offset);
/* The sum of each subscript times its stride. It is the element's offset, unless the parameter is
 * paged or has run-time strides. */
expr_id expr_strided_offset(block_graph *b, int param, const expr_id *subscripts);

enum { AFFINE_TERMS = 16 };

/* constant + the sum of factor x atom. Atoms are distinct, in the order of their handles. */
typedef struct {
    int64_t constant;
    int count;
    struct {
        expr_id atom;
        int64_t factor;
    } terms[AFFINE_TERMS];
} affine;

affine expr_affine(const block_graph *b, expr_id x);
/* Whether `x` is stride x index + a rest that does not depend on the index. */
bool expr_stride(const block_graph *b, expr_id x, int index, int64_t *stride);
/* Whether that rest is always a multiple of `multiple`. */
bool expr_rest_divisible(const block_graph *b, expr_id x, int index, int64_t multiple);
/* Whether `x` is a mixed-radix number whose digits are indices, and takes each value below `count`
 * exactly once. */
bool expr_counts(const block_graph *b, expr_id x, int64_t count);
bool expr_holds_load(const block_graph *b, expr_id x);
/* Bounds an integer within one block. */
interval expr_interval(const block_graph *b, expr_id x, const span *spans);

#endif
