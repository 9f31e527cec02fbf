#include "verify/small_kernel.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"
#include "verify/graph_eval.h"
#include "verify/small_graph.h"

typedef struct {
    const block_eval *eval;
    unknowns unknowns;
    small_graph graph;
    bool *is_appended; /* By tensor: its append is proved. */
    bool failed;
} proof;

/* One store of one block, with some indices bound. */
typedef struct {
    proof *proof;
    int kernel;
    const block_graph *code;
    const store *store;
    const store *drawn; /* A store whose value is treated as an input, or NULL. */
    unknown bound[MAX_INDICES];
} frame;

static unknown give_up(proof *p) {
    p->failed = true;
    return unknown_integer(&p->unknowns, 0);
}

static bool same(const proof *p, unknown a, unknown b) {
    return unknowns_agree(&p->unknowns, a, b);
}

static int tensor_id(const frame *f, int param) {
    return f->proof->eval->mugraph->kernels.at[f->kernel].args[param];
}

static const mu_tensor *tensor_of(const frame *f, int param) {
    return &f->proof->eval->mugraph->tensors.at[tensor_id(f, param)];
}

/* The block graph of the tensor's writer. */
static const block_graph *code_of(const mugraph *m, int tensor) {
    return m->codes.at[m->kernels.at[m->tensors.at[tensor].writer].code];
}

static frame *frame_new(proof *p, int tensor) {
    const mugraph *m = p->eval->mugraph;
    frame *f = xcalloc(1, sizeof *f);
    *f = (frame){p, m->tensors.at[tensor].writer, code_of(m, tensor), store_of(m, tensor),
                 .drawn = drawn_store(p->eval, tensor)};
    for (int i = 0; i < f->code->index_count; i++) {
        f->bound[i] = f->code->extents[i] == 1 ? unknown_integer(&p->unknowns, 0) : f->bound[i];
    }
    return f;
}

/* The index that the node is, or NO_INDEX. */
static int index_of(const block_graph *b, expr_id id) {
    return block_expr(b, id)->op == OP_INDEX ? block_expr(b, id)->index : NO_INDEX;
}

/* The cut whose parts this index counts, if it has several. */
static const cut *cut_counted_by(const block_graph *b, int index) {
    for (const cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
        if (index != NO_INDEX && c->part_index == index && c->parts > 1) {
            return c;
        }
    }
    return NULL;
}

static unknown value_of(frame *f, expr_id id);

/* ---- Loads */

static unknown stride_of(frame *f, const mu_tensor *t, int axis) {
    unknowns *u = &f->proof->unknowns;
    if (t->layout.strides[axis] != RUN_TIME_STRIDE) {
        return unknown_integer(u, t->layout.strides[axis]);
    }
    const small_graph *g = &f->proof->graph;
    const input_stride *stride = &graph_node(g->graph, t->node)->strides[axis];
    unknown zero = unknown_integer(u, 0);
    return unknown_with(u, OP_MUL, small_graph_at(g, stride->scalar, &(unknown_point){{zero}}),
                        stride->unit);
}

/* Evaluates subscripts, and checks the offset that comes with them. */
static unknown_point locate(frame *f, int param, const expr_id *subscripts, expr_id offset) {
    unknowns *u = &f->proof->unknowns;
    const mu_tensor *t = tensor_of(f, param);
    unknown_point p = {0};
    for (int i = 0; i < t->layout.shape.rank; i++) {
        p.at[i] = value_of(f, subscripts[i]);
        p.at[i] = p.at[i].integer ? p.at[i] : give_up(f->proof);
    }
    unknown_point stored = p;
    if (t->layout.page_length) {
        const small_graph *g = &f->proof->graph;
        stored.at[1] = unknown_with(u, OP_QUOTIENT, p.at[1], t->layout.page_length);
        stored.at[0] = small_graph_at(g, graph_node(g->graph, t->node)->page_table, &stored);
        stored.at[1] = unknown_with(u, OP_REMAINDER, p.at[1], t->layout.page_length);
    }
    unknown expected = unknown_integer(u, 0);
    for (int i = 0; i < t->layout.shape.rank; i++) {
        expected = unknown_binary(u, OP_ADD, expected,
                                  unknown_binary(u, OP_MUL, stored.at[i], stride_of(f, t, i)));
        p.at[i] = t->layout.strides[i] ? p.at[i] : unknown_integer(u, 0);
    }
    f->proof->failed |= !same(f->proof, expected, value_of(f, offset));
    return p;
}

