#include "tile/normalize.h"

#include "base/util.h"
#include "ir/expr.h"
#include "ir/mugraph.h"
#include "ir/rewrite.h"
#include "ir/runs.h"

index_set block_domain(const block_graph *b) {
    index_set domain = 0;
    for (int i = 0; i < b->stores.count; i++) {
        domain |= b->stores.at[i].domain;
    }
    return domain;
}

bool block_reads_own_stores(const block_graph *b) {
    bool reads = false;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        reads |= e->op == OP_LOAD && block_stores_to(b, e->param);
    }
    return reads;
}

index_set block_reduced(const block_graph *b) {
    index_set reduced = 0;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        reduced |= op_table[e->op].kind == CLASS_REDUCER ? index_bit(e->index) : 0;
    }
    return reduced;
}

/* Stores that ran over `before` now run over `after`. */
static block_graph *finish(rewriter *r, index_set before, index_set after) {
    for (const store *s = r->from->stores.at; s < r->from->stores.at + r->from->stores.count; s++) {
        rewrite_store(r, s, s->domain & before ? (s->domain & ~before) | after : s->domain);
    }
    return r->to;
}

/* Simplifying leaves dead nodes behind. */
static block_graph *compact(const block_graph *b, arena *a) {
    rewriter r = rewriter_keeping_params(b, a);
    return finish(&r, 0, 0);
}

/* The indices that may be replaced: those of the stores that nothing else gives a meaning. */
static index_set plain_indices(const block_graph *b, const tile_machine *machine) {
    index_set plain = block_domain(b) & ~block_reduced(b);
    for (int i = 0; i < b->cut_count; i++) {
        plain &= ~index_bit(b->cuts[i].index);
    }
    return plain & ~tile_dynamic_indices(machine);
}

/* A launch deals the tiles itself, so only cuts that give partial results mean anything. */
static void drop_cuts(block_graph *b) {
    int kept = 0;
    for (int i = 0; i < b->cut_count; i++) {
        if (b->cuts[i].part_index != NO_INDEX || !(block_domain(b) & index_bit(b->cuts[i].index))) {
            b->cuts[kept++] = b->cuts[i];
        }
    }
    b->cut_count = kept;
}

/* Whether the node is a real that is known now. */
static bool fold(const block_graph *b, expr_id id, double *value) {
    const expr *e = block_expr(b, id);
    if (!id || e->op == OP_CONSTANT) {
        *value = e->integer ? (double)e->number : e->real;
        return true;
    }
    double args[ARG_COUNT];
    for (int i = 0; i < ARG_COUNT; i++) {
        const expr *arg = block_expr(b, e->args[i]);
        if (e->args[i] && arg->op != OP_CONSTANT) {
            return false;
        }
        fold(b, e->args[i], &args[i]);
    }
    bool folds = !e->integer && (e->op == OP_CAST || op_table[e->op].formula);
    if (folds) {
        *value = (float)(e->op == OP_CAST ? args[0]
                                          : op_apply_real(e->op, (float)args[0], (float)args[1],
                                                          (float)args[2]));
    }
    return folds;
}

/* A square or a cube is multiplied out, as PyTorch does. */
static expr_id small_power(block_graph *b, expr_id base, expr_id exponent) {
    const expr e = *block_expr(b, exponent);
    if (e.op != OP_CONSTANT || (e.real != 2 && e.real != 3)) {
        return expr_apply(b, OP_POW, base, exponent, 0);
    }
    expr_id square = expr_apply(b, OP_MUL, base, base, 0);
    return e.real == 2 ? square : expr_apply(b, OP_MUL, square, base, 0);
}

static block_graph *fold_constants(const block_graph *b, arena *a) {
    rewriter r = rewriter_keeping_params(b, a);
    const bool *live = block_live(b, a);
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        double value;
        if (live[id] && !e->integer && !e->free && fold(r.to, rewrite(&r, id), &value) &&
            value == value) {
            r.nodes[id] = expr_real(r.to, value);
        } else if (live[id] && e->op == OP_POW) {
            r.nodes[id] = small_power(r.to, rewrite(&r, e->args[0]), rewrite(&r, e->args[1]));
        }
    }
    return compact(finish(&r, 0, 0), a);
}

/* NULL if no index is divided by a factor of its extent. */
static block_graph *split_one(const block_graph *b, const tile_machine *machine, arena *a) {
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        const expr *whole = block_expr(b, e->args[0]);
        const expr *by = block_expr(b, e->args[1]);
        if ((e->op != OP_QUOTIENT && e->op != OP_REMAINDER) || whole->op != OP_INDEX ||
            by->op != OP_CONSTANT || by->number < 2 || b->extents[whole->index] % by->number ||
            !(whole->free & plain_indices(b, machine)) || b->index_count == MAX_INDICES) {
            continue;
        }
        rewriter r = rewriter_keeping_params(b, a);
        int inner = block_add_index(r.to, by->number);
        r.to->extents[whole->index] /= by->number;
        expr_id first = expr_with(r.to, OP_MUL, expr_index(r.to, whole->index), by->number);
        rewriter_replace_index(&r, whole->index,
                               expr_apply(r.to, OP_ADD, first, expr_index(r.to, inner), 0));
        return compact(finish(&r, whole->free, whole->free | index_bit(inner)), a);
    }
    return NULL;
}

bool tile_can_merge(const block_graph *b, const tile_machine *machine, int outer, int inner) {
    index_set both = index_bit(outer) | index_bit(inner);
    bool together = outer != inner && (plain_indices(b, machine) & both) == both &&
                    b->extents[outer] <= INT32_MAX / 2 / b->extents[inner];
    for (int i = 0; i < b->stores.count; i++) {
        index_set own = b->stores.at[i].domain & both;
        together &= own == both || !own;
    }
    return together;
}

