#include "ir/point.h"

#include "base/util.h"

point point_at(const shape *s, int64_t flat) {
    point p = {0};
    for (int64_t i = s->rank - 1; i >= 0; i--) {
        p.at[i] = flat % s->dims[i];
        flat /= s->dims[i];
    }
    return p;
}

int point_through_view(const graph *g, const node *view, point *p) {
    const shape *from = &graph_node(g, view->args[0])->shape;
    const point own = *p;
    switch (view->op) {
    case OP_RESHAPE:
        *p = point_at(from, point_flatten(&view->shape, &own, view->shape.rank));
        return 0;
    case OP_TRANSPOSE:
        for (int i = 0; i < view->shape.rank; i++) {
            p->at[view->order[i]] = own.at[i];
        }
        return 0;
    case OP_SLICE:
        p->at[view->axis] += view->start;
        return 0;
    case OP_REPEAT:
        p->at[view->axis] /= view->shape.dims[view->axis] / from->dims[view->axis];
        return 0;
    default:
        if (own.at[view->axis] < from->dims[view->axis]) {
            return 0;
        }
        p->at[view->axis] -= from->dims[view->axis];
        return 1;
    }
}

point point_through_gather(const graph *g, const node *gather, const point *p, int64_t index) {
    const shape *table = &graph_node(g, gather->args[0])->shape;
    int64_t inner = graph_node(g, gather->args[1])->shape.rank;
    point from = *p;
    from.at[gather->axis] = MAX(0, MIN(index, table->dims[gather->axis] - 1));
    for (int64_t i = gather->axis + 1; i < table->rank; i++) {
        from.at[i] = p->at[i - 1 + inner];
    }
    return from;
}
