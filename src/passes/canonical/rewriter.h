/* What the rules of the canonical form share.
 *
 * A rule looks at one node. It builds a replacement at the end of the same graph, from that node's
 * ancestors, and returns it; or it returns 0. The replacement has the node's shape, values and
 * precision. Nodes never change, so a pointer to one stays good while the graph grows. */
#ifndef FATA_PASSES_CANONICAL_REWRITER_H
#define FATA_PASSES_CANONICAL_REWRITER_H

#include "ir/precision.h"

enum {
    /* How far a rule looks through a tree of operators. */
    MOST_DEPTH = 12,
    /* A product of up to this many rows only streams its matrix. */
    FEW_ROWS = 16,
};

/* The arrays are by node, and cover the first `count`: those that no rule has added. */
typedef struct {
    arena arena;
    graph *graph;
    int count;
    const node_precision *precisions;
    int *users; /* An output is one. */
    /* It passes between ranks, or reads what does. No rule replaces it or looks into it. */
    bool *sealed;
    /* It lies on the way from the products that make attention's scores to its weights. */
    bool *scoring;
    node_id *replacements;
    LIST(node_id) originals; /* From `count` on: the node that each is a copy of, or 0. */
    bool is_step;            /* The graph has step fields among its inputs. */
} rewriter;

static inline const node *node_at(const rewriter *r, node_id id) {
    return graph_node(r->graph, id);
}

static inline const shape *shape_at(const rewriter *r, node_id id) {
    return &node_at(r, id)->shape;
}

static inline int64_t elements_at(const rewriter *r, node_id id) {
    return shape_elements(shape_at(r, id));
}

static inline node_id arg_at(const rewriter *r, node_id id, int which) {
    return node_at(r, id)->args[which];
}

/* Whether the node is this operator, and a rule may look into it. */
static inline bool is_op(const rewriter *r, node_id id, op_kind op) {
    return id && node_at(r, id)->op == op && !(id < r->count && r->sealed[id]);
}

static inline bool is_of_class(const rewriter *r, node_id id, op_class kind) {
    op_kind op = node_at(r, id)->op;
    return is_op(r, id, op) && op_table[op].kind == kind;
}

static inline bool is_integer(const rewriter *r, node_id id) {
    return dtype_is_integer(node_at(r, id)->type);
}

/* The extent of an axis that is counted from the last, which is 1. Missing axes have extent 1. */
static inline int64_t extent_back(const shape *s, int64_t back) {
    return back <= s->rank ? s->dims[s->rank - back] : 1;
}

/* A reducer's axis, counted likewise. */
static inline int axis_back(const node *reducer) {
    return (int)reducer->shape.rank - reducer->axis;
}

/* rebuild.c */
typedef enum { MERGE_EQUAL, KEEP_APART } merging;

/* Fills in a zeroed rewriter, but for `scoring`. Rules add their nodes to `g`. */
void rewriter_begin(rewriter *r, graph *g);
/* Adds a copy of a node, with other operands. A reducer also gets the axis `back`. */
node_id rewriter_copy(rewriter *r, node_id id, const node_id args[MAX_OPERANDS], int back);
/* The node itself, or the one that it is a copy of; 0 for any other that a rule has added. */
node_id rewriter_original(const rewriter *r, node_id id);
/* Whether a replacement only spells out the node again. */
bool rewriter_repeats(const rewriter *r, node_id replacement, node_id id);
/* The graph with its replacements made and without dead nodes, in `a`. `moved_to` gets the new
 * number of each node, or 0. */
graph *rewriter_rebuild(const rewriter *r, merging mode, arena *a, node_id *moved_to);

/* views.c */
node_id join_reshapes(rewriter *r, node_id id);
node_id join_transposes(rewriter *r, node_id id);
node_id join_slices(rewriter *r, node_id id);
node_id drop_single_repeat(rewriter *r, node_id id);
node_id drop_idle_cast(rewriter *r, node_id id);
shape order_of(const node *transpose);
/* The order that swaps the last two of so many axes. */
shape swapping_order(int64_t rank);
/* With axes of extent 1 in front. */
shape shape_padded(const shape *s, int64_t rank);
/* These add no node where none is needed, and join a view of a view. */
node_id reshaped(rewriter *r, node_id x, shape s);
node_id transposed(rewriter *r, node_id x, shape order);
node_id swapped(rewriter *r, node_id x);
/* The operand `x` of a node that is transposed, as an operand of the result. It may be broadcast.
 */
node_id operand_transposed(rewriter *r, node_id x, const shape *order);
/* Whether the node is a cast between reals; and whether it is one that changes no value. */
bool is_real_cast(const rewriter *r, node_id id);
bool is_plain_cast(const rewriter *r, node_id id);
/* The node under any such casts. */
node_id uncast(const rewriter *r, node_id id);
/* Whether every element is one number, which it then gives. */
bool is_number(const rewriter *r, node_id id, double *value);
bool is_exactly(const rewriter *r, node_id id, double expected);
/* `x` has the precision of `was`. Casts it, if `like` has another. */
node_id as_precise_as(rewriter *r, node_id x, node_id was, node_id like);

/* attention.c */
node_id spell_attention(rewriter *r, node_id id);
node_id turn_attention(rewriter *r, node_id id);
node_id divide_early(rewriter *r, node_id id);
node_id distribute_values(rewriter *r, node_id id);
node_id separate_softmax(rewriter *r, node_id id);
bool is_attention(const rewriter *r, node_id id);
void find_scoring(rewriter *r);

/* masks.c */
/* Whether the node is 0 or 1 everywhere. */
bool is_boolean(const rewriter *r, node_id id);
node_id masked(rewriter *r, node_id scores, node_id seen);
/* The scores with their masks outermost, and under those a cast to the precision of `like`. Unless
 * `seen` is 0, it is one more mask's condition. */
node_id with_masks_outermost(rewriter *r, node_id scores, node_id seen, node_id like);

/* operands.c */
node_id transpose_operands(rewriter *r, node_id id);
node_id reshape_operands(rewriter *r, node_id id);
node_id put_matrix_right(rewriter *r, node_id id);
node_id transpose_last(rewriter *r, node_id id);
/* As operand_transposed, for a node that is reshaped. */
node_id operand_reshaped(rewriter *r, node_id x, const shape *from, const shape *to);
/* Whether the node is an input, under views and casts that change no value. */
bool is_memory(const rewriter *r, node_id id);

/* factors.c */
node_id spell_product(rewriter *r, node_id id);
node_id move_factor(rewriter *r, node_id id);

/* axes.c */
node_id join_reducers(rewriter *r, node_id id);
node_id merge_reduced_axes(rewriter *r, node_id id);
node_id merge_rows(rewriter *r, node_id id);

#endif
