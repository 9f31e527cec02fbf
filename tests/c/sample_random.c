/* The graph grows by moves. One that is invalid or ill conditioned is taken back. */
#include "sample_random.h"

#include <math.h>

#include "base/util.h"
#include "probe.h"

enum { REQUESTS = 5, MOST_TRIES = 200 };

typedef struct {
    sample *s;
    graph *g;
    probe probe;
    LIST(node_id) kept;
    int rows, positions;
    node_id step[STEP_OUTPUT_ROW];
    int64_t most_elements;
    bool abandoned;
} grower;

static int draw(grower *r, int low, int64_t high) {
    return sample_draw(r->s, low, (int)high);
}

static bool one_in(grower *r, int count) {
    return draw(r, 1, count) == 1;
}

static shape shape_of(const grower *r, node_id x) {
    return graph_node(r->g, x)->shape;
}

static bool is_integer(const grower *r, node_id x) {
    return dtype_is_integer(graph_node(r->g, x)->type);
}

static int any_axis(grower *r, node_id x) {
    return draw(r, 0, MAX(0, shape_of(r, x).rank - 1));
}

static int any_extent(grower *r) {
    return one_in(r, 12) ? SAMPLE_PICK(r->s, 64, 131, 270, 1031)
                         : SAMPLE_PICK(r->s, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 12, 17, 33);
}

static shape any_shape(grower *r, int rank) {
    shape s = {.rank = rank};
    for (int i = 0; i < rank; i++) {
        s.dims[i] = rank > 3 ? draw(r, 1, 4) : any_extent(r);
    }
    return s;
}

static dtype any_real_type(grower *r) {
    return (dtype)draw(r, DTYPE_F32, DTYPE_F16);
}

static const char *fresh_name(grower *r) {
    return arena_printf(&r->s->arena, "x%d", r->g->nodes.count);
}

/* Some reals are whole numbers, whose sums and products are exact and have ties. */
static node_id fill(grower *r, node_id x, double deviation) {
    shape s = shape_of(r, x);
    if (shape_elements(&s) > PROBE_ELEMENT_LIMIT) {
        return x;
    }
    bool whole = is_integer(r, x) || one_in(r, 5);
    sample_fill(r->s, x, 0, is_integer(r, x) ? 6 : whole ? 1 : deviation);
    for (int64_t i = 0; i < shape_elements(&s) && whole; i++) {
        r->s->values.at[x][i] = round(r->s->values.at[x][i]);
    }
    return x;
}

static node_id new_input(grower *r, shape s, bool integer, double deviation) {
    tensor_role role = one_in(r, 2) ? ROLE_INPUT : ROLE_WEIGHT;
    dtype type = integer ? DTYPE_I32 : any_real_type(r);
    return fill(r, graph_input(r->g, role, fresh_name(r), type, s), deviation);
}

static node_id as_type(grower *r, node_id x, bool integer) {
    return is_integer(r, x) == integer ? x : graph_cast(r->g, x, integer ? DTYPE_I32 : DTYPE_F32);
}

/* Mostly the newest node, so that chains grow long. */
static node_id any_node(grower *r) {
    int last = r->kept.count - 1;
    return r->kept.at[one_in(r, 3) ? draw(r, 0, last) : last];
}

static node_id any_real(grower *r) {
    return as_type(r, any_node(r), false);
}

/* A tensor of this shape: a new input, or an earlier node's elements over and over. */
static node_id shaped(grower *r, shape s, bool integer) {
    if (one_in(r, 2)) {
        return new_input(r, s, integer, 1);
    }
    graph *g = r->g;
    node_id x = as_type(r, any_node(r), integer);
    shape from = shape_of(r, x);
    int64_t have = shape_elements(&from);
    int64_t wanted = shape_elements(&s);
    x = graph_reshape(g, x, SHAPE(have));
    if (have >= wanted) {
        x = graph_slice(g, x, 0, draw(r, 0, have - wanted), wanted);
    } else {
        node_id places = graph_iota(g, wanted);
        x = graph_gather(g, x, 0, graph_binary(g, OP_REMAINDER, places, graph_integer(g, have)));
    }
    return graph_reshape(g, x, s);
}

