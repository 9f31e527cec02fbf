/* The float64 interpreter of the graph level: the meaning that every level below must keep. */
#ifndef FATA_IR_REFERENCE_H
#define FATA_IR_REFERENCE_H

#include "ir/graph.h"

/* `values` has an entry for each node, row-major and without pages. The caller fills those of the
 * inputs; the rest come from malloc, and the caller frees them, after a failure too. */
fata_status reference_run(const graph *g, double **values, fata_error *err);

typedef struct {
    const bool *wanted; /* By node. */
    /* Fills in an input's elements. It is called at most once for each, at the first use. */
    fata_status (*read_input)(void *user, node_id input, double *values, fata_error *err);
    void *user;
} reference_query;

/* The same results in little memory: a value that is not wanted lives only from its first use to
 * its last. `values` starts as NULLs, and the caller frees every entry, after a failure too. */
fata_status reference_answer(const graph *g, const reference_query *query, double **values,
                             fata_error *err);

#endif
