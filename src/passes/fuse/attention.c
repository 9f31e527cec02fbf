/* Builds the kernel of softmax(scores) x values. As in FlashDecoding, the positions are split over
 * blocks, and a later kernel merges the partial results. */
#include <math.h>

#include "base/util.h"
#include "ir/expr.h"
#include "ir/order.h"
#include "passes/fuse/fuser.h"

/* With more than MOST_SPLITS, the merge costs more than the extra workers gain. A model may still
 * have more, if its longest context would give a split over LONGEST_SPLIT positions. But an
 * empty split writes its results too, so all of a row's may have at most MOST_PARTIALS elements. */
enum { MOST_SPLITS = 32, LONGEST_SPLIT = 256, MOST_PARTIALS = 1 << 19 };

/* Whether a pending append reads state. It would run before this kernel, and so miss what this
 * kernel appends. */
static bool pending_append_reads_state(const kernel_builder *d) {
    const fuser *f = d->fuser;
    bool reads = false;
    for (int p = 0; p < d->args.count; p++) {
        node_id append = f->choices[f->out->tensors.at[d->args.at[p]].node].append;
        for (int i = 1; i < MAX_OPERANDS && append; i++) {
            reads |= f->choices[graph_node(f->graph, append)->args[i]].reads_state;
        }
    }
    return reads;
}

/* Whether the cache's append can be fused into this kernel. Each block must itself append any new
 * row that it reads, so every load must be at position t, in heads that the grid cuts. Fills in the
 * subscripts of those heads. */
static bool reads_own_heads(const kernel_builder *d, int param, int t, index_set outer,
                            domain *heads) {
    const block_graph *b = d->block;
    const fuser *f = d->fuser;
    const node_choice *cache = &f->choices[f->out->tensors.at[d->args.at[param]].node];
    const node *append = graph_node(f->graph, cache->append);
    if (!cache->append || f->target->prefill_rows || pending_append_reads_state(d)) {
        return false;
    }
    *heads = (domain){0};
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        if (e->op != OP_LOAD || e->param != param) {
            continue;
        }
        const expr *position = block_expr(b, e->subscripts[1]);
        if (position->op != OP_INDEX || position->index != t) {
            return false;
        }
        heads->indices = 0;
        for (int i = 2; i < append->shape.rank - 1; i++) {
            const expr *head = block_expr(b, e->subscripts[i]);
            bool whole = head->op == OP_INDEX && head->free & outer & ~heads->indices &&
                         b->extents[head->index] == append->shape.dims[i];
            if ((!whole && append->shape.dims[i] > 1) ||
                (heads->at[i - 1] && heads->at[i - 1] != e->subscripts[i])) {
                return false;
            }
            heads->at[i - 1] = e->subscripts[i];
            heads->indices |= head->free;
        }
    }
    return true;
}

static bool reads_state(const block_graph *b) {
    bool reads = false;
    for (int p = 0; p < b->params.count; p++) {
        reads |= b->params.at[p].role == ROLE_STATE;
    }
    return reads;
}

/* The fewest splits that fill the workers about as well as any number does. It depends on neither
 * rows nor lengths, so a request's sums do not depend on its batch mates. */
static int choose_splits(const block_graph *b, int64_t positions, int tile, int64_t results,
                         const fuse_target *target) {
    int64_t wanted = reads_state(b) ? MIN(positions / LONGEST_SPLIT, MOST_PARTIALS / results) : 0;
    int64_t heads = block_count(b);
    int most = target->most_splits ? target->most_splits
                                   : (int)MAX(MOST_SPLITS, MIN(wanted, target->workers));
    int best = 1;
    double best_time = INFINITY;
    for (int splits = 1; splits <= MIN(ceil_div(positions, tile), most); splits++) {
        int64_t waves = ceil_div(heads * splits, target->workers);
        double time = (double)waves / splits;
        if (time < best_time * (waves > 1 ? 0.85 : 1)) {
            best = splits;
            best_time = time;
        }
    }
    return best;
}

/* The layout of keys or values, if the node loads along their rows, one a position; else NULL. */
static const tensor_layout *cache_read_by(const block_graph *b, expr_id id, int t) {
    const expr *e = block_expr(b, id);
    if (e->op != OP_LOAD || !expr_uses(b, id, t)) {
        return NULL;
    }
    const tensor_layout *layout = &b->params.at[e->param];
    expr_id column = e->subscripts[layout->shape.rank - 1];
    return block_expr(b, column)->op == OP_INDEX && !expr_uses(b, column, t) ? layout : NULL;
}

