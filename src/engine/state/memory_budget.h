/* The memory budget: how much of the device's memory the weights and the KV cache may take. */
#ifndef FATA_ENGINE_STATE_MEMORY_BUDGET_H
#define FATA_ENGINE_STATE_MEMORY_BUDGET_H

#include "engine/engine.h"

/* The KV cache's tokens where the caller gives none, and the most window pages that fit beside
 * them. Needs the first bucket's plan, `max_batch`, `max_context`, and `kv_sizes` but for its
 * pages.
 */
int64_t memory_default_kv_tokens(const fata_model *m, int64_t *window_pages);

/* The most tokens whose pages the kernels can address. Needs the same. */
int64_t memory_most_kv_tokens(const fata_model *m);

/* Fails if the weights cannot fit in the host's memory, where trying would get the process killed.
 * Needs the first bucket's plan. */
fata_status memory_check(const fata_model *m, fata_error *err);

/* Returns `status`. If that reports too little GPU memory, the message gains the values of
 * --kv-tokens and --weights that would fit. */
fata_status memory_advise(fata_model *m, fata_status status, fata_error *err);

#endif
