/* Builds one kernel: its indices, stores and cache appends, and the tensors that it writes. */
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

int fuser_add_tensor(fuser *f, const char *name, tensor_layout layout, node_id id) {
    LIST_PUSH(f->arena, f->out->tensors, (mu_tensor){name, layout, id, NO_KERNEL, f->owner});
    return f->out->tensors.count - 1;
}

tensor_layout fuser_edge_layout(const fuser *f, node_id like, shape s) {
    bool integer = dtype_is_integer(graph_node(f->graph, like)->type);
    tensor_layout layout = layout_row_major(ROLE_EDGE, integer ? DTYPE_I32 : DTYPE_F32, s);
    layout.exact = (short)(f->target->tags_edges && f->precisions[like].exact_edge);
    layout.fenced = (short)(layout.exact && !f->target->called);
    return layout;
}

int fuser_add_partial(fuser *f, const char *name, node_id like, shape s) {
    return fuser_add_tensor(f, name, fuser_edge_layout(f, like, s), 0);
}

int fuser_add_totals(fuser *f, const char *name, node_id like, shape s) {
    tensor_layout layout = fuser_edge_layout(f, like, s);
    layout.exact = f->target->tags_edges;
    return fuser_add_tensor(f, name, layout, 0);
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

void build_append(fuser *f, node_id cache) {
    if (!f->choices[cache].append) {
        return;
    }
    const node *n = graph_node(f->graph, f->choices[cache].append);
    kernel_builder d = {.fuser = f, .block = block_new(f->arena)};
    domain rows = kernel_domain(&d, &graph_node(f->graph, n->args[3])->shape);
    kernel_append(&d, cache, &rows, NULL);
    kernel_finish(&d, arena_printf(f->arena, "%s.append", n->name));
}