static int choose_position_tile(const fuse_target *target, const block_graph *b, int t) {
    int tile = target->position_tile;
    int64_t page_length = 0;
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const tensor_layout *cache = cache_read_by(b, id, t);
        if (!cache) {
            continue;
        }
        int64_t width =
            cache->page_length ? cache->strides[1] : cache->shape.dims[cache->shape.rank - 1];
        int64_t row_bytes = width * dtype_table[cache->type].bytes;
        while (tile > 1 &&
               (tile * row_bytes > target->position_bytes || cache->page_length % tile != 0)) {
            tile /= 2;
        }
        page_length |= cache->page_length;
    }
    /* Long tiles leave most splits of a short context empty, and a batch skips empty splits. */
    int factor = reads_state(b) ? MAX(1, target->long_run / target->position_tile) : 1;
    for (; factor > 1 && page_length % (2 * tile) == 0; factor /= 2) {
        tile *= 2;
    }
    /* A tensor core takes no fewer positions at once. */
    return target->long_run && page_length && page_length % ORDER_STEP == 0 ? MAX(tile, ORDER_STEP)
                                                                            : tile;
}

/* select(t < n, score, -inf) can run as a loop that ends at n. Returns n if the operands have that
 * form, and else 0. If n depends on `sharing`, it stays a mask, so that those queries can still
 * share one read of the keys. */
static expr_id limit_of(block_graph *b, expr_id condition, expr_id otherwise, int t,
                        index_set sharing) {
    const expr *cast = block_expr(b, condition);
    const expr test = *block_expr(b, cast->args[0]);
    const expr *masked = block_expr(b, otherwise);
    const expr *position = block_expr(b, test.args[0]);
    if (masked->op != OP_CONSTANT || masked->real != -INFINITY || cast->op != OP_CAST ||
        (test.op != OP_LESS && test.op != OP_LESS_EQUAL) || position->op != OP_INDEX ||
        position->index != t || block_expr(b, test.args[1])->free & (index_bit(t) | sharing)) {
        return 0;
    }
    return expr_with(b, OP_ADD, test.args[1], test.op == OP_LESS_EQUAL);
}

/* The sliding window: the most positions that one query sees. Without one, all positions. */
static int64_t window_of(block_graph *b, expr_id score, expr_id limit, int t) {
    expr_id before = limit ? form_masked_up_to(b, score, t) : 0;
    const expr *gap = block_expr(b, before ? expr_apply(b, OP_SUB, limit, before, 0) : 0);
    return gap->op == OP_CONSTANT ? MAX(gap->number - 1, 1) : b->extents[t];
}

/* Cuts the grid over heads and positions, and fuses the cache appends that fit that grid. */
static expr_id cut_attention(kernel_builder *d, int t, int64_t window, int64_t results,
                             index_set outer, index_set heads) {
    block_graph *b = d->block;
    const fuser *f = d->fuser;
    int params = d->args.count;
    domain *caches = ARENA_NEW(f->arena, domain, params);
    bool *fused = ARENA_NEW(f->arena, bool, params);
    bool any = false;
    for (int p = 0; p < params; p++) {
        fused[p] =
            reads_own_heads(d, p, t, outer, &caches[p]) && (!any || caches[p].indices == heads);
        heads = fused[p] ? caches[p].indices : heads;
        any |= fused[p];
    }
    FOR_EACH_INDEX(index, heads) {
        b->cuts[b->cut_count++] = (cut){index, NO_INDEX, (int)b->extents[index], 1, false};
    }
    int tile = choose_position_tile(f->target, b, t);
    int splits = choose_splits(b, MIN(b->extents[t], window + tile - 1), tile, results, f->target);
    expr_id part = kernel_split(d, t, splits, tile, true);
    for (int p = 0; p < params; p++) {
        if (fused[p]) {
            node_id cache = f->out->tensors.at[d->args.at[p]].node;
            const node *append = graph_node(f->graph, f->choices[cache].append);
            const shape *values = &graph_node(f->graph, append->args[3])->shape;
            domain row = kernel_domain(d, &SHAPE(values->dims[0]));
            int column = kernel_reducing_index(d, values->dims[values->rank - 1], 0);
            caches[p].at[0] = row.at[0];
            caches[p].at[values->rank - 1] = expr_index(b, column);
            caches[p].indices |= row.indices | block_expr(b, caches[p].at[values->rank - 1])->free;
            kernel_append(d, cache, &caches[p], block_cut(b, t));
        }
    }
    return part;
}

