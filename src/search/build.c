#include "search/build.h"

#include "base/util.h"
#include "ir/expr.h"

enum { MOST_EDGE_ELEMENTS = 1 << 26, PART_AXIS = MAX_INDICES };

/* What each of the piece's indices stands for in a kernel. The last entry is the split's number. */
typedef struct {
    expr_id at[MAX_INDICES + 1];
} binding;

/* A tensor that holds a step of the formula, and the piece's index along each of its axes. */
typedef struct {
    int tensor;
    int rank;
    int axes[MAX_RANK]; /* NO_INDEX where the extent is 1. */
} holder;

typedef struct {
    fuser *fuser;
    const piece *piece;
    const formula_facts *facts;
    const piece_recipe *recipe;
    holder results[MAX_PIECE_KERNELS];
    holder totals[MAX_PIECE_KERNELS]; /* Of a split softmax. */
    holder shifts[MAX_PIECE_KERNELS]; /* Of one under a finite mask. */
    /* The kernel being built. It reads what earlier kernels stored, and does not recompute it. */
    int current;
    built_kernel *kernel;
    int reducing[MAX_INDICES + 1]; /* The current kernel's index for each that is bound, plus 1. */
} builder;

static block_graph *block_of(const builder *b) {
    return b->kernel->builder.block;
}

static int64_t extent_of(const builder *b, int index) {
    return b->piece->source.block->extents[index];
}

static int bind_reducing(builder *b, int index, int64_t extent, binding *inner) {
    if (!b->reducing[index]) {
        b->reducing[index] = 1 + block_add_index(block_of(b), extent);
    }
    inner->at[index] = expr_index(block_of(b), b->reducing[index] - 1);
    return b->reducing[index] - 1;
}

static expr_id copy_leaf(builder *b, expr_id id, const binding *to) {
    const kernel_builder *source = &b->piece->source;
    const expr *e = block_expr(source->block, id);
    block_graph *block = block_of(b);
    expr_id args[MAX_RANK] = {0};
    if (!id || e->op == OP_INDEX) {
        return id ? to->at[e->index] : 0;
    }
    if (e->op == OP_CONSTANT) {
        return e->integer ? expr_integer(block, e->number) : expr_real(block, e->real);
    }
    if (op_table[e->op].kind == CLASS_REDUCER) {
        binding inner = *to;
        int index = bind_reducing(b, e->index, extent_of(b, e->index), &inner);
        return expr_reduce(block, e->op, index, copy_leaf(b, e->args[ARG_TERM], &inner), 0, 0);
    }
    for (int i = 0; i < (e->op == OP_LOAD ? MAX_RANK : ARG_COUNT); i++) {
        args[i] = copy_leaf(b, e->op == OP_LOAD ? e->subscripts[i] : e->args[i], to);
    }
    if (e->op == OP_LOAD) {
        return kernel_load(&b->kernel->builder, source->args.at[e->param], args);
    }
    return e->op == OP_CAST ? expr_cast(block, args[0], e->integer)
                            : expr_apply(block, e->op, args[0], args[1], args[2]);
}

static domain place_in(const builder *b, const holder *h, const binding *to) {
    domain place = {0};
    for (int i = 0; i < h->rank; i++) {
        place.at[i] = h->axes[i] == NO_INDEX ? expr_integer(block_of(b), 0) : to->at[h->axes[i]];
        place.indices |= block_expr(block_of(b), place.at[i])->free;
    }
    return place;
}

static expr_id read_from(builder *b, const holder *h, const binding *to) {
    return kernel_load(&b->kernel->builder, h->tensor, place_in(b, h, to).at);
}

/* The same reducer as the split ran, now over its partial results. */
static expr_id merge(builder *b, int split, const formula_step *s, binding inner) {
    int index = bind_reducing(b, PART_AXIS, b->recipe->kernels[split].parts, &inner);
    bool weighs = s->op == OP_SOFTMAX;
    expr_id term = read_from(b, weighs ? &b->totals[split] : &b->results[split], &inner);
    expr_id value = weighs ? read_from(b, &b->results[split], &inner) : 0;
    if (weighs && b->piece->has_finite_mask) {
        term =
            expr_merge_shifted(block_of(b), index, read_from(b, &b->shifts[split], &inner), term);
    }
    return expr_reduce(block_of(b), s->op, index, term, value, 0);
}

static expr_id build_step(builder *b, int id, const binding *to) {
    const formula_step *s = &b->facts->formula->at[id];
    if (!id) {
        return 0;
    }
    for (int k = b->current - 1; k >= 0; k--) {
        if (b->recipe->kernels[k].step == id) {
            return b->recipe->kernels[k].parts ? merge(b, k, s, *to)
                                               : read_from(b, &b->results[k], to);
        }
    }
    if (s->op == OP_LOAD) {
        return copy_leaf(b, b->piece->leaves.at[s->index], to);
    }
    binding inner = *to;
    int index = step_reduces(s) ? bind_reducing(b, s->index, extent_of(b, s->index), &inner) : 0;
    expr_id args[ARG_COUNT];
    for (int i = 0; i < ARG_COUNT; i++) {
        args[i] = build_step(b, s->args[i], &inner);
    }
    return step_reduces(s) ? expr_reduce(block_of(b), s->op, index, args[0], args[1], 0)
                           : expr_apply(block_of(b), s->op, args[0], args[1], args[2]);
}

