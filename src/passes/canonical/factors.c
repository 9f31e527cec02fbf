/* A sum of products is a matmul, and a matmul's larger operand is plain memory where it can be. */
#include "base/util.h"
#include "passes/canonical/rewriter.h"

enum { MOST_FACTORS = 8 };

typedef struct {
    int count;
    node_id at[MOST_FACTORS];
} factor_list;

static void list_factors(const rewriter *r, node_id id, int room, factor_list *list) {
    const node *n = node_at(r, id);
    if (room > 1 && is_op(r, id, OP_MUL) && r->users[id] == 1) {
        list_factors(r, n->args[0], room / 2, list);
        list_factors(r, n->args[1], room / 2, list);
    } else {
        list->at[list->count++] = id;
    }
}

static node_id times(rewriter *r, node_id a, node_id b) {
    return a && b ? graph_binary(r->graph, OP_MUL, a, b) : a ? a : b;
}

/* The last axis that only `a` has, or -1. */
static int own_axis(const shape *a, const shape *b) {
    int axis = (int)a->rank - 1;
    while (axis >= 0 && !(a->dims[axis] > 1 && b->dims[axis] == 1)) {
        axis--;
    }
    return axis;
}

/* The axes of a sum of products in a matmul's order. */
typedef struct {
    shape batch;               /* Axes, not extents. */
    int rows, columns, summed; /* -1 stands for an axis of extent 1. */
} product_axes;

/* A view of `x`, which has the extents `s`, as [batch..., first, second]. */
static node_id as_matrices(rewriter *r, node_id x, const shape *s, const shape *batch, int first,
                           int second) {
    shape axes = *batch;
    axes.dims[axes.rank++] = first;
    axes.dims[axes.rank++] = second;
    shape in_place = {.rank = axes.rank};
    shape order = {.rank = axes.rank};
    for (int i = 0; i < axes.rank; i++) {
        for (int j = 0; j < axes.rank; j++) {
            order.dims[i] += axes.dims[j] < axes.dims[i];
        }
        in_place.dims[order.dims[i]] = axes.dims[i] < 0 ? 1 : s->dims[axes.dims[i]];
    }
    shape turned = {.rank = axes.rank};
    for (int i = 0; i < axes.rank; i++) {
        turned.dims[i] = in_place.dims[order.dims[i]];
    }
    bool is_vector = first < 0;
    for (int i = 0; i < batch->rank; i++) {
        is_vector &= batch->dims[i] < second || turned.dims[i] == 1;
    }
    return is_vector ? reshaped(r, x, turned) : transposed(r, reshaped(r, x, in_place), order);
}

/* A product's result, with its axes back in the order of the sum. */
static node_id from_matrices(rewriter *r, node_id product, const product_axes *p, const shape *s) {
    shape axes = p->batch;
    shape kept = *shape_at(r, product);
    if (p->rows >= 0) {
        axes.dims[axes.rank++] = p->rows;
    }
    axes.dims[axes.rank++] = p->columns;
    kept.dims[axes.rank - 1] = extent_back(&kept, 1);
    kept.rank = axes.rank;
    kept = shape_padded(&kept, kept.rank);
    shape order = {.rank = axes.rank};
    bool moves = false;
    for (int i = 0; i < axes.rank; i++) {
        int place = 0;
        for (int j = 0; j < axes.rank; j++) {
            place += axes.dims[j] < axes.dims[i];
        }
        order.dims[place] = i;
        moves |= place != i;
    }
    return reshaped(r, moves ? transposed(r, reshaped(r, product, kept), order) : product, *s);
}

/* sum(a * b) along the reducer's axis, where `b` has an axis that `a` lacks. */
static node_id multiply(rewriter *r, node_id a, node_id b, const node *sum) {
    int64_t rank = sum->shape.rank;
    shape left = shape_padded(shape_at(r, a), rank);
    shape right = shape_padded(shape_at(r, b), rank);
    product_axes p = {
        .rows = own_axis(&left, &right), .columns = own_axis(&right, &left), .summed = sum->axis};
    if (p.rows > p.columns) {
        return multiply(r, b, a, sum);
    }
    shape result = sum->shape;
    for (int i = 0; i < rank; i++) {
        result.dims[i] = i == p.summed ? 1 : MAX(left.dims[i], right.dims[i]);
        if (result.dims[i] > 1 && i != p.rows && i != p.columns) {
            p.batch.dims[p.batch.rank++] = i;
        }
    }
    node_id product = graph_matmul(r->graph, as_matrices(r, a, &left, &p.batch, p.rows, p.summed),
                                   as_matrices(r, b, &right, &p.batch, p.summed, p.columns));
    return from_matrices(r, product, &p, &result);
}

