/* Cuts a program into pieces that are searched one at a time. A piece is a stored node, lowered as
 * it was written, together with stored nodes that nothing else reads. What touches state or takes
 * an argmax stays as the default fuser made it. */
#ifndef FATA_SEARCH_PIECE_H
#define FATA_SEARCH_PIECE_H

#include "passes/fuse/fuser.h"
#include "search/formula.h"

enum { MAX_INLINED = 2 };

typedef struct {
    node_id root;
    int kernel; /* The default fuser's kernel, which the piece's kernels replace. */
    /* Axis a of the root has indices 2a and 2a + 1. The first has extent 1, unless a view divides
     * the axis into groups. So equal pieces number their indices alike, whatever their rows. */
    kernel_builder source;
    LIST(expr_id) leaves;
    index_set *leaf_indices;
    formula plain;
    inlined_node inlined[MAX_INLINED];
    int inlined_steps[MAX_INLINED]; /* In `plain`, or 0. */
    int first_equal;                /* The earliest piece of the same structure; perhaps itself. */
    bool has_finite_mask;           /* Its softmax has scores that may be huge; see precision.h. */
} piece;

typedef LIST(piece) piece_list;

/* `f` is the result of fuse_kernels. The pieces live in its arena, in the order of their roots. */
piece_list pieces_find(fuser *f);

/* What is known of a formula for a piece. */
typedef struct {
    const formula *formula;
    index_set *free;              /* By step. */
    const inlined_node **inlined; /* By step: the graph's node that it equals, or NULL. */
} formula_facts;

/* Fails unless the formula is well formed and has the normal form of the piece's own. */
bool piece_accepts(const piece *p, const formula *f, arena *a, formula_facts *out);

#endif
