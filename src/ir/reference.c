#include "ir/reference.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "ir/point.h"

typedef struct {
    dtype type;
    const shape *shape;
    const double *values;
} operand;

/* Reads at a point of `rank` axes, broadcasting. */
static double read_at(const operand *x, const point *p, int64_t rank) {
    return x->values[point_flatten(x->shape, p, rank)];
}

static double elementwise(const node *n, const operand *args, const point *p) {
    double v[3] = {0};
    for (int i = 0; i < op_table[n->op].arity; i++) {
        v[i] = read_at(&args[i], p, n->shape.rank);
    }
    if (n->op == OP_CAST) {
        bool truncates = n->type == DTYPE_I32 && args[0].type != DTYPE_I32;
        return truncates ? (double)op_truncate(v[0]) : v[0];
    }
    if (n->type == DTYPE_I32) {
        return (double)op_apply_integer(n->op, (int64_t)v[0], (int64_t)v[1], (int64_t)v[2]);
    }
    return op_apply_real(n->op, v[0], v[1], v[2]);
}

static double reduce(const node *n, const operand *x, point p) {
    double sum = 0;
    double top = -INFINITY;
    int64_t top_at = 0;
    for (int64_t i = 0; i < x->shape->dims[n->axis]; i++) {
        p.at[n->axis] = i;
        double value = read_at(x, &p, n->shape.rank);
        sum += value;
        if (value > top) {
            top = value;
            top_at = i;
        }
    }
    return n->op == OP_SUM ? sum : n->op == OP_MAX ? top : (double)top_at;
}

static double matmul(const node *n, const operand *args, const point *p) {
    int64_t rank = n->shape.rank;
    point left = *p;
    point right = *p;
    double sum = 0;
    for (int64_t k = 0; k < args[0].shape->dims[args[0].shape->rank - 1]; k++) {
        left.at[rank - 1] = right.at[rank - 2] = k;
        sum += read_at(&args[0], &left, rank) * read_at(&args[1], &right, rank);
    }
    return sum;
}

static double view(const graph *g, const node *n, const operand *args, point p) {
    const operand *source = args;
    if (n->op == OP_GATHER) {
        double index = read_at(&args[1], &p, n->axis + args[1].shape->rank);
        p = point_through_gather(g, n, &p, (int64_t)index);
    } else {
        source += point_through_view(g, n, &p);
    }
    return read_at(source, &p, source->shape->rank);
}

static double append(const node *n, const operand *args, point p, int64_t flat) {
    for (int64_t row = 0; row < args[1].shape->dims[0]; row++) {
        if ((int64_t)args[1].values[row] == p.at[0] && (int64_t)args[2].values[row] == p.at[1]) {
            p.at[1] = row;
            return read_at(&args[3], &p, n->shape.rank);
        }
    }
    return args[0].values[flat];
}

static double element(const graph *g, const node *n, const operand *args, point p, int64_t flat) {
    switch (n->op) {
    case OP_CONSTANT:
        return n->value;
    case OP_IOTA:
        return (double)flat;
    case OP_MATMUL:
        return matmul(n, args, &p);
    case OP_APPEND:
        return append(n, args, p, flat);
    default:
        return op_table[n->op].kind == CLASS_VIEW      ? view(g, n, args, p)
               : op_table[n->op].kind == CLASS_REDUCER ? reduce(n, args, p)
                                                       : elementwise(n, args, &p);
    }
}

fata_status reference_run(const graph *g, double **values, fata_error *err) {
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (n->op == OP_INPUT) {
            continue;
        }
        int64_t count = shape_elements(&n->shape);
        values[id] = malloc((size_t)count * sizeof(double));
        if (!values[id]) {
            return FAIL(err, FATA_NO_MEMORY, "no memory for the %" PRId64 " elements of %%%d",
                        count, id);
        }
        operand args[MAX_OPERANDS];
        for (int i = 0; i < MAX_OPERANDS; i++) {
            const node *arg = graph_node(g, n->args[i]);
            args[i] = (operand){arg->type, &arg->shape, values[n->args[i]]};
        }
        point p = {0};
        for (int64_t flat = 0; flat < count; flat++) {
            values[id][flat] = element(g, n, args, p, flat);
            for (int64_t i = n->shape.rank - 1; i >= 0 && ++p.at[i] == n->shape.dims[i]; i--) {
                p.at[i] = 0;
            }
        }
    }
    return FATA_OK;
}