/* Whether the node is memory that nothing else reads. A sum over a matrix that is computed, or that
 * is read anyway, as in a norm's gradient, is better done on the way. */
static bool is_read_once(const rewriter *r, node_id id) {
    bool once = is_memory(r, id);
    for (; once && id; id = arg_at(r, id, 0)) {
        once = r->users[id] == 1;
    }
    return once;
}

static void broadcast_into(shape *all, const shape *s) {
    for (int64_t back = 1; back <= s->rank; back++) {
        all->dims[all->rank - back] = MAX(extent_back(all, back), extent_back(s, back));
    }
}

node_id spell_product(rewriter *r, node_id id) {
    const node *sum = node_at(r, id);
    int back = axis_back(sum);
    factor_list list = {0};
    list_factors(r, sum->args[0], MOST_FACTORS, &list);
    int largest = -1;
    for (int i = 0; i < list.count; i++) {
        bool larger = largest < 0 || elements_at(r, list.at[i]) >= elements_at(r, list.at[largest]);
        largest = extent_back(shape_at(r, list.at[i]), back) > 1 && larger ? i : largest;
    }
    if (largest < 0 || r->precisions[list.at[largest]].weak || sum->shape.rank == MAX_RANK) {
        return 0;
    }
    shape left = shape_padded(&(shape){0}, sum->shape.rank);
    shape right = shape_padded(shape_at(r, list.at[largest]), sum->shape.rank);
    bool weak = true;
    int count = 0;
    for (int i = 0; i < list.count; i++) {
        if (i != largest && extent_back(shape_at(r, list.at[i]), back) > 1) {
            broadcast_into(&left, shape_at(r, list.at[i]));
            weak &= r->precisions[list.at[i]].weak;
            count++;
        }
    }
    /* In f16, a product of factors that the program keeps apart might leave the type's range. */
    if (weak || (count > 1 && r->precisions[id].type == DTYPE_F16) || own_axis(&right, &left) < 0 ||
        (own_axis(&left, &right) < 0 && !is_read_once(r, list.at[largest]))) {
        return 0;
    }
    node_id parts[3] = {0}; /* The two operands, and what is outside the sum. */
    for (int i = 0; i < list.count; i++) {
        node_id x = list.at[i];
        int part = i == largest ? 1 : extent_back(shape_at(r, x), back) > 1 ? 0 : 2;
        x = r->precisions[x].weak ? x : as_precise_as(r, x, x, id);
        parts[part] = times(r, parts[part], x);
    }
    return times(r, multiply(r, parts[0], parts[1], sum), parts[2]);
}

/* Whether the node takes no reducer and no product to compute. */
static bool is_cheap(const rewriter *r, node_id id, int depth) {
    const node *n = node_at(r, id);
    op_class kind = op_table[n->op].kind;
    bool cheap = depth < MOST_DEPTH && kind != CLASS_REDUCER && kind != CLASS_OTHER;
    for (int i = 0; i < op_table[n->op].arity && cheap; i++) {
        cheap = is_cheap(r, n->args[i], depth + 1);
    }
    return cheap;
}

/* The operand that is a factor, if the node is memory times smaller factors; or -1. A norm of the
 * memory is none: it is summed from the same read. */
static int factor_of(const rewriter *r, node_id id, int depth) {
    const node *n = node_at(r, id);
    for (int i = 1; i >= 0 && depth < MOST_FACTORS && r->users[id] == 1; i--) {
        node_id core = n->args[!i];
        if ((is_op(r, id, OP_MUL) || (is_op(r, id, OP_DIV) && i == 1)) &&
            shape_equal(shape_at(r, core), &n->shape) &&
            elements_at(r, n->args[i]) < elements_at(r, core) && is_cheap(r, n->args[i], 0) &&
            (is_memory(r, core) || factor_of(r, core, depth + 1) >= 0)) {
            return i;
        }
    }
    return -1;
}

