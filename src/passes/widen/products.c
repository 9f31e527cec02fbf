/* A kernel around a product becomes up to three: its operand, the product, and its epilogue. */
#include "base/util.h"
#include "ir/expr.h"
#include "ir/runs.h"
#include "passes/widen/widener.h"

enum {
    /* With fewer outputs a product may be a router, whose order must not turn on a rounding. */
    LEAST_NARROWED_OUTPUTS = 1024,
    /* With this many rows, an operand that a product writes lies by columns, as its sums do. */
    LEAST_TURNED_ROWS = 64,
    /* With more, the registers hold the segments' sums of only one matrix. */
    MOST_PAIRED_ROWS = 64,
    RECENT_KERNELS = 16,
};

/* A node of the narrow kernel that an earlier kernel now stores. */
typedef struct {
    expr_id node;
    int tensor;
    int indices[MAX_RANK + 2];
} stored_node;

typedef struct {
    widener *widener;
    const wide_kernel *source;
    contraction_form form;
    bool is_routed;
    dtype type;
    LIST(stored_node) before; /* What the operand's kernel stores. */
    bool reduces;             /* The epilogue has a reducer of its own. */
    bool reads_tiles;         /* The epilogue loads an edge at each output. */
} product;

static bool is_product(const product *p, expr_id id) {
    bool found = false;
    for (int m = 0; m < p->form.count; m++) {
        found |= p->form.products[m] == id;
    }
    return found;
}

static void store_before(product *p, expr_id id, int last) {
    for (int i = 0; i < p->before.count; i++) {
        if (p->before.at[i].node == id) {
            return;
        }
    }
    stored_node own = {.node = id};
    wide_list_indices(block_expr(p->source->block, id)->free, last, own.indices);
    LIST_PUSH(p->widener->arena, p->before, own);
}

/* What the epilogue reduces for whole rows, as a norm's factor, is computed with the operand. */
static void survey_epilogue(product *p, expr_id id, bool *seen) {
    const block_graph *b = p->source->block;
    const expr *e = block_expr(b, id);
    if (!id || seen[id] || is_product(p, id)) {
        return;
    }
    seen[id] = true;
    if (e->reduces && !e->integer && e->free && !(e->free & ~p->form.rows)) {
        store_before(p, id, index_last(e->free));
        return;
    }
    p->reduces |= op_table[e->op].kind == CLASS_REDUCER;
    p->reads_tiles |=
        e->op == OP_LOAD && b->params.at[e->param].role == ROLE_EDGE && expr_uses(b, id, p->form.n);
    for (int i = 0; i < ARG_COUNT; i++) {
        survey_epilogue(p, e->args[i], seen);
    }
}

static bool is_over_outputs(const product *p, const store *s) {
    return s->domain & index_bit(p->form.n);
}

/* An operand that is an edge, and is read nowhere else, is simply stored in the matrix's type. */
static bool narrow_operand(const product *p) {
    const widener *w = p->widener;
    const block_graph *b = p->source->block;
    const expr *e = block_expr(b, p->form.operand);
    if (e->op != OP_LOAD || b->params.at[e->param].role != ROLE_EDGE) {
        return false;
    }
    int tensor = p->source->args.at[e->param];
    tensor_layout *layout = &wide_tensor(w, tensor)->layout;
    int loads = 0;
    for (const expr *other = b->exprs.at + 1; other < b->exprs.at + b->exprs.count; other++) {
        loads += other->op == OP_LOAD && other->param == e->param;
    }
    int64_t stride;
    if (w->readers[tensor] > 1 || loads > 1 || layout->shared || p->before.count ||
        !expr_stride(b, e->args[0], p->form.k, &stride) || stride != 1 ||
        !expr_rest_divisible(b, e->args[0], p->form.k, VECTOR_BYTES / 2)) {
        return false;
    }
    layout->type = p->type;
    int64_t rows = layout->shape.dims[0];
    if (!w->kernels.at[wide_tensor(w, tensor)->writer].is_glue && layout->shape.rank == 2 &&
        rows % LEAST_TURNED_ROWS == 0 && dtype_is_half(p->type)) {
        layout->strides[0] = 1;
        layout->strides[1] = rows;
    }
    return true;
}