static unknown input_at(frame *f, int param, const unknown_point *p) {
    unknowns *u = &f->proof->unknowns;
    const mu_tensor *t = tensor_of(f, param);
    const char *cut_name = f->proof->eval->cuts[t->node];
    return unknown_input(u, world_name(u->world, cut_name ? cut_name : t->name), t->layout.type,
                         unknown_flatten(u, &t->layout.shape, p));
}

static unknown partial_at(frame *reader, int param, const unknown_point *p) {
    frame *f = frame_new(reader->proof, tensor_id(reader, param));
    const shape *s = &tensor_of(reader, param)->layout.shape;
    for (int i = 0; i < s->rank; i++) {
        int index = index_of(f->code, f->store->subscripts[i]);
        if (index != NO_INDEX) {
            f->bound[index] = p->at[i];
        }
    }
    unknown_point found = locate(f, f->store->param, f->store->subscripts, f->store->offset);
    for (int i = 0; i < s->rank; i++) {
        f->proof->failed |= !same(f->proof, found.at[i], p->at[i]);
    }
    f->proof->failed |= f->store->when != 0;
    unknown value = value_of(f, f->store->value);
    free(f);
    return value;
}

static bool proves_append(proof *p, int tensor);

/* Whether each axis of the grid cuts the load as it cuts the kernel's own append. Along the
 * positions, proves_append has shown that a block appends to those of its share. */
static bool sees_own_append(frame *f, const expr *load) {
    const block_graph *b = f->code;
    const store *s = store_of(f->proof->eval->mugraph, tensor_id(f, load->param));
    bool sees = s < f->store && proves_append(f->proof, tensor_id(f, load->param));
    for (const cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
        bool alike =
            c->parts == 1 || (c->part_index != NO_INDEX && !(s->domain & index_bit(c->index)) &&
                              index_of(b, load->subscripts[1]) == c->index);
        for (int i = 2; i < b->params.at[load->param].shape.rank; i++) {
            alike |= c->part_index == NO_INDEX && index_of(b, load->subscripts[i]) == c->index &&
                     index_of(b, s->subscripts[i]) == c->index;
        }
        sees &= alike;
    }
    return sees;
}

static unknown load(frame *f, const expr *x) {
    const mu_tensor *t = tensor_of(f, x->param);
    unknown_point p = locate(f, x->param, x->subscripts, x->args[0]);
    if (t->writer == f->kernel && (t->layout.role != ROLE_STATE || !sees_own_append(f, x))) {
        return give_up(f->proof);
    }
    if (t->layout.role == ROLE_OUTPUT) {
        return give_up(f->proof);
    }
    return t->node ? input_at(f, x->param, &p) : partial_at(f, x->param, &p);
}

/* ---- Reducers */

/* Finds a load of partial results whose parts this index walks, and gives their small extent. Any
 * load of another cut's results then gets an empty share, and the proof fails. */
static bool find_parts(frame *f, const expr *reducer, small_extent *parts) {
    const mugraph *m = f->proof->eval->mugraph;
    for (const expr *x = f->code->exprs.at + 1; x < reducer; x++) {
        if (x->op != OP_LOAD || tensor_of(f, x->param)->node) {
            continue;
        }
        const block_graph *writer = code_of(m, tensor_id(f, x->param));
        const store *s = store_of(m, tensor_id(f, x->param));
        for (int i = 0; i < f->code->params.at[x->param].shape.rank; i++) {
            const cut *c = cut_counted_by(writer, index_of(writer, s->subscripts[i]));
            if (c && index_of(f->code, x->subscripts[i]) == reducer->index &&
                f->code->extents[reducer->index] == c->parts) {
                *parts = small_parts_of(&f->proof->unknowns, c, writer->extents[c->index]);
                return true;
            }
        }
    }
    return false;
}

