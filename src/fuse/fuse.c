/* Builds the kernels that the chosen boundaries call for. */
#include <math.h>

#include "base/util.h"
#include "fuse/fuser.h"
#include "ir/expr.h"

/* Past this, merging the partial results costs more than further workers gain. */
enum { MOST_SPLITS = 32 };

static domain domain_new(draft *d, const shape *s) {
    domain all = {0};
    for (int i = 0; i < s->rank; i++) {
        int index = s->dims[i] > 1 ? block_add_index(d->block, s->dims[i]) : NO_INDEX;
        all.at[i] = index == NO_INDEX ? expr_integer(d->block, 0) : expr_index(d->block, index);
        all.indices |= index_bit(index);
    }
    return all;
}

static int add_tensor(fuser *f, const char *name, tensor_layout layout, node_id id) {
    LIST_PUSH(f->arena, f->out->tensors, (mu_tensor){name, layout, id, NO_KERNEL});
    return f->out->tensors.count - 1;
}

int fuser_add_edge(fuser *f, const char *name, bool integer, shape s, node_id id) {
    return add_tensor(f, name, layout_row_major(ROLE_EDGE, integer ? DTYPE_I32 : DTYPE_F32, s), id);
}

void draft_store(draft *d, int tensor, const domain *to, expr_id value, expr_id when) {
    store s = {.domain = to->indices, .value = value, .when = when};
    s.offset = draft_offset(d, tensor, to->at);
    s.param = draft_param(d, tensor);
    for (int i = 0; i < d->block->params.at[s.param].shape.rank; i++) {
        s.subscripts[i] = to->at[i];
    }
    LIST_PUSH(d->block->arena, d->block->stores, s);
}

/* Returns the block's place on the new axis. */
static expr_id add_split(draft *d, int index, int parts, int tile, bool cyclic) {
    block_graph *b = d->block;
    int part = block_add_index(b, parts);
    b->cuts[b->cut_count++] = (cut){index, part, parts, tile, cyclic};
    return expr_index(b, part);
}

static void build_append(fuser *f, node_id cache);

static void finish(draft *d, const char *name) {
    fuser *f = d->fuser;
    mugraph *m = f->out;
    for (int p = 0; p < d->args.count; p++) {
        build_append(f, m->tensors.at[d->args.at[p]].node);
    }
    schedule_add(m, f->arena, name, d->block, d->args.at);
}

static expr_id both(block_graph *b, expr_id x, expr_id y) {
    return expr_apply(b, OP_MINIMUM, x, y, 0);
}

/* Stores a cache's pending append. `rows` has the values' subscripts. With `split`, a block stores
 * only the positions that it reads itself. */
static void store_append(draft *d, node_id cache, const domain *rows, const cut *split) {
    block_graph *b = d->block;
    node_choice *c = &d->fuser->choices[cache];
    const node *n = graph_node(d->fuser->graph, c->append);
    c->append = 0;
    domain to = {.indices = rows->indices};
    expr_id when = expr_integer(b, 1);
    for (int i = 0; i < n->shape.rank; i++) {
        if (i < 2) {
            expr_id wanted = lower(d, n->args[1 + i], rows->at);
            to.at[i] = expr_apply(b, OP_CLAMP, wanted, expr_integer(b, 0),
                                  expr_integer(b, n->shape.dims[i] - 1));
            when = both(b, when, expr_apply(b, OP_EQUAL, wanted, to.at[i], 0));
        } else {
            to.at[i] = rows->at[i - 1];
        }
    }
    if (split) {
        expr_id tile = expr_with(b, OP_QUOTIENT, to.at[1], split->tile);
        expr_id owner = expr_with(b, OP_REMAINDER, tile, split->parts);
        when = both(b, when, expr_apply(b, OP_EQUAL, owner, expr_index(b, split->part_index), 0));
    }
    draft_store(d, c->tensor, &to, lower(d, n->args[3], rows->at), when);
}

/* Gives a cache's append, if it is still pending, a kernel of its own. */
static void build_append(fuser *f, node_id cache) {
    if (!f->choices[cache].append) {
        return;
    }
    const node *n = graph_node(f->graph, f->choices[cache].append);
    draft d = {.fuser = f, .block = block_new(f->arena)};
    domain rows = domain_new(&d, &graph_node(f->graph, n->args[3])->shape);
    store_append(&d, cache, &rows, NULL);
    finish(&d, arena_printf(f->arena, "%s.append", n->name));
}

