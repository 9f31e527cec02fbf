#include "passes/widen/widen.h"

#include "base/util.h"
#include "ir/expr.h"
#include "passes/widen/widener.h"

bool widen_counts_rows(const block_graph *b, int rows) {
    bool by_row = false;
    for (int p = 0; p < b->params.count; p++) {
        by_row |= b->params.at[p].role == ROLE_STEP ||
                  (b->params.at[p].role == ROLE_EDGE && !block_stores_to(b, p));
    }
    for (int i = 0; i < b->stores.count; i++) {
        by_row &= (b->stores.at[i].domain & index_bit(PREFILL_ROW_INDEX)) != 0;
    }
    return by_row && b->extents[PREFILL_ROW_INDEX] == rows;
}

static bool has_partial_cut(const block_graph *b) {
    bool found = false;
    for (int i = 0; i < b->cut_count; i++) {
        found |= b->cuts[i].part_index != NO_INDEX;
    }
    return found;
}

/* The merge of a single split is that split's mean. */
static void skip_single_merges(rewriter *r) {
    for (expr_id id = 1; id < r->from->exprs.count; id++) {
        const expr *e = block_expr(r->from, id);
        if (e->op == OP_SOFTMAX && r->from->extents[e->index] == 1 && !e->args[ARG_LIMIT]) {
            r->nodes[id] = expr_substitute(r->to, rewrite(r, e->args[ARG_VALUE]), e->index,
                                           expr_integer(r->to, 0));
        }
    }
}

/* A narrow kernel over the wide step's tensors. It states the rounding that a tag would do. */
static wide_kernel take_over(widener *w, const mugraph *narrow, const mu_kernel *kernel) {
    block_graph *from = narrow->codes.at[kernel->code];
    wide_kernel source = {kernel->name, kernel->owner, from,
                          .args = {kernel->args, from->params.count}};
    wide_kernel k;
    rewriter r = wide_begin_copy(w, &source, &k);
    if (!w->one_order) {
        skip_single_merges(&r);
    }
    for (const store *s = from->stores.at; s < from->stores.at + from->stores.count; s++) {
        const tensor_layout *to = &from->params.at[s->param];
        rewrite_store(&r, s, s->domain);
        expr_id *value = &k.block->stores.at[k.block->stores.count - 1].value;
        if (w->one_order && to->role == ROLE_EDGE && to->type == DTYPE_F32 && !to->exact) {
            *value = expr_apply(k.block, OP_ROUND_EDGE, *value, 0, 0);
        }
    }
    return wide_compact(w, &k);
}

static void add_kernel(widener *w, const mugraph *narrow, const mu_kernel *kernel) {
    wide_kernel k = take_over(w, narrow, kernel);
    k = skip_copies(w, &k);
    if (widen_product(w, &k) || widen_attention(w, &k)) {
        return;
    }
    k = skip_empty_splits(w, &k);
    contraction_form form;
    k.is_glue = !has_partial_cut(k.block) && !form_contraction(k.block, &form) &&
                !form_routed(k.block, &form);
    k.block->cut_count = k.is_glue ? 0 : k.block->cut_count;
    wide_add(w, &k);
}

static const int *count_readers(const mugraph *m, arena *a) {
    int *readers = ARENA_NEW(a, int, m->tensors.count);
    for (const mu_kernel *k = m->kernels.at; k < m->kernels.at + m->kernels.count; k++) {
        for (int p = 0; p < m->codes.at[k->code]->params.count; p++) {
            readers[k->args[p]] += !block_stores_to(m->codes.at[k->code], p);
        }
    }
    return readers;
}

