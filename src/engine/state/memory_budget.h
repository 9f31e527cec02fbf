/* What a model's weights and KV cache may take of its device's memory. */
#ifndef FATA_ENGINE_STATE_MEMORY_BUDGET_H
#define FATA_ENGINE_STATE_MEMORY_BUDGET_H

#include "engine/engine.h"

/* What a model may fill for the sake of speed. */
double memory_usable_bytes(const fata_model *m);

/* For a pool whose size is not given. Needs the first bucket's plan. */
int64_t memory_default_kv_tokens(const fata_model *m);

/* Fails if the weights cannot fit in the host's memory, where trying would get the process killed.
 * Needs the first bucket's plan. */
fata_status memory_check(const fata_model *m, fata_error *err);

/* Returns `status`. If that is for want of GPU memory, adds the options that would fit to the
 * message. */
fata_status memory_advise(fata_model *m, fata_status status, fata_error *err);

#endif
