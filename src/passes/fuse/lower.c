/* States one element of a graph node as a node of a block graph. Views become index arithmetic. */
#include <assert.h>

#include "base/util.h"
#include "ir/expr.h"
#include "passes/fuse/fuser.h"

typedef struct {
    expr_id at[MAX_RANK];
} place;

int kernel_param(kernel_builder *d, int tensor) {
    for (int p = 0; p < d->args.count; p++) {
        if (d->args.at[p] == tensor) {
            return p;
        }
    }
    LIST_PUSH(d->fuser->arena, d->args, tensor);
    LIST_PUSH(d->block->arena, d->block->params, d->fuser->out->tensors.at[tensor].layout);
    return d->args.count - 1;
}

expr_id kernel_load(kernel_builder *d, int tensor, const expr_id *subscripts) {
    expr_id offset = kernel_offset(d, tensor, subscripts);
    return expr_load(d->block, kernel_param(d, tensor), subscripts, offset);
}

static place place_of(const expr_id *subscripts, int64_t rank) {
    place p = {0};
    for (int i = 0; i < rank; i++) {
        p.at[i] = subscripts[i];
    }
    return p;
}

/* A run-time stride's unit is applied last, where the back end's test for alignment can see it. */
static expr_id step_along(kernel_builder *d, const mu_tensor *t, int axis, expr_id subscript) {
    if (t->layout.strides[axis] != RUN_TIME_STRIDE) {
        return expr_with(d->block, OP_MUL, subscript, t->layout.strides[axis]);
    }
    const input_stride *stride = &graph_node(d->fuser->graph, t->node)->strides[axis];
    expr_id scalar = kernel_load(d, d->fuser->choices[stride->scalar].tensor, (place){0}.at);
    expr_id units = expr_apply(d->block, OP_MUL, subscript, scalar, 0);
    return expr_with(d->block, OP_MUL, units, stride->unit);
}

expr_id kernel_offset(kernel_builder *d, int tensor, const expr_id *subscripts) {
    const mu_tensor *t = &d->fuser->out->tensors.at[tensor];
    place p = place_of(subscripts, t->layout.shape.rank);
    if (t->layout.page_length) {
        node_id table = graph_node(d->fuser->graph, t->node)->page_table;
        place page = {{p.at[0], expr_with(d->block, OP_QUOTIENT, p.at[1], t->layout.page_length)}};
        p.at[0] = kernel_load(d, d->fuser->choices[table].tensor, page.at);
        p.at[1] = expr_with(d->block, OP_REMAINDER, p.at[1], t->layout.page_length);
    }
    expr_id offset = expr_integer(d->block, 0);
    for (int i = 0; i < t->layout.shape.rank; i++) {
        offset = expr_apply(d->block, OP_ADD, offset, step_along(d, t, i, p.at[i]), 0);
    }
    return offset;
}

int kernel_reducing_index(kernel_builder *d, int64_t extent, index_set taken) {
    FOR_EACH_INDEX(index, d->reducing & ~taken) {
        if (d->block->extents[index] == extent) {
            return index;
        }
    }
    int index = block_add_index(d->block, extent);
    d->reducing |= index_bit(index);
    return index;
}

static int index_beside(kernel_builder *d, int64_t extent, const place *p) {
    index_set taken = 0;
    for (int i = 0; i < MAX_RANK; i++) {
        taken |= block_expr(d->block, p->at[i])->free;
    }
    return kernel_reducing_index(d, extent, taken);
}

/* Lowers an operand that is broadcast to `rank` axes. */
static expr_id lower_broadcast(kernel_builder *d, node_id id, const place *p, int64_t rank) {
    return lower(d, id, p->at + rank - graph_node(d->fuser->graph, id)->shape.rank);
}

