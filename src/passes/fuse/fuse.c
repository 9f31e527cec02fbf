/* Builds the kernels that the chosen boundaries call for. */
#include "base/util.h"
#include "ir/expr.h"
#include "passes/fuse/fuser.h"

domain kernel_domain(kernel_builder *d, const shape *s) {
    domain all = {0};
    for (int i = 0; i < s->rank; i++) {
        int index = s->dims[i] > 1 ? block_add_index(d->block, s->dims[i]) : NO_INDEX;
        all.at[i] = index == NO_INDEX ? expr_integer(d->block, 0) : expr_index(d->block, index);
        all.indices |= index_bit(index);
    }
    return all;
}

static int add_tensor(fuser *f, const char *name, tensor_layout layout, node_id id) {
    LIST_PUSH(f->arena, f->out->tensors, (mu_tensor){name, layout, id, NO_KERNEL, f->owner});
    return f->out->tensors.count - 1;
}

static tensor_layout edge_layout(const fuser *f, node_id like, shape s) {
    bool integer = dtype_is_integer(graph_node(f->graph, like)->type);
    tensor_layout layout = layout_row_major(ROLE_EDGE, integer ? DTYPE_I32 : DTYPE_F32, s);
    layout.exact = f->target->tags_edges && f->precisions[like].exact_edge;
    return layout;
}

int fuser_add_partial(fuser *f, const char *name, node_id like, shape s) {
    return add_tensor(f, name, edge_layout(f, like, s), 0);
}

void kernel_store(kernel_builder *d, int tensor, const domain *to, expr_id value, expr_id when) {
    store s = {.domain = to->indices, .value = value, .when = when};
    s.offset = kernel_offset(d, tensor, to->at);
    s.param = kernel_param(d, tensor);
    for (int i = 0; i < d->block->params.at[s.param].shape.rank; i++) {
        s.subscripts[i] = to->at[i];
    }
    LIST_PUSH(d->block->arena, d->block->stores, s);
}

expr_id kernel_split(kernel_builder *d, int index, int parts, int tile, bool cyclic) {
    block_graph *b = d->block;
    int part = block_add_index(b, parts);
    b->cuts[b->cut_count++] = (cut){index, part, parts, tile, cyclic};
    return expr_index(b, part);
}

static void build_append(fuser *f, node_id cache);

void kernel_finish(kernel_builder *d, const char *name) {
    fuser *f = d->fuser;
    mugraph *m = f->out;
    for (int p = 0; p < d->args.count; p++) {
        build_append(f, m->tensors.at[d->args.at[p]].node);
    }
    schedule_add(m, f->arena, name, d->block, d->args.at);
    m->kernels.at[m->kernels.count - 1].owner = f->owner;
}

static expr_id both(block_graph *b, expr_id x, expr_id y) {
    return expr_apply(b, OP_MINIMUM, x, y, 0);
}

void kernel_append(kernel_builder *d, node_id cache, const domain *rows, const cut *split) {
    block_graph *b = d->block;
    node_choice *c = &d->fuser->choices[cache];
    const node *n = graph_node(d->fuser->graph, c->append);
    c->append = 0;
    domain to = {.indices = rows->indices};
    expr_id when = expr_integer(b, 1);
    for (int i = 0; i < n->shape.rank; i++) {
        if (i < 2) {
            expr_id wanted = lower(d, n->args[1 + i], rows->at);
            to.at[i] = expr_clamp(b, wanted, n->shape.dims[i]);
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
    kernel_store(d, c->tensor, &to, lower(d, n->args[3], rows->at), when);
}

/* Gives a cache's append, if it is still pending, a kernel of its own. */
static void build_append(fuser *f, node_id cache) {
    if (!f->choices[cache].append) {
        return;
    }
    const node *n = graph_node(f->graph, f->choices[cache].append);
    kernel_builder d = {.fuser = f, .block = block_new(f->arena)};
    domain rows = kernel_domain(&d, &graph_node(f->graph, n->args[3])->shape);
    kernel_append(&d, cache, &rows, NULL);
    kernel_finish(&d, arena_printf(f->arena, "%s.append", n->name));
}

/* Each block also gives the best of its own outputs, so the rest need not be handed over. */
static void store_ranking(kernel_builder *d, const domain *all, expr_id term) {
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
    parts.at[last] = kernel_split(d, index, (int)partial.dims[last], tile, false);
    argmax->partial_terms =
        fuser_add_partial(f, arena_printf(f->arena, "%s.tops", n->name), d->root, partial);
    argmax->partial_values = fuser_add_partial(f, arena_printf(f->arena, "%s.indices", n->name),
                                               f->choices[d->root].argmax, partial);
    kernel_store(d, argmax->partial_terms, &parts, expr_reduce(b, OP_MAX, index, term, 0, 0), 0);
    kernel_store(d, argmax->partial_values, &parts,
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
    kernel_builder d = {.fuser = f, .block = block_new(f->arena), .root = id};
    d.skips_streams = c->anchor && !f->choices[c->anchor].scores && !f->target->prefill_rows;
    domain all = kernel_domain(&d, &n->shape);
    expr_id value = lower(&d, id, all.at);
    if (c->stored && c->users > 0) {
        tensor_layout layout = edge_layout(f, id, n->shape);
        layout.shared = c->shared;
        c->tensor = add_tensor(f, name, layout, id);
        kernel_store(&d, c->tensor, &all, value, 0);
    }
    for (int i = 0; i < g->outputs.count; i++) {
        if (g->outputs.at[i].node == id) {
            kernel_store(&d, first_output + i, &all, value, 0);
        }
    }
    if (c->argmax) {
        store_ranking(&d, &all, value);
    }
    kernel_finish(&d, name);
    f->out->kernels.at[f->out->kernels.count - 1].aside = c->aside;
}

fuser fuse_kernels(const graph *g, const fuse_target *target, arena *a, mugraph *out) {
    *out = (mugraph){.ranks = g->ranks,
                     .launch = {target->called, .prefill_rows = target->prefill_rows}};
    fuser f = {g, target, a, out, ARENA_NEW(a, node_choice, g->nodes.count), precision_infer(g, a),
               0};
    for (node_id id = 0; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        node_choice *c = &f.choices[id];
        f.owner = n->owner;
        c->partial_terms = c->partial_values = NO_TENSOR;
        c->tensor =
            n->op == OP_INPUT ? add_tensor(&f, n->name, choose_layout(&f, id), id) : NO_TENSOR;
    }
    int first_output = out->tensors.count;
    for (int i = 0; i < g->outputs.count; i++) {
        const node *n = graph_node(g, g->outputs.at[i].node);
        f.owner = n->owner;
        add_tensor(&f, g->outputs.at[i].name, layout_row_major(ROLE_OUTPUT, n->type, n->shape),
                   g->outputs.at[i].node);
    }
    choose_boundaries(&f);
    for (node_id id = 1; id < g->nodes.count; id++) {
        f.owner = graph_node(g, id)->owner;
        if (f.choices[id].scores) {
            build_attention(&f, id);
        }
        if (f.choices[id].stored || f.choices[id].output) {
            build_root(&f, id, first_output);
        }
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        f.owner = graph_node(g, id)->owner;
        build_append(&f, id);
    }
    return f;
}

void fuse_graph(const graph *g, const fuse_target *target, arena *a, mugraph *out) {
    fuser f = fuse_kernels(g, target, a, out);
    schedule_kernels(&f);
}
