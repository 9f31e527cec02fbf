#include "ir/rewrite.h"

#include <stdlib.h>

#include "ir/expr.h"

/* Makes the node again in `b`, from the operands that it now names. */
static expr_id remake(block_graph *b, const expr *e) {
    if (op_table[e->op].kind == CLASS_REDUCER) {
        return expr_reduce(b, e->op, e->index, e->args[0], e->args[1], e->args[2]);
    }
    switch (e->op) {
    case OP_CONSTANT:
        return e->integer ? expr_integer(b, e->number) : expr_real(b, e->real);
    case OP_INDEX:
        return expr_index(b, e->index);
    case OP_LOAD:
        return expr_load(b, e->param, e->subscripts, e->args[0]);
    case OP_CAST:
        return expr_cast(b, e->args[0], e->integer);
    default:
        return expr_apply(b, e->op, e->args[0], e->args[1], e->args[2]);
    }
}

rewriter rewriter_new(const block_graph *from, arena *a) {
    rewriter r = {.from = from, .to = block_new(a)};
    r.nodes = ARENA_NEW(a, expr_id, from->exprs.count);
    r.params = ARENA_NEW(a, int, from->params.count);
    memset(r.params, -1, sizeof(int) * (size_t)from->params.count);
    for (int i = 0; i < MAX_INDICES; i++) {
        r.indices[i] = i;
    }
    memcpy(r.to->extents, from->extents, sizeof from->extents);
    memcpy(r.to->cuts, from->cuts, sizeof from->cuts);
    r.to->index_count = from->index_count;
    r.to->cut_count = from->cut_count;
    r.to->order = from->order;
    r.to->out_of_indices = from->out_of_indices;
    return r;
}

rewriter rewriter_keeping_params(const block_graph *from, arena *a) {
    rewriter r = rewriter_new(from, a);
    r.drops_subscripts = true;
    for (int p = 0; p < from->params.count; p++) {
        r.params[p] = p;
        LIST_PUSH(a, r.to->params, from->params.at[p]);
    }
    return r;
}

void rewriter_replace_index(rewriter *r, int index, expr_id value) {
    for (expr_id id = 1; id < r->from->exprs.count; id++) {
        const expr *e = block_expr(r->from, id);
        if (e->op == OP_INDEX && e->index == index) {
            r->nodes[id] = value;
        }
    }
}

static int rewrite_param(rewriter *r, int param) {
    if (r->params[param] < 0) {
        r->params[param] = r->to->params.count;
        LIST_PUSH(r->to->arena, r->to->params, r->from->params.at[param]);
    }
    return r->params[param];
}

static void rewrite_subscripts(rewriter *r, expr_id *subscripts) {
    for (int i = 0; i < MAX_RANK; i++) {
        subscripts[i] = r->drops_subscripts ? 0 : rewrite(r, subscripts[i]);
    }
}

expr_id rewrite(rewriter *r, expr_id id) {
    if (!id || r->nodes[id]) {
        return r->nodes[id];
    }
    expr e = *block_expr(r->from, id);
    for (int i = 0; i < ARG_COUNT; i++) {
        e.args[i] = rewrite(r, e.args[i]);
    }
    if (e.op == OP_LOAD) {
        e.param = rewrite_param(r, e.param);
        rewrite_subscripts(r, e.subscripts);
    }
    if (e.op == OP_INDEX || op_table[e.op].kind == CLASS_REDUCER) {
        e.index = r->indices[e.index];
    }
    r->nodes[id] = remake(r->to, &e);
    return r->nodes[id];
}

void rewrite_store(rewriter *r, const store *s, index_set domain) {
    store own = *s;
    own.domain = domain;
    own.value = rewrite(r, s->value);
    own.offset = rewrite(r, s->offset);
    own.when = rewrite(r, s->when);
    own.param = rewrite_param(r, s->param);
    rewrite_subscripts(r, own.subscripts);
    LIST_PUSH(r->to->arena, r->to->stores, own);
}

block_graph *block_copy(const block_graph *b, arena *a) {
    block_graph *own = arena_copy(a, b, sizeof *b);
    own->arena = a;
    own->exprs.at = arena_copy(a, b->exprs.at, sizeof(expr) * (size_t)b->exprs.count);
    own->exprs.capacity = b->exprs.count;
    own->params.at = arena_copy(a, b->params.at, sizeof(tensor_layout) * (size_t)b->params.count);
    own->params.capacity = b->params.count;
    own->stores.at = arena_copy(a, b->stores.at, sizeof(store) * (size_t)b->stores.count);
    own->stores.capacity = b->stores.count;
    return own;
}

typedef struct {
    block_graph *block;
    int index;
    expr_id value;
    expr_id *done; /* By node. */
} substitution;

static expr_id substitute(const substitution *s, expr_id id) {
    if (!expr_uses(s->block, id, s->index)) {
        return id;
    }
    expr e = *block_expr(s->block, id);
    if (e.op == OP_INDEX) {
        return s->value;
    }
    if (!s->done[id]) {
        bool hides = op_table[e.op].kind == CLASS_REDUCER && e.index == s->index;
        for (int i = hides ? ARG_LIMIT : 0; i < ARG_COUNT; i++) {
            e.args[i] = substitute(s, e.args[i]);
        }
        for (int i = 0; i < MAX_RANK; i++) {
            e.subscripts[i] = substitute(s, e.subscripts[i]);
        }
        s->done[id] = remake(s->block, &e);
    }
    return s->done[id];
}

expr_id expr_substitute(block_graph *b, expr_id id, int index, expr_id value) {
    substitution s = {b, index, value, xcalloc((size_t)b->exprs.count, sizeof(expr_id))};
    expr_id result = substitute(&s, id);
    free(s.done);
    return result;
}

expr_id expr_rebind(block_graph *b, expr_id reducer, int index) {
    const expr e = *block_expr(b, reducer);
    expr_id place = expr_index(b, index);
    expr_id term = expr_substitute(b, e.args[ARG_TERM], e.index, place);
    expr_id value = expr_substitute(b, e.args[ARG_VALUE], e.index, place);
    return expr_reduce(b, e.op, index, term, value, e.args[ARG_LIMIT]);
}