static expr_id lower_reshape(kernel_builder *d, const node *n, const place *p) {
    const shape *from = &graph_node(d->fuser->graph, n->args[0])->shape;
    expr_id flat = expr_integer(d->block, 0);
    for (int i = 0; i < n->shape.rank; i++) {
        flat = expr_apply(d->block, OP_ADD, expr_with(d->block, OP_MUL, flat, n->shape.dims[i]),
                          p->at[i], 0);
    }
    place source = {0};
    for (int64_t i = from->rank - 1; i >= 0; i--) {
        source.at[i] = expr_with(d->block, OP_REMAINDER, flat, from->dims[i]);
        flat = expr_with(d->block, OP_QUOTIENT, flat, from->dims[i]);
    }
    return lower(d, n->args[0], source.at);
}

static expr_id lower_concat(kernel_builder *d, const node *n, const place *p) {
    block_graph *b = d->block;
    int64_t first = graph_node(d->fuser->graph, n->args[0])->shape.dims[n->axis];
    place left = *p;
    place right = *p;
    int64_t second = n->shape.dims[n->axis] - first;
    if (fuses_launches(d->fuser) && n->axis == n->shape.rank - 1) {
        /* The side that is not taken may be read anywhere. Wrapping around keeps its vectors whole.
         */
        expr_id wrapped = expr_with(b, OP_ADD, p->at[n->axis], round_up(first, second) - first);
        left.at[n->axis] = expr_with(b, OP_REMAINDER, p->at[n->axis], first);
        right.at[n->axis] = expr_with(b, OP_REMAINDER, wrapped, second);
    } else {
        left.at[n->axis] = expr_clamp(b, p->at[n->axis], first);
        right.at[n->axis] = expr_clamp(b, expr_with(b, OP_SUB, p->at[n->axis], first), second);
    }
    expr_id in_first =
        expr_cast(b, expr_with(b, OP_LESS, p->at[n->axis], first), dtype_is_integer(n->type));
    expr_id from_first = lower(d, n->args[0], left.at);
    return expr_apply(b, OP_SELECT, in_first, from_first, lower(d, n->args[1], right.at));
}

static expr_id lower_gather(kernel_builder *d, const node *n, const place *p) {
    const shape *from = &graph_node(d->fuser->graph, n->args[0])->shape;
    int64_t inner = graph_node(d->fuser->graph, n->args[1])->shape.rank;
    place source = place_of(p->at, n->axis);
    source.at[n->axis] =
        expr_clamp(d->block, lower(d, n->args[1], p->at + n->axis), from->dims[n->axis]);
    for (int64_t i = n->axis + 1; i < from->rank; i++) {
        source.at[i] = p->at[i - 1 + inner];
    }
    return lower(d, n->args[0], source.at);
}

/* A product's factors, by whether they depend on the summed index. 0 stands for 1. */
typedef struct {
    expr_id inside, outside, divisor;
} factors;

static expr_id times(block_graph *b, expr_id x, expr_id y) {
    return x && y ? expr_apply(b, OP_MUL, x, y, 0) : x ? x : y;
}

static void split_factors(block_graph *b, expr_id x, int k, factors *into) {
    const expr e = *block_expr(b, x);
    if (!expr_uses(b, x, k)) {
        into->outside = times(b, into->outside, x);
    } else if (e.op == OP_MUL) {
        split_factors(b, e.args[0], k, into);
        split_factors(b, e.args[1], k, into);
    } else if (e.op == OP_DIV && !expr_uses(b, e.args[1], k)) {
        split_factors(b, e.args[0], k, into);
        into->divisor = times(b, into->divisor, e.args[1]);
    } else {
        into->inside = times(b, into->inside, x);
    }
}

/* Factors that do not depend on k move behind the sum, if that leaves no reducer in the operand.
 * For example, (x / rms(x)) W becomes (x W) / rms(x), so the norm is computed during the product
 * and not before it. They also move if the only reducers left are those of an inlined residual. */
