#include "ir/reference.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "ir/point.h"
#include "ir/precision.h"

/* A matmul computes this many columns at once. */
enum { PANEL = 8 };

/* An operand's elements and strides. An axis of extent 1 has stride 0, so that it broadcasts. */
typedef struct {
    dtype type;
    const shape *shape;
    const double *values;
    int64_t strides[MAX_RANK];
} operand;

/* The node that holds a value's elements: a transpose only reorders the strides of its operand. */
static node_id holder_of(const graph *g, node_id id) {
    while (graph_node(g, id)->op == OP_TRANSPOSE) {
        id = graph_node(g, id)->args[0];
    }
    return id;
}

static operand operand_of(const graph *g, node_id id, double *const *values) {
    const node *n = graph_node(g, id);
    operand x = {n->type, &n->shape, values[holder_of(g, id)], {0}};
    for (int i = 0; i < n->shape.rank; i++) {
        const node *holder = n;
        int axis = i;
        for (; holder->op == OP_TRANSPOSE; holder = graph_node(g, holder->args[0])) {
            axis = holder->order[axis];
        }
        x.strides[i] = n->shape.dims[i] > 1;
        while (++axis < holder->shape.rank) {
            x.strides[i] *= holder->shape.dims[axis];
        }
    }
    return x;
}

/* The element at the last axes of a point that has `rank` of them. */
static const double *place(const operand *x, const point *p, int64_t rank) {
    int64_t offset = 0;
    for (int64_t i = 0; i < x->shape->rank; i++) {
        offset += x->strides[i] * p->at[rank - x->shape->rank + i];
    }
    return x->values + offset;
}

/* Moves to the next point in row-major order, along the first `rank` axes. */
static void advance(point *p, const shape *s, int64_t rank) {
    for (int64_t i = rank - 1; i >= 0 && ++p->at[i] == s->dims[i]; i--) {
        p->at[i] = 0;
    }
}

static double elementwise(const node *n, const operand *args, const point *p) {
    double v[3] = {0};
    for (int i = 0; i < op_table[n->op].arity; i++) {
        v[i] = *place(&args[i], p, n->shape.rank);
    }
    if (!dtype_is_integer(n->type)) {
        return n->op == OP_CAST ? v[0] : op_apply_real(n->op, v[0], v[1], v[2]);
    }
    int64_t whole = op_truncate(v[0]);
    if (n->op != OP_CAST) {
        whole = op_apply_integer(n->op, whole, op_truncate(v[1]), op_truncate(v[2]));
    } else if (n->type == DTYPE_I32 && !dtype_is_integer(args[0].type)) {
        whole = op_apply_integer(OP_CLAMP, whole, INT32_MIN, INT32_MAX);
    }
    return (double)(n->type == DTYPE_I32 ? op_apply_integer(OP_WRAP_I32, whole, 0, 0) : whole);
}

static double reduce(const node *n, const operand *x, const point *p) {
    const double *terms = place(x, p, n->shape.rank);
    double sum = 0;
    double top = -INFINITY;
    int64_t top_at = 0;
    for (int64_t i = 0; i < x->shape->dims[n->axis]; i++) {
        double value = terms[i * x->strides[n->axis]];
        sum += value;
        if (op_tops(value, top)) {
            top = value;
            top_at = i;
        }
    }
    return n->op == OP_SUM ? sum : n->op == OP_MAX ? top : (double)top_at;
}

static double view(const graph *g, const node *n, const operand *args, point p) {
    const operand *source = args;
    if (n->op == OP_GATHER) {
        double index = *place(&args[1], &p, n->axis + args[1].shape->rank);
        p = point_through_gather(g, n, &p, op_truncate(index));
    } else {
        source += point_through_view(g, n, &p);
    }
    return *place(source, &p, source->shape->rank);
}

static double append(const node *n, const operand *args, point p) {
    for (int64_t row = 0; row < args[1].shape->dims[0]; row++) {
        if (args[1].values[row] == (double)p.at[0] && args[2].values[row] == (double)p.at[1]) {
            p.at[1] = row;
            return *place(&args[3], &p, n->shape.rank);
        }
    }
    return *place(&args[0], &p, n->shape.rank);
}

static double element(const graph *g, const node *n, const operand *args, const point *p) {
    switch (n->op) {
    case OP_CONSTANT:
        return dtype_is_integer(n->type) ? (double)n->number : n->value;
    case OP_IOTA:
        return (double)p->at[0];
    case OP_APPEND:
        return append(n, args, *p);
    default:
        return op_table[n->op].kind == CLASS_VIEW      ? view(g, n, args, *p)
               : op_table[n->op].kind == CLASS_REDUCER ? reduce(n, args, p)
                                                       : elementwise(n, args, p);
    }
}

/* The same elements in row-major order. */
static void reshape(const operand *x, double *out) {
    point p = {0};
    for (int64_t flat = 0, count = shape_elements(x->shape); flat < count; flat++) {
        out[flat] = *place(x, &p, x->shape->rank);
        advance(&p, x->shape, x->shape->rank);
    }
}

/* [rows, depth] by [depth, columns]. Each stride pair is that of a row, then of a column. */
typedef struct {
    int64_t rows, depth, columns;
    const int64_t *left_strides, *right_strides;
    double (*panel)[PANEL]; /* [depth, PANEL]: a copy of some columns, however they lie. */
} product;