static bool is_wrapper(const rewriter *r, node_id id) {
    return r->users[id] == 1 && (is_plain_cast(r, id) || is_op(r, id, OP_TRANSPOSE) ||
                                 is_op(r, id, OP_RESHAPE) || is_op(r, id, OP_REPEAT));
}

/* Puts the views that lie between `operand` and `inner` on `x`, which is broadcast to `inner`. */
static node_id wrapped(rewriter *r, node_id operand, node_id inner, node_id x) {
    if (operand == inner) {
        return x;
    }
    const node *n = node_at(r, operand);
    x = wrapped(r, n->args[0], inner, x);
    shape order = order_of(n);
    const shape *from = shape_at(r, n->args[0]);
    switch (n->op) {
    case OP_TRANSPOSE:
        return operand_transposed(r, x, &order);
    case OP_RESHAPE:
        return operand_reshaped(r, x, from, &n->shape);
    case OP_REPEAT:
        return extent_back(shape_at(r, x), axis_back(n)) < from->dims[n->axis] ||
                       elements_at(r, x) == 1
                   ? x
                   : graph_repeat(r->graph,
                                  reshaped(r, x, shape_padded(shape_at(r, x), from->rank)), n->axis,
                                  n->shape.dims[n->axis] / from->dims[n->axis]);
    default:
        return x;
    }
}

static node_id move_factor_of(rewriter *r, node_id id, int side) {
    graph *g = r->graph;
    node_id operand = arg_at(r, id, side);
    node_id other = arg_at(r, id, !side);
    node_id scaled = operand;
    for (int depth = 0; depth < MOST_DEPTH && is_wrapper(r, scaled); depth++) {
        scaled = arg_at(r, scaled, 0);
    }
    int which = factor_of(r, scaled, 0);
    if (which < 0 || elements_at(r, operand) < elements_at(r, other)) {
        return 0;
    }
    node_id factor = arg_at(r, scaled, which);
    node_id core = arg_at(r, scaled, !which);
    /* The factor may be what brings the operand into the range of f16. */
    if (r->precisions[operand].type == DTYPE_F16 && r->precisions[core].type != DTYPE_F16) {
        return 0;
    }
    node_id args[MAX_OPERANDS] = {0};
    args[side] = reshaped(r, wrapped(r, operand, scaled, core), *shape_at(r, operand));
    args[side] = as_precise_as(r, args[side], core, operand);
    args[!side] = other;
    node_id moved = wrapped(r, operand, scaled, factor);
    const node_precision *own = &r->precisions[factor];
    op_kind op = node_at(r, scaled)->op;
    if (extent_back(shape_at(r, moved), 1 + side) == 1) {
        node_id result = graph_binary(g, op, rewriter_copy(r, id, args, 0), moved);
        bool same = own->weak || own->type == r->precisions[id].type;
        return same ? result : graph_cast(g, result, r->precisions[id].type);
    }
    /* In f16 the other operand times the factor might leave the type's range. */
    dtype precision = r->precisions[operand].type;
    if (extent_back(shape_at(r, moved), 2 - side) > 1 || precision == DTYPE_F16 ||
        precision != r->precisions[other].type || r->precisions[other].weak ||
        is_attention(r, id)) {
        return 0;
    }
    shape order = swapping_order(MAX(2, shape_at(r, moved)->rank));
    args[!side] = graph_binary(g, op, other, operand_transposed(r, moved, &order));
    if (elements_at(r, args[!side]) >= elements_at(r, operand)) {
        return 0;
    }
    bool same = own->weak || own->type == precision || precision == DTYPE_F32;
    args[!side] = same ? args[!side] : graph_cast(g, args[!side], precision);
    return rewriter_copy(r, id, args, 0);
}

/* A factor on the larger operand goes behind the product or, if it varies along the summed axis, to
 * the smaller operand. */
node_id move_factor(rewriter *r, node_id id) {
    node_id moved = move_factor_of(r, id, 1);
    return moved ? moved : move_factor_of(r, id, 0);
}
