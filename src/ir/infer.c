#include "ir/infer.h"

#include <inttypes.h>
#include <math.h>

#include "base/util.h"
#include "ir/symbols.h"

enum { EXTENT_LIMIT = INT32_MAX / 2 };

/* Far above any real tensor, and low enough that byte counts never overflow. */
static const int64_t ELEMENT_LIMIT = INT64_C(1) << 48;

bool input_may_overlap(const node *n) {
    for (int i = 0; i < n->shape.rank && n->strides; i++) {
        int64_t inner_span = 0;
        for (int j = 0; j < n->shape.rank; j++) {
            bool inner = j != i && n->strides[j].unit <= n->strides[i].unit;
            inner_span += inner ? (n->shape.dims[j] - 1) * n->strides[j].unit : 0;
        }
        if (n->strides[i].scalar || (n->shape.dims[i] > 1 && n->strides[i].unit <= inner_span)) {
            return true;
        }
    }
    return false;
}

static fata_status check_shape(const shape *given, bool symbolic, fata_error *err) {
    shape least = symbolic ? shape_instantiate(*given, NULL) : *given;
    const shape *s = &least;
    if (s->rank < 0 || s->rank > MAX_RANK) {
        return FAIL(err, FATA_UNSUPPORTED, "rank %" PRId64 "; the limit is %d", s->rank, MAX_RANK);
    }
    int64_t elements = 1;
    for (int i = 0; i < s->rank; i++) {
        if (s->dims[i] < 1 || s->dims[i] > EXTENT_LIMIT) {
            return FAIL(err, FATA_INVALID, "axis %d has extent %" PRId64 ", expected 1 to %d", i,
                        s->dims[i], EXTENT_LIMIT);
        }
        if (s->dims[i] > ELEMENT_LIMIT / elements) {
            return FAIL(err, FATA_INVALID, "more than 2^48 elements");
        }
        elements *= s->dims[i];
    }
    return FATA_OK;
}

/* Widens `into` by `other`, aligned at their last axes. */
static fata_status broadcast(shape *into, const shape *other, fata_error *err) {
    shape joined = {.rank = MAX(into->rank, other->rank)};
    for (int64_t back = 1; back <= joined.rank; back++) {
        int64_t a = back <= into->rank ? into->dims[into->rank - back] : 1;
        int64_t b = back <= other->rank ? other->dims[other->rank - back] : 1;
        if (a != b && a != 1 && b != 1) {
            return FAIL(err, FATA_INVALID, "extents %s and %s do not broadcast",
                        extent_spell(a).text, extent_spell(b).text);
        }
        joined.dims[joined.rank - back] = a == 1 ? b : a;
    }
    *into = joined;
    return FATA_OK;
}

static dtype common_type(dtype a, dtype b) {
    return a == b ? a : dtype_is_integer(a) ? DTYPE_I64 : DTYPE_F32;
}

static fata_status infer_elementwise(node *n, const node *const *args, fata_error *err) {
    const op_info *info = &op_table[n->op];
    bool integer = dtype_is_integer(args[0]->type);
    n->shape = args[0]->shape;
    n->type = args[0]->type;
    if (integer ? !info->takes_integers : !info->takes_reals) {
        return FAIL(err, FATA_INVALID, "does not take %s", dtype_table[n->type].name);
    }
    for (int i = 1; i < info->arity; i++) {
        if (dtype_is_integer(args[i]->type) != integer) {
            return FAIL(err, FATA_INVALID, "mixes integers and reals");
        }
        TRY(broadcast(&n->shape, &args[i]->shape, err));
        n->type = common_type(n->type, args[i]->type);
    }
    return FATA_OK;
}

static fata_status check_strides(const graph *g, node_id id, const node *n, fata_error *err) {
    if (n->role == ROLE_STEP || n->role == ROLE_SCALAR) {
        return FAIL(err, FATA_INVALID, "a %s has no strides", role_names[n->role]);
    }
    for (int i = 0; i < n->shape.rank; i++) {
        const input_stride *s = &n->strides[i];
        int64_t most = ELEMENT_LIMIT / n->shape.dims[i];
        if (s->unit < 0 || s->unit > most) {
            return FAIL(err, FATA_INVALID, "axis %d has stride %" PRId64 ", expected 0 to %" PRId64,
                        i, s->unit, most);
        }
        const node *scalar = graph_node(g, s->scalar > 0 && s->scalar < id ? s->scalar : 0);
        if (s->scalar && (scalar->op != OP_INPUT || scalar->role != ROLE_SCALAR)) {
            return FAIL(err, FATA_INVALID, "the stride of axis %d is a tensor, but no scalar", i);
        }
    }
    if (n->role == ROLE_STATE && input_may_overlap(n)) {
        return FAIL(err, FATA_INVALID, "a state's strides must be numbers, and must not overlap");
    }
    return FATA_OK;
}

