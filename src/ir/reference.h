/* The float64 interpreter of the graph level: the meaning that every level below must keep.
 * Integers are exact up to 2^53. */
#ifndef FATA_IR_REFERENCE_H
#define FATA_IR_REFERENCE_H

#include "ir/graph.h"

typedef struct {
    const bool *wanted; /* By node. */
    /* Fills in an input's elements. It is called at most once for each, at the first use. */
    fata_status (*read_input)(void *user, node_id input, double *values, fata_error *err);
    void *user;
    /* Rounds every node to its precision, as eager PyTorch does, to show the error that gives. */
    bool eager;
} reference_query;

/* `values` has an entry for each node, row-major and without pages. Each starts as NULL, but for
 * wanted inputs that the caller has filled. The rest come from malloc, and the caller frees them,
 * after a failure too. A value that is not wanted lives only from its first use to its last. */
fata_status reference_answer(const graph *g, const reference_query *query, double **values,
                             fata_error *err);

#endif
