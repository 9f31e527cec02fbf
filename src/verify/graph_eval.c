#include "verify/graph_eval.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"
#include "ir/precision.h"

enum {
    /* Cached elements lie in pages, so that a few elements of a huge tensor take little memory. */
    PAGE_NUMBERS = 128,
    MEMORY_LIMIT_BYTES = 400 << 20,
    BUCKETS = 1 << 12,
    NOT_YET = UINT8_MAX,
    /* A product in a matmul's inner loop costs this much less than an element elsewhere. */
    PRODUCTS_AN_ELEMENT = 16,
};

typedef struct page {
    struct page *next;
    node_id node;
    int64_t number;
    number values[PAGE_NUMBERS];
} page;

typedef struct {
    bool kept, drawn;
    uint64_t name;   /* For a node that is treated as an input. */
    number constant; /* Of a constant. */
    page *last_page;
    /* Of a matmul: the left operand's rows that begin at `left_at`, and then room for one column.
     */
    number *left;
    int64_t left_at, depth;
} node_state;

struct graph_eval {
    arena arena;
    const graph *graph;
    world *world;
    bool dense;
    const node_origin *origins;
    const graph *whole;
    node_state *nodes;
    const node_precision *precisions;
    int64_t memory_bytes;
    page *buckets[BUCKETS];
};

graph_eval *graph_eval_new(const graph *g, world *w, const graph_eval_options *options) {
    graph_eval *e = xcalloc(1, sizeof *e);
    e->graph = g;
    e->world = w;
    e->dense = options->dense;
    e->origins = options->origins;
    e->whole = options->whole;
    e->nodes = ARENA_NEW(&e->arena, node_state, g->nodes.count);
    e->precisions = precision_infer(g, &e->arena);
    int64_t *uses = ARENA_NEW(&e->arena, int64_t, g->nodes.count);
    for (node_id id = g->nodes.count - 1; id > 0; id--) {
        const node *n = graph_node(g, id);
        node_state *state = &e->nodes[id];
        const char *name = e->origins          ? options->cuts[e->origins[id].node]
                           : n->op == OP_INPUT ? n->name
                           : options->cuts     ? options->cuts[id]
                                               : NULL;
        op_class kind = op_table[n->op].kind;
        state->drawn = name != NULL;
        state->name = name ? world_name(w, name) : 0;
        state->kept = n->op == OP_MATMUL || kind == CLASS_REDUCER ||
                      (w->options.symbolic && (n->op == OP_GATHER || n->op == OP_APPEND)) ||
                      (uses[id] > 1 && kind == CLASS_ELEMENTWISE);
        if (n->op == OP_CONSTANT) {
            state->constant = dtype_is_integer(n->type) ? number_whole(n->number)
                                                        : w->arithmetic->constant(w, n->value);
        }
        for (int i = 0; i < op_table[n->op].arity; i++) {
            const shape *from = &graph_node(g, n->args[i])->shape;
            bool spreads = n->op != OP_MATMUL && shape_elements(from) < shape_elements(&n->shape);
            uses[n->args[i]] += spreads || (kind == CLASS_VIEW && uses[id] > 1) ? 2 : 1;
        }
    }
    return e;
}

void graph_eval_free(graph_eval *e) {
    if (e) {
        arena_free(&e->arena);
        free(e);
    }
}

static void *allocate(graph_eval *e, int64_t bytes) {
    e->memory_bytes += bytes;
    e->world->exhausted |= e->memory_bytes > MEMORY_LIMIT_BYTES;
    return e->world->exhausted ? NULL : arena_alloc(&e->arena, (size_t)bytes, 1);
}

/* Where an element is kept, or NULL if memory has run out. */
static number *slot(graph_eval *e, node_id id, int64_t flat) {
    page *found = e->nodes[id].last_page;
    int64_t wanted = flat / PAGE_NUMBERS;
    if (!found || found->number != wanted) {
        page **bucket = &e->buckets[random_bits((uint64_t)id << 48, (uint64_t)wanted) % BUCKETS];
        for (found = *bucket; found && (found->node != id || found->number != wanted);) {
            found = found->next;
        }
        if (!found) {
            found = allocate(e, sizeof *found);
            if (!found) {
                return NULL;
            }
            memset(found->values, NOT_YET, sizeof found->values);
            found->next = *bucket;
            found->node = id;
            found->number = wanted;
            *bucket = found;
        }
        e->nodes[id].last_page = found;
    }
    return &found->values[flat % PAGE_NUMBERS];
}