/* Something that broadcasts against `x`, and may widen it. */
static node_id partner(grower *r, node_id x) {
    shape full = shape_of(r, x);
    bool integer = is_integer(r, x);
    for (int i = draw(r, 0, 2 * r->kept.count); i < r->kept.count; i++) {
        if (shape_equal(&graph_node(r->g, r->kept.at[i])->shape, &full)) {
            return as_type(r, r->kept.at[i], integer);
        }
    }
    if (one_in(r, 4)) {
        int value = draw(r, -3, 9);
        return integer ? graph_integer(r->g, value) : graph_real(r->g, value / 4.0);
    }
    shape s = {.rank = one_in(r, 2) ? full.rank : draw(r, 0, full.rank)};
    for (int i = 0; i < s.rank; i++) {
        int64_t extent = full.dims[full.rank - s.rank + i];
        s.dims[i] = !one_in(r, 4) ? extent : extent == 1 ? any_extent(r) : 1;
    }
    return shaped(r, s, integer);
}

static node_id positive(graph *g, node_id x) {
    node_id square = graph_binary(g, OP_MUL, x, x);
    return graph_binary(g, OP_ADD, square, graph_real(g, 0.5));
}

static node_id move_leaf(grower *r) {
    if (one_in(r, 6)) {
        return one_in(r, 2) ? graph_iota(r->g, any_extent(r)) : r->step[draw(r, 0, STEP_REQUEST)];
    }
    shape s = any_shape(r, SAMPLE_PICK(r->s, 0, 1, 2, 2, 2, 2, 3, 3, 4, 5, 6));
    return new_input(r, s, one_in(r, 6), 1);
}

/* Against x - x, any rounding of a rewrite is an infinite relative error. */
static op_kind unless_zero(op_kind op, node_id x, node_id y) {
    return op == OP_SUB && x == y ? OP_ADD : op;
}

static node_id move_elementwise(grower *r) {
    op_kind op = (op_kind)draw(r, 0, OP_INPUT - 1);
    const op_info *info = &op_table[op];
    node_id args[3] = {any_node(r)};
    if (!info->takes_reals || !info->takes_integers) {
        args[0] = as_type(r, args[0], info->takes_integers);
    }
    for (int i = 1; i < info->arity; i++) {
        args[i] = partner(r, args[0]);
    }
    if (op == OP_SQRT || op == OP_RSQRT || op == OP_LOG || op == OP_DIV) {
        args[op == OP_DIV] = positive(r->g, args[op == OP_DIV]);
    }
    op = unless_zero(op, args[0], args[1]);
    int first = op == OP_SELECT ? draw(r, 0, 2) : 0;
    return graph_ternary(r->g, op, args[first], args[(first + 1) % 3], args[(first + 2) % 3]);
}

static node_id move_arithmetic(grower *r) {
    node_id x = any_node(r);
    node_id y = partner(r, x);
    return graph_binary(r->g, unless_zero((op_kind)draw(r, OP_ADD, OP_MUL), x, y), y, x);
}

static node_id move_cast(grower *r) {
    node_id x = any_node(r);
    return graph_cast(r->g, x, (dtype)draw(r, 0, DTYPE_COUNT - 1));
}

static node_id move_reshape(grower *r) {
    node_id x = any_node(r);
    shape from = shape_of(r, x);
    shape s = {.rank = draw(r, 1, 4), .dims = {shape_elements(&from)}};
    for (int i = 1; i < s.rank; i++) {
        for (s.dims[i] = any_extent(r); s.dims[0] % s.dims[i] != 0; s.dims[i]--) {
        }
        s.dims[0] /= s.dims[i];
    }
    return graph_reshape(r->g, x, s);
}

static node_id move_transpose(grower *r) {
    node_id x = any_node(r);
    shape order = {.rank = shape_of(r, x).rank};
    const int *axes = sample_permutation(r->s, (int)order.rank);
    for (int i = 0; i < order.rank; i++) {
        order.dims[i] = axes[i];
    }
    return graph_transpose(r->g, x, order);
}

static node_id move_along_axis(grower *r) {
    node_id x = any_node(r);
    int axis = any_axis(r, x);
    shape s = shape_of(r, x);
    if (s.rank == 0 || one_in(r, 4)) {
        return graph_repeat(r->g, x, axis, draw(r, 1, 3));
    }
    if (one_in(r, 2)) {
        int start = draw(r, 0, s.dims[axis] - 1);
        return graph_slice(r->g, x, axis, start, draw(r, 1, s.dims[axis] - start));
    }
    s.dims[axis] = any_extent(r);
    node_id y = shaped(r, s, is_integer(r, x));
    return one_in(r, 2) ? graph_concat(r->g, x, y, axis) : graph_concat(r->g, y, x, axis);
}

