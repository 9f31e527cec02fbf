/* Splits a kernel's longest reducers over blocks, as split-K and FlashDecoding do. */
#include "base/util.h"
#include "ir/expr.h"
#include "ir/rewrite.h"
#include "passes/fuse/launch_kernels.h"

/* A share is a multiple of an atom's step, or if shares are short, of a vector. */
enum { LONG_TILE = 64, SHORT_TILE = 8, LEAST_SHARE = 16 };

/* One flag a node: it is a reducer that no other holds, on some path from a store. */
static bool *find_outermost(const block_graph *b, arena *a) {
    bool *found = ARENA_NEW(a, bool, b->exprs.count);
    for (int i = 0; i < b->stores.count; i++) {
        found[b->stores.at[i].value] = true;
    }
    for (expr_id id = b->exprs.count - 1; id > 0; id--) {
        const expr *e = block_expr(b, id);
        if (found[id] && op_table[e->op].kind != CLASS_REDUCER) {
            found[id] = false;
            found[e->args[0]] = found[e->args[1]] = found[e->args[2]] = true;
        }
    }
    return found;
}

static int longest_index(const block_graph *b, const bool *outermost) {
    int longest = NO_INDEX;
    for (expr_id id = 1; id < b->exprs.count; id++) {
        int index = block_expr(b, id)->index;
        if (outermost[id] && (longest == NO_INDEX || b->extents[index] > b->extents[longest])) {
            longest = index;
        }
    }
    return longest;
}

int split_limit(const block_graph *b) {
    arena scratch = {0};
    const bool *outermost = find_outermost(b, &scratch);
    int index = longest_index(b, outermost);
    bool can = index != NO_INDEX && b->index_count + 3 <= MAX_INDICES;
    for (expr_id id = 1; id < b->exprs.count && can; id++) {
        const expr *e = block_expr(b, id);
        can = !outermost[id] || e->index != index ||
              (__builtin_popcountll(e->free) < MAX_RANK && e->range.high <= EDGE_INTEGER_LIMIT);
    }
    arena_free(&scratch);
    return can ? (int)MAX(1, b->extents[index] / LEAST_SHARE) : 1;
}

typedef struct {
    kernel_builder *d; /* Has the nodes of both kernels. */
    cut cut;
    int merging; /* The index over the parts. */
} splitter;

/* Stores a partial result, and returns its load in the merge. */
static expr_id hand_over(const splitter *s, expr_id value, const char *name) {
    kernel_builder *d = s->d;
    block_graph *b = d->block;
    domain all = {{expr_index(b, s->cut.part_index)}, block_expr(b, value)->free};
    shape extents = SHAPE(s->cut.parts);
    FOR_EACH_INDEX(index, all.indices) {
        all.at[extents.rank] = expr_index(b, index);
        extents.dims[extents.rank++] = b->extents[index];
    }
    fuser *f = d->fuser;
    dtype type = block_expr(b, value)->integer ? DTYPE_I32 : DTYPE_F32;
    name = arena_printf(f->arena, "%s.%s", graph_node(f->graph, d->root)->name, name);
    int tensor = fuser_add_tensor(f, name, layout_row_major(ROLE_EDGE, type, extents), 0);
    kernel_store(d, tensor, &all, value, 0);
    all.at[0] = expr_index(b, s->merging);
    return kernel_load(d, tensor, all.at);
}

/* Returns the node that merges the reducer's parts. */
static expr_id split_reducer(const splitter *s, expr_id id) {
    block_graph *b = s->d->block;
    int index = s->cut.index;
    expr_id part = expr_rebind(b, id, index);
    const expr e = *block_expr(b, part);
    expr_id term = e.args[ARG_TERM];
    expr_id limit = e.args[ARG_LIMIT];
    expr_id terms = 0;
    if (e.op == OP_ARGMAX) {
        terms = hand_over(s, expr_reduce(b, OP_MAX, index, term, 0, limit), "tops");
    } else if (e.op == OP_SOFTMAX) {
        expr_id shift = s->d->has_huge_scores ? expr_split_shift(b, index, term, limit) : 0;
        expr_id shifts = shift ? hand_over(s, shift, "shifts") : 0;
        term = shift ? expr_apply(b, OP_SUB, term, shift, 0) : term;
        terms = hand_over(s, expr_reduce(b, OP_LOGSUMEXP, index, term, 0, limit), "totals");
        terms = shift ? expr_merge_shifted(b, s->merging, shifts, terms) : terms;
    }
    expr_id parts = hand_over(s, part, "parts");
    if (e.integer) {
        parts = expr_clamp(b, parts, e.range.high + 1);
    }
    return expr_reduce(b, e.op, s->merging, terms ? terms : parts, terms ? parts : 0, 0);
}

/* The kernel that has these stores, with only the tensors that it uses. */
static kernel_builder extract(const kernel_builder *both, rewriter *r, int first, int end) {
    kernel_builder d = {both->fuser, r->to, .root = both->root};
    for (int i = first; i < end; i++) {
        rewrite_store(r, &r->from->stores.at[i], r->from->stores.at[i].domain);
    }
    for (int p = 0; p < r->to->params.count; p++) {
        int old = 0;
        while (r->params[old] != p) {
            old++;
        }
        LIST_PUSH(r->to->arena, d.args, both->args.at[old]);
    }
    return d;
}

/* Where a length is known only at run time, tiles are dealt in turn, so that any length spreads. */
static bool has_varying_length(const block_graph *b) {
    bool varies = false;
    for (int p = 0; p < b->params.count; p++) {
        varies |= b->params.at[p].role == ROLE_STEP || b->params.at[p].role == ROLE_SCALAR;
    }
    for (int id = 1; id < b->exprs.count; id++) {
        varies &= b->exprs.at[id].op != OP_ARGMAX;
    }
    return varies;
}

void split_kernel(const kernel_builder *whole, int parts, kernel_builder halves[2]) {
    arena *a = whole->fuser->arena;
    const block_graph *old = whole->block;
    const bool *outermost = find_outermost(old, a);
    int index = longest_index(old, outermost);
    int64_t extent = old->extents[index];
    kernel_builder both = *whole;
    block_graph *b = both.block = block_copy(old, a);
    both.args.capacity = both.args.count;
    splitter s = {&both, {.index = block_add_index(b, extent), .parts = parts}, 0};
    s.cut.part_index = block_add_index(b, parts);
    s.cut.tile = extent >= (int64_t)parts * LONG_TILE ? LONG_TILE : SHORT_TILE;
    s.cut.cyclic = has_varying_length(old);
    s.merging = block_add_index(b, parts);
    expr_id *merged = ARENA_NEW(a, expr_id, old->exprs.count);
    for (expr_id id = 1; id < old->exprs.count; id++) {
        if (outermost[id] && block_expr(old, id)->index == index) {
            merged[id] = split_reducer(&s, id);
        }
    }
    rewriter partial = rewriter_new(b, a);
    partial.to->cuts[partial.to->cut_count++] = s.cut;
    halves[0] = extract(&both, &partial, old->stores.count, b->stores.count);
    rewriter merge = rewriter_new(b, a);
    for (expr_id id = 1; id < old->exprs.count; id++) {
        merge.nodes[id] = merged[id] ? rewrite(&merge, merged[id]) : merge.nodes[id];
    }
    halves[1] = extract(&both, &merge, 0, old->stores.count);
}