/* An operand at the last axes of a point that has `rank` of them. */
static number broadcast_at(graph_eval *e, node_id id, const point *p, int64_t rank) {
    const shape *s = &graph_node(e->graph, id)->shape;
    point own = {0};
    for (int64_t i = 0; i < s->rank; i++) {
        own.at[i] = s->dims[i] == 1 ? 0 : p->at[rank - s->rank + i];
    }
    return graph_eval_at(e, id, &own);
}

static number cast(graph_eval *e, node_id id, number x) {
    const node *n = graph_node(e->graph, id);
    if (e->precisions[id].rounds) {
        return world_apply(e->world, op_rounding_to(n->type), &x);
    }
    if (!dtype_is_integer(n->type) || dtype_is_integer(graph_node(e->graph, n->args[0])->type)) {
        return x;
    }
    number args[] = {world_apply(e->world, OP_CAST, &x), number_whole(INT32_MIN),
                     number_whole(INT32_MAX)};
    return n->type == DTYPE_I32 ? world_apply(e->world, OP_CLAMP, args) : args[0];
}

static number elementwise(graph_eval *e, node_id id, const point *p) {
    const node *n = graph_node(e->graph, id);
    number args[3] = {broadcast_at(e, n->args[0], p, n->shape.rank)};
    if (n->op == OP_CAST) {
        return cast(e, id, args[0]);
    }
    /* A mask can leave nearly all of a long context unread. */
    if (n->op == OP_SELECT && args[0].kind == NUMBER_WHOLE) {
        return broadcast_at(e, n->args[args[0].p ? 1 : 2], p, n->shape.rank);
    }
    for (int i = 1; i < op_table[n->op].arity; i++) {
        args[i] = broadcast_at(e, n->args[i], p, n->shape.rank);
    }
    if (n->op == OP_LESS_EQUAL && dtype_is_integer(n->type)) {
        args[1] = world_apply(e->world, OP_ADD, (number[]){args[1], number_whole(1)});
        return world_apply(e->world, OP_LESS, args);
    }
    return world_apply(e->world, n->op, args);
}

static bool is_constant_along_last(const graph *g, node_id id) {
    const shape *s = &graph_node(g, id)->shape;
    return s->rank == 0 || s->dims[s->rank - 1] == 1;
}

/* How many elements of the node's row at `p` must be read. In a softmax of select(iota < n, scores,
 * -inf), and in each node on the way to it, all masked elements are equal, so one stands for the
 * rest. */
static int64_t unmasked_count(graph_eval *e, node_id id, const point *p, int64_t rank) {
    const graph *g = e->graph;
    const node *n = graph_node(g, id);
    int64_t extent = n->shape.dims[n->shape.rank - 1];
    while (!e->nodes[id].drawn && (n->op == OP_EXP || ((n->op == OP_DIV || n->op == OP_SUB) &&
                                                       is_constant_along_last(g, n->args[1])))) {
        id = n->args[0];
        n = graph_node(g, id);
    }
    const node *condition = graph_node(g, n->args[0]);
    const node *test = graph_node(g, condition->args[0]);
    const node *otherwise = graph_node(g, n->args[2]);
    if (e->nodes[id].drawn || n->op != OP_SELECT || condition->op != OP_CAST ||
        (test->op != OP_LESS && test->op != OP_LESS_EQUAL) ||
        graph_node(g, test->args[0])->op != OP_IOTA || is_constant_along_last(g, test->args[0]) ||
        !is_constant_along_last(g, test->args[1]) || otherwise->op != OP_CONSTANT ||
        otherwise->value != -INFINITY) {
        return extent;
    }
    number end = broadcast_at(e, test->args[1], p, rank);
    return end.kind == NUMBER_WHOLE ? MIN(MAX(number_integer(end), 0), extent - 2) + 2 : extent;
}

static bool is_zero(number x) {
    return (x.kind == NUMBER_WHOLE || x.kind == NUMBER_REAL) && x.p == 0;
}

/* The masked tail can be skipped: zeros change no sum, and -inf changes no maximum. */
static int64_t terms_to_read(graph_eval *e, node_id id, point p, int64_t rank, bool ranks) {
    const shape *s = &graph_node(e->graph, id)->shape;
    int64_t extent = s->dims[s->rank - 1];
    int64_t count = unmasked_count(e, id, &p, rank);
    if (count == extent) {
        return extent;
    }
    p.at[rank - 1] = count - 1;
    number tail = broadcast_at(e, id, &p, rank);
    bool idle = ranks ? graph_node(e->graph, id)->op == OP_SELECT : is_zero(tail);
    return idle || tail.kind == NUMBER_UNDEFINED ? count : extent;
}