/* It is empty if the reducer's share of its index is not known. */
static small_extent extent_of(frame *f, const expr *x) {
    unknowns *u = &f->proof->unknowns;
    const cut *c = block_cut(f->code, x->index);
    int64_t extent = f->code->extents[x->index];
    small_extent over = {0};
    if (c && c->parts > 1) {
        return c->part_index == NO_INDEX ? over
                                         : small_share_of(u, c, extent, f->bound[c->part_index]);
    }
    if (cut_counted_by(f->code, x->index) || find_parts(f, x, &over)) {
        return over;
    }
    return small_extent_of(u, extent);
}

static unknown reduce(frame *f, const expr *x) {
    unknowns *u = &f->proof->unknowns;
    small_extent over = extent_of(f, x);
    if (!over.count) {
        return give_up(f->proof);
    }
    unknown limit = x->args[ARG_LIMIT] ? value_of(f, x->args[ARG_LIMIT]) : (unknown){0};
    unknown idle = {.value =
                        u->world->arithmetic->constant(u->world, x->op == OP_SUM ? 0 : -INFINITY)};
    unknown outer = f->bound[x->index];
    unknown terms[LARGER_EXTENT], values[LARGER_EXTENT];
    for (int i = 0; i < over.count; i++) {
        f->bound[x->index] = over.at[i];
        terms[i] = value_of(f, x->args[ARG_TERM]);
        if (x->args[ARG_LIMIT]) {
            unknown args[] = {unknown_binary(u, OP_LESS, over.at[i], limit), terms[i], idle};
            terms[i] = unknown_apply(u, OP_SELECT, false, args);
        }
        values[i] = x->args[ARG_VALUE] ? value_of(f, x->args[ARG_VALUE]) : terms[i];
    }
    f->bound[x->index] = outer;
    return small_reduce(u, x->op, &over, terms, values);
}

static unknown compute(frame *f, expr_id id) {
    unknowns *u = &f->proof->unknowns;
    const expr *x = block_expr(f->code, id);
    if (f->drawn && id == f->drawn->value) {
        unknown_point p = locate(f, f->drawn->param, f->drawn->subscripts, f->drawn->offset);
        return input_at(f, f->drawn->param, &p);
    }
    if (x->op == OP_CONSTANT) {
        return x->integer ? unknown_integer(u, x->number)
                          : (unknown){.value = u->world->arithmetic->constant(u->world, x->real)};
    }
    if (x->op == OP_INDEX) {
        return f->bound[x->index].integer ? f->bound[x->index] : give_up(f->proof);
    }
    if (x->op == OP_LOAD || op_table[x->op].kind == CLASS_REDUCER) {
        return x->op == OP_LOAD ? load(f, x) : reduce(f, x);
    }
    unknown args[ARG_COUNT] = {0};
    for (int i = 0; i < op_table[x->op].arity; i++) {
        args[i] = value_of(f, x->args[i]);
    }
    return unknown_apply(u, x->op, x->integer, args);
}

static unknown value_of(frame *f, expr_id id) {
    unknowns *u = &f->proof->unknowns;
    const expr *x = block_expr(f->code, id);
    uint64_t key = random_bits(random_bits((uintptr_t)f->store, (unsigned)f->kernel), (unsigned)id);
    FOR_EACH_INDEX(index, x->free | (x->reduces ? block_part_indices(f->code) : 0)) {
        key = random_bits(key, f->bound[index].integer ? f->bound[index].value.p : UINT64_MAX - 1);
    }
    unknown *kept = unknowns_recall(u, key);
    if (kept->value.kind != NUMBER_UNDEFINED) {
        return *kept;
    }
    if (f->proof->failed || !world_enter(u->world)) {
        return give_up(f->proof);
    }
    *kept = compute(f, id);
    world_leave(u->world);
    return *kept;
}

/* ---- Stores */

static void bind_unknown(frame *f, index_set indices) {
    unknowns *u = &f->proof->unknowns;
    FOR_EACH_INDEX(index, indices) {
        f->bound[index] = unknown_subscript(u, (unsigned)index, f->code->extents[index]);
    }
}

/* The row that an append's store is at. The other indices must each walk one axis of the cache. */
static unknown row_of(frame *f, const node *append) {
    const block_graph *b = f->code;
    index_set left = f->store->domain;
    for (int i = 2; i < append->shape.rank; i++) {
        int index = index_of(b, f->store->subscripts[i]);
        f->proof->failed |=
            append->shape.dims[i] > 1 &&
            (!(left & index_bit(index)) || b->extents[index] != append->shape.dims[i]);
        left &= ~index_bit(index);
    }
    int64_t rows = graph_node(f->proof->eval->graph, append->args[1])->shape.dims[0];
    if (__builtin_popcountll(left) > 1 || block_points(b, left) != rows) {
        return give_up(f->proof);
    }
    return left ? f->bound[index_last(left)] : unknown_integer(&f->proof->unknowns, 0);
}

