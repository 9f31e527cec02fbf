/* Builds the kernels that the chosen boundaries call for. */
#include "base/util.h"
#include "ir/expr.h"
#include "passes/fuse/fuser.h"

/* Stores each block's partial argmax, its largest term and that term's index, so that the later
 * kernel reads only those. */
static void store_partial_argmax(kernel_builder *d, const domain *all, expr_id term) {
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
    d.inlines_residuals = c->anchor && !f->choices[c->anchor].scores &&
                          !f->choices[c->anchor].routed && !f->target->prefill_rows;
    domain all = kernel_domain(&d, &n->shape);
    expr_id value = lower(&d, id, all.at);
    if (c->stored && c->users > 0) {
        tensor_layout layout = fuser_edge_layout(f, id, n->shape);
        layout.shared = c->shared;
        c->tensor = fuser_add_tensor(f, name, layout, id);
        kernel_store(&d, c->tensor, &all, value, 0);
    }
    for (int i = 0; i < g->outputs.count; i++) {
        if (g->outputs.at[i].node == id) {
            kernel_store(&d, first_output + i, &all, value, 0);
        }
    }
    if (c->argmax) {
        store_partial_argmax(&d, &all, value);
    }
    kernel_finish(&d, name);
    f->out->kernels.at[f->out->kernels.count - 1].aside = c->aside;
}

fuser fuser_new(const graph *g, const fuse_target *target, arena *a, mugraph *out) {
    *out = (mugraph){
        .ranks = g->ranks,
        .launch = {target->called, target->separate, .prefill_rows = target->prefill_rows}};
    fuser f = {g, target, a, out, ARENA_NEW(a, node_choice, g->nodes.count), precision_infer(g, a),
               0};
    for (node_id id = 0; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        node_choice *c = &f.choices[id];
        f.owner = n->owner;
        c->partial_terms = c->partial_values = c->partial_shifts = NO_TENSOR;
        c->tensor = n->op == OP_INPUT ? fuser_add_tensor(&f, n->name, choose_layout(&f, id), id)
                                      : NO_TENSOR;
    }
    for (int i = 0; i < g->outputs.count; i++) {
        const node *n = graph_node(g, g->outputs.at[i].node);
        f.owner = n->owner;
        fuser_add_tensor(&f, g->outputs.at[i].name,
                         layout_row_major(ROLE_OUTPUT, n->type, n->shape), g->outputs.at[i].node);
    }
    return f;
}

fuser fuse_kernels(const graph *g, const fuse_target *target, arena *a, mugraph *out) {
    fuser f = fuser_new(g, target, a, out);
    int first_output = out->tensors.count - g->outputs.count;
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
