/* Applies the table's rules, each to the whole graph, until none finds anything. */
#include "passes/canonical/canonical.h"

#include <stdlib.h>

#include "base/util.h"
#include "passes/canonical/rewriter.h"

/* Far more than any graph that we know takes. */
enum { MOST_SWEEPS = 256 };

/* Stands for any elementwise operator. */
#define ELEMENTWISE OP_COUNT

typedef struct {
    op_kind op; /* Of the nodes that it looks at. */
    /* It goes by sizes, and so leaves a step alone: a request's sums must not depend on the rows.
     */
    bool by_size;
    node_id (*apply)(rewriter *r, node_id id);
} rule;

/* A rule runs only once those above it find nothing, so it may rely on their forms. */
// clang-format off
static const rule rules[] = {
    {OP_RESHAPE,   false, join_reshapes},
    {OP_TRANSPOSE, false, join_transposes},
    {OP_SLICE,     false, join_slices},
    {OP_REPEAT,    false, drop_single_repeat},
    {OP_CAST,      false, drop_idle_cast},
    {OP_SUM,       true,  spell_product},
    {ELEMENTWISE,  false, divide_early},
    {OP_MATMUL,    false, turn_attention},
    {OP_MATMUL,    false, distribute_values},
    {OP_MATMUL,    false, spell_attention},
    {OP_TRANSPOSE, false, transpose_operands},
    {OP_RESHAPE,   false, reshape_operands},
    {OP_MATMUL,    true,  move_factor},
    {OP_MATMUL,    true,  merge_rows},
    {OP_MATMUL,    true,  put_matrix_right},
    {ELEMENTWISE,  true,  transpose_last},
    {OP_SUM,       true,  join_reducers},
    {OP_MAX,       true,  join_reducers},
    {OP_SUM,       true,  merge_reduced_axes},
    {OP_MAX,       true,  merge_reduced_axes},
};
// clang-format on

/* This one undoes some hash-consing, so it comes once, at the end. */
static const rule last_rule = {OP_MATMUL, false, separate_softmax};

/* Returns whether the rule replaced any node. */
static bool sweep(rewriter *r, const rule *own) {
    graph *g = r->graph;
    bool found = false;
    for (node_id id = 1; id < r->count && !(own->by_size && r->is_step); id++) {
        bool fits =
            own->op == ELEMENTWISE ? is_of_class(r, id, CLASS_ELEMENTWISE) : is_op(r, id, own->op);
        if (!fits || r->replacements[id]) {
            continue;
        }
        g->scope = node_at(r, id)->name;
        g->owner = node_at(r, id)->owner;
        node_id replacement = own->apply(r, id);
        /* Building fails where a rank or an extent would pass its limit, and a shape shrinks where
         * only a mask's repeats gave it an axis. */
        if (replacement && g->status == FATA_OK &&
            shape_equal(shape_at(r, replacement), shape_at(r, id)) &&
            (own == &last_rule || !rewriter_repeats(r, replacement, id))) {
            r->replacements[id] = replacement;
            found = true;
        }
        g->status = FATA_OK;
    }
    return found;
}

/* Precision is inferred over the whole graph, so a rule cannot see all that it changes. Each value
 * must keep its precision, and a cast must round only if it did. */
static bool keeps_precision(const rewriter *old, const rewriter *next, const node_id *moved_to) {
    bool keeps = true;
    for (node_id id = 1; id < old->graph->nodes.count; id++) {
        node_id original = rewriter_original(old, id);
        const node_precision *before = &old->precisions[original];
        const node_precision *now = &next->precisions[moved_to[id]];
        bool replaced = id < old->count && old->replacements[id];
        keeps &= !moved_to[id] || ((!original || now->type == before->type) &&
                                   (replaced || now->rounds == before->rounds));
    }
    return keeps;
}

static rewriter *rewriter_new(const rewriter *from, merging mode, node_id *moved_to) {
    rewriter *r = xcalloc(1, sizeof *r);
    rewriter_begin(r, rewriter_rebuild(from, mode, &r->arena, moved_to));
    find_scoring(r);
    return r;
}

/* Goes on to the graph with the replacements made, unless that changes a precision. */
static bool advance(rewriter **current, merging mode) {
    rewriter *old = *current;
    node_id *moved_to = ARENA_NEW(&old->arena, node_id, old->graph->nodes.count);
    rewriter *next = rewriter_new(old, mode, moved_to);
    bool keeps = keeps_precision(old, next, moved_to);
    memset(old->replacements, 0, sizeof *old->replacements * (size_t)old->count);
    rewriter *dropped = keeps ? old : next;
    *current = keeps ? next : old;
    arena_free(&dropped->arena);
    free(dropped);
    return keeps;
}

static graph *copy_live(const graph *g, arena *a) {
    rewriter r = {0};
    graph same = *g;
    rewriter_begin(&r, &same);
    graph *copy = rewriter_rebuild(&r, KEEP_APART, a, ARENA_NEW(&r.arena, node_id, r.count));
    arena_free(&r.arena);
    return copy;
}

graph *canonical_form(const graph *g, arena *a) {
    /* Dead nodes go first, since they have no say in any precision. */
    rewriter *r = xcalloc(1, sizeof *r);
    rewriter_begin(r, copy_live(g, &r->arena));
    find_scoring(r);
    advance(&r, MERGE_EQUAL);
    for (int i = 0, sweeps = 0; i < COUNT_OF(rules) && sweeps < MOST_SWEEPS;) {
        bool changed = sweep(r, &rules[i]) && advance(&r, MERGE_EQUAL);
        sweeps += changed;
        i = changed ? 0 : i + 1;
    }
    if (sweep(r, &last_rule)) {
        advance(&r, KEEP_APART);
    }
    graph *result = copy_live(r->graph, a);
    arena_free(&r->arena);
    free(r);
    return result;
}
