/* Builds the kernels of a wide step from the nodes of others. */
#include "base/util.h"
#include "ir/expr.h"
#include "ir/runs.h"
#include "passes/widen/widener.h"

wide_kernel wide_begin(const widener *w, const wide_kernel *like, const char *suffix) {
    wide_kernel k = {arena_printf(w->arena, "%s%s", like->name, suffix), like->owner,
                     block_new(w->arena), .is_glue = true};
    memcpy(k.block->extents, like->block->extents, sizeof k.block->extents);
    k.block->index_count = like->block->index_count;
    return k;
}

static int param_of(const widener *w, wide_kernel *k, int tensor) {
    for (int p = 0; p < k->args.count; p++) {
        if (k->args.at[p] == tensor) {
            return p;
        }
    }
    LIST_PUSH(w->arena, k->args, tensor);
    LIST_PUSH(w->arena, k->block->params, wide_tensor(w, tensor)->layout);
    return k->args.count - 1;
}

rewriter wide_importer(const widener *w, wide_kernel *to, const wide_kernel *from) {
    rewriter r = rewriter_new(from->block, w->arena);
    r.to = to->block;
    for (int p = 0; p < from->args.count; p++) {
        r.params[p] = param_of(w, to, from->args.at[p]);
    }
    return r;
}

rewriter wide_begin_copy(const widener *w, const wide_kernel *from, wide_kernel *to) {
    *to = wide_begin(w, from, "");
    to->is_glue = from->is_glue;
    to->block->order = from->block->order;
    to->block->cut_count = from->block->cut_count;
    memcpy(to->block->cuts, from->block->cuts, sizeof to->block->cuts);
    return wide_importer(w, to, from);
}

int wide_add_edge(widener *w, const wide_kernel *k, const char *suffix, dtype type,
                  const int *indices) {
    shape s = {0};
    for (; indices[s.rank] != NO_INDEX; s.rank++) {
        s.dims[s.rank] = k->block->extents[indices[s.rank]];
    }
    /* Rows then begin at whole vectors. */
    shape padded = s;
    if (s.rank > 1) {
        padded.dims[s.rank - 1] =
            round_up(s.dims[s.rank - 1], VECTOR_BYTES / dtype_table[type].bytes);
    }
    tensor_layout layout = layout_row_major(ROLE_EDGE, type, padded);
    layout.shape = s;
    const char *name = arena_printf(w->arena, "%s%s", k->name, suffix);
    LIST_PUSH(w->arena, w->out->tensors, (mu_tensor){name, layout, 0, NO_KERNEL, k->owner});
    return w->out->tensors.count - 1;
}

expr_id wide_load(const widener *w, wide_kernel *k, int tensor, const expr_id *subscripts) {
    int param = param_of(w, k, tensor);
    return expr_load(k->block, param, subscripts, expr_strided_offset(k->block, param, subscripts));
}

void wide_store(const widener *w, wide_kernel *k, int tensor, const expr_id *subscripts,
                expr_id value) {
    block_graph *b = k->block;
    store s = {.param = param_of(w, k, tensor), .value = value};
    s.offset = expr_strided_offset(b, s.param, subscripts);
    for (int i = 0; i < b->params.at[s.param].shape.rank; i++) {
        s.subscripts[i] = subscripts[i];
        s.domain |= block_expr(b, subscripts[i])->free & ~block_part_indices(b);
    }
    LIST_PUSH(w->arena, b->stores, s);
}

void wide_list_indices(index_set set, int last, int *out) {
    FOR_EACH_INDEX(index, set & ~index_bit(last)) {
        *out++ = index;
    }
    *out++ = last;
    *out = NO_INDEX;
}

void wide_subscripts(block_graph *b, const int *indices, expr_id *out) {
    memset(out, 0, sizeof *out * MAX_RANK);
    for (int i = 0; indices[i] != NO_INDEX; i++) {
        out[i] = expr_index(b, indices[i]);
    }
}