/* An equal kernel with the same inputs, as q, k and v have for their operand; or NULL. */
static const wide_kernel *find_twin(const widener *w, const wide_kernel *k) {
    for (int i = MAX(0, w->kernels.count - RECENT_KERNELS); i < w->kernels.count; i++) {
        const wide_kernel *other = &w->kernels.at[i];
        bool same = other->owner == k->owner && block_equal(other->block, k->block);
        for (int p = 0; p < k->args.count && same; p++) {
            same = other->args.at[p] == k->args.at[p] || block_stores_to(k->block, p);
        }
        if (same) {
            return other;
        }
    }
    return NULL;
}

static void add_operand(product *p) {
    widener *w = p->widener;
    wide_kernel k = wide_begin(w, p->source, ".operand");
    rewriter r = wide_importer(w, &k, p->source);
    store_before(p, p->form.operand, p->form.k);
    for (stored_node *own = p->before.at; own < p->before.at + p->before.count; own++) {
        bool is_operand = own->node == p->form.operand;
        expr_id at[MAX_RANK];
        own->tensor = wide_add_edge(w, &k, is_operand ? "" : ".factor",
                                    is_operand ? p->type : DTYPE_F32, own->indices);
        wide_subscripts(k.block, own->indices, at);
        wide_store(w, &k, own->tensor, at, rewrite(&r, own->node));
    }
    k = wide_compact(w, &k);
    k = wide_compact(w, &k);
    const wide_kernel *twin = find_twin(w, &k);
    for (int i = 0; i < p->before.count && twin; i++) {
        p->before.at[i].tensor = twin->args.at[twin->block->stores.at[i].param];
    }
    if (!twin) {
        wide_add(w, &k);
    }
}

/* Begins a kernel in which the nodes of the operand's kernel are loads. */
static rewriter begin_after(const product *p, const char *suffix, wide_kernel *k) {
    *k = wide_begin(p->widener, p->source, suffix);
    rewriter r = wide_importer(p->widener, k, p->source);
    for (const stored_node *own = p->before.at; own < p->before.at + p->before.count; own++) {
        expr_id at[MAX_RANK];
        wide_subscripts(k->block, own->indices, at);
        r.nodes[own->node] = wide_load(p->widener, k, own->tensor, at);
    }
    return r;
}

/* The cut of the outputs says what share of the workers the product should count on. */
static rewriter begin_product(const product *p, wide_kernel *k) {
    const block_graph *from = p->source->block;
    rewriter r = begin_after(p, "", k);
    k->is_glue = false;
    k->block->order = p->widener->one_order ? from->order : (sum_order){0};
    k->block->cuts[k->block->cut_count] = *block_cut(from, p->form.n);
    k->block->cuts[k->block->cut_count++].part_index = NO_INDEX;
    return r;
}

/* An argmax keeps its cut, since the edges after it round each part's largest term. */
static rewriter begin_epilogue(const product *p, wide_kernel *k) {
    rewriter r = begin_after(p, p->form.ranked ? ".argmax" : ".sum", k);
    if (p->form.ranked) {
        k->is_glue = false;
        k->block->cuts[k->block->cut_count++] = *block_cut(p->source->block, p->form.n);
    }
    return r;
}

static bool narrows_results(const product *p) {
    return !p->widener->one_order && p->type == DTYPE_BF16 &&
           p->source->block->extents[p->form.n] >= LEAST_NARROWED_OUTPUTS;
}

/* The store of an output that holds the ranked terms, or NULL. */
static const store *store_of_ranked(const product *p) {
    const block_graph *b = p->source->block;
    for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
        const tensor_layout *layout = &b->params.at[s->param];
        if (s->value == p->form.ranked && layout->role == ROLE_OUTPUT &&
            layout->type == DTYPE_F32) {
            return s;
        }
    }
    return NULL;
}

static void add_with_epilogue(const product *p) {
    widener *w = p->widener;
    const block_graph *from = p->source->block;
    wide_kernel k;
    rewriter r = begin_product(p, &k);
    for (const store *s = from->stores.at; s < from->stores.at + from->stores.count; s++) {
        tensor_layout *to = &wide_tensor(w, p->source->args.at[s->param])->layout;
        if (is_over_outputs(p, s)) {
            rewrite_store(&r, s, s->domain);
            bool narrows = to->role == ROLE_EDGE && to->type == DTYPE_F32 && !to->shared;
            to->type = narrows && narrows_results(p) ? DTYPE_BF16 : to->type;
        }
    }
    wide_add(w, &k);
    if (!p->form.ranked) {
        return;
    }
    r = begin_epilogue(p, &k);
    const store *terms = store_of_ranked(p);
    expr_id at[MAX_RANK];
    for (int i = 0; i < MAX_RANK; i++) {
        at[i] = rewrite(&r, terms->subscripts[i]);
    }
    r.nodes[p->form.ranked] = wide_load(w, &k, p->source->args.at[terms->param], at);
    for (const store *s = from->stores.at; s < from->stores.at + from->stores.count; s++) {
        if (!is_over_outputs(p, s)) {
            rewrite_store(&r, s, s->domain);
        }
    }
    wide_add(w, &k);
}