static fata_status infer_input(const graph *g, node_id id, const node *n, fata_error *err) {
    if (n->role > ROLE_STATE || (n->role == ROLE_STATE && n->shape.rank < 3)) {
        return FAIL(err, FATA_INVALID, "expected an input, a weight, or a state of rank 3 or more");
    }
    if (n->role == ROLE_STEP && (n->type != DTYPE_I32 || n->shape.rank != 1)) {
        return FAIL(err, FATA_INVALID, "a step's field must be i32 [rows]");
    }
    if (n->role == ROLE_SCALAR && (n->type != DTYPE_I32 || n->shape.rank != 0)) {
        return FAIL(err, FATA_INVALID, "a scalar must be i32[]");
    }
    if (!n->page_table) {
        return n->strides ? check_strides(g, id, n, err) : FATA_OK;
    }
    if (n->page_length < 1 || n->page_length > EXTENT_LIMIT) {
        return FAIL(err, FATA_INVALID, "a page has %" PRId64 " positions, expected 1 to %d",
                    n->page_length, EXTENT_LIMIT);
    }
    const node *table = graph_node(g, n->page_table > 0 && n->page_table < id ? n->page_table : 0);
    if (table->op != OP_INPUT || table->type != DTYPE_I32 ||
        !shape_equal(&table->shape,
                     &SHAPE(n->shape.dims[0], ceil_div(n->shape.dims[1], n->page_length)))) {
        return FAIL(err, FATA_INVALID, "the page table must be an i32 input [requests, pages]");
    }
    return FATA_OK;
}

static fata_status check_reshape(const shape *from, const shape *to, fata_error *err) {
    if (!shapes_share_symbols(from, to)) {
        return FAIL(err, FATA_INVALID, "the new shape must have the same symbols as the old");
    }
    shape before = shape_instantiate(*from, NULL);
    shape after = shape_instantiate(*to, NULL);
    if (shape_elements(&before) != shape_elements(&after)) {
        return FAIL(err, FATA_INVALID, "%" PRId64 " elements cannot become %" PRId64,
                    shape_elements(&before), shape_elements(&after));
    }
    return FATA_OK;
}

static fata_status infer_transpose(node *n, const node *x, fata_error *err) {
    unsigned seen = 0;
    for (int i = 0; i < x->shape.rank; i++) {
        int from = n->order[i];
        if (from < 0 || from >= x->shape.rank || seen >> from & 1) {
            return FAIL(err, FATA_INVALID, "the order is not a permutation of %" PRId64 " axes",
                        x->shape.rank);
        }
        seen |= 1U << from;
        n->shape.dims[i] = x->shape.dims[from];
    }
    n->shape.rank = x->shape.rank;
    return FATA_OK;
}

static fata_status infer_concat(node *n, const node *a, const node *b, fata_error *err) {
    n->shape = a->shape;
    n->shape.dims[n->axis] = b->shape.dims[n->axis];
    if (!shape_equal(&n->shape, &b->shape) ||
        dtype_is_integer(a->type) != dtype_is_integer(b->type)) {
        return FAIL(err, FATA_INVALID, "the operands differ off axis %d", n->axis);
    }
    n->shape.dims[n->axis] += a->shape.dims[n->axis];
    n->type = common_type(a->type, b->type);
    return FATA_OK;
}

static fata_status infer_gather(node *n, const node *x, const node *indices, fata_error *err) {
    if (!dtype_is_integer(indices->type)) {
        return FAIL(err, FATA_INVALID, "the indices are not integers");
    }
    n->shape = (shape){.rank = x->shape.rank - 1 + indices->shape.rank};
    for (int64_t i = 0; i < MIN(n->shape.rank, MAX_RANK); i++) {
        int64_t past = i - n->axis - indices->shape.rank;
        n->shape.dims[i] = i < n->axis ? x->shape.dims[i]
                           : past < 0  ? indices->shape.dims[i - n->axis]
                                       : x->shape.dims[n->axis + 1 + past];
    }
    return FATA_OK;
}

static fata_status infer_matmul(node *n, const node *a, const node *b, fata_error *err) {
    shape left = a->shape;
    shape right = b->shape;
    if (left.rank < 2 || right.rank < 2 || dtype_is_integer(a->type) || dtype_is_integer(b->type)) {
        return FAIL(err, FATA_INVALID, "expected reals of rank 2 or more");
    }
    if (left.dims[left.rank - 1] != right.dims[right.rank - 2]) {
        return FAIL(err, FATA_INVALID, "the inner extents are %s and %s",
                    extent_spell(left.dims[left.rank - 1]).text,
                    extent_spell(right.dims[right.rank - 2]).text);
    }
    left.dims[left.rank - 1] = right.dims[right.rank - 2] = 1;
    n->shape = left;
    n->type = common_type(a->type, b->type);
    return broadcast(&n->shape, &right, err);
}