/* Each sum runs in order. Those of a panel run side by side, which vectorises. */
static void multiply(const product *m, const double *left, const double *right, double *out) {
    for (int64_t first = 0; first < m->columns; first += PANEL) {
        int64_t width = MIN(PANEL, m->columns - first);
        for (int64_t k = 0; k < m->depth; k++) {
            for (int64_t j = 0; j < width; j++) {
                m->panel[k][j] = right[k * m->right_strides[0] + (first + j) * m->right_strides[1]];
            }
        }
        for (int64_t row = 0; row < m->rows; row++) {
            double sums[PANEL] = {0};
            for (int64_t k = 0; k < m->depth; k++) {
                double factor = left[row * m->left_strides[0] + k * m->left_strides[1]];
#pragma GCC unroll PANEL
                for (int j = 0; j < PANEL; j++) {
                    sums[j] += factor * m->panel[k][j];
                }
            }
            memcpy(out + row * m->columns + first, sums, sizeof(double) * (size_t)width);
        }
    }
}

static fata_status matmul(const node *n, const operand *args, double *out, fata_error *err) {
    int64_t rank = n->shape.rank;
    product m = {.rows = n->shape.dims[rank - 2],
                 .depth = args[0].shape->dims[args[0].shape->rank - 1],
                 .columns = n->shape.dims[rank - 1],
                 .left_strides = &args[0].strides[args[0].shape->rank - 2],
                 .right_strides = &args[1].strides[args[1].shape->rank - 2]};
    m.panel = calloc((size_t)m.depth, sizeof *m.panel);
    if (!m.panel) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for a matmul of depth %" PRId64, m.depth);
    }
    point batch = {0};
    for (int64_t flat = 0; flat < shape_elements(&n->shape); flat += m.rows * m.columns) {
        multiply(&m, place(&args[0], &batch, rank), place(&args[1], &batch, rank), out + flat);
        advance(&batch, &n->shape, rank - 2);
    }
    free(m.panel);
    return FATA_OK;
}

static fata_status allocate(const graph *g, node_id id, double **values, fata_error *err) {
    int64_t count = shape_elements(&graph_node(g, id)->shape);
    values[id] = malloc((size_t)count * sizeof(double));
    if (!values[id]) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for the %" PRId64 " elements of %%%d", count,
                    id);
    }
    return FATA_OK;
}

static fata_status compute(const graph *g, node_id id, double **values, fata_error *err) {
    const node *n = graph_node(g, id);
    operand args[MAX_OPERANDS];
    for (int i = 0; i < MAX_OPERANDS; i++) {
        args[i] = operand_of(g, n->args[i], values);
    }
    TRY(allocate(g, id, values, err));
    if (n->op == OP_MATMUL) {
        return matmul(n, args, values[id], err);
    }
    if (n->op == OP_RESHAPE) {
        reshape(args, values[id]);
        return FATA_OK;
    }
    point p = {0};
    for (int64_t flat = 0, count = shape_elements(&n->shape); flat < count; flat++) {
        values[id][flat] = element(g, n, args, &p);
        advance(&p, &n->shape, n->shape.rank);
    }
    return FATA_OK;
}

static void round_node(const node *n, const node_precision *precision, bool eager, double *values) {
    bool rounds =
        precision->rounds || (eager && !dtype_is_integer(n->type) && n->op != OP_CONSTANT);
    for (int64_t i = 0, count = rounds ? shape_elements(&n->shape) : 0; i < count; i++) {
        values[i] = dtype_round(precision->type, values[i]);
    }
}

static fata_status fetch(const graph *g, const reference_query *query, node_id id, double **values,
                         fata_error *err) {
    if (graph_node(g, id)->op != OP_INPUT || values[id]) {
        return FATA_OK;
    }
    TRY(allocate(g, id, values, err));
    return query->read_input(query->user, id, values[id], err);
}

/* By node: the last one that reads its elements, or 0. The caller frees the list. */
static node_id *find_last_uses(const graph *g, const bool *wanted) {
    node_id *last_use = xcalloc((size_t)g->nodes.count, sizeof *last_use);
    for (node_id id = g->nodes.count - 1; id > 0; id--) {
        const node *n = graph_node(g, id);
        for (int i = 0; i < op_table[n->op].arity && (wanted[id] || last_use[id]); i++) {
            node_id holder = holder_of(g, n->args[i]);
            last_use[holder] = MAX(last_use[holder], id);
        }
    }
    return last_use;
}

fata_status reference_answer(const graph *g, const reference_query *query, double **values,
                             fata_error *err) {
    fata_status status = FATA_OK;
    node_id *last_use = find_last_uses(g, query->wanted);
    arena scratch = {0};
    const node_precision *precisions = precision_infer(g, &scratch);
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (query->wanted[id]) {
            TRY_OR_DONE(fetch(g, query, id, values, err));
        }
        if (n->op == OP_INPUT || !(query->wanted[id] || last_use[id])) {
            continue;
        }
        for (int i = 0; i < op_table[n->op].arity; i++) {
            TRY_OR_DONE(fetch(g, query, holder_of(g, n->args[i]), values, err));
        }
        TRY_OR_DONE(compute(g, id, values, err));
        round_node(n, &precisions[id], query->eager, values[id]);
        for (int i = 0; i < op_table[n->op].arity; i++) {
            node_id holder = holder_of(g, n->args[i]);
            if (last_use[holder] == id && !query->wanted[holder]) {
                free(values[holder]);
                values[holder] = NULL;
            }
        }
    }
done:
    free(last_use);
    arena_free(&scratch);
    return status;
}