static expr_id add_axis(builder *b, int index, int64_t extent) {
    b->kernel->cuttable |= index_bit(index);
    b->kernel->index_of[index] = block_add_index(block_of(b), extent);
    return expr_index(block_of(b), b->kernel->index_of[index]);
}

static binding bind_domain(builder *b, index_set indices) {
    binding to = {0};
    FOR_EACH_INDEX(index, indices) {
        to.at[index] = add_axis(b, index, extent_of(b, index));
    }
    return to;
}

/* A new edge over `outer`, then the parts if there are any, then `inner`. */
static bool hold(builder *b, const char *suffix, bool is_logarithm, index_set outer, int parts,
                 index_set inner, holder *out) {
    if (__builtin_popcountll(outer | inner) + (parts > 0) > MAX_RANK) {
        return false;
    }
    *out = (holder){0};
    FOR_EACH_INDEX(index, outer) {
        out->axes[out->rank++] = index;
    }
    if (parts) {
        out->axes[out->rank++] = PART_AXIS;
    }
    FOR_EACH_INDEX(index, inner) {
        out->axes[out->rank++] = index;
    }
    shape extents = {.rank = out->rank};
    double elements = 1;
    for (int i = 0; i < out->rank; i++) {
        extents.dims[i] = out->axes[i] == PART_AXIS ? parts : extent_of(b, out->axes[i]);
        elements *= (double)extents.dims[i];
    }
    fuser *f = b->fuser;
    const char *name = graph_node(f->graph, b->piece->root)->name;
    out->tensor = (is_logarithm ? fuser_add_totals : fuser_add_partial)(
        f, arena_printf(f->arena, "%s.%s%d", name, suffix, b->current), b->piece->root, extents);
    return elements <= MOST_EDGE_ELEMENTS;
}

static void store_in(builder *b, const holder *h, const binding *to, expr_id value) {
    domain place = place_in(b, h, to);
    place.indices &= ~index_bit(b->kernel->split.parts ? b->kernel->split.part_index : NO_INDEX);
    kernel_store(&b->kernel->builder, h->tensor, &place, value, 0);
}

/* Stores a step of the formula. One that equals a node of the graph keeps that node's edge, where
 * the verifier can check it.
 */
static bool build_whole(builder *b, int id) {
    const inlined_node *known = b->facts->inlined[id];
    holder *h = &b->results[b->current];
    if (known) {
        *h = (holder){b->fuser->choices[known->node].tensor,
                      (int)graph_node(b->fuser->graph, known->node)->shape.rank,
                      {0}};
        for (int i = 0; i < h->rank; i++) {
            h->axes[i] = index_last(block_expr(b->piece->source.block, known->at[i])->free);
        }
    } else if (!hold(b, "value", b->facts->formula->at[id].op == OP_LOGSUMEXP, b->facts->free[id],
                     0, 0, h)) {
        return false;
    }
    binding to = bind_domain(b, b->facts->free[id]);
    store_in(b, h, &to, build_step(b, id, &to));
    return true;
}

/* Binds the index of a split reducer, and the split's number. Returns the index that the kernel
 * reduces over. */
static int bind_split(builder *b, int index, const kernel_recipe *r, binding *to) {
    block_graph *block = block_of(b);
    int part = block_add_index(block, r->parts);
    int64_t length = extent_of(b, index) / (r->tile ? 1 : r->parts);
    int reduced = block_add_index(block, length);
    to->at[PART_AXIS] = expr_index(block, part);
    to->at[index] = expr_index(block, reduced);
    if (r->tile) {
        b->kernel->split = (cut){reduced, part, r->parts, r->tile, true};
    } else {
        b->kernel->split = (cut){part, NO_INDEX, r->parts, 1, false};
        expr_id begin = expr_with(block, OP_MUL, to->at[PART_AXIS], length);
        to->at[index] = expr_apply(block, OP_ADD, begin, to->at[index], 0);
    }
    return reduced;
}