static fata_status infer_append(node *n, const node *const *args, fata_error *err) {
    n->shape = args[0]->shape;
    if (args[0]->op != OP_INPUT || args[0]->role != ROLE_STATE) {
        return FAIL(err, FATA_INVALID, "the cache is not a state input");
    }
    shape values = {.rank = n->shape.rank - 1, .dims = {args[1]->shape.dims[0]}};
    for (int i = 1; i < values.rank; i++) {
        values.dims[i] = n->shape.dims[i + 1];
    }
    for (int i = 1; i <= 2; i++) {
        if (!dtype_is_integer(args[i]->type) ||
            !shape_equal(&args[i]->shape, &SHAPE(values.dims[0]))) {
            return FAIL(err, FATA_INVALID, "requests and positions must be integers [rows]");
        }
    }
    if (!shape_equal(&args[3]->shape, &values) ||
        dtype_is_integer(args[3]->type) != dtype_is_integer(n->type)) {
        return FAIL(err, FATA_INVALID, "the values do not fit one position of the cache a row");
    }
    return FATA_OK;
}

/* For a slice or a repeat, the caller has already set the extent along the axis. */
static fata_status infer_along_axis(node *n, const node *const *args, fata_error *err) {
    const node *x = args[0];
    if (n->axis < 0 || n->axis >= x->shape.rank) {
        return FAIL(err, FATA_INVALID, "no axis %d in a tensor of rank %" PRId64, n->axis,
                    x->shape.rank);
    }
    int64_t extent = n->shape.dims[n->axis];
    int64_t before = x->shape.dims[n->axis];
    int64_t joined = n->op == OP_CONCAT ? args[1]->shape.dims[n->axis] : before;
    if (n->op != OP_GATHER && MIN(before, joined) < 0) {
        return FAIL(err, FATA_UNSUPPORTED, "axis %d has the extent %s, which is not fixed", n->axis,
                    extent_spell(MIN(before, joined)).text);
    }
    n->shape = x->shape;
    n->shape.dims[n->axis] = extent;
    switch (n->op) {
    case OP_CONCAT:
        return infer_concat(n, x, args[1], err);
    case OP_GATHER:
        return infer_gather(n, x, args[1], err);
    case OP_SLICE:
        if (n->start < 0 || n->start > before || extent < 0 || extent > before - n->start) {
            return FAIL(err, FATA_INVALID, "%" PRId64 " from %" PRId64 " is outside %" PRId64,
                        extent, n->start, before);
        }
        return FATA_OK;
    case OP_REPEAT:
        return extent % before ? FAIL(err, FATA_INVALID, "not a whole number of times") : FATA_OK;
    default:
        n->shape.dims[n->axis] = 1;
        n->type = n->op == OP_ARGMAX ? DTYPE_I32 : x->type;
        return dtype_is_integer(x->type) ? FAIL(err, FATA_UNSUPPORTED, "takes only reals")
                                         : FATA_OK;
    }
}

static fata_status infer_by_operator(const graph *g, node_id id, node *n, const node *const *args,
                                     fata_error *err) {
    if (op_table[n->op].formula) {
        return infer_elementwise(n, args, err);
    }
    if (op_table[n->op].arity && n->op != OP_CAST) {
        n->type = args[0]->type;
    }
    switch (n->op) {
    case OP_INPUT:
        TRY(check_shape(&n->shape, g->symbolic, err));
        return infer_input(g, id, n, err);
    case OP_CONSTANT:
        return isnan(n->value) ? FAIL(err, FATA_INVALID, "is not a number") : FATA_OK;
    case OP_IOTA:
        return FATA_OK;
    case OP_CAST:
        n->shape = args[0]->shape;
        return FATA_OK;
    case OP_RESHAPE:
        TRY(check_shape(&n->shape, g->symbolic, err));
        return check_reshape(&args[0]->shape, &n->shape, err);
    case OP_TRANSPOSE:
        return infer_transpose(n, args[0], err);
    case OP_MATMUL:
        return infer_matmul(n, args[0], args[1], err);
    case OP_APPEND:
        return infer_append(n, args, err);
    default:
        return infer_along_axis(n, args, err);
    }
}

static fata_status infer_unnamed(const graph *g, node_id id, node *n, fata_error *err) {
    if (!op_in_language(n->op)) {
        return FAIL(err, FATA_INVALID, "not an operator of the graph level");
    }
    const node *args[MAX_OPERANDS];
    for (int i = 0; i < MAX_OPERANDS; i++) {
        bool expected = i < op_table[n->op].arity;
        if (expected ? n->args[i] < 1 || n->args[i] >= id : n->args[i] != 0) {
            return FAIL(err, FATA_INVALID, "expected %d earlier nodes of this graph as operands",
                        op_table[n->op].arity);
        }
        args[i] = graph_node(g, n->args[i]);
    }
    TRY(infer_by_operator(g, id, n, args, err));
    return check_shape(&n->shape, g->symbolic, err);
}

fata_status infer_node(const graph *g, node_id id, node *n, fata_error *err) {
    fata_status status = infer_unnamed(g, id, n, err);
    if (status != FATA_OK) {
        error_prefix(err, "%s%s%s", n->name, *n->name ? ": " : "", op_table[n->op].name);
    }
    return status;
}
