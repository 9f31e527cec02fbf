/* The pass that makes a bucket's step from a bound module. It gives the symbols their values, puts
 * the states in pages, and adds the argmax of the logits. A prefill step gathers its output rows
 * before the head. */
#ifndef FATA_MODEL_INSTANCE_H
#define FATA_MODEL_INSTANCE_H

#include "model/bind.h"

/* The module must be one that decodes. The step lives in `a`, and borrows the weights' parts. */
fata_status module_instantiate(const bound_module *module, step_shape sizes, arena *a,
                               step_graph *out, fata_error *err);

#endif
