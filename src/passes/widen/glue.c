/* Joins kernels without a product. Each stage costs a barrier and a trip to L2, so a kernel
 * computes again what the one before it would store, if that saves a stage. */
#include "base/util.h"
#include "ir/expr.h"
#include "passes/widen/widener.h"

/* The store of the tensor, if its kernel does nothing else and can be computed at any point. */
static const store *sole_store(const widener *w, int tensor) {
    const mu_tensor *t = wide_tensor(w, tensor);
    const wide_kernel *k = t->writer == NO_KERNEL ? NULL : &w->kernels.at[t->writer];
    if (!k || !k->is_glue || k->block->stores.count > 1 || t->layout.role != ROLE_EDGE ||
        t->layout.shared) {
        return NULL;
    }
    const block_graph *b = k->block;
    bool fits = !b->stores.at->when;
    for (int i = 0; i < t->layout.shape.rank; i++) {
        op_kind op = block_expr(b, b->stores.at->subscripts[i])->op;
        fits &= op == OP_INDEX || op == OP_CONSTANT;
    }
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        fits &= op_table[e->op].kind != CLASS_REDUCER ||
                (order_of_sum(b, e) == SUM_SERIAL && !(b->stores.at->domain & index_bit(e->index)));
    }
    return fits ? b->stores.at : NULL;
}

/* Whether the load is of the whole edge, at the points of one of the kernel's stores. */
static bool loads_all(const block_graph *b, const expr *load) {
    const shape *s = &b->params.at[load->param].shape;
    bool all = block_points(b, load->free) == shape_elements(s);
    for (int i = 0; i < s->rank; i++) {
        all &= expr_counts(b, load->subscripts[i], s->dims[i]);
    }
    bool stored = false;
    for (int i = 0; i < b->stores.count; i++) {
        stored |= b->stores.at[i].domain == load->free;
    }
    return all && stored;
}

/* A copy of the kernel that computes the tensor in place of loading it. With `stores`, it also
 * stores the tensor if it can. */
static wide_kernel inline_edge(const widener *w, const wide_kernel *source, int tensor,
                               bool stores) {
    const block_graph *from = source->block;
    const wide_kernel *writer = &w->kernels.at[wide_tensor(w, tensor)->writer];
    const store *s = writer->block->stores.at;
    wide_kernel k;
    rewriter r = wide_begin_copy(w, source, &k);
    int first_index = k.block->index_count;
    for (int i = 0; i < writer->block->index_count; i++) {
        block_add_index(k.block, writer->block->extents[i]);
    }
    for (expr_id id = 1; id < from->exprs.count; id++) {
        const expr *e = block_expr(from, id);
        if (e->op != OP_LOAD || source->args.at[e->param] != tensor) {
            continue;
        }
        rewriter inner = wide_importer(w, &k, writer);
        expr_id at[MAX_RANK];
        for (int i = 0; i < writer->block->index_count; i++) {
            inner.indices[i] = first_index + i;
        }
        for (int i = 0; i < MAX_RANK; i++) {
            const expr *own = block_expr(writer->block, s->subscripts[i]);
            at[i] = rewrite(&r, e->subscripts[i]);
            if (own->op == OP_INDEX) {
                rewriter_replace_index(&inner, own->index, at[i]);
            }
        }
        r.nodes[id] = rewrite(&inner, s->value);
        if (stores && loads_all(from, e)) {
            wide_store(w, &k, tensor, at, r.nodes[id]);
            stores = false;
        }
    }
    for (s = from->stores.at; s < from->stores.at + from->stores.count; s++) {
        rewrite_store(&r, s, s->domain);
    }
    return wide_compact(w, &k);
}

static bool has_room(const widener *w, const wide_kernel *k, int tensor) {
    const block_graph *other = w->kernels.at[wide_tensor(w, tensor)->writer].block;
    return k->block->index_count + other->index_count <= MAX_INDICES;
}

wide_kernel skip_copies(widener *w, const wide_kernel *k) {
    for (int p = 0; p < k->args.count; p++) {
        int tensor = k->args.at[p];
        const store *s = sole_store(w, tensor);
        const block_graph *b = s ? w->kernels.at[wide_tensor(w, tensor)->writer].block : NULL;
        if (s && block_expr(b, s->value)->op == OP_LOAD && block_expr(b, s->value)->reads_edge &&
            w->readers[tensor] == 1 && has_room(w, k, tensor)) {
            wide_kernel own = inline_edge(w, k, tensor, false);
            return skip_copies(w, &own);
        }
    }
    return *k;
}

static int64_t most_points(const block_graph *b) {
    int64_t most = 0;
    for (int i = 0; i < b->stores.count; i++) {
        most = MAX(most, block_points(b, b->stores.at[i].domain));
    }
    return most;
}

/* The first kernel before `end` that reads the tensor, or NO_KERNEL. */
static int first_reader(const widener *w, int tensor, int end) {
    for (int k = wide_tensor(w, tensor)->writer + 1; k < end; k++) {
        if (wide_reads(&w->kernels.at[k], tensor)) {
            return k;
        }
    }
    return NO_KERNEL;
}

/* An edge that delays the kernel by a stage, and that it would not compute many times; or -1. */
static int find_delaying(const widener *w, const wide_kernel *k) {
    for (int p = 0; p < k->args.count && k->is_glue; p++) {
        const mu_tensor *t = wide_tensor(w, k->args.at[p]);
        if (!block_stores_to(k->block, p) && sole_store(w, k->args.at[p]) && k->stage > 1 &&
            w->kernels.at[t->writer].stage == k->stage - 1 && has_room(w, k, k->args.at[p]) &&
            most_points(k->block) <= shape_elements(&t->layout.shape)) {
            return k->args.at[p];
        }
    }
    return -1;
}

void join_glue(widener *w) {
    for (int i = 0; i < w->kernels.count; i++) {
        wide_kernel *k = &w->kernels.at[i];
        wide_place(w, i);
        for (int tensor; (tensor = find_delaying(w, k)) >= 0;) {
            int writer = wide_tensor(w, tensor)->writer;
            bool is_first = first_reader(w, tensor, i) == NO_KERNEL;
            k->dropped = true;
            bool is_wanted = first_reader(w, tensor, w->kernels.count) != NO_KERNEL;
            *k = inline_edge(w, k, tensor, is_first && is_wanted);
            wide_place(w, i);
            w->kernels.at[writer].dropped = !is_wanted || wide_tensor(w, tensor)->writer == i;
        }
    }
}
