/* Which operand of a product is which, and which way round. A view of a product's result becomes
 * views of its operands, so that no view parts it from its epilogue. The exception is a matrix
 * times a few columns: that is turned, so that the matrix is on the right, and transposed at the
 * end. */
#include "base/util.h"
#include "passes/canonical/rewriter.h"

bool is_memory(const rewriter *r, node_id id) {
    while (is_plain_cast(r, id) || (is_of_class(r, id, CLASS_VIEW) && !is_op(r, id, OP_CONCAT))) {
        id = arg_at(r, id, 0);
    }
    return node_at(r, id)->op == OP_INPUT;
}

/* Whether a product of this matrix and so many columns only streams the matrix. */
static bool streams(const rewriter *r, node_id matrix, int64_t rows, int64_t columns) {
    return rows > FEW_ROWS && columns <= FEW_ROWS && is_memory(r, matrix);
}

static bool streams_right(const rewriter *r, node_id product) {
    const shape *s = shape_at(r, product);
    return streams(r, arg_at(r, product, 1), extent_back(s, 1), extent_back(s, 2));
}

node_id put_matrix_right(rewriter *r, node_id id) {
    const node *n = node_at(r, id);
    if (r->scoring[id] ||
        !streams(r, n->args[0], extent_back(&n->shape, 2), extent_back(&n->shape, 1))) {
        return 0;
    }
    node_id args[MAX_OPERANDS] = {swapped(r, n->args[1]), swapped(r, n->args[0])};
    return swapped(r, rewriter_copy(r, id, args, 0));
}

/* The shape of an operand that is broadcast to `from`, once that is reshaped to `to`. Where axes
 * merge, and the operand has only some of them, it must first be repeated to `*wide`. */
static shape regroup(const shape *operand, const shape *from, const shape *to, shape *wide) {
    shape result = *to;
    *wide = shape_padded(operand, from->rank);
    for (int i = 0, j = 0; i < from->rank || j < to->rank;) {
        int first_from = i;
        int first_to = j;
        int64_t sizes[] = {i < from->rank ? from->dims[i++] : 1, j < to->rank ? to->dims[j++] : 1};
        while (sizes[0] != sizes[1]) {
            bool grows = sizes[0] > sizes[1];
            sizes[grows] *= grows ? to->dims[j++] : from->dims[i++];
        }
        bool varies = false;
        for (int k = first_from; k < i; k++) {
            varies |= wide->dims[k] > 1;
        }
        for (int k = first_from; k < i && varies; k++) {
            wide->dims[k] = from->dims[k];
        }
        for (int k = first_to; k < j && !varies; k++) {
            result.dims[k] = 1;
        }
    }
    return result;
}

/* Repeats `x` to the shape `wide`, and reshapes that to `s`. Axes of extent 1 in front stay as they
 * are, if nothing else changes. */
static node_id widened_to(rewriter *r, node_id x, const shape *wide, const shape *s) {
    shape own = shape_padded(shape_at(r, x), s->rank);
    if (shape_equal(&own, s) && elements_at(r, x) == shape_elements(s) &&
        shape_at(r, x)->rank <= s->rank) {
        return x;
    }
    own = shape_padded(shape_at(r, x), wide->rank);
    for (int i = 0; i < wide->rank; i++) {
        if (own.dims[i] < wide->dims[i]) {
            x = graph_repeat(r->graph, reshaped(r, x, own), i, wide->dims[i]);
            own.dims[i] = wide->dims[i];
        }
    }
    return reshaped(r, x, *s);
}

node_id operand_reshaped(rewriter *r, node_id x, const shape *from, const shape *to) {
    shape wide;
    shape s = regroup(shape_at(r, x), from, to, &wide);
    return widened_to(r, x, &wide, &s);
}

static shape without_last(shape s) {
    s.dims[--s.rank] = 0;
    return s;
}

static shape with_last(shape s, int64_t extent) {
    s.dims[s.rank++] = extent;
    return s;
}

/* The batch and the rows of a product's operand, as regroup gives them. The right one has no rows.
 */
static shape regroup_batch(const rewriter *r, node_id product, int side, const shape *to,
                           shape *wide) {
    shape batch = without_last(*shape_at(r, arg_at(r, product, side)));
    batch.dims[batch.rank - 1] = side ? 1 : batch.dims[batch.rank - 1];
    shape from = without_last(*shape_at(r, product));
    shape rows = without_last(*to);
    return regroup(&batch, &from, &rows, wide);
}

/* Whether the view of this product's result can be one of its operands. */
static bool takes_view(const rewriter *r, node_id product, const node *view) {
    int64_t rank = view->shape.rank;
    if (!shape_equal(shape_at(r, product), shape_at(r, view->args[0])) || rank < 2 ||
        is_attention(r, product)) {
        return false;
    }
    if (view->op == OP_TRANSPOSE) {
        bool swaps = view->order[rank - 1] == rank - 2;
        return MIN(view->order[rank - 1], view->order[rank - 2]) == rank - 2 &&
               (r->scoring[product] || !swaps || !streams_right(r, product));
    }
    if (extent_back(&view->shape, 1) != extent_back(shape_at(r, product), 1)) {
        return false;
    }
    shape wide;
    shape right = regroup_batch(r, product, 1, &view->shape, &wide);
    return extent_back(&right, 1) == 1 && extent_back(&wide, 1) == 1;
}

