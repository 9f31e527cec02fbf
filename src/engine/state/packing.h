/* Decides where the lossless `packed` format is worth using, and describes the formats in use. */
#ifndef FATA_ENGINE_STATE_PACKING_H
#define FATA_ENGINE_STATE_PACKING_H

#include "engine/engine.h"

/* Resolves the weight format "auto". `step` has its weights as stored. */
void packing_choose(const step_graph *step, format_choice *formats);

/* Whether a matrix has overflowed its space for spills. */
bool packing_has_failed(const fata_model *m);
/* Marks those matrices, and those that share a kernel with
 * them, to be kept as stored. Returns whether there are new ones, in which case the model must be
 * planned and loaded again. */
bool packing_keep_failed(fata_model *m);

/* The text of `weight_format` in fata_model_info. It lives as long as the model. */
const char *packing_describe(fata_model *m);

#endif
