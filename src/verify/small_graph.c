#include "verify/small_graph.h"

#include "base/random.h"

static const shape *shape_of(const small_graph *e, node_id id) {
    return &graph_node(e->graph, id)->shape;
}

/* An operand at the last axes of a point that has `rank` of them. */
static unknown broadcast_at(const small_graph *e, node_id id, const unknown_point *p,
                            int64_t rank) {
    const shape *s = shape_of(e, id);
    unknown_point own;
    for (int64_t i = 0; i < s->rank; i++) {
        own.at[i] = s->dims[i] == 1 ? unknown_integer(e->unknowns, 0) : p->at[rank - s->rank + i];
    }
    return small_graph_at(e, id, &own);
}

static unknown cast(const small_graph *e, node_id id, unknown x) {
    unknowns *u = e->unknowns;
    const node *n = graph_node(e->graph, id);
    if (e->precisions[id].rounds) {
        return unknown_apply(u, op_rounding_to(n->type), false, &x);
    }
    unknown result = unknown_apply(u, OP_CAST, dtype_is_integer(n->type), &x);
    if (n->type == DTYPE_I32 && !x.integer) {
        return unknown_with(u, OP_MINIMUM, unknown_with(u, OP_MAXIMUM, result, INT32_MIN),
                            INT32_MAX);
    }
    bool narrows = n->type == DTYPE_I32 && graph_node(e->graph, n->args[0])->type == DTYPE_I64;
    return narrows && e->narrows ? unknown_narrow(u, result) : result;
}

static unknown elementwise(const small_graph *e, node_id id, const unknown_point *p) {
    const node *n = graph_node(e->graph, id);
    unknown args[3] = {0};
    for (int i = 0; i < op_table[n->op].arity; i++) {
        args[i] = broadcast_at(e, n->args[i], p, n->shape.rank);
    }
    unknown value = n->op == OP_CAST
                        ? cast(e, id, args[0])
                        : unknown_apply(e->unknowns, n->op, dtype_is_integer(n->type), args);
    return n->type == DTYPE_I32 ? unknown_apply(e->unknowns, OP_WRAP_I32, true, &value) : value;
}

static unknown reduce(const small_graph *e, const node *n, unknown_point p) {
    small_extent over = small_extent_of(e->unknowns, shape_of(e, n->args[0])->dims[n->axis]);
    unknown terms[LARGER_EXTENT];
    for (int i = 0; i < over.count; i++) {
        p.at[n->axis] = over.at[i];
        terms[i] = small_graph_at(e, n->args[0], &p);
    }
    return small_reduce(e->unknowns, n->op, &over, terms, n->op == OP_ARGMAX ? over.at : terms);
}

static unknown matmul(const small_graph *e, const node *n, const unknown_point *p) {
    const shape *right = shape_of(e, n->args[1]);
    int64_t rank = n->shape.rank;
    small_extent over = small_extent_of(e->unknowns, right->dims[right->rank - 2]);
    unknown terms[LARGER_EXTENT];
    for (int i = 0; i < over.count; i++) {
        unknown_point at[] = {*p, *p};
        at[0].at[rank - 1] = at[1].at[rank - 2] = over.at[i];
        unknown factors[] = {broadcast_at(e, n->args[0], &at[0], rank),
                             broadcast_at(e, n->args[1], &at[1], rank)};
        terms[i] = unknown_apply(e->unknowns, OP_MUL, false, factors);
    }
    return small_reduce(e->unknowns, OP_SUM, &over, terms, terms);
}

static unknown gather(const small_graph *e, const node *n, const unknown_point *p) {
    const shape *table = shape_of(e, n->args[0]);
    int64_t inner = shape_of(e, n->args[1])->rank;
    unknown index = broadcast_at(e, n->args[1], p, n->axis + inner);
    unknown_point from = *p;
    from.at[n->axis] = unknown_clamp(e->unknowns, index, table->dims[n->axis]);
    for (int64_t i = n->axis + 1; i < table->rank; i++) {
        from.at[i] = p->at[i - 1 + inner];
    }
    return small_graph_at(e, n->args[0], &from);
}

static unknown concat(const small_graph *e, const node *n, const unknown_point *p) {
    unknowns *u = e->unknowns;
    int64_t first = shape_of(e, n->args[0])->dims[n->axis];
    unknown args[3] = {unknown_with(u, OP_LESS, p->at[n->axis], first)};
    for (int i = 0; i < 2; i++) {
        unknown_point from = *p;
        from.at[n->axis] = unknown_clamp(u, unknown_with(u, OP_SUB, p->at[n->axis], i * first),
                                         shape_of(e, n->args[i])->dims[n->axis]);
        args[1 + i] = small_graph_at(e, n->args[i], &from);
    }
    return unknown_apply(u, OP_SELECT, dtype_is_integer(n->type), args);
}

static unknown view(const small_graph *e, const node *n, const unknown_point *p) {
    unknowns *u = e->unknowns;
    const shape *s = shape_of(e, n->args[0]);
    unknown_point from = *p;
    if (n->op == OP_RESHAPE) {
        unknown flat = unknown_flatten(u, &n->shape, p);
        for (int64_t i = s->rank - 1; i >= 0; i--) {
            from.at[i] = unknown_with(u, OP_REMAINDER, flat, s->dims[i]);
            flat = unknown_with(u, OP_QUOTIENT, flat, s->dims[i]);
        }
    } else if (n->op == OP_TRANSPOSE) {
        for (int i = 0; i < s->rank; i++) {
            from.at[n->order[i]] = p->at[i];
        }
    } else if (n->op == OP_SLICE) {
        from.at[n->axis] = unknown_with(u, OP_ADD, p->at[n->axis], n->start);
    } else {
        int64_t times = n->shape.dims[n->axis] / s->dims[n->axis];
        from.at[n->axis] = unknown_with(u, OP_QUOTIENT, p->at[n->axis], times);
    }
    return small_graph_at(e, n->args[0], &from);
}