static node_id move_gather(grower *r) {
    node_id x = any_node(r);
    if (one_in(r, 3)) {
        node_id table = shaped(r, any_shape(r, draw(r, 1, 2)), false);
        return graph_gather(r->g, table, any_axis(r, table), as_type(r, x, true));
    }
    node_id indices = new_input(r, any_shape(r, draw(r, 0, 2)), true, 1);
    if (shape_elements(&graph_node(r->g, indices)->shape) <= PROBE_ELEMENT_LIMIT && one_in(r, 2)) {
        r->s->values.at[indices][0] = one_in(r, 2) ? INT32_MAX : INT32_MIN;
    }
    return graph_gather(r->g, x, any_axis(r, x), indices);
}

static node_id swap_last_axes(grower *r, node_id x) {
    shape order = {.rank = shape_of(r, x).rank};
    for (int i = 0; i < order.rank; i++) {
        order.dims[i] = i < order.rank - 2 ? i : 2 * order.rank - 3 - i;
    }
    return graph_transpose(r->g, x, order);
}

static node_id multiply(grower *r, node_id x, int64_t columns) {
    shape s = shape_of(r, x);
    if (s.rank < 2) {
        return 0;
    }
    int64_t depth = s.dims[s.rank - 1];
    bool transposed = one_in(r, 2);
    s = one_in(r, 3) ? s : SHAPE(0, 0);
    s.dims[0] = one_in(r, 4) ? draw(r, 1, 3) : s.dims[0];
    s.dims[s.rank - 2] = transposed ? columns : depth;
    s.dims[s.rank - 1] = transposed ? depth : columns;
    node_id w =
        one_in(r, 3) ? shaped(r, s, false) : new_input(r, s, false, 1 / sqrt((double)depth));
    return graph_matmul(r->g, x, transposed ? swap_last_axes(r, w) : w);
}

/* Several products of one operand, combined. */
static node_id move_matmul(grower *r) {
    node_id x = any_real(r);
    int columns = any_extent(r);
    node_id y = multiply(r, x, columns);
    for (int more = SAMPLE_PICK(r->s, 0, 0, 0, 0, 1, 1, 2, 4); more > 0; more--) {
        node_id other = multiply(r, x, columns);
        y = graph_binary(r->g, more == 1 ? OP_MUL : OP_ADD, y, other);
    }
    return y;
}

static node_id move_reduce(grower *r) {
    node_id x = any_real(r);
    int axis = one_in(r, 2) ? -1 : any_axis(r, x);
    op_kind op = (op_kind)draw(r, OP_SUM, OP_ARGMAX);
    node_id y = graph_reduce(r->g, op, x, axis);
    /* Behind a cast, an argmax is judged exactly, ties included. */
    return op == OP_ARGMAX ? graph_cast(r->g, y, DTYPE_I32) : y;
}

static node_id move_norm(grower *r) {
    node_id x = any_real(r);
    node_id total = graph_reduce(r->g, OP_SUM, positive(r->g, x), one_in(r, 4) ? 0 : -1);
    node_id y = one_in(r, 2) ? graph_binary(r->g, OP_DIV, x, graph_unary(r->g, OP_SQRT, total))
                             : graph_binary(r->g, OP_MUL, x, graph_unary(r->g, OP_RSQRT, total));
    return one_in(r, 2) ? y : multiply(r, y, any_extent(r));
}

/* Hides the end of the last axis, but never its first element. `last` may be 0. */
static node_id mask(grower *r, node_id x, node_id last) {
    graph *g = r->g;
    shape s = shape_of(r, x);
    shape ends = s;
    for (int i = 0; i < s.rank; i++) {
        ends.dims[i] = i == s.rank - 1 || one_in(r, 2) ? 1 : s.dims[i];
    }
    bool strict = one_in(r, 3);
    last = last ? last : shaped(r, ends, true);
    last = graph_binary(g, OP_MAXIMUM, last, graph_integer(g, strict));
    node_id places = graph_iota(g, s.dims[MAX(0, s.rank - 1)]);
    node_id seen = graph_binary(g, strict ? OP_LESS : OP_LESS_EQUAL, places, last);
    return graph_ternary(g, OP_SELECT, seen, x, graph_real(g, one_in(r, 5) ? -4 : -INFINITY));
}