static expr_id lower_matmul(kernel_builder *d, const node *n, const place *p) {
    block_graph *b = d->block;
    const shape *left_shape = &graph_node(d->fuser->graph, n->args[0])->shape;
    int64_t rank = n->shape.rank;
    int k = index_beside(d, left_shape->dims[left_shape->rank - 1], p);
    place left = *p;
    place right = *p;
    left.at[rank - 1] = right.at[rank - 2] = expr_index(b, k);
    expr_id operand = lower_broadcast(d, n->args[0], &left, rank);
    factors f = {0};
    split_factors(b, operand, k, &f);
    expr_id matrix = lower_broadcast(d, n->args[1], &right, rank);
    /* Without its factors the operand might not fit f16. */
    const expr *load = block_expr(b, matrix);
    bool is_f16 = load->op == OP_LOAD && b->params.at[load->param].type == DTYPE_F16;
    if (d->keeps_products || !f.inside || (is_f16 && !d->fuser->target->called) ||
        (block_expr(b, f.inside)->reduces && !d->inlined_residual) ||
        !block_expr(b, operand)->reduces) {
        f = (factors){.inside = operand};
    }
    expr_id term = times(b, f.inside, matrix);
    expr_id scaled = times(b, expr_reduce(b, OP_SUM, k, term, 0, 0), f.outside);
    return f.divisor ? expr_apply(b, OP_DIV, scaled, f.divisor, 0) : scaled;
}

static expr_id lower_reducer(kernel_builder *d, const node *n, place p) {
    int64_t extent = graph_node(d->fuser->graph, n->args[0])->shape.dims[n->axis];
    int index = index_beside(d, extent, &p);
    p.at[n->axis] = expr_index(d->block, index);
    expr_id term = lower(d, n->args[0], p.at);
    return expr_reduce(d->block, n->op, index, term, n->op == OP_ARGMAX ? p.at[n->axis] : 0, 0);
}

/* Merges partial results with the same reducer that made them. Their last axis counts the splits; a
 * softmax's values have the output's last axis after that. */
static expr_id lower_merge(kernel_builder *d, const node *n, const node_choice *c, place p) {
    int64_t last = n->shape.rank - 1;
    int64_t parts = d->fuser->out->tensors.at[c->partial_terms].layout.shape.dims[last];
    block_graph *b = d->block;
    int index = index_beside(d, parts + (c->sink != 0), &p);
    if (c->scores) {
        p.at[last + 1] = p.at[last];
    }
    p.at[last] = expr_clamp(b, expr_index(b, index), parts);
    expr_id term = kernel_load(d, c->partial_terms, p.at);
    expr_id value = kernel_load(d, c->partial_values, p.at);
    expr_id shift = c->partial_shifts == NO_TENSOR ? 0 : kernel_load(d, c->partial_shifts, p.at);
    if (c->sink) {
        /* The sink is one more split, whose value is 0. */
        expr_id is_part = expr_cast(b, expr_with(b, OP_LESS, expr_index(b, index), parts), false);
        expr_id sink = lower_broadcast(d, c->sink, &p, n->shape.rank);
        term = expr_apply(b, OP_SELECT, is_part, term, shift ? expr_real(b, 0) : sink);
        shift = shift ? expr_apply(b, OP_SELECT, is_part, shift, sink) : 0;
        value = expr_apply(b, OP_SELECT, is_part, value, expr_real(b, 0));
    }
    term = shift ? expr_merge_shifted(b, index, shift, term) : term;
    return expr_reduce(d->block, c->scores ? OP_SOFTMAX : OP_ARGMAX, index, term, value, 0);
}

static expr_id lower_view(kernel_builder *d, const node *n, const place *p) {
    const shape *from = &graph_node(d->fuser->graph, n->args[0])->shape;
    place source = *p;
    switch (n->op) {
    case OP_RESHAPE:
        return lower_reshape(d, n, p);
    case OP_CONCAT:
        return lower_concat(d, n, p);
    case OP_GATHER:
        return lower_gather(d, n, p);
    case OP_SLICE:
        source.at[n->axis] = expr_with(d->block, OP_ADD, p->at[n->axis], n->start);
        break;
    case OP_REPEAT:
        source.at[n->axis] = expr_with(d->block, OP_QUOTIENT, p->at[n->axis],
                                       n->shape.dims[n->axis] / from->dims[n->axis]);
        break;
    default:
        assert(n->op == OP_TRANSPOSE);
        for (int i = 0; i < n->shape.rank; i++) {
            source.at[n->order[i]] = p->at[i];
        }
    }
    return lower(d, n->args[0], source.at);
}