appended_row small_graph_row(const small_graph *e, const node *append, unknown row) {
    unknowns *u = e->unknowns;
    unknown places[2];
    unknown is_kept = unknown_integer(u, 1);
    for (int i = 0; i < 2; i++) {
        unknown given = small_graph_at(e, append->args[1 + i], &(unknown_point){{row}});
        places[i] = unknown_clamp(u, given, append->shape.dims[i]);
        is_kept =
            unknown_binary(u, OP_MINIMUM, is_kept, unknown_binary(u, OP_EQUAL, given, places[i]));
    }
    return (appended_row){places[0], places[1], is_kept};
}

unknown small_graph_appended(const small_graph *e, const node *append, unknown row,
                             const unknown_point *p) {
    unknown_point from = *p;
    from.at[1] = row;
    return broadcast_at(e, append->args[3], &from, append->shape.rank);
}

/* No two rows name one place, so the old value changes by a sum over the rows. */
static unknown append(const small_graph *e, const node *n, const unknown_point *p) {
    unknowns *u = e->unknowns;
    unknown old = small_graph_at(e, n->args[0], p);
    small_extent rows = small_extent_of(u, shape_of(e, n->args[1])->dims[0]);
    unknown changes[LARGER_EXTENT];
    for (int i = 0; i < rows.count; i++) {
        changes[i] = unknown_binary(u, OP_SUB, small_graph_appended(e, n, rows.at[i], p), old);
        for (int axis = 0; axis < 2; axis++) {
            unknown place = small_graph_at(e, n->args[1 + axis], &(unknown_point){{rows.at[i]}});
            unknown matches = unknown_binary(u, OP_EQUAL, place, p->at[axis]);
            changes[i] = unknown_binary(u, OP_MUL, changes[i], matches);
        }
    }
    return unknown_binary(u, OP_ADD, old, small_reduce(u, OP_SUM, &rows, changes, changes));
}

unknown small_graph_anew(const small_graph *e, node_id id, const unknown_point *p) {
    const node *n = graph_node(e->graph, id);
    world *w = e->unknowns->world;
    switch (n->op) {
    case OP_CONSTANT:
        return dtype_is_integer(n->type) ? unknown_integer(e->unknowns, n->number)
                                         : (unknown){.value = w->arithmetic->constant(w, n->value)};
    case OP_IOTA:
        return p->at[0];
    case OP_MATMUL:
        return matmul(e, n, p);
    case OP_GATHER:
        return gather(e, n, p);
    case OP_CONCAT:
        return concat(e, n, p);
    case OP_APPEND:
        return append(e, n, p);
    default:
        return op_table[n->op].kind == CLASS_VIEW      ? view(e, n, p)
               : op_table[n->op].kind == CLASS_REDUCER ? reduce(e, n, *p)
                                                       : elementwise(e, id, p);
    }
}

unknown_point small_graph_any_point(const small_graph *e, node_id id) {
    unknown_point p = {0};
    for (int i = 0; i < shape_of(e, id)->rank; i++) {
        p.at[i] = unknown_subscript(e->unknowns, (unsigned)i, shape_of(e, id)->dims[i]);
    }
    return p;
}

unknown_point small_graph_in_whole(const small_graph *e, node_id id, unknown_point p) {
    for (int i = 0; i < shape_of(e, id)->rank; i++) {
        p.at[i] = unknown_with(e->unknowns, OP_ADD, p.at[i], e->origins[id].begin[i]);
    }
    return p;
}

static unknown input(const small_graph *e, node_id id, const char *name, unknown_point p) {
    unknowns *u = e->unknowns;
    const node *n = graph_node(e->graph, id);
    /* Along a stride of 0, all elements are one. */
    for (int i = 0; i < n->shape.rank && n->strides; i++) {
        p.at[i] = n->strides[i].unit ? p.at[i] : unknown_integer(u, 0);
    }
    if (e->origins) {
        p = small_graph_in_whole(e, id, p);
        n = graph_node(e->whole, e->origins[id].node);
    }
    return unknown_input(u, world_name(u->world, name), n->type, unknown_flatten(u, &n->shape, &p));
}

unknown small_graph_at(const small_graph *e, node_id id, const unknown_point *p) {
    unknowns *u = e->unknowns;
    const node *n = graph_node(e->graph, id);
    uint64_t key = random_bits((uintptr_t)e, (unsigned)id);
    for (int i = 0; i < n->shape.rank; i++) {
        key = random_bits(key, p->at[i].value.p);
    }
    unknown *kept = unknowns_recall(u, key);
    if (kept->value.kind != NUMBER_UNDEFINED) {
        return *kept;
    }
    if (!world_enter(u->world)) {
        return unknown_integer(u, 0);
    }
    const char *name = e->origins          ? e->cuts[e->origins[id].node]
                       : n->op == OP_INPUT ? n->name
                       : e->cuts           ? e->cuts[id]
                                           : NULL;
    *kept = name ? input(e, id, name, *p) : small_graph_anew(e, id, p);
    world_leave(u->world);
    return *kept;
}
