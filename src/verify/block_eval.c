#include "verify/block_eval.h"

#include <stdlib.h>

#include "base/util.h"

enum { ANY_BLOCK = -1 };

/* One block of one kernel, with its indices bound. A node's value lasts until one of its free
 * indices is bound anew. */
typedef struct {
    const block_eval *eval;
    int kernel, block;
    const block_graph *code;
    span spans[MAX_INDICES];
    int64_t bound[MAX_INDICES];
    uint64_t now, changed_at[MAX_INDICES];
    struct {
        number value;
        uint64_t computed_at;
    } * nodes;
    uint64_t *names;    /* By parameter. */
    const store *drawn; /* A store whose value is treated as an input, or NULL. */
} frame;

static const mu_tensor *tensor_of(const frame *f, int param) {
    const mugraph *m = f->eval->mugraph;
    return &m->tensors.at[m->kernels.at[f->kernel].args[param]];
}

static void bind(frame *f, int index, int64_t value) {
    f->bound[index] = value;
    f->changed_at[index] = ++f->now;
}

static void enter_block(frame *f, int block) {
    f->block = block;
    block_spans(f->code, block, f->spans);
    FOR_EACH_INDEX(index, block_part_indices(f->code)) {
        bind(f, index, f->spans[index].begin);
    }
}

static frame *frame_new(const block_eval *e, int kernel) {
    frame *f = xcalloc(1, sizeof *f);
    f->eval = e;
    f->kernel = kernel;
    f->code = e->mugraph->codes.at[e->mugraph->kernels.at[kernel].code];
    f->now = 1;
    f->nodes = xcalloc((size_t)f->code->exprs.count, sizeof *f->nodes);
    f->names = xcalloc((size_t)f->code->params.count, sizeof *f->names);
    for (int p = 0; p < f->code->params.count; p++) {
        const mu_tensor *t = tensor_of(f, p);
        f->names[p] = world_name(e->world, e->cuts[t->node] ? e->cuts[t->node] : t->name);
    }
    return f;
}

static void frame_free(frame *f) {
    free(f->nodes);
    free(f->names);
    free(f);
}

static number value_of(frame *f, expr_id id);

static bool integer_of(frame *f, expr_id id, int64_t *out) {
    number x = value_of(f, id);
    *out = number_integer(x);
    return x.kind == NUMBER_WHOLE;
}

static int64_t stride_of(const frame *f, const mu_tensor *t, int axis) {
    if (t->layout.strides[axis] != RUN_TIME_STRIDE) {
        return t->layout.strides[axis];
    }
    const graph *g = f->eval->graph;
    const world *w = f->eval->world;
    const input_stride *stride = &graph_node(g, t->node)->strides[axis];
    uint64_t name = world_name(w, graph_node(g, stride->scalar)->name);
    return number_integer(world_input(w, name, true, 0)) * stride->unit;
}

/* Evaluates subscripts, and checks the offset that comes with them. */
static bool locate(frame *f, int param, const expr_id *subscripts, expr_id offset, point *p) {
    const mu_tensor *t = tensor_of(f, param);
    for (int i = 0; i < t->layout.shape.rank; i++) {
        if (!integer_of(f, subscripts[i], &p->at[i]) || p->at[i] < 0 ||
            p->at[i] >= t->layout.shape.dims[i]) {
            return false;
        }
    }
    point stored = *p;
    if (t->layout.page_length) {
        const graph *g = f->eval->graph;
        const node *table = graph_node(g, graph_node(g, t->node)->page_table);
        int64_t entry = p->at[0] * table->shape.dims[1] + p->at[1] / t->layout.page_length;
        world *w = f->eval->world;
        stored.at[0] = number_integer(world_input(w, world_name(w, table->name), true, entry));
        stored.at[1] %= t->layout.page_length;
    }
    int64_t left;
    bool known = integer_of(f, offset, &left);
    for (int i = 0; i < t->layout.shape.rank; i++) {
        left -= stored.at[i] * stride_of(f, t, i);
    }
    return known && left == 0;
}

static bool in_span(const span *s, int64_t at) {
    return at >= s->begin && at < s->end && (at - s->begin) % s->stride < s->tile;
}

/* Whether this block writes the point, for some value of the indices that the point's subscripts
 * leave open. If so, binds those indices. A subscript of unknown value counts as a match. */
static bool stores_here(frame *f, const store *s, const point *p, bool *located) {
    const block_graph *b = f->code;
    int64_t rank = b->params.at[s->param].shape.rank;
    index_set open = s->domain;
    for (int i = 0; i < rank; i++) {
        const expr *subscript = block_expr(b, s->subscripts[i]);
        if (subscript->op == OP_INDEX) {
            if (!in_span(&f->spans[subscript->index], p->at[i])) {
                return false;
            }
            bind(f, subscript->index, p->at[i]);
            open &= ~subscript->free;
        }
    }
    for (int64_t turn = 0; turn < block_points(b, open) && !f->eval->world->exhausted; turn++) {
        int64_t rest = turn;
        bool owned = true;
        FOR_EACH_INDEX(index, open) {
            bind(f, index, rest % b->extents[index]);
            owned &= in_span(&f->spans[index], f->bound[index]);
            rest /= b->extents[index];
        }
        int64_t wanted = 1;
        point at = {0};
        if (!owned || (s->when && integer_of(f, s->when, &wanted) && !wanted)) {
            continue;
        }
        *located = locate(f, s->param, s->subscripts, s->offset, &at);
        if (!*located || memcmp(at.at, p->at, sizeof(int64_t) * (size_t)rank) == 0) {
            return true;
        }
    }
    return false;
}

