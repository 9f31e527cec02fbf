/* The float64 interpreter of the graph level: the meaning that every level below must keep. */
#ifndef FATA_IR_REFERENCE_H
#define FATA_IR_REFERENCE_H

#include "ir/graph.h"

/* `values` has an entry for each node, row-major and without pages. The caller fills those of the
 * inputs; the rest come from malloc, and the caller frees them, after a failure too. */
fata_status reference_run(const graph *g, double **values, fata_error *err);

#endif