block_graph *tile_merge(const block_graph *b, int outer, int inner, arena *a) {
    rewriter r = rewriter_keeping_params(b, a);
    r.to->extents[inner] *= b->extents[outer];
    r.to->extents[outer] = 1;
    expr_id both = expr_index(r.to, inner);
    rewriter_replace_index(&r, outer, expr_with(r.to, OP_QUOTIENT, both, b->extents[inner]));
    rewriter_replace_index(&r, inner, expr_with(r.to, OP_REMAINDER, both, b->extents[inner]));
    return compact(finish(&r, index_bit(outer), index_bit(inner)), a);
}

/* Whether the two indices occur only as outer x extent + inner, where the node is an offset. */
static bool lie_together(const block_graph *b, expr_id x, int outer, int inner) {
    int64_t strides[2];
    return expr_stride(b, x, outer, &strides[0]) && expr_stride(b, x, inner, &strides[1]) &&
           strides[0] == strides[1] * b->extents[inner];
}

static bool merges_freely(const block_graph *b, int outer, int inner) {
    bool free = true;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count && free; e++) {
        bool in_offset = e->integer && (e->op == OP_ADD || e->op == OP_MUL);
        for (int i = 0; i < ARG_COUNT && !in_offset; i++) {
            const expr *arg = block_expr(b, e->args[i]);
            free &=
                !arg->integer || arg->op == OP_LOAD || lie_together(b, e->args[i], outer, inner);
        }
    }
    for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
        free &= lie_together(b, s->offset, outer, inner) &&
                (!block_expr(b, s->value)->integer || lie_together(b, s->value, outer, inner));
    }
    return free;
}

/* Rows that are no whole vectors are still worth joining, if all large tensors lie alike. The
 * small ones are then read by elements. */
static bool merges_for_vectors(const block_graph *b, int outer, int inner) {
    index_set both = index_bit(outer) | index_bit(inner);
    bool gains = !block_reduced(b) && b->extents[inner] % (VECTOR_BYTES / 2) != 0;
    for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
        gains &= expr_fast_index(b, s->offset) == inner && lie_together(b, s->offset, outer, inner);
    }
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count && gains; e++) {
        gains = e->op != OP_LOAD || (e->free & both) != both ||
                lie_together(b, e->args[0], outer, inner);
    }
    return gains;
}

static block_graph *merge_one(const block_graph *b, const tile_machine *machine, arena *a) {
    index_set plain = plain_indices(b, machine);
    FOR_EACH_INDEX(outer, plain) {
        FOR_EACH_INDEX(inner, plain) {
            if (tile_can_merge(b, machine, outer, inner) &&
                (merges_freely(b, outer, inner) ||
                 (!machine->cached && merges_for_vectors(b, outer, inner)))) {
                return tile_merge(b, outer, inner, a);
            }
        }
    }
    return NULL;
}

/* Whether the reducers over `from` can bind `to` instead, and capture nothing. */
static bool can_unify(const block_graph *b, int from, int to) {
    index_set both = index_bit(from) | index_bit(to);
    bool can = from != to && b->extents[from] == b->extents[to] && !block_cut(b, from) &&
               !block_cut(b, to);
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count && can; e++) {
        bool binds = op_table[e->op].kind == CLASS_REDUCER;
        can = ((e->free | (binds ? index_bit(e->index) : 0)) & both) != both &&
              !(binds && e->args[ARG_LIMIT] && index_bit(e->index) & both);
    }
    return can;
}

static int count_loads(const block_graph *b) {
    int count = 0;
    for (int id = 1; id < b->exprs.count; id++) {
        count += b->exprs.at[id].op == OP_LOAD;
    }
    return count;
}

static block_graph *unify_one(const block_graph *b, const tile_machine *machine, arena *a) {
    index_set targets = block_domain(b) | block_reduced(b);
    targets &= ~tile_dynamic_indices(machine);
    index_set sources = block_reduced(b) & ~block_domain(b);
    FOR_EACH_INDEX(from, sources) {
        FOR_EACH_INDEX(to, targets) {
            if (!can_unify(b, from, to)) {
                continue;
            }
            rewriter r = rewriter_keeping_params(b, a);
            r.indices[from] = to;
            block_graph *unified = finish(&r, 0, 0);
            if (count_loads(unified) < count_loads(b)) {
                return compact(unified, a);
            }
        }
    }
    return NULL;
}

block_graph *tile_rebind(const block_graph *b, expr_id reducer, arena *a) {
    block_graph *own = block_copy(b, a);
    int index = block_add_index(own, b->extents[block_expr(b, reducer)->index]);
    expr_id rebound = expr_rebind(own, reducer, index);
    rewriter r = rewriter_keeping_params(own, a);
    r.nodes[reducer] = rewrite(&r, rebound);
    return compact(finish(&r, 0, 0), a);
}

block_graph *tile_normalize(const block_graph *b, const tile_machine *machine, arena *a) {
    block_graph *own = fold_constants(b, a);
    if (!machine->fixed_threads && !block_reads_own_stores(own)) {
        drop_cuts(own);
    }
    block_graph *(*const rules[])(const block_graph *, const tile_machine *,
                                  arena *) = {split_one, merge_one, unify_one};
    /* With one order, what a rule does must not depend on the cuts of a bucket. */
    for (int i = 0; i < COUNT_OF(rules) - machine->one_order && !machine->dealt; i++) {
        for (block_graph *next; (next = rules[i](own, machine, a));) {
            own = next;
        }
    }
    return own;
}