static number reduce(graph_eval *e, const node *n, point p) {
    number_accumulator f = {0};
    int64_t extent = graph_node(e->graph, n->args[0])->shape.dims[n->axis];
    if (n->axis == n->shape.rank - 1) {
        extent = terms_to_read(e, n->args[0], p, n->shape.rank, n->op != OP_SUM);
    }
    for (int64_t i = 0; i < extent && !e->world->exhausted; i++) {
        p.at[n->axis] = i;
        world_reduce(e->world, n->op, &f, graph_eval_at(e, n->args[0], &p), number_whole(i));
    }
    return world_reduced(e->world, n->op, &f);
}

/* The rows of a matmul that are computed together, which run over the axes from `first_axis` to
 * the last but one. If dense, they are all that meet the same column of the right operand. */
typedef struct {
    int64_t first_axis, count;
} row_group;

static row_group group_rows(const graph_eval *e, const node *n) {
    const shape *right = &graph_node(e->graph, n->args[1])->shape;
    int64_t missing = n->shape.rank - right->rank;
    row_group rows = {n->shape.rank - 1, 1};
    for (int64_t axis = n->shape.rank - 2; e->dense && axis >= 0; axis--) {
        if (axis < n->shape.rank - 2 && axis >= missing && right->dims[axis - missing] > 1) {
            break;
        }
        rows = (row_group){axis, rows.count * n->shape.dims[axis]};
    }
    return rows;
}

static point at_row(const node *n, row_group rows, point p, int64_t row) {
    for (int64_t axis = n->shape.rank - 2; axis >= rows.first_axis; axis--) {
        p.at[axis] = row % n->shape.dims[axis];
        row /= n->shape.dims[axis];
    }
    return p;
}

static void load_left(graph_eval *e, node_id id, row_group rows, int64_t depth, point p) {
    const node *n = graph_node(e->graph, id);
    node_state *state = &e->nodes[id];
    int64_t rank = n->shape.rank;
    p = at_row(n, rows, p, 0);
    p.at[rank - 1] = 0;
    int64_t left_at = point_flatten(&graph_node(e->graph, n->args[0])->shape, &p, rank);
    if (depth > state->depth) {
        state->left = allocate(e, (rows.count + 1) * depth * (int64_t)sizeof(number));
        state->depth = depth;
        state->left_at = -1;
    }
    for (int64_t row = 0; row < rows.count && state->left_at != left_at; row++) {
        p = at_row(n, rows, p, row);
        for (int64_t k = 0; k < depth && !e->world->exhausted; k++) {
            p.at[rank - 1] = k;
            state->left[row * depth + k] = broadcast_at(e, n->args[0], &p, rank);
        }
    }
    state->left_at = left_at;
}

/* Also computes and caches the element's column for the other rows of its group, since the right
 * operand is the large one. */
static void matmul(graph_eval *e, node_id id, const point *p) {
    const node *n = graph_node(e->graph, id);
    const shape *right = &graph_node(e->graph, n->args[1])->shape;
    int64_t rank = n->shape.rank;
    int64_t depth = right->dims[right->rank - 2];
    row_group rows = group_rows(e, n);
    if (!e->dense) {
        depth = terms_to_read(e, n->args[0], *p, rank, false);
    }
    load_left(e, id, rows, depth, *p);
    if (e->world->exhausted) {
        return;
    }
    const number *left = e->nodes[id].left;
    number *column = e->nodes[id].left + rows.count * depth;
    point from = *p;
    for (int64_t k = 0; k < depth; k++) {
        from.at[rank - 2] = k;
        bool masked = !e->dense && is_zero(left[k]);
        column[k] = masked ? left[k] : broadcast_at(e, n->args[1], &from, rank);
    }
    /* A lone row shares its column with no other. */
    e->world->options.budget -= e->dense ? rows.count * depth / PRODUCTS_AN_ELEMENT : depth;
    for (int64_t row = 0; row < rows.count; row++) {
        point to = at_row(n, rows, *p, row);
        number *kept = slot(e, id, point_flatten(&n->shape, &to, rank));
        if (kept) {
            *kept = e->world->arithmetic->dot(e->world, left + row * depth, column, depth);
        }
    }
}

/* With an unknown index, the gather becomes a chain of selects. */
static number gather(graph_eval *e, const node *n, const point *p) {
    number index =
        broadcast_at(e, n->args[1], p, n->axis + graph_node(e->graph, n->args[1])->shape.rank);
    if (index.kind == NUMBER_WHOLE) {
        point from = point_through_gather(e->graph, n, p, number_integer(index));
        return graph_eval_at(e, n->args[0], &from);
    }
    int64_t extent = graph_node(e->graph, n->args[0])->shape.dims[n->axis];
    number picked = UNDEFINED;
    for (int64_t i = 0; i < extent && !e->world->exhausted; i++) {
        point from = point_through_gather(e->graph, n, p, i);
        number candidate = graph_eval_at(e, n->args[0], &from);
        number reached = world_apply(e->world, OP_LESS_EQUAL, (number[]){number_whole(i), index});
        picked = i ? world_apply(e->world, OP_SELECT, (number[]){reached, candidate, picked})
                   : candidate;
    }
    return picked;
}