/* What the tensor holds once that block of its writer, or every block, has run. */
static number written_at(const block_eval *e, int tensor, int block, const point *p) {
    const mu_tensor *t = &e->mugraph->tensors.at[tensor];
    frame *f = frame_new(e, t->writer);
    const store *s = f->code->stores.at;
    while (tensor_of(f, s->param) != t) {
        s++;
    }
    /* A kernel may store both a tensor and its partial argmax. The tensor is compared separately,
     * so here it is an input. */
    for (const store *whole = f->code->stores.at; whole < s && !t->node; whole++) {
        f->drawn = e->cuts[tensor_of(f, whole->param)->node] ? whole : f->drawn;
    }
    number value = UNDEFINED;
    if (t->layout.role == ROLE_STATE) {
        value = world_input(e->world, f->names[s->param], dtype_is_integer(t->layout.type),
                            point_flatten(&t->layout.shape, p, t->layout.shape.rank));
    }
    int end = block == ANY_BLOCK ? block_count(f->code) : block + 1;
    for (int tried = MAX(block, 0); tried < end; tried++) {
        bool located = false;
        enter_block(f, tried);
        if (stores_here(f, s, p, &located)) {
            value = located ? value_of(f, s->value) : UNDEFINED;
            break;
        }
    }
    frame_free(f);
    return value;
}

bool is_appended_apart(const mugraph *m, const mu_tensor *t) {
    return m->launch.separate && t->layout.role == ROLE_STATE && t->writer != NO_KERNEL;
}

static number load(frame *f, const expr *x) {
    const mu_tensor *t = tensor_of(f, x->param);
    point p = {0};
    if (!locate(f, x->param, x->subscripts, x->args[0], &p)) {
        return UNDEFINED;
    }
    for (int i = 0; i < t->layout.shape.rank; i++) {
        p.at[i] = t->layout.strides[i] ? p.at[i] : 0;
    }
    if (t->writer == NO_KERNEL || (t->layout.role == ROLE_EDGE && t->node) ||
        is_appended_apart(f->eval->mugraph, t)) {
        return world_input(f->eval->world, f->names[x->param], x->integer,
                           point_flatten(&t->layout.shape, &p, t->layout.shape.rank));
    }
    /* Of what its own kernel stores, a block is sure to see only what it stored itself. */
    return written_at(f->eval, (int)(t - f->eval->mugraph->tensors.at),
                      t->writer == f->kernel ? f->block : ANY_BLOCK, &p);
}

static number reduce(frame *f, const expr *x) {
    world *w = f->eval->world;
    span s = f->spans[x->index];
    int64_t limit = s.end;
    if (x->args[ARG_LIMIT] && !integer_of(f, x->args[ARG_LIMIT], &limit)) {
        return UNDEFINED;
    }
    int64_t outer = f->bound[x->index];
    number_accumulator reduce = {0};
    limit = MIN(limit, s.end);
    for (int64_t tile = s.begin; tile < limit; tile += s.stride) {
        for (int64_t at = tile; at < MIN(tile + s.tile, limit) && !w->exhausted; at++) {
            bind(f, x->index, at);
            number term = value_of(f, x->args[ARG_TERM]);
            world_reduce(w, x->op, &reduce, term,
                         x->args[ARG_VALUE] ? value_of(f, x->args[ARG_VALUE]) : term);
        }
    }
    bind(f, x->index, outer);
    return world_reduced(w, x->op, &reduce);
}

static number compute(frame *f, const expr *x) {
    world *w = f->eval->world;
    if (x->op == OP_CONSTANT) {
        return x->integer ? number_whole(x->number) : w->arithmetic->constant(x->real);
    }
    if (x->op == OP_INDEX || x->op == OP_LOAD) {
        return x->op == OP_INDEX ? number_whole(f->bound[x->index]) : load(f, x);
    }
    if (op_table[x->op].kind == CLASS_REDUCER) {
        return reduce(f, x);
    }
    number args[ARG_COUNT] = {0};
    for (int i = 0; i < op_table[x->op].arity; i++) {
        args[i] = value_of(f, x->args[i]);
    }
    return x->op == OP_CAST && !x->integer ? args[0] : world_apply(w, x->op, args);
}

static number value_of(frame *f, expr_id id) {
    const expr *x = block_expr(f->code, id);
    if (f->drawn && id == f->drawn->value) {
        return world_input(f->eval->world, f->names[f->drawn->param], x->integer,
                           number_integer(value_of(f, f->drawn->offset)));
    }
    bool current = f->nodes[id].computed_at > 0;
    for (index_set free = x->free; free && current; free &= free - 1) {
        current = f->nodes[id].computed_at >= f->changed_at[__builtin_ctzll(free)];
    }
    if (!current) {
        if (!world_enter(f->eval->world)) {
            return UNDEFINED;
        }
        f->nodes[id].value = compute(f, x);
        f->nodes[id].computed_at = f->now;
        world_leave(f->eval->world);
    }
    return f->nodes[id].value;
}

number block_eval_at(const block_eval *e, int tensor, const point *p) {
    return written_at(e, tensor, ANY_BLOCK, p);
}
