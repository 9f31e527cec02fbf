/* The memory budget: how much of the device's memory the weights and the KV cache may take. */
#ifndef FATA_ENGINE_STATE_MEMORY_BUDGET_H
#define FATA_ENGINE_STATE_MEMORY_BUDGET_H

#include "engine/engine.h"

/* The KV cache's size where the caller gives none. Needs the first bucket's plan. */
int64_t memory_default_kv_tokens(const fata_model *m);

/* Fails if the weights cannot fit in the host's memory, where trying would get the process killed.
 * Needs the first bucket's plan. */
fata_status memory_check(const fata_model *m, fata_error *err);

/* Returns `status`. If that reports too little GPU memory, the message gains the values of
 * --kv-tokens and --weights that would fit. */
fata_status memory_advise(fata_model *m, fata_status status, fata_error *err);

#endif