static number append(graph_eval *e, const node *n, const point *p) {
    number value = graph_eval_at(e, n->args[0], p);
    int64_t rows = graph_node(e->graph, n->args[1])->shape.dims[0];
    for (int64_t row = rows - 1; row >= 0 && world_spend(e->world, 1); row--) {
        number matches[2];
        for (int i = 0; i < 2; i++) {
            number place = graph_eval_at(e, n->args[1 + i], &(point){{row}});
            matches[i] = world_apply(e->world, OP_EQUAL, (number[]){place, number_whole(p->at[i])});
        }
        number here = world_apply(e->world, OP_MUL, matches);
        if (!is_zero(here)) {
            point from = *p;
            from.at[1] = row;
            number fresh = broadcast_at(e, n->args[3], &from, n->shape.rank);
            value = world_apply(e->world, OP_SELECT, (number[]){here, fresh, value});
        }
    }
    return value;
}

static number compute(graph_eval *e, node_id id, const point *p) {
    const node *n = graph_node(e->graph, id);
    switch (n->op) {
    case OP_CONSTANT:
        return e->nodes[id].constant;
    case OP_IOTA:
        return number_whole(p->at[0]);
    case OP_MATMUL:
        matmul(e, id, p);
        return e->world->exhausted ? UNDEFINED : graph_eval_at(e, id, p);
    case OP_GATHER:
        return gather(e, n, p);
    case OP_APPEND:
        return append(e, n, p);
    default:
        break;
    }
    if (op_table[n->op].kind == CLASS_VIEW) {
        point from = *p;
        int operand = point_through_view(e->graph, n, &from);
        return graph_eval_at(e, n->args[operand], &from);
    }
    if (op_table[n->op].kind == CLASS_REDUCER) {
        return reduce(e, n, *p);
    }
    number value = elementwise(e, id, p);
    bool narrows = n->op == OP_CAST && n->type == DTYPE_I32 &&
                   graph_node(e->graph, n->args[0])->type == DTYPE_I64;
    if (narrows && e->world->options.symbolic && value.kind != NUMBER_WHOLE &&
        value.kind != NUMBER_UNDEFINED) {
        /* Arithmetic is taken not to overflow, but this cast exists to drop bits. */
        return e->world->arithmetic->apply(e->world, OP_WRAP_I32, &value);
    }
    return n->type == DTYPE_I32 ? world_apply(e->world, OP_WRAP_I32, &value) : value;
}

static int64_t drawn_place(const graph_eval *e, node_id id, point p) {
    const node *n = graph_node(e->graph, id);
    const shape *s = &n->shape;
    /* Along a stride of 0, all elements are one. */
    for (int i = 0; i < s->rank && n->strides; i++) {
        p.at[i] = n->strides[i].unit ? p.at[i] : 0;
    }
    if (e->origins) {
        s = &graph_node(e->whole, e->origins[id].node)->shape;
        for (int i = 0; i < s->rank; i++) {
            p.at[i] += e->origins[id].begin[i];
        }
    }
    return point_flatten(s, &p, s->rank);
}

number graph_eval_anew(graph_eval *e, node_id id, const point *p) {
    bool drawn = e->nodes[id].drawn;
    e->nodes[id].drawn = false;
    number value = graph_eval_at(e, id, p);
    e->nodes[id].drawn = drawn;
    return value;
}

number graph_eval_at(graph_eval *e, node_id id, const point *p) {
    const node *n = graph_node(e->graph, id);
    const node_state *state = &e->nodes[id];
    if (state->drawn) {
        return world_input(e->world, state->name, dtype_is_integer(n->type),
                           drawn_place(e, id, *p));
    }
    number *kept = state->kept ? slot(e, id, point_flatten(&n->shape, p, n->shape.rank)) : NULL;
    if (kept && kept->kind != NOT_YET) {
        return *kept;
    }
    if (!world_enter(e->world)) {
        return UNDEFINED;
    }
    number value = compute(e, id, p);
    world_leave(e->world);
    if (kept) {
        *kept = value;
    }
    return value;
}

node_id last_version_of(const graph *g, node_id state) {
    for (node_id id = state; id < g->nodes.count; id++) {
        if (graph_node(g, id)->op == OP_APPEND && graph_node(g, id)->args[0] == state) {
            return id;
        }
    }
    return state;
}