static node_id softmax(grower *r, node_id x, int axis) {
    graph *g = r->g;
    if (one_in(r, 4)) {
        x = graph_binary(g, OP_MINIMUM, x, graph_real(g, 20));
    } else {
        x = graph_binary(g, OP_SUB, x, graph_reduce(g, OP_MAX, x, axis));
    }
    node_id e = graph_unary(g, OP_EXP, x);
    return graph_binary(g, OP_DIV, e, graph_reduce(g, OP_SUM, e, axis));
}

static node_id move_softmax(grower *r) {
    node_id x = one_in(r, 3) ? move_matmul(r) : any_real(r);
    x = one_in(r, 2) ? mask(r, x, 0) : x;
    node_id weights = softmax(r, x, one_in(r, 4) ? any_axis(r, x) : -1);
    return one_in(r, 3) ? weights : multiply(r, weights, any_extent(r));
}

/* A cache whose positions have this shape, after this step's append. */
static node_id appended(grower *r, shape inner, bool integer) {
    shape s = {inner.rank + 2, {REQUESTS, r->positions}};
    shape row = {inner.rank + 1, {r->rows}};
    for (int i = 0; i < inner.rank; i++) {
        s.dims[i + 2] = row.dims[i + 1] = inner.dims[i];
    }
    dtype type = integer ? DTYPE_I32 : any_real_type(r);
    int length = SAMPLE_PICK(r->s, 0, 0, 1, 3, 4, 8, 16, 64);
    node_id table =
        length ? sample_page_table(r->s, fresh_name(r), REQUESTS, (int)ceil_div(s.dims[1], length))
               : 0;
    node_id cache = fill(r, graph_paged_state(r->g, fresh_name(r), type, s, table, length), 1);
    if (one_in(r, 8)) {
        return cache;
    }
    node_id values = shaped(r, row, integer);
    return graph_append(r->g, cache, r->step[STEP_REQUEST], r->step[STEP_POSITION], values);
}

static node_id move_append(grower *r) {
    shape inner = any_shape(r, draw(r, 1, 3));
    node_id cache = appended(r, inner, one_in(r, 6));
    return one_in(r, 2) ? cache : graph_gather(r->g, cache, 0, r->step[STEP_REQUEST]);
}

/* As [rows, heads, positions, width]. Some views keep the append out of the reader's kernel. */
static node_id context(grower *r, int heads, int width) {
    graph *g = r->g;
    int kind = draw(r, 0, 9);
    shape inner = kind == 0 ? SHAPE(heads * width) : SHAPE(kind == 1 ? 1 : heads, width);
    node_id x = graph_gather(g, appended(r, inner, false), 0, r->step[STEP_REQUEST]);
    if (kind == 0) {
        x = graph_reshape(g, x, SHAPE(r->rows, r->positions, heads, width));
    } else if (kind == 2) {
        int axis = draw(r, 1, 3);
        x = graph_gather(g, x, axis, new_input(r, SHAPE(shape_of(r, x).dims[axis]), true, 1));
    } else if (kind == 3) {
        x = graph_binary(g, OP_MUL, x, partner(r, x));
    }
    return graph_transpose(g, x, SHAPE(0, 2, 1, 3));
}

static node_id move_attention(grower *r) {
    graph *g = r->g;
    int heads = draw(r, 1, 3);
    int width = SAMPLE_PICK(r->s, 1, 3, 8, 16, 20);
    node_id queries =
        shaped(r, SHAPE(r->rows, heads, SAMPLE_PICK(r->s, 1, 2, 5, 18), width), false);
    node_id keys = context(r, heads, width);
    node_id values = one_in(r, 6) ? keys : context(r, heads, one_in(r, 2) ? width : any_extent(r));
    node_id scores = graph_matmul(g, queries, swap_last_axes(r, keys));
    scores = graph_binary(g, OP_MUL, scores, graph_real(g, 1 / sqrt(width)));
    if (one_in(r, 3)) {
        scores = graph_unary(g, OP_TANH, scores);
        scores = graph_binary(g, OP_ADD, scores, partner(r, scores));
    }
    if (!one_in(r, 4)) {
        scores = mask(r, scores, graph_reshape(g, r->step[STEP_POSITION], SHAPE(r->rows, 1, 1, 1)));
    }
    return graph_matmul(g, softmax(r, scores, -1), values);
}

