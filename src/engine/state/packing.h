/* The engine's own decisions on weight formats, and its account of them. */
#ifndef FATA_ENGINE_STATE_PACKING_H
#define FATA_ENGINE_STATE_PACKING_H

#include "engine/engine.h"

/* Settles "auto". `step` has its weights as stored, and they may take `budget_bytes`. */
void packing_choose(const step_graph *step, double budget_bytes, format_choice *formats);

/* Notes the matrices that had too many spills, and those that share their kernels. Returns whether
 * there are any: the model must then be planned and loaded again. */
bool packing_keep_failed(fata_model *m);

/* As in fata_model_info. It lives as long as the model. */
const char *packing_describe(fata_model *m);

#endif
