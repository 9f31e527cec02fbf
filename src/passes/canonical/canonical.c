/* Applies the table's rules, each to the whole graph, until none finds anything. */
#include "passes/canonical/canonical.h"

#include <stdlib.h>

#include "base/util.h"
#include "passes/canonical/rewriter.h"

/* Far more than any graph that we know takes. */
enum { MOST_SWEEPS = 256 };

typedef struct {
    op_kind op; /* Of the nodes that it looks at. */
    node_id (*apply)(rewriter *r, node_id id);
} rule;

/* A rule runs only once those above it find nothing, so it may rely on their forms. */
static const rule rules[] = {
    {OP_RESHAPE, join_reshapes},     {OP_TRANSPOSE, join_transposes}, {OP_SLICE, join_slices},
    {OP_REPEAT, drop_single_repeat}, {OP_CAST, drop_idle_cast},
};

/* This one undoes some hash-consing, so it comes once, at the end. */
static const rule last_rule = {OP_MATMUL, separate_softmax};

static bool sweep(rewriter *r, const rule *own) {
    graph *g = r->graph;
    bool found = false;
    for (node_id id = 1; id < r->count; id++) {
        if (is_op(r, id, own->op) && !r->replacements[id]) {
            g->scope = node_at(r, id)->name;
            g->owner = node_at(r, id)->owner;
            /* Building fails only where a rank or an extent would pass its limit. */
            node_id replacement = own->apply(r, id);
            r->replacements[id] = g->status == FATA_OK ? replacement : 0;
            g->status = FATA_OK;
            found |= r->replacements[id] != 0;
        }
    }
    return found;
}

/* Precision is inferred over the whole graph, so a rule cannot see all that it changes. Each value
 * must keep its precision, and each cast that rounds must be one that did. */
static bool keeps_precision(const rewriter *old, const rewriter *next, const node_id *moved_to) {
    for (node_id id = 1; id < old->graph->nodes.count; id++) {
        if (!moved_to[id]) {
            continue;
        }
        const node_precision *now = &next->precisions[moved_to[id]];
        if (id >= old->count) {
            if (now->rounds) {
                return false;
            }
            continue;
        }
        const node_precision *before = &old->precisions[id];
        if (now->type != before->type ||
            (!old->replacements[id] && now->rounds != before->rounds)) {
            return false;
        }
    }
    return true;
}

/* Goes on to the graph with the replacements made, unless that changes a precision. */
static bool advance(rewriter **current, merging mode) {
    rewriter *old = *current;
    rewriter *next = xcalloc(1, sizeof *next);
    node_id *moved_to = ARENA_NEW(&old->arena, node_id, old->graph->nodes.count);
    rewriter_begin(next, rewriter_rebuild(old, mode, &next->arena, moved_to));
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