static index_set used_indices(const block_graph *b, const bool *live) {
    index_set used = block_part_indices(b);
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        bool binds = op_table[e->op].kind == CLASS_REDUCER;
        used |= live[id] ? e->free | index_bit(binds ? e->index : NO_INDEX) : 0;
    }
    for (int i = 0; i < b->stores.count; i++) {
        used |= b->stores.at[i].domain;
    }
    return used;
}

static index_set renumbered(const rewriter *r, index_set indices) {
    index_set own = 0;
    FOR_EACH_INDEX(index, indices) {
        own |= index_bit(r->indices[index]);
    }
    return own;
}

/* The indices keep their order, on which that of some sums depends. */
static void renumber(rewriter *r, index_set used) {
    block_graph *b = r->to;
    b->index_count = b->cut_count = 0;
    memset(b->extents, 0, sizeof b->extents);
    FOR_EACH_INDEX(index, used) {
        r->indices[index] = block_add_index(b, r->from->extents[index]);
    }
    for (const cut *c = r->from->cuts; c < r->from->cuts + r->from->cut_count; c++) {
        cut *own = &b->cuts[b->cut_count++];
        *own = *c;
        own->index = r->indices[c->index];
        own->part_index = c->part_index == NO_INDEX ? NO_INDEX : r->indices[c->part_index];
    }
}

static void rewrite_all(rewriter *r, const expr_id *subscripts, expr_id *out) {
    for (int i = 0; i < MAX_RANK; i++) {
        out[i] = rewrite(r, subscripts[i]);
    }
}

wide_kernel wide_compact(const widener *w, const wide_kernel *k) {
    const block_graph *from = k->block;
    const bool *live = block_live(from, w->arena);
    rewriter r = rewriter_new(from, w->arena);
    wide_kernel own = {k->name, k->owner, r.to, .is_glue = k->is_glue, .stage = k->stage};
    expr_id at[MAX_RANK];
    renumber(&r, used_indices(from, live));
    for (expr_id id = 1; id < from->exprs.count; id++) {
        const expr *e = block_expr(from, id);
        if (live[id] && e->op == OP_LOAD && from->params.at[e->param].role == ROLE_EDGE) {
            rewrite_all(&r, e->subscripts, at);
            r.nodes[id] = wide_load(w, &own, k->args.at[e->param], at);
        } else if (live[id] && e->op == OP_LOAD) {
            r.params[e->param] = param_of(w, &own, k->args.at[e->param]);
        }
    }
    for (const store *s = from->stores.at; s < from->stores.at + from->stores.count; s++) {
        r.params[s->param] = param_of(w, &own, k->args.at[s->param]);
        rewrite_store(&r, s, renumbered(&r, s->domain));
        store *added = &r.to->stores.at[r.to->stores.count - 1];
        if (from->params.at[s->param].role == ROLE_EDGE) {
            added->offset = expr_strided_offset(r.to, added->param, added->subscripts);
        }
    }
    return own;
}

void wide_place(widener *w, int kernel) {
    wide_kernel *k = &w->kernels.at[kernel];
    k->stage = 0;
    for (int p = 0; p < k->args.count; p++) {
        int *writer = &wide_tensor(w, k->args.at[p])->writer;
        if (block_stores_to(k->block, p)) {
            *writer = kernel;
        } else if (*writer != NO_KERNEL) {
            k->stage = MAX(k->stage, w->kernels.at[*writer].stage + 1);
        }
    }
}

void wide_add(widener *w, const wide_kernel *k) {
    LIST_PUSH(w->arena, w->kernels, wide_compact(w, k));
    wide_place(w, w->kernels.count - 1);
}

bool wide_reads(const wide_kernel *k, int tensor) {
    for (int p = 0; p < k->args.count && !k->dropped; p++) {
        if (k->args.at[p] == tensor) {
            return !block_stores_to(k->block, p);
        }
    }
    return false;
}