static expr_id lower_cast(kernel_builder *d, node_id id, expr_id x) {
    block_graph *b = d->block;
    dtype type = graph_node(d->fuser->graph, id)->type;
    bool from_real = !block_expr(b, x)->integer;
    x = expr_cast(b, x, dtype_is_integer(type));
    if (type == DTYPE_I32 && from_real) {
        return expr_apply(b, OP_CLAMP, x, expr_integer(b, INT32_MIN), expr_integer(b, INT32_MAX));
    }
    return d->fuser->precisions[id].rounds ? expr_apply(b, op_rounding_to(type), x, 0, 0) : x;
}

static expr_id lower_elementwise(kernel_builder *d, node_id id, const place *p) {
    const node *n = graph_node(d->fuser->graph, id);
    expr_id args[3] = {0};
    for (int i = 0; i < op_table[n->op].arity; i++) {
        args[i] = lower_broadcast(d, n->args[i], p, n->shape.rank);
    }
    if (n->op == OP_MINIMUM && args[0] == d->position && args[1] == d->last_position) {
        return args[0];
    }
    expr_id value = n->op == OP_CAST ? lower_cast(d, id, args[0])
                                     : expr_apply(d->block, n->op, args[0], args[1], args[2]);
    return n->type == DTYPE_I32 ? expr_apply(d->block, OP_WRAP_I32, value, 0, 0) : value;
}

static expr_id lower_computed(kernel_builder *d, node_id id, place p) {
    const node *n = graph_node(d->fuser->graph, id);
    const node_choice *c = &d->fuser->choices[id];
    if (c->partial_terms != NO_TENSOR && !(c->scores && d->keeps_softmax)) {
        return lower_merge(d, n, c, p);
    }
    switch (n->op) {
    case OP_CONSTANT:
        return dtype_is_integer(n->type) ? expr_integer(d->block, n->number)
                                         : expr_real(d->block, n->value);
    case OP_IOTA:
        return p.at[0];
    case OP_APPEND:
        return lower(d, n->args[0], p.at);
    case OP_MATMUL:
        return c->scores && fuses_launches(d->fuser) ? lower_attention(d, id, p.at)
                                                     : lower_matmul(d, n, &p);
    default:
        break;
    }
    switch (op_table[n->op].kind) {
    case CLASS_VIEW:
        return lower_view(d, n, &p);
    case CLASS_REDUCER:
        return lower_reducer(d, n, p);
    default:
        return lower_elementwise(d, id, &p);
    }
}

expr_id lower(kernel_builder *d, node_id id, const expr_id *subscripts) {
    const node *n = graph_node(d->fuser->graph, id);
    const node_choice *c = &d->fuser->choices[id];
    place p = {0};
    for (int i = 0; i < n->shape.rank; i++) {
        p.at[i] = n->shape.dims[i] == 1 ? expr_integer(d->block, 0) : subscripts[i];
    }
    if (d->most_visits && ++d->visits > d->most_visits) {
        d->block->out_of_indices = true;
        return dtype_is_integer(n->type) ? expr_integer(d->block, 0) : expr_real(d->block, 0);
    }
    for (inlined_node *own = d->inlined; own && own < d->inlined + d->inlined_count; own++) {
        if (own->node == id) {
            memcpy(own->at, p.at, sizeof p.at);
            own->value = lower_computed(d, id, p);
            return own->value;
        }
    }
    bool skips = d->inlines_residuals && id != d->root && d->root < c->rejoin;
    bool is_own = id == d->root || (c->leader && c->leader == d->root);
    d->inlined_residual |= skips;
    if (n->op == OP_INPUT || (c->stored && !is_own && !skips)) {
        return kernel_load(d, c->tensor, p.at);
    }
    if (!d->lowered) {
        return lower_computed(d, id, p);
    }
    inlined_node *last = &d->lowered[id];
    if (!last->value || memcmp(last->at, p.at, sizeof p.at) != 0) {
        last->value = lower_computed(d, id, p);
        memcpy(last->at, p.at, sizeof p.at);
    }
    return last->value;
}