static bool is_too_large(const grower *r) {
    int64_t elements = 0;
    for (node_id id = 1; id < r->g->nodes.count; id++) {
        elements += shape_elements(&graph_node(r->g, id)->shape);
    }
    return elements > r->most_elements;
}

static bool try_move(grower *r, node_id (*move)(grower *)) {
    node_id first = r->g->nodes.count;
    graph_scope(r->g, "move%d", r->kept.count);
    node_id x = move(r);
    r->abandoned = x && is_too_large(r);
    if (x && !r->abandoned && probe_nodes(&r->probe, first) && probe_is_tame(&r->probe, x)) {
        LIST_PUSH(&r->s->arena, r->kept, x);
        return true;
    }
    r->g->nodes.count = first;
    r->g->status = FATA_OK;
    return false;
}

/* Rows name distinct places, some of them outside the caches. */
static void add_step(grower *r) {
    step_state step = idle_step((int)r->rows);
    const int *places = sample_permutation(r->s, (REQUESTS + 2) * (r->positions + 2));
    for (int row = 0; row < r->rows; row++) {
        step.fields[STEP_TOKEN][row] = draw(r, 0, 40);
        step.fields[STEP_REQUEST][row] = places[row] % (REQUESTS + 2) - 1;
        step.fields[STEP_POSITION][row] = places[row] / (REQUESTS + 2) - 1;
        step.remaining[row] = 1;
    }
    for (int field = 0; field < STEP_OUTPUT_ROW; field++) {
        r->step[field] = graph_step_input(r->g, (step_field)field, r->rows);
        double *values = sample_values(r->s, r->step[field]);
        for (int row = 0; row < r->rows; row++) {
            values[row] = step.fields[field][row];
        }
    }
    LIST_PUSH(&r->s->arena, r->s->runs, step);
    probe_nodes(&r->probe, 1);
}

/* Every kept node that has no user, and a few that have. */
static void mark_outputs(grower *r) {
    graph *g = r->g;
    bool *used = ARENA_NEW(&r->s->arena, bool, g->nodes.count);
    for (int i = 0; i < g->nodes.count * MAX_OPERANDS; i++) {
        used[graph_node(g, i / MAX_OPERANDS)->args[i % MAX_OPERANDS]] = true;
    }
    for (int i = 0; i < r->kept.count; i++) {
        node_id x = r->kept.at[i];
        bool ranks = !is_integer(r, x) && shape_of(r, x).rank > 0 && one_in(r, used[x] ? 30 : 4);
        if (ranks) {
            node_id best = graph_reduce(g, OP_ARGMAX, x, one_in(r, 4) ? any_axis(r, x) : -1);
            graph_mark_output(g, best, arena_printf(&r->s->arena, "best%d", i));
        }
        if (used[x] ? one_in(r, 10) || i == r->kept.count - 1 : !ranks || one_in(r, 2)) {
            graph_mark_output(g, x, arena_printf(&r->s->arena, "y%d", i));
        }
    }
}

sample *sample_random_within(uint64_t seed, int64_t most_elements) {
    static node_id (*const moves[])(grower *) = {
        move_leaf,       move_elementwise, move_elementwise, move_elementwise, move_elementwise,
        move_arithmetic, move_cast,        move_reshape,     move_transpose,   move_along_axis,
        move_along_axis, move_gather,      move_matmul,      move_matmul,      move_matmul,
        move_reduce,     move_reduce,      move_norm,        move_softmax,     move_softmax,
        move_append,     move_attention,   move_attention,
    };
    sample *s = sample_new(seed);
    grower r = {.s = s, .g = s->graph, .probe = {.sample = s}, .most_elements = most_elements};
    r.rows = SAMPLE_PICK(s, 1, 2, 3, 4, 7, 16);
    r.positions = SAMPLE_PICK(s, 1, 2, 5, 9, 16, 21, 37, 70, 150);
    add_step(&r);
    while (!try_move(&r, move_leaf) && !r.abandoned) {
    }
    int wanted = draw(&r, 3, 16);
    for (int tries = 0; tries < MOST_TRIES && r.kept.count < wanted && !r.abandoned; tries++) {
        try_move(&r, moves[draw(&r, 0, COUNT_OF(moves) - 1)]);
    }
    if (r.abandoned) {
        sample_free(s);
        return NULL;
    }
    mark_outputs(&r);
    return s;
}

sample *sample_random(uint64_t seed) {
    return sample_random_within(seed, INT64_MAX);
}