static node_id product_viewed(rewriter *r, node_id product, const node *view) {
    node_id args[MAX_OPERANDS] = {0};
    int64_t rank = view->shape.rank;
    for (int side = 0; side < 2; side++) {
        node_id x = arg_at(r, product, side);
        const shape *own = shape_at(r, x);
        if (view->op == OP_TRANSPOSE) {
            bool swaps = view->order[rank - 1] == rank - 2;
            args[side ^ swaps] =
                own->rank > 2
                    ? transposed(r, reshaped(r, x, shape_padded(own, rank)), order_of(view))
                : swaps ? swapped(r, x)
                        : x;
            continue;
        }
        shape wide;
        shape s = regroup_batch(r, product, side, &view->shape, &wide);
        if (side) {
            wide.dims[wide.rank - 1] = s.dims[s.rank - 1] = extent_back(own, 2);
        }
        wide = with_last(wide, extent_back(own, 1));
        s = with_last(s, extent_back(own, 1));
        args[side] = widened_to(r, x, &wide, &s);
    }
    return rewriter_copy(r, product, args, 0);
}

/* Whether the node is elementwise, and only its one user needs it. */
static bool is_link(const rewriter *r, node_id id, int depth) {
    return depth < MOST_DEPTH && r->users[id] == 1 && is_of_class(r, id, CLASS_ELEMENTWISE);
}

static bool is_repeated_operand(const node *n, int i) {
    return i > 0 && n->args[i] == n->args[i - 1];
}

/* Whether the node is the epilogue of a product that `fits`. */
static bool ends_product(const rewriter *r, node_id id, const node *view,
                         bool (*fits)(const rewriter *, node_id, const node *), int depth) {
    const node *n = node_at(r, id);
    bool ends = is_op(r, id, OP_MATMUL) && r->users[id] == 1 && fits(r, id, view);
    for (int i = 0; i < op_table[n->op].arity && is_link(r, id, depth) && !ends; i++) {
        ends = !is_repeated_operand(n, i) && ends_product(r, n->args[i], view, fits, depth + 1);
    }
    return ends;
}

/* The view of an operand of an epilogue, with the view as far inside as it goes. */
static node_id push_view(rewriter *r, node_id id, const node *view, int depth) {
    const node *n = node_at(r, id);
    if (is_op(r, id, OP_MATMUL) && r->users[id] == 1 && takes_view(r, id, view)) {
        return product_viewed(r, id, view);
    }
    if (!is_link(r, id, depth)) {
        shape order = order_of(view);
        return view->op == OP_TRANSPOSE
                   ? operand_transposed(r, id, &order)
                   : operand_reshaped(r, id, shape_at(r, view->args[0]), &view->shape);
    }
    node_id args[MAX_OPERANDS] = {0};
    for (int i = 0; i < op_table[n->op].arity; i++) {
        args[i] =
            is_repeated_operand(n, i) ? args[i - 1] : push_view(r, n->args[i], view, depth + 1);
    }
    return rewriter_copy(r, id, args, 0);
}

static node_id view_operands(rewriter *r, node_id id) {
    const node *view = node_at(r, id);
    return ends_product(r, view->args[0], view, takes_view, 0)
               ? reshaped(r, push_view(r, view->args[0], view, 0), view->shape)
               : 0;
}

static bool is_turned(const rewriter *r, node_id product, const node *view) {
    shape order = order_of(view);
    shape swap = swapping_order(order.rank);
    return !r->scoring[product] && shape_equal(&order, &swap) && streams_right(r, product) &&
           shape_equal(shape_at(r, product), shape_at(r, view->args[0]));
}

static bool is_turned_result(const rewriter *r, node_id id) {
    return is_op(r, id, OP_TRANSPOSE) &&
           ends_product(r, arg_at(r, id, 0), node_at(r, id), is_turned, 0);
}

node_id transpose_operands(rewriter *r, node_id id) {
    return (r->scoring[id] || !r->is_step) && !is_turned_result(r, id) ? view_operands(r, id) : 0;
}

/* Other products keep their rows merged. */
node_id reshape_operands(rewriter *r, node_id id) {
    return r->scoring[id] ? view_operands(r, id) : 0;
}

/* An elementwise operator on a turned product's result comes before the transpose. */
node_id transpose_last(rewriter *r, node_id id) {
    const node *n = node_at(r, id);
    bool follows = false;
    for (int i = 0; i < op_table[n->op].arity; i++) {
        follows |= r->users[n->args[i]] == 1 && shape_equal(shape_at(r, n->args[i]), &n->shape) &&
                   is_turned_result(r, n->args[i]);
    }
    if (!follows || r->scoring[id]) {
        return 0;
    }
    shape order = swapping_order(n->shape.rank);
    node_id args[MAX_OPERANDS] = {0};
    for (int i = 0; i < op_table[n->op].arity; i++) {
        args[i] = operand_transposed(r, n->args[i], &order);
    }
    return swapped(r, rewriter_copy(r, id, args, 0));
}
