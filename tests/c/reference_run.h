/* The reference interpreter, asked for every node. */
#ifndef FATA_TESTS_REFERENCE_RUN_H
#define FATA_TESTS_REFERENCE_RUN_H

#include "ir/graph.h"

/* As reference_answer. The caller fills the values of all inputs that are used. */
fata_status reference_run(const graph *g, double **values, fata_error *err);

/* The same, rounding as eager PyTorch does. */
fata_status reference_run_eager(const graph *g, double **values, fata_error *err);

#endif