/* An append that reads state runs before the kernel, so it would miss the kernel's own appends. */
static bool pending_append_reads_state(const draft *d) {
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

/* An append can run in the kernel that reads it if each block reads only what it can append
 * itself: every load is at position t, in heads that the grid cuts. Fills their subscripts. */
static bool reads_own_heads(const draft *d, int param, int t, index_set outer, domain *heads) {
    const block_graph *b = d->block;
    const fuser *f = d->fuser;
    const node_choice *cache = &f->choices[f->out->tensors.at[d->args.at[param]].node];
    const node *append = graph_node(f->graph, cache->append);
    if (!cache->append || pending_append_reads_state(d)) {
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

/* The fewest splits that fill the workers about as well as any number does. It depends on neither
 * rows nor lengths, so a request's sums do not depend on its batch mates. */
static int choose_splits(int64_t heads, int64_t tiles, const fuse_target *target) {
    int most = target->most_splits ? target->most_splits : MOST_SPLITS;
    int best = 1;
    double best_time = INFINITY;
    for (int splits = 1; splits <= MIN(tiles, most); splits++) {
        int64_t waves = ceil_div(heads * splits, target->workers);
        double time = (double)waves / splits;
        if (time < best_time * (waves > 1 ? 0.85 : 1)) {
            best = splits;
            best_time = time;
        }
    }
    return best;
}

static int choose_position_tile(const fuse_target *target, const block_graph *b) {
    int tile = target->position_tile;
    for (int p = 0; p < b->params.count; p++) {
        const tensor_layout *cache = &b->params.at[p];
        int64_t row_bytes = cache->strides[1] * dtype_table[cache->type].bytes;
        while (cache->page_length && tile > 1 &&
               (tile * row_bytes > target->position_bytes || cache->page_length % tile != 0)) {
            tile /= 2;
        }
    }
    return tile;
}

/* Turns select(t < n, score, -inf) into a loop that ends at n, and returns n, or 0. */
static expr_id take_limit(block_graph *b, expr_id *score, int t) {
    const expr select = *block_expr(b, *score);
    const expr *cast = block_expr(b, select.args[0]);
    const expr test = *block_expr(b, cast->args[0]);
    const expr *masked = block_expr(b, select.args[2]);
    const expr *position = block_expr(b, test.args[0]);
    if (select.op != OP_SELECT || masked->op != OP_CONSTANT || masked->real != -INFINITY ||
        cast->op != OP_CAST || (test.op != OP_LESS && test.op != OP_LESS_EQUAL) ||
        position->op != OP_INDEX || position->index != t || expr_uses(b, test.args[1], t)) {
        return 0;
    }
    *score = select.args[1];
    return expr_with(b, OP_ADD, test.args[1], test.op == OP_LESS_EQUAL);
}

/* Cuts the grid over heads and positions, and takes in the appends that fit it. */
static expr_id cut_attention(draft *d, int t, index_set outer, index_set heads) {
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
    int tile = choose_position_tile(f->target, b);
    int splits = choose_splits(block_points(b, heads), ceil_div(b->extents[t], tile), f->target);
    expr_id part = add_split(d, t, splits, tile, true);
    for (int p = 0; p < params; p++) {
        if (fused[p]) {
            node_id cache = f->out->tensors.at[d->args.at[p]].node;
            const node *append = graph_node(f->graph, f->choices[cache].append);
            const shape *values = &graph_node(f->graph, append->args[3])->shape;
            domain row = domain_new(d, &SHAPE(values->dims[0]));
            int column = draft_reducing_index(d, values->dims[values->rank - 1], 0);
            caches[p].at[0] = row.at[0];
            caches[p].at[values->rank - 1] = expr_index(b, column);
            caches[p].indices |= row.indices | block_expr(b, caches[p].at[values->rank - 1])->free;
            store_append(d, cache, &caches[p], block_cut(b, t));
        }
    }
    return part;
}

/* The kernel that folds each split of the positions. lower() merges its partial results. */
static void build_attention(fuser *f, node_id id) {
    const node *n = graph_node(f->graph, id);
    node_choice *c = &f->choices[id];
    const shape *scores = &graph_node(f->graph, c->scores)->shape;
    int64_t last = n->shape.rank - 1;
    draft d = {.fuser = f, .block = block_new(f->arena), .keeps_products = true};
    block_graph *b = d.block;
    domain all = domain_new(&d, &n->shape);
    int t = block_add_index(b, scores->dims[scores->rank - 1]);

    domain terms = all;
    domain values = all;
    terms.indices &= ~block_expr(b, all.at[last])->free;
    terms.at[last] = values.at[last - 1] = expr_index(b, t);
    expr_id score = lower(&d, c->scores, terms.at + n->shape.rank - scores->rank);
    expr_id value = lower(&d, n->args[1],
                          values.at + n->shape.rank - graph_node(f->graph, n->args[1])->shape.rank);
    expr_id limit = take_limit(b, &score, t);

    values = all;
    values.at[last + 1] = all.at[last];
    terms.at[last] = values.at[last] =
        cut_attention(&d, t, terms.indices, block_expr(b, value)->free & terms.indices);
    shape partial = n->shape;
    partial.dims[last] = block_cut(b, t)->parts;
    c->partial_terms =
        fuser_add_edge(f, arena_printf(f->arena, "%s.totals", n->name), false, partial, 0);
    partial.dims[partial.rank++] = n->shape.dims[last];
    c->partial_values =
        fuser_add_edge(f, arena_printf(f->arena, "%s.means", n->name), false, partial, 0);
    draft_store(&d, c->partial_terms, &terms, expr_reduce(b, OP_LOGSUMEXP, t, score, 0, limit), 0);
    draft_store(&d, c->partial_values, &values, expr_reduce(b, OP_SOFTMAX, t, score, value, limit),
                0);
    finish(&d, n->name);
}

/* Each block also gives the best of its own outputs, so the rest need not be handed over. */
static void store_ranking(draft *d, const domain *all, expr_id term) {
    fuser *f = d->fuser;
    block_graph *b = d->block;
    const node *n = graph_node(f->graph, d->root);
    node_choice *argmax = &f->choices[f->choices[d->root].argmax];
    int64_t last = n->shape.rank - 1;
    int index = block_expr(b, all->at[last])->index;
    int tile = f->target->output_tile;
    shape partial = n->shape;
    partial.dims[last] = MIN(f->target->workers, ceil_div(n->shape.dims[last], tile));
    domain parts = *all;
    parts.indices &= ~index_bit(index);
    parts.at[last] = add_split(d, index, (int)partial.dims[last], tile, false);
    argmax->partial_terms =
        fuser_add_edge(f, arena_printf(f->arena, "%s.tops", n->name), false, partial, 0);
    argmax->partial_values =
        fuser_add_edge(f, arena_printf(f->arena, "%s.places", n->name), true, partial, 0);
    draft_store(d, argmax->partial_terms, &parts, expr_reduce(b, OP_MAX, index, term, 0, 0), 0);
    draft_store(d, argmax->partial_values, &parts,
                expr_reduce(b, OP_ARGMAX, index, term, all->at[last], 0), 0);
}

static void build_root(fuser *f, node_id id, int first_output) {
    const graph *g = f->graph;
    const node *n = graph_node(g, id);
    node_choice *c = &f->choices[id];
    const char *name = graph_node(g, c->anchor ? c->anchor : id)->name;
    if (f->choices[c->anchor].scores) {
        name = arena_printf(f->arena, "%s.merge", name);
    }
    draft d = {.fuser = f, .block = block_new(f->arena), .root = id};
    domain all = domain_new(&d, &n->shape);
    expr_id value = lower(&d, id, all.at);
    if (c->stored && c->users > 0) {
        c->tensor = fuser_add_edge(f, name, n->type == DTYPE_I32, n->shape, id);
        draft_store(&d, c->tensor, &all, value, 0);
    }
    for (int i = 0; i < g->outputs.count; i++) {
        if (g->outputs.at[i].node == id) {
            draft_store(&d, first_output + i, &all, value, 0);
        }
    }
    if (c->argmax) {
        store_ranking(&d, &all, value);
    }
    finish(&d, name);
}

fuser fuse_kernels(const graph *g, const fuse_target *target, arena *a, mugraph *out) {
    *out = (mugraph){.launch.called = target->called};
    fuser f = {g, target, a, out, ARENA_NEW(a, node_choice, g->nodes.count)};
    for (node_id id = 0; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        node_choice *c = &f.choices[id];
        c->partial_terms = c->partial_values = NO_TENSOR;
        c->tensor =
            n->op == OP_INPUT ? add_tensor(&f, n->name, choose_layout(&f, id), id) : NO_TENSOR;
    }
    int first_output = out->tensors.count;
    for (int i = 0; i < g->outputs.count; i++) {
        const node *n = graph_node(g, g->outputs.at[i].node);
        add_tensor(&f, g->outputs.at[i].name, layout_row_major(ROLE_OUTPUT, n->type, n->shape),
                   g->outputs.at[i].node);
    }
    choose_boundaries(&f);
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (f.choices[id].scores) {
            build_attention(&f, id);
        }
        if (f.choices[id].stored || f.choices[id].output) {
            build_root(&f, id, first_output);
        }
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        build_append(&f, id);
    }
    return f;
}

void fuse_graph(const graph *g, const fuse_target *target, arena *a, mugraph *out) {
    fuser f = fuse_kernels(g, target, a, out);
    schedule_kernels(&f);
}
