/* A block graph: what one block of a kernel's grid computes.
 *
 * Every axis is named by an index, as in einsum, and each node is a tile over the indices that are
 * free in it. So the cuts alone fix what Mirage calls imap, fmap and omap: a cut index picks the
 * block's share of every tensor that it subscripts, and a reducer is a loop with an accumulator.
 *
 * Nodes are interned, so equal nodes have equal handles. An inner reducer may bind the same index
 * as an outer one; within it the outer binding is hidden. */
#ifndef FATA_IR_BLOCK_H
#define FATA_IR_BLOCK_H

#include "base/arena.h"
#include "ir/layout.h"
#include "ir/ops.h"

enum { MAX_INDICES = 64, MAX_CUTS = MAX_RANK + 1, NO_INDEX = -1 };

HANDLE(expr_id);
typedef uint64_t index_set;

static inline index_set index_bit(int index) {
    return index == NO_INDEX ? 0 : (index_set)1 << index;
}

static inline int index_last(index_set indices) {
    return indices ? MAX_INDICES - 1 - __builtin_clzll(indices) : NO_INDEX;
}

/* Runs the statement for each member, lowest first. */
// NOLINTBEGIN(bugprone-macro-parentheses): the index is declared here.
#define FOR_EACH_INDEX(index, set)                                                 \
    for (int index = 0; (index) < MAX_INDICES && (set) >> (index) != 0; (index)++) \
        if ((set) >> (index)&1)
// NOLINTEND(bugprone-macro-parentheses)

/* Both ends are included. */
typedef struct {
    int64_t low, high;
} interval;

static inline bool interval_fits_i32(interval range) {
    return range.low >= INT32_MIN && range.high <= INT32_MAX;
}

/* The operands of a reducer. OP_SUM, OP_MAX and OP_LOGSUMEXP reduce the term. OP_ARGMAX gives the
 * value at the first largest term. OP_SOFTMAX gives the mean of the values, weighted by exp(term).
 *
 * If every term of a softmax is -inf, its result is NaN, but a partial result is 0, so that the
 * merge can ignore it. With a limit, the reducer's index runs only below that limit. */
enum { ARG_TERM, ARG_VALUE, ARG_LIMIT, ARG_COUNT };

typedef struct {
    double real;    /* A real OP_CONSTANT. */
    int64_t number; /* An integer OP_CONSTANT. */
    op_kind op;
    int integer; /* Whether the result is an integer. */
    int index;   /* OP_INDEX, or the index that a reducer binds. */
    int param;   /* OP_LOAD, whose one operand is the offset in elements. */
    expr_id args[ARG_COUNT];
    expr_id subscripts[MAX_RANK]; /* OP_LOAD: the element that the offset addresses. */
    /* The fields below are derived from those above. */
    bool reduces;    /* Holds a reducer. */
    bool reads_edge; /* Holds a load of an edge. */
    index_set free;
    interval range; /* Of an integer. */
} expr;

/* Writes `value` for every point of `domain` in the block, where `when` is not 0. A block does its
 * stores in order, and sees its own. */
typedef struct {
    index_set domain;
    int param;
    expr_id subscripts[MAX_RANK];
    expr_id offset, value, when;
} store;

/* One axis of the grid. It divides an index into tiles and gives those to `parts` blocks: in
 * contiguous runs or, if `cyclic`, round-robin. A reducer over a cut index covers only the block's
 * share, and so gives a partial result. */
typedef struct {
    int index;
    int part_index; /* An index that equals the block's coordinate on this axis, or NO_INDEX. */
    int parts, tile, cyclic;
} cut;

/* The order of the sums in a step's 16-bit product or attention, which all its buckets keep; see
 * order.h. Other kernels have zeros here. */
typedef struct {
    int chain;  /* The terms that a tensor core adds from zero. 0 is a whole segment. */
    int groups; /* Of a product's segments. */
    int round;  /* Attention's positions in one step of its softmax. */
} sum_order;

typedef struct {
    arena *arena;
    LIST(expr) exprs; /* Operands come before their users. exprs.at[0] is unused. */
    LIST(tensor_layout) params;
    LIST(store) stores;
    int64_t extents[MAX_INDICES];
    int index_count;
    bool out_of_indices;
    cut cuts[MAX_CUTS]; /* Outermost first. */
    int cut_count;
    sum_order order;
} block_graph;

/* A block's share of an index: runs of `tile` from `begin`, `stride` apart, below `end`. */
typedef struct {
    int64_t begin, end, tile, stride;
} span;

block_graph *block_new(arena *a);
int block_add_index(block_graph *b, int64_t extent);
int block_count(const block_graph *b);
/* Fills one span for each index. */
void block_spans(const block_graph *b, int block, span *spans);
/* The cut of this index, or NULL. */
const cut *block_cut(const block_graph *b, int index);
index_set block_part_indices(const block_graph *b);
bool block_stores_to(const block_graph *b, int param);
/* The index of the store's domain along which its memory runs, or NO_INDEX. */
int store_inner_index(const block_graph *b, const store *s);
/* The product of the extents. */
int64_t block_points(const block_graph *b, index_set indices);
/* As block_points, for cost estimates, which may exceed 2^63. */
double block_real_points(const block_graph *b, index_set indices);
/* The most values of an index that any one block has; and the product of that over some indices. */
int64_t block_share(const block_graph *b, int index);
int64_t block_share_points(const block_graph *b, index_set indices);
bool block_equal(const block_graph *a, const block_graph *b);
/* One flag a node, in the arena `a`: whether a store needs it. */
bool *block_live(const block_graph *b, arena *a);

static inline const expr *block_expr(const block_graph *b, expr_id id) {
    return &b->exprs.at[id];
}

static inline bool expr_uses(const block_graph *b, expr_id id, int index) {
    return (b->exprs.at[id].free & index_bit(index)) != 0;
}

#endif