static bool parts_matrices(const product *p) {
    const block_graph *b = p->source->block;
    return p->widener->one_order && p->form.count > 1 && b->order.groups < ORDER_SEGMENTS &&
           !p->is_routed && block_points(b, p->form.rows) > MOST_PAIRED_ROWS;
}

/* Each group of segments is one part of a cyclic cut. */
static void add_apart(const product *p, int tile, int parts) {
    widener *w = p->widener;
    const block_graph *from = p->source->block;
    wide_kernel k;
    wide_kernel sum;
    rewriter r;
    rewriter rest = begin_epilogue(p, &sum);
    int indices[MAX_RANK + 2] = {NO_INDEX};
    int together = parts_matrices(p) ? 1 : p->form.count;
    for (int m = 0; m < p->form.count; m++) {
        if (m % together == 0) {
            r = begin_product(p, &k);
            cut *outputs = &k.block->cuts[k.block->cut_count - 1];
            outputs->parts = MAX(1, outputs->parts * together / p->form.count);
        }
        if (m % together == 0 && parts > 1) {
            indices[0] = block_add_index(k.block, parts);
            k.block->cuts[k.block->cut_count++] = (cut){p->form.k, indices[0], parts, tile, true};
        }
        expr_id id = p->form.products[m];
        expr_id at[MAX_RANK];
        wide_list_indices(block_expr(from, id)->free, p->form.n, indices + (parts > 1));
        int tensor =
            wide_add_edge(w, &k, ".parts", narrows_results(p) ? DTYPE_BF16 : DTYPE_F32, indices);
        wide_subscripts(k.block, indices, at);
        wide_store(w, &k, tensor, at, rewrite(&r, id));
        for (int part = 0; part < parts; part++) {
            for (int i = 0; indices[i] != NO_INDEX; i++) {
                at[i] = i == 0 && parts > 1 ? expr_integer(sum.block, part)
                                            : expr_index(sum.block, indices[i]);
            }
            expr_id own = wide_load(w, &sum, tensor, at);
            rest.nodes[id] = part ? expr_apply(sum.block, OP_ADD, rest.nodes[id], own, 0) : own;
        }
        if ((m + 1) % together == 0) {
            wide_add(w, &k);
        }
    }
    for (const store *s = from->stores.at; s < from->stores.at + from->stores.count; s++) {
        rewrite_store(&rest, s, s->domain);
    }
    wide_add(w, &sum);
}

bool widen_product(widener *w, const wide_kernel *k) {
    const block_graph *b = k->block;
    product p = {w, .source = k};
    p.is_routed = !form_contraction(b, &p.form);
    if ((w->one_order && !b->order.groups) || (p.is_routed && !form_routed(b, &p.form)) ||
        __builtin_popcountll(p.form.rows) + 2 > MAX_RANK) {
        return false;
    }
    p.type =
        b->order.groups ? b->params.at[block_expr(b, p.form.weights[0])->param].type : DTYPE_F32;
    bool *seen = ARENA_NEW(w->arena, bool, b->exprs.count);
    for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
        survey_epilogue(&p, is_over_outputs(&p, s) ? s->value : p.form.ranked, seen);
    }
    if (!narrow_operand(&p)) {
        add_operand(&p);
    }
    int groups = w->one_order ? b->order.groups : 1;
    int tile = ORDER_BLOCK * ORDER_SEGMENTS / groups;
    int parts = (int)MIN(groups, ceil_div(b->extents[p.form.k], tile));
    /* Tensor cores would idle while a long step's epilogue waited for its loads. */
    bool waits = p.reads_tiles && !w->one_order;
    if (parts > 1 || parts_matrices(&p) || p.reduces || waits ||
        (p.form.ranked && !store_of_ranked(&p))) {
        add_apart(&p, tile, parts);
    } else {
        add_with_epilogue(&p);
    }
    return true;
}