static unknown condition_of(frame *f) {
    return f->store->when ? value_of(f, f->store->when) : unknown_integer(&f->proof->unknowns, 1);
}

/* No block stores a row that the graph drops, and the part whose share has the position stores each
 * other row. */
static bool stores_kept_rows(frame *f, const appended_row *row) {
    unknowns *u = &f->proof->unknowns;
    const block_graph *b = f->code;
    bind_unknown(f, block_part_indices(b));
    unknown anywhere = condition_of(f);
    bool holds = same(f->proof, unknown_binary(u, OP_MUL, anywhere, row->is_kept), anywhere);
    for (const cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
        if (cut_counted_by(b, c->part_index)) {
            unknown tile = unknown_with(u, OP_QUOTIENT, row->position, c->tile);
            f->bound[c->part_index] = unknown_with(u, OP_REMAINDER, tile, c->parts);
            holds &= c->cyclic && !(f->store->domain & index_bit(c->index));
        }
    }
    return holds && same(f->proof, condition_of(f), row->is_kept);
}

static bool proves_append(proof *p, int tensor) {
    const graph *g = p->eval->graph;
    const node *append =
        graph_node(g, last_version_of(g, p->eval->mugraph->tensors.at[tensor].node));
    if (p->is_appended[tensor] || append->op != OP_APPEND) {
        return p->is_appended[tensor];
    }
    frame *f = frame_new(p, tensor);
    bind_unknown(f, f->store->domain & ~block_part_indices(f->code));
    unknown row = row_of(f, append);
    appended_row expected = small_graph_row(&p->graph, append, row);
    unknown_point at = locate(f, f->store->param, f->store->subscripts, f->store->offset);
    p->is_appended[tensor] =
        same(p, at.at[0], expected.request) && same(p, at.at[1], expected.position) &&
        same(p, value_of(f, f->store->value), small_graph_appended(&p->graph, append, row, &at)) &&
        stores_kept_rows(f, &expected);
    free(f);
    return p->is_appended[tensor];
}

static bool proves_store(proof *p, int tensor) {
    const mu_tensor *t = &p->eval->mugraph->tensors.at[tensor];
    if (!shape_equal(&t->layout.shape, &graph_node(p->eval->graph, t->node)->shape)) {
        return false;
    }
    frame *f = frame_new(p, tensor);
    bind_unknown(f, f->store->domain & ~block_part_indices(f->code));
    unknown_point at = locate(f, f->store->param, f->store->subscripts, f->store->offset);
    bool holds = !f->store->when &&
                 same(p, value_of(f, f->store->value), small_graph_at(&p->graph, t->node, &at));
    free(f);
    return holds;
}

bool small_kernel_proves(const block_eval *e, const node_precision *precisions, int tensor) {
    const mugraph *m = e->mugraph;
    proof *p = xcalloc(1, sizeof *p);
    arena *a = &p->unknowns.arena;
    const char **cuts = arena_copy(a, e->cuts, sizeof *cuts * (size_t)e->graph->nodes.count);
    /* The node itself is computed. Each append is proved apart, so its result is an input. */
    cuts[m->tensors.at[tensor].node] = NULL;
    for (const mu_tensor *t = m->tensors.at; t < m->tensors.at + m->tensors.count; t++) {
        if (t->layout.role == ROLE_STATE && t->writer != NO_KERNEL) {
            cuts[last_version_of(e->graph, t->node)] = t->name;
        }
    }
    p->eval = e;
    p->unknowns.world = e->world;
    p->graph = (small_graph){&p->unknowns, e->graph, precisions, .cuts = cuts};
    p->is_appended = ARENA_NEW(a, bool, m->tensors.count);
    bool holds = m->tensors.at[tensor].layout.role == ROLE_STATE ? proves_append(p, tensor)
                                                                 : proves_store(p, tensor);
    holds &= !p->failed && !e->world->exhausted;
    arena_free(a);
    free(p);
    return holds;
}
