/* A weight that the graph leaves unused means that the config describes another model than the
 * checkpoint does, as one with fewer layers or without biases. That would run, and be wrong. */
#ifndef FATA_CHECKPOINT_SURPLUS_H
#define FATA_CHECKPOINT_SURPLUS_H

#include "checkpoint/checkpoint.h"

/* Call it once a graph is built. `prefix` is that of the names of the model's own weights. */
fata_status surplus_check(const checkpoint *c, const char *prefix, const char *family,
                          fata_error *err);

#endif
