/* The coordinates of one element of a tensor, and how views map them to their operands. */
#ifndef FATA_IR_POINT_H
#define FATA_IR_POINT_H

#include "ir/graph.h"

typedef struct {
    int64_t at[MAX_RANK];
} point;

/* The row-major place in `s` of a point that has `rank` axes. `s` may have fewer, or extents of 1:
 * it is broadcast. */
static inline int64_t point_flatten(const shape *s, const point *p, int64_t rank) {
    int64_t flat = 0;
    for (int64_t i = 0; i < s->rank; i++) {
        flat = flat * s->dims[i] + (s->dims[i] == 1 ? 0 : p->at[rank - s->rank + i]);
    }
    return flat;
}

point point_at(const shape *s, int64_t flat);

/* Moves a point of a view other than a gather to its source, and returns which operand that is. */
int point_through_view(const graph *g, const node *view, point *p);

/* The source of a gather's point, given the index that stands there. */
point point_through_gather(const graph *g, const node *gather, const point *p, int64_t index);

#endif