/* A glue kernel goes if nothing reads what it stores. */
static void drop_unread(widener *w) {
    bool *read = ARENA_NEW(w->arena, bool, w->out->tensors.count);
    for (wide_kernel *k = w->kernels.at + w->kernels.count; k-- > w->kernels.at;) {
        bool wanted = !k->is_glue;
        for (int i = 0; i < k->block->stores.count; i++) {
            int tensor = k->args.at[k->block->stores.at[i].param];
            wanted |= read[tensor] || wide_tensor(w, tensor)->layout.role != ROLE_EDGE;
        }
        k->dropped |= !wanted;
        for (int p = 0; p < k->args.count && !k->dropped; p++) {
            read[k->args.at[p]] = true;
        }
    }
}

static int share_code(mugraph *m, const block_graph *b, arena *a) {
    int code = 0;
    while (code < m->codes.count && !block_equal(m->codes.at[code], b)) {
        code++;
    }
    if (code == m->codes.count) {
        LIST_PUSH(a, m->codes, block_copy(b, a));
    }
    return code;
}

/* Lists the kernels by stage and owner, and keeps only the edges that they use. */
static void list_kernels(widener *w, arena *a, mugraph *out) {
    const mugraph *all = w->out;
    int outer = mugraph_outer_count(all);
    int *numbers = ARENA_NEW(w->arena, int, all->tensors.count);
    for (int i = 0; i < all->tensors.count; i++) {
        numbers[i] = i < outer ? i : -1;
    }
    for (int i = 0; i < outer; i++) {
        LIST_PUSH(a, out->tensors, all->tensors.at[i]);
    }
    for (int i = 0; i < w->kernels.count; i++) {
        out->stage_count =
            MAX(out->stage_count, w->kernels.at[i].dropped ? 0 : w->kernels.at[i].stage + 1);
    }
    int ranks = mugraph_ranks(out);
    for (int turn = 0; turn < out->stage_count * ranks; turn++) {
        for (const wide_kernel *own = w->kernels.at; own < w->kernels.at + w->kernels.count;
             own++) {
            if (own->dropped || own->stage * ranks + own->owner != turn) {
                continue;
            }
            wide_kernel k = wide_compact(w, own);
            int *args = ARENA_NEW(a, int, k.args.count);
            for (int p = 0; p < k.args.count; p++) {
                int *number = &numbers[k.args.at[p]];
                if (*number < 0) {
                    *number = out->tensors.count;
                    LIST_PUSH(a, out->tensors, all->tensors.at[k.args.at[p]]);
                    out->tensors.at[*number].name =
                        arena_printf(a, "%s", out->tensors.at[*number].name);
                }
                args[p] = *number;
                if (block_stores_to(k.block, p)) {
                    out->tensors.at[*number].writer = out->kernels.count;
                }
            }
            LIST_PUSH(a, out->kernels,
                      (mu_kernel){arena_printf(a, "%s", k.name), share_code(out, k.block, a), args,
                                  k.stage, .owner = k.owner});
        }
    }
}

void widen(const mugraph *narrow, int rows, bool one_order, arena *a, mugraph *out) {
    arena scratch = {0};
    mugraph all = {.ranks = narrow->ranks};
    widener w = {&scratch, &all, .readers = count_readers(narrow, &scratch),
                 .one_order = one_order};
    for (const mu_tensor *t = narrow->tensors.at; t < narrow->tensors.at + narrow->tensors.count;
         t++) {
        mu_tensor own = *t;
        own.writer = NO_KERNEL;
        if (t->layout.role == ROLE_EDGE) {
            own.layout = layout_row_major(ROLE_EDGE, t->layout.type, t->layout.shape);
            own.layout.shared = t->layout.shared;
        }
        LIST_PUSH(&scratch, all.tensors, own);
    }
    for (int k = 0; k < narrow->kernels.count; k++) {
        add_kernel(&w, narrow, &narrow->kernels.at[k]);
    }
    drop_unread(&w);
    join_glue(&w);
    *out = (mugraph){.ranks = narrow->ranks, .launch = {.wide_rows = rows, .one_order = one_order}};
    list_kernels(&w, a, out);
    arena_free(&scratch);
}