static bool build_split(builder *b, const kernel_recipe *r) {
    const formula_step *s = &b->facts->formula->at[r->step];
    if (!step_reduces(s) || r->parts < 1 || r->tile < 0 ||
        (!r->tile && extent_of(b, s->index) % r->parts != 0)) {
        return false;
    }
    bool weighs = s->op == OP_SOFTMAX;
    index_set all = b->facts->free[r->step];
    index_set inner =
        weighs ? all & ~b->facts->free[s->args[ARG_TERM]] : index_bit(index_last(all));
    holder *results = &b->results[b->current];
    holder *totals = &b->totals[b->current];
    holder *shifts = weighs && b->piece->has_finite_mask ? &b->shifts[b->current] : NULL;
    if ((shifts && !hold(b, "shifts", true, all & ~inner, r->parts, 0, shifts)) ||
        (weighs && !hold(b, "totals", true, all & ~inner, r->parts, 0, totals)) ||
        !hold(b, weighs ? "means" : "parts", s->op == OP_LOGSUMEXP, all & ~inner, r->parts, inner,
              results)) {
        return false;
    }
    binding to = bind_domain(b, all);
    int index = bind_split(b, s->index, r, &to);
    expr_id term = build_step(b, s->args[ARG_TERM], &to);
    expr_id value = build_step(b, s->args[ARG_VALUE], &to);
    if (weighs) {
        b->kernel->cuttable &= ~inner;
        expr_id shifted = term;
        if (shifts) {
            expr_id shift = expr_split_shift(block_of(b), index, term, 0);
            store_in(b, shifts, &to, shift);
            shifted = expr_apply(block_of(b), OP_SUB, term, shift, 0);
        }
        store_in(b, totals, &to, expr_reduce(block_of(b), OP_LOGSUMEXP, index, shifted, 0, 0));
    }
    store_in(b, results, &to, expr_reduce(block_of(b), s->op, index, term, value, 0));
    return true;
}

/* A store needs one index for each axis, so an axis of groups is turned back into index
 * arithmetic. */
static void build_result(builder *b, int id) {
    const kernel_builder *source = &b->piece->source;
    const shape *extents = &graph_node(b->fuser->graph, b->piece->root)->shape;
    block_graph *block = block_of(b);
    binding to = {0};
    domain all = {0};
    for (int i = 0; i < extents->rank; i++) {
        int low = 2 * i + 1;
        all.at[i] =
            extents->dims[i] > 1 ? add_axis(b, low, extents->dims[i]) : expr_integer(block, 0);
        all.indices |= block_expr(block, all.at[i])->free;
        to.at[low - 1] = expr_with(block, OP_QUOTIENT, all.at[i], extent_of(b, low));
        to.at[low] = expr_with(block, OP_REMAINDER, all.at[i], extent_of(b, low));
    }
    expr_id value = build_step(b, id, &to);
    for (int i = 0; i < source->block->stores.count; i++) {
        int tensor = source->args.at[source->block->stores.at[i].param];
        kernel_store(&b->kernel->builder, tensor, &all, value, 0);
    }
}

/* Whether the recipe's kernels are in a valid order: by step, with at most one split, which comes
 * just before the kernel that merges it. */
static bool in_order(const piece_recipe *r, int steps) {
    int splits = 0;
    for (int k = 0; k < r->kernel_count; k++) {
        const kernel_recipe *own = &r->kernels[k];
        int least = k == 0 ? 1 : own[-1].step + !own[-1].parts;
        splits += own->parts != 0;
        if (own->step < least || own->step >= steps || splits > 1) {
            return false;
        }
    }
    return r->kernels[r->kernel_count - 1].step == steps - 1 &&
           !r->kernels[r->kernel_count - 1].parts;
}

bool build_kernels(fuser *f, const piece *p, const formula_facts *facts, const piece_recipe *r,
                   built_kernel *out) {
    if (r->kernel_count < 1 || r->kernel_count > MAX_PIECE_KERNELS ||
        !in_order(r, facts->formula->count)) {
        return false;
    }
    builder b = {.fuser = f, .piece = p, .facts = facts, .recipe = r};
    for (; b.current < r->kernel_count; b.current++) {
        const kernel_recipe *own = &r->kernels[b.current];
        b.kernel = &out[b.current];
        *b.kernel = (built_kernel){.builder = {.fuser = f, .block = block_new(f->arena)}};
        memset(b.reducing, 0, sizeof b.reducing);
        if (b.current == r->kernel_count - 1) {
            build_result(&b, own->step);
        } else if (!(own->parts ? build_split(&b, own) : build_whole(&b, own->step))) {
            return false;
        }
        if (block_of(&b)->out_of_indices) {
            return false;
        }
    }
    return true;
}

bool build_grid(built_kernel *k, const kernel_recipe *r) {
    block_graph *b = k->builder.block;
    index_set left = k->cuttable;
    int64_t blocks = MAX(k->split.parts, 1);
    b->cut_count = 0;
    for (const grid_axis *axis = r->axes; axis < r->axes + r->axis_count; axis++) {
        blocks *= axis->parts;
        if (axis->index < 0 || axis->index >= MAX_INDICES || !(left & index_bit(axis->index)) ||
            blocks < 1 || blocks > INT16_MAX) {
            return false;
        }
        left &= ~index_bit(axis->index);
        b->cuts[b->cut_count++] =
            (cut){k->index_of[axis->index], NO_INDEX, axis->parts, axis->tile, false};
    }
    if (k->split.parts) {
        b->cuts[b->cut_count++] = k->split;
    }
    return true;
}
