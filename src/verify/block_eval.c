#include "verify/block_eval.h"

#include <stddef.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"
#include "verify/direct_loads.h"

enum { ANY_BLOCK = -1, KEPT_RESULTS = 1 << 16, DOT_TERMS = 64 };

/* What all frames of a kernel share. */
typedef struct {
    uint64_t *names;           /* By parameter. */
    const direct_load **loads; /* By node; NULL for all but direct loads of inputs. */
} kernel_facts;

/* A reducer's value in one block, at one point of its free indices. */
typedef struct {
    int kernel, block;
    expr_id node, drawn;
    int64_t place;
    number value;
} kept_result;

/* A request and a position of a cache, to which no row of a block appends. */
typedef struct {
    int64_t is_set, block, request, position;
} missed_place;

/* The state of one call of block_eval_at. */
typedef struct {
    const block_eval *eval;
    arena arena;
    kernel_facts *kernels;
    /* The latest results of inner reducers. Attention's scores would else be computed again for
     * their max, their total and each column of values. */
    kept_result *results;
    /* By tensor, the latest. Without it, each element of a key would try all rows of a wide step.
     */
    missed_place *missed;
    int loops; /* Reducers that are under way. */
} evaluation;

/* One block of one kernel, with its indices bound. A node's value lasts until one of its free
 * indices is bound anew. */
typedef struct {
    const block_eval *eval;
    evaluation *shared;
    int kernel, block;
    const block_graph *code;
    span spans[MAX_INDICES];
    int64_t bound[MAX_INDICES];
    uint64_t now, changed_at[MAX_INDICES];
    struct {
        number value;
        uint64_t computed_at;
    } * nodes;
    kernel_facts facts;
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

/* Whether its loads are drawn, and not followed into the kernel that writes it. */
static bool is_input(const mugraph *m, const mu_tensor *t) {
    return t->writer == NO_KERNEL || (t->layout.role == ROLE_EDGE && t->node) ||
           is_appended_apart(m, t);
}

static kernel_facts find_facts(const frame *f) {
    const block_eval *e = f->eval;
    const block_graph *b = f->code;
    arena *a = &f->shared->arena;
    kernel_facts facts = {ARENA_NEW(a, uint64_t, b->params.count),
                          ARENA_NEW(a, const direct_load *, b->exprs.count)};
    for (int p = 0; p < b->params.count; p++) {
        const mu_tensor *t = tensor_of(f, p);
        facts.names[p] = world_name(e->world, e->cuts[t->node] ? e->cuts[t->node] : t->name);
    }
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *x = block_expr(b, id);
        if (x->op == OP_LOAD && is_input(e->mugraph, tensor_of(f, x->param))) {
            facts.loads[id] = direct_load_find(b, x, &tensor_of(f, x->param)->layout, a);
        }
    }
    return facts;
}

static frame *frame_new(evaluation *s, int kernel) {
    const block_eval *e = s->eval;
    frame *f = xcalloc(1, sizeof *f);
    f->eval = e;
    f->shared = s;
    f->kernel = kernel;
    f->code = e->mugraph->codes.at[e->mugraph->kernels.at[kernel].code];
    f->now = 1;
    f->nodes = xcalloc((size_t)f->code->exprs.count, sizeof *f->nodes);
    if (!s->kernels[kernel].names) {
        s->kernels[kernel] = find_facts(f);
    }
    f->facts = s->kernels[kernel];
    return f;
}

static void frame_free(frame *f) {
    free(f->nodes);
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
    missed_place place = {true, f->block, p->at[0], p->at[1]};
    missed_place *missed =
        &f->shared->missed[tensor_of(f, s->param) - f->eval->mugraph->tensors.at];
    if (memcmp(missed, &place, sizeof place) == 0) {
        return false;
    }
    index_set deciding = block_expr(b, s->when)->free | block_expr(b, s->subscripts[0])->free |
                         block_expr(b, s->subscripts[1])->free;
    bool misses = b->params.at[s->param].role == ROLE_STATE && !(deciding & s->domain & ~open);
    for (int64_t turn = 0; turn < block_points(b, open) && world_spend(f->eval->world, 1); turn++) {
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
        misses &= at.at[0] != p->at[0] || at.at[1] != p->at[1];
    }
    *missed = misses ? place : *missed;
    return false;
}

const store *store_of(const mugraph *m, int tensor) {
    const mu_kernel *writer = &m->kernels.at[m->tensors.at[tensor].writer];
    const store *s = m->codes.at[writer->code]->stores.at;
    while (writer->args[s->param] != tensor) {
        s++;
    }
    return s;
}

