/* Attention's kernel becomes one for its queries, one for each append, and one that only streams.
 * The last skips the splits that are empty, so their merge must not read them. */
#include <float.h>
#include <math.h>

#include "base/util.h"
#include "ir/expr.h"
#include "passes/widen/widener.h"

/* An append has an index of its own for the rows, which takes the place of the first. */
static void add_append(widener *w, const wide_kernel *source, const store *s) {
    const block_graph *from = source->block;
    wide_kernel k = wide_begin(w, source, ".append");
    rewriter r = wide_importer(w, &k, source);
    index_set rows = block_expr(from, s->subscripts[1])->free;
    r.indices[index_last(rows)] = PREFILL_ROW_INDEX;
    for (expr_id id = 1; id < from->exprs.count; id++) {
        const expr *e = block_expr(from, id);
        if (e->op == OP_EQUAL && e->free & block_part_indices(from)) {
            r.nodes[id] = expr_integer(k.block, 1);
        }
    }
    rewrite_store(&r, s, (s->domain & ~rows) | index_bit(PREFILL_ROW_INDEX));
    wide_add(w, &k);
}

/* Heads come first, so that the queries which share keys lie together for a request's rows. */
static expr_id add_queries(widener *w, const wide_kernel *source, const attention_form *form,
                           wide_kernel *reader) {
    const block_graph *from = source->block;
    int indices[MAX_RANK + 2];
    expr_id at[MAX_RANK];
    wide_list_indices(form->points, NO_INDEX, indices);
    wide_list_indices(form->serial | form->members, form->key.column,
                      indices + __builtin_popcountll(form->points));
    wide_kernel k = wide_begin(w, source, ".queries");
    rewriter r = wide_importer(w, &k, source);
    dtype type = from->params.at[block_expr(from, form->key.load)->param].type;
    int tensor = wide_add_edge(w, &k, "", from->order.round ? type : DTYPE_F32, indices);
    wide_subscripts(k.block, indices, at);
    wide_store(w, &k, tensor, at, rewrite(&r, form->query));
    wide_add(w, &k);
    wide_subscripts(reader->block, indices, at);
    return wide_load(w, reader, tensor, at);
}

bool widen_attention(widener *w, const wide_kernel *source) {
    const block_graph *from = source->block;
    attention_form form;
    if (!form_attention(from, &form) || form.serial != index_bit(PREFILL_ROW_INDEX) ||
        !form.limit || (w->one_order && from->order.round != form.split->tile)) {
        return false;
    }
    for (int i = 0; i < form.appends; i++) {
        add_append(w, source, &from->stores.at[i]);
    }
    wide_kernel k;
    rewriter r = wide_begin_copy(w, source, &k);
    k.block->order = w->one_order ? from->order : (sum_order){0};
    r.nodes[form.query] = add_queries(w, source, &form, &k);
    for (int i = form.appends; i < from->stores.count; i++) {
        rewrite_store(&r, &from->stores.at[i], from->stores.at[i].domain);
    }
    wide_add(w, &k);
    return true;
}

/* The value of a load of attention's partial results, if its split is not empty. */
static expr_id load_split(const widener *w, wide_kernel *k, int tensor, expr_id *at) {
    const wide_kernel *writer = &w->kernels.at[wide_tensor(w, tensor)->writer];
    const block_graph *from = writer->block;
    block_graph *b = k->block;
    attention_form form;
    if (!form_attention(from, &form) || form.appends || !form.limit || form.split->parts == 1) {
        return 0;
    }
    const store *s = from->stores.at;
    while (writer->args.at[s->param] != tensor) {
        s++;
    }
    int axis = 0;
    while (block_expr(from, s->subscripts[axis])->free != index_bit(form.split->part_index)) {
        axis++;
    }
    rewriter r = wide_importer(w, k, writer);
    rewriter_replace_index(&r, PREFILL_ROW_INDEX, at[0]);
    expr_id limit = expr_clamp(b, rewrite(&r, form.limit), from->extents[form.t] + 1);
    expr_id used = expr_with(b, OP_QUOTIENT, expr_with(b, OP_ADD, limit, form.split->tile - 1),
                             form.split->tile);
    expr_id holds = expr_apply(b, OP_LESS, at[axis], used, 0);
    at[axis] = expr_apply(b, OP_SELECT, holds, at[axis], expr_integer(b, 0));
    double empty = s == form.mean ? 0 : s == form.total ? -INFINITY : -FLT_MAX;
    return expr_apply(b, OP_SELECT, expr_cast(b, holds, false), wide_load(w, k, tensor, at),
                      expr_real(b, empty));
}

wide_kernel skip_empty_splits(const widener *w, const wide_kernel *source) {
    const block_graph *from = source->block;
    wide_kernel k;
    rewriter r = wide_begin_copy(w, source, &k);
    for (expr_id id = 1; id < from->exprs.count; id++) {
        const expr *e = block_expr(from, id);
        if (e->op == OP_LOAD && from->params.at[e->param].role == ROLE_EDGE) {
            expr_id at[MAX_RANK];
            for (int i = 0; i < MAX_RANK; i++) {
                at[i] = rewrite(&r, e->subscripts[i]);
            }
            r.nodes[id] = load_split(w, &k, source->args.at[e->param], at);
        }
    }
    for (const store *s = from->stores.at; s < from->stores.at + from->stores.count; s++) {
        rewrite_store(&r, s, s->domain);
    }
    return wide_compact(w, &k);
}
