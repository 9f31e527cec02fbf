/* Each graph operator's rule for its type and shape. */
#ifndef FATA_IR_INFER_H
#define FATA_IR_INFER_H

#include "ir/graph.h"

/* Checks `n`, whose operands must be below `id`, and fills in what follows from them. */
fata_status infer_node(const graph *g, node_id id, node *n, fata_error *err);

/* Whether an input has strides that may put two of its elements in one place. */
bool input_may_overlap(const node *n);

#endif