/* If the scores end in a causal mask, tells the lowering the last position that the mask leaves. */
static void bound_position(kernel_builder *d, node_id scores, const expr_id *at, int t,
                           index_set sharing) {
    const graph *g = d->fuser->graph;
    const node *n = graph_node(g, scores);
    if (n->op != OP_SELECT || d->fuser->choices[scores].stored ||
        graph_node(g, n->args[2])->op != OP_CONSTANT) {
        return;
    }
    block_graph *b = d->block;
    expr_id test = lower(d, n->args[0], at + n->shape.rank - graph_node(g, n->args[0])->shape.rank);
    expr_id masked = expr_real(b, graph_node(g, n->args[2])->value);
    expr_id limit = limit_of(b, test, masked, t, sharing);
    if (limit) {
        d->position = expr_index(b, t);
        d->last_position = expr_with(b, OP_SUB, limit, 1);
    }
}

static expr_id lower_values(kernel_builder *d, const node *n, domain all, int t) {
    const node *values = graph_node(d->fuser->graph, n->args[1]);
    all.at[n->shape.rank - 2] = expr_index(d->block, t);
    return lower(d, n->args[1], all.at + n->shape.rank - values->shape.rank);
}

/* The sink takes its share of the weight, and all of it from a row that sees no key. */
static expr_id join_sink(block_graph *b, expr_id mean, expr_id total, expr_id sink) {
    expr_id odds = expr_apply(b, OP_EXP, expr_apply(b, OP_SUB, sink, total, 0), 0, 0);
    expr_id share = expr_apply(b, OP_DIV, mean, expr_apply(b, OP_ADD, expr_real(b, 1), odds, 0), 0);
    expr_id sees_none = expr_apply(b, OP_EQUAL, total, expr_real(b, -INFINITY), 0);
    return expr_apply(b, OP_SELECT, sees_none, expr_real(b, 0), share);
}

expr_id lower_attention(kernel_builder *d, node_id id, const expr_id *subscripts) {
    const fuser *f = d->fuser;
    const node *n = graph_node(f->graph, id);
    node_id scored = f->choices[id].scores;
    const shape *scores = &graph_node(f->graph, scored)->shape;
    block_graph *b = d->block;
    domain all = {0};
    for (int i = 0; i < n->shape.rank; i++) {
        all.at[i] = subscripts[i];
        all.indices |= block_expr(b, subscripts[i])->free;
    }
    int t = kernel_reducing_index(d, scores->dims[scores->rank - 1], all.indices);
    expr_id value = lower_values(d, n, all, t);
    all.at[n->shape.rank - 1] = expr_index(b, t);
    expr_id score = lower(d, scored, all.at + n->shape.rank - scores->rank);
    /* The tile level bounds a loop by its masks. A cache also must not be read past them. */
    const expr mask = *block_expr(b, score);
    expr_id limit =
        mask.op == OP_SELECT && reads_state(b) ? limit_of(b, mask.args[0], mask.args[2], t, 0) : 0;
    d->has_huge_scores |= f->precisions[scored].may_be_huge;
    score = limit ? mask.args[1] : score;
    expr_id mean = expr_reduce(b, OP_SOFTMAX, t, score, value, limit);
    node_id sink = f->choices[id].sink;
    if (!sink) {
        return mean;
    }
    expr_id total = expr_reduce(b, OP_LOGSUMEXP, t, score, 0, limit);
    const expr_id *row = all.at + n->shape.rank - graph_node(f->graph, sink)->shape.rank;
    return join_sink(b, mean, total, lower(d, sink, row));
}

/* Finds grouped-query attention: the first axis along which neighbouring heads read the same
 * values, and how many do. */
static shape find_groups(fuser *f, const node *n, int64_t positions) {
    kernel_builder d = {.fuser = f, .block = block_new(f->arena)};
    const block_graph *b = d.block;
    domain all = kernel_domain(&d, &n->shape);
    lower_values(&d, n, all, block_add_index(d.block, positions));
    shape groups = {.rank = n->shape.rank};
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        const expr *by = block_expr(b, e->args[1]);
        for (int i = 0; i < n->shape.rank - 2; i++) {
            if (e->op == OP_QUOTIENT && e->args[0] == all.at[i] && by->op == OP_CONSTANT &&
                by->number > 1 && n->shape.dims[i] % by->number == 0) {
                groups.dims[i] = by->number;
                return groups;
            }
        }
    }
    return groups;
}

