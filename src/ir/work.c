#include "ir/work.h"

#include <math.h>
#include <stdlib.h>

enum { LOAD_OPERATIONS = 2, SOFTMAX_OPERATIONS = 12 };

typedef struct loop {
    const struct loop *outer;
    index_set binds;
    double turns; /* Iterations, with those of the outer loops. */
} loop;

typedef struct {
    const block_graph *block;
    double *counted; /* By node: the most iterations so far, so that none is counted twice. */
} counter;

static double points_of(const block_graph *b, index_set indices) {
    double points = 1;
    FOR_EACH_INDEX(index, indices & ~block_part_indices(b)) {
        points *= (double)block_share(b, index);
    }
    return points;
}

static double count(const counter *c, expr_id id, const loop *around) {
    const expr *e = block_expr(c->block, id);
    while (around->outer && !(around->binds & e->free)) {
        around = around->outer;
    }
    /* Index arithmetic mostly folds into the loops. */
    if (!id || c->counted[id] >= around->turns || (e->integer && !e->reduces)) {
        return 0;
    }
    c->counted[id] = around->turns;
    loop own = {around, index_bit(e->index), 0};
    int each = e->op == OP_LOAD ? LOAD_OPERATIONS : op_table[e->op].cost;
    if (op_table[e->op].kind == CLASS_REDUCER) {
        own.turns = around->turns * points_of(c->block, own.binds);
        around = &own;
        each = e->op == OP_SOFTMAX || e->op == OP_LOGSUMEXP ? SOFTMAX_OPERATIONS : 1;
    }
    double operations = around->turns * each;
    for (int i = 0; i < ARG_COUNT; i++) {
        operations += count(c, e->args[i], around);
    }
    return operations;
}

double work_operations(const block_graph *b, expr_id id, index_set outer, index_set inner,
                       const expr_id *given, int given_count) {
    counter c = {b, xcalloc((size_t)b->exprs.count, sizeof(double))};
    for (int i = 0; i < given_count; i++) {
        c.counted[given[i]] = INFINITY;
    }
    /* Nothing is hoisted out of the outermost loop, since each thread group computes its own
     * points. */
    loop points = {NULL, outer, points_of(b, outer)};
    loop along = {&points, inner, points.turns * points_of(b, inner)};
    double operations = along.turns + count(&c, id, &along);
    free(c.counted);
    return operations;
}

work_bytes work_reads(const block_graph *b) {
    work_bytes bytes = {0};
    for (int p = 0; p < b->params.count; p++) {
        const tensor_layout *layout = &b->params.at[p];
        double block = 0;
        double kernel = 0;
        for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
            if (e->op == OP_LOAD && e->param == p) {
                block = fmax(block, points_of(b, e->free));
                kernel += block_real_points(b, e->free);
            }
        }
        double elements = (double)shape_elements(&layout->shape);
        double size = layout_element_bytes(layout);
        bytes.block += fmin(block, elements) * size;
        bytes.edges += layout->role == ROLE_EDGE ? fmin(block, elements) * size : 0;
        bytes.kernel += layout->role == ROLE_EDGE ? 0 : fmin(kernel, elements) * size;
    }
    return bytes;
}