const store *drawn_store(const block_eval *e, int tensor) {
    const mugraph *m = e->mugraph;
    const mu_tensor *t = &m->tensors.at[tensor];
    const mu_kernel *writer = &m->kernels.at[t->writer];
    const store *drawn = NULL;
    for (const store *whole = m->codes.at[writer->code]->stores.at;
         !t->node && writer->args[whole->param] != tensor; whole++) {
        drawn = e->cuts[m->tensors.at[writer->args[whole->param]].node] ? whole : drawn;
    }
    return drawn;
}

/* What the tensor holds once that block of its writer, or every block, has run. */
static number written_at(evaluation *all, int tensor, int block, const point *p) {
    const block_eval *e = all->eval;
    const mu_tensor *t = &e->mugraph->tensors.at[tensor];
    frame *f = frame_new(all, t->writer);
    const store *s = store_of(e->mugraph, tensor);
    f->drawn = drawn_store(e, tensor);
    number value = UNDEFINED;
    if (t->layout.role == ROLE_STATE) {
        value = world_input(e->world, f->facts.names[s->param], dtype_is_integer(t->layout.type),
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
    if (is_input(f->eval->mugraph, t)) {
        return world_input(f->eval->world, f->facts.names[x->param], x->integer,
                           point_flatten(&t->layout.shape, &p, t->layout.shape.rank));
    }
    /* Of what its own kernel stores, a block is sure to see only what it stored itself. */
    return written_at(f->shared, (int)(t - f->eval->mugraph->tensors.at),
                      t->writer == f->kernel ? f->block : ANY_BLOCK, &p);
}

static int64_t direct_place(const frame *f, expr_id id) {
    const direct_load *direct = f->facts.loads[id];
    int64_t place = direct->first;
    for (index_set free = block_expr(f->code, id)->free; free; free &= free - 1) {
        place += f->bound[__builtin_ctzll(free)] * direct->steps[__builtin_ctzll(free)];
    }
    return place;
}

/* Whether it is the sum of the products of two loads of reals. */
static bool is_dot(const block_graph *b, const expr *x) {
    const expr *term = block_expr(b, x->args[ARG_TERM]);
    bool fits = x->op == OP_SUM && term->op == OP_MUL;
    for (int i = 0; i < 2 && fits; i++) {
        const expr *factor = block_expr(b, term->args[i]);
        fits = factor->op == OP_LOAD && !factor->integer;
    }
    return fits;
}

/* Adds the terms of a dot product of direct loads from `begin` to `end`. */
static void add_dot(frame *f, const expr *x, int64_t begin, int64_t end, number_accumulator *sum) {
    world *w = f->eval->world;
    const expr_id *factors = block_expr(f->code, x->args[ARG_TERM])->args;
    for (int64_t at = begin; at < end && world_spend(w, MIN(DOT_TERMS, end - at));
         at += DOT_TERMS) {
        int64_t count = MIN(DOT_TERMS, end - at);
        number values[2][DOT_TERMS];
        bind(f, x->index, at);
        for (int side = 0; side < 2; side++) {
            uint64_t name = f->facts.names[block_expr(f->code, factors[side])->param];
            int64_t first = direct_place(f, factors[side]);
            int64_t step = f->facts.loads[factors[side]]->steps[x->index];
            for (int64_t i = 0; i < count; i++) {
                values[side][i] = world_input(w, name, false, first + i * step);
            }
        }
        number part = w->arithmetic->dot(w, values[0], values[1], count);
        world_reduce(w, OP_SUM, sum, part, part);
    }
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
    const expr_id *factors = block_expr(f->code, x->args[ARG_TERM])->args;
    bool dots =
        !f->drawn && is_dot(f->code, x) && f->facts.loads[factors[0]] && f->facts.loads[factors[1]];
    f->shared->loops++;
    for (int64_t tile = s.begin; tile < limit; tile += s.stride) {
        int64_t end = MIN(tile + s.tile, limit);
        if (dots) {
            add_dot(f, x, tile, end, &reduce);
            continue;
        }
        for (int64_t at = tile; at < end && !w->exhausted; at++) {
            bind(f, x->index, at);
            number term = value_of(f, x->args[ARG_TERM]);
            world_reduce(w, x->op, &reduce, term,
                         x->args[ARG_VALUE] ? value_of(f, x->args[ARG_VALUE]) : term);
        }
    }
    f->shared->loops--;
    bind(f, x->index, outer);
    return world_reduced(w, x->op, &reduce);
}

static number reduce_or_recall(frame *f, expr_id id) {
    evaluation *s = f->shared;
    const expr *x = block_expr(f->code, id);
    if (s->loops && !s->results) {
        s->results = calloc(KEPT_RESULTS, sizeof *s->results);
    }
    if (!s->loops || !s->results || block_real_points(f->code, x->free) > 0x1p62) {
        return reduce(f, x);
    }
    kept_result wanted = {f->kernel, f->block, id, .drawn = f->drawn ? f->drawn->value : 0};
    FOR_EACH_INDEX(index, x->free) {
        wanted.place = wanted.place * f->code->extents[index] + f->bound[index];
    }
    uint64_t start =
        random_bits(random_bits((unsigned)f->kernel, (unsigned)id), (unsigned)f->block);
    kept_result *kept = &s->results[(start + (uint64_t)wanted.place) % KEPT_RESULTS];
    if (memcmp(kept, &wanted, offsetof(kept_result, value)) != 0) {
        wanted.value = reduce(f, x);
        *kept = wanted;
    }
    return kept->value;
}

static number compute(frame *f, expr_id id) {
    world *w = f->eval->world;
    const expr *x = block_expr(f->code, id);
    if (f->facts.loads[id]) {
        return world_input(w, f->facts.names[x->param], x->integer, direct_place(f, id));
    }
    if (x->op == OP_CONSTANT) {
        return x->integer ? number_whole(x->number) : w->arithmetic->constant(w, x->real);
    }
    if (x->op == OP_INDEX || x->op == OP_LOAD) {
        return x->op == OP_INDEX ? number_whole(f->bound[x->index]) : load(f, x);
    }
    if (op_table[x->op].kind == CLASS_REDUCER) {
        return reduce_or_recall(f, id);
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
        return world_input(f->eval->world, f->facts.names[f->drawn->param], x->integer,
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
        f->nodes[id].value = compute(f, id);
        f->nodes[id].computed_at = f->now;
        world_leave(f->eval->world);
    }
    return f->nodes[id].value;
}

number block_eval_at(const block_eval *e, int tensor, const point *p) {
    evaluation s = {.eval = e};
    s.kernels = ARENA_NEW(&s.arena, kernel_facts, e->mugraph->kernels.count);
    s.missed = ARENA_NEW(&s.arena, missed_place, e->mugraph->tensors.count);
    number value = written_at(&s, tensor, ANY_BLOCK, p);
    free(s.results);
    arena_free(&s.arena);
    return value;
}

/* ---- The least work */

typedef struct {
    const block_eval *eval;
    arena arena;
    double **points; /* By kernel and node: at how many points the node is needed. */
    double total;
} work_count;

static void count_store(work_count *c, int tensor, index_set varying);

/* `varying` has the indices that enclosing reducers walk. Each point counts once. */
static void count_node(work_count *c, int tensor, expr_id id, index_set varying) {
    const mugraph *m = c->eval->mugraph;
    const mu_kernel *kernel = &m->kernels.at[m->tensors.at[tensor].writer];
    const block_graph *b = m->codes.at[kernel->code];
    const expr *x = block_expr(b, id);
    const store *drawn = drawn_store(c->eval, tensor);
    double *known = &c->points[kernel - m->kernels.at][id];
    double points = block_real_points(b, x->free & varying);
    if (!id || points <= *known || (drawn && drawn->value == id)) {
        return;
    }
    /* A limit may leave a reducer no terms. */
    bool loops = op_table[x->op].kind == CLASS_REDUCER && !x->args[ARG_LIMIT];
    c->total += (points - *known) * (loops && is_dot(b, x) ? (double)b->extents[x->index] : 1);
    *known = points;
    if (x->op != OP_LOAD) {
        for (int i = 0; i < ARG_COUNT && !is_dot(b, x); i++) {
            count_node(c, tensor, x->args[i], varying | (loops ? index_bit(x->index) : 0));
        }
    } else if (!m->tensors.at[kernel->args[x->param]].node) {
        const mu_tensor *partial = &m->tensors.at[kernel->args[x->param]];
        const block_graph *writer = m->codes.at[m->kernels.at[partial->writer].code];
        const store *s = store_of(m, kernel->args[x->param]);
        index_set walked = 0;
        for (int i = 0; i < partial->layout.shape.rank; i++) {
            const expr *subscript = block_expr(writer, s->subscripts[i]);
            bool varies = block_expr(b, x->subscripts[i])->free & varying;
            walked |= varies && subscript->op == OP_INDEX ? subscript->free : 0;
        }
        count_store(c, kernel->args[x->param], walked & ~block_part_indices(writer));
    }
}

static void count_store(work_count *c, int tensor, index_set varying) {
    const mugraph *m = c->eval->mugraph;
    int k = m->tensors.at[tensor].writer;
    if (!c->points[k]) {
        c->points[k] =
            ARENA_NEW(&c->arena, double, m->codes.at[m->kernels.at[k].code]->exprs.count);
    }
    count_node(c, tensor, store_of(m, tensor)->value, varying);
}

double block_eval_least_work(const block_eval *e, int tensor) {
    work_count c = {.eval = e};
    c.points = ARENA_NEW(&c.arena, double *, e->mugraph->kernels.count);
    count_store(&c, tensor, 0);
    arena_free(&c.arena);
    return c.total;
}