/* An axis of grouped heads gets two indices, the group and the head within it, so that a group can
 * share one read of the cache. */
static domain grouped_domain(kernel_builder *d, const shape *s, const shape *groups) {
    domain all = {0};
    for (int i = 0; i < s->rank; i++) {
        int64_t group = MAX(groups->dims[i], 1);
        domain own = kernel_domain(d, &SHAPE(s->dims[i] / group, group));
        all.at[i] = expr_apply(d->block, OP_ADD, expr_with(d->block, OP_MUL, own.at[0], group),
                               own.at[1], 0);
        all.indices |= own.indices;
    }
    return all;
}

/* Spaces out the splits' log-sum-exp totals. Each block writes its own while the merge polls all of
 * them, and writes to one polled cache line serialise, which can double the hand-over's time.
 * Attention without a cache has so many splits that scattered reads would cost more. */
static void space_totals(const fuse_target *target, const block_graph *b, tensor_layout *totals) {
    if (target->total_pitch && reads_state(b)) {
        for (int i = 0; i < totals->shape.rank; i++) {
            totals->strides[i] *= target->total_pitch / (totals->exact ? 2 : 1);
        }
    }
}

static expr_id store_shift(kernel_builder *d, node_id id, const domain *terms, expr_id score, int t,
                           expr_id limit) {
    fuser *f = d->fuser;
    node_choice *c = &f->choices[id];
    tensor_layout layout = f->out->tensors.at[c->partial_terms].layout;
    const char *name = arena_printf(f->arena, "%s.shifts", graph_node(f->graph, id)->name);
    c->partial_shifts = fuser_add_tensor(f, name, layout, 0);
    expr_id shift = expr_split_shift(d->block, t, score, limit);
    kernel_store(d, c->partial_shifts, terms, shift, 0);
    return shift;
}

void build_attention(fuser *f, node_id id) {
    const node *n = graph_node(f->graph, id);
    node_choice *c = &f->choices[id];
    const shape *scores = &graph_node(f->graph, c->scores)->shape;
    int64_t last = n->shape.rank - 1;
    kernel_builder d = {.fuser = f, .block = block_new(f->arena), .keeps_products = true};
    block_graph *b = d.block;
    shape groups = find_groups(f, n, scores->dims[scores->rank - 1]);
    domain all = grouped_domain(&d, &n->shape, &groups);
    int t = block_add_index(b, scores->dims[scores->rank - 1]);

    domain terms = all;
    terms.indices &= ~block_expr(b, all.at[last])->free;
    terms.at[last] = expr_index(b, t);
    const expr_id *scored = terms.at + n->shape.rank - scores->rank;
    index_set sharing = f->target->called ? block_expr(b, all.at[last - 1])->free : 0;
    bound_position(&d, c->scores, scored, t, sharing);
    expr_id score = lower(&d, c->scores, scored);
    expr_id value = lower_values(&d, n, all, t);
    const expr mask = *block_expr(b, score);
    expr_id limit = mask.op == OP_SELECT ? limit_of(b, mask.args[0], mask.args[2], t, sharing) : 0;
    score = limit ? mask.args[1] : score;

    domain values = all;
    values.at[last + 1] = all.at[last];
    terms.at[last] = values.at[last] = cut_attention(
        &d, t, window_of(b, score, limit, t), shape_elements(&n->shape) / n->shape.dims[0],
        terms.indices, block_expr(b, value)->free & terms.indices);
    shape partial = n->shape;
    partial.dims[last] = block_cut(b, t)->parts;
    c->partial_terms =
        fuser_add_totals(f, arena_printf(f->arena, "%s.totals", n->name), id, partial);
    space_totals(f->target, b, &f->out->tensors.at[c->partial_terms].layout);
    expr_id shifted = score;
    if (f->precisions[c->scores].may_be_huge && !f->target->prefill_rows &&
        partial.dims[last] > 1) {
        shifted = expr_apply(b, OP_SUB, score, store_shift(&d, id, &terms, score, t, limit), 0);
    }
    partial.dims[partial.rank++] = n->shape.dims[last];
    c->partial_values =
        fuser_add_partial(f, arena_printf(f->arena, "%s.means", n->name), id, partial);
    kernel_store(&d, c->partial_terms, &terms, expr_reduce(b, OP_LOGSUMEXP, t, shifted, 0, limit),
                 0);
    kernel_store(&d, c->partial_values, &values, expr_reduce(b, OP_SOFTMAX, t, score, value, limit),
                 0);
    kernel_finish(&d, n->name);
}
