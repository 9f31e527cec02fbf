/* The pipeline from a graph to a checked plan. */
#ifndef FATA_COMPILE_COMPILE_H
#define FATA_COMPILE_COMPILE_H

#include "backend/backend.h"

/* The plan and its µGraph live in `a`, and borrow the graph's names. The µGraph's inputs and
 * outputs are the same, in the same order and layout, for graphs that differ only in their rows. */
fata_status compile_graph(const graph *g, const compile_target *target, arena *a, plan *out,
                          fata_error *err);
/* The part after the fuser. `m` must outlive the plan. */
fata_status compile_mugraph(const mugraph *m, const compile_target *target, arena *a, plan *out,
                            fata_error *err);
/* The cost model's time for one call or step. */
double compile_estimate_ns(const compile_target *target, const mugraph *m);

#endif
