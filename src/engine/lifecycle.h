/* Opens a model on its device, gives it new external weights, and closes it. */
#ifndef FATA_ENGINE_LIFECYCLE_H
#define FATA_ENGINE_LIFECYCLE_H

#include "engine/engine.h"

/* As fata_model_open, with options that have been checked. With `tuned`, the kernels follow the
 * result that fata_optimize has stored for this model, if there is one. */
fata_status engine_open(const char *name, const fata_model_options *options, bool tuned,
                        fata_model **out, fata_error *err);
/* Also takes a model that has opened only in part. */
void engine_close(fata_model *m);

/* As fata_update_weights. The model must have external weights, and no unfinished request. */
fata_status engine_update_weights(fata_model *m, const fata_weight *weights, size_t count,
                                  fata_error *err);

#endif
