/* Finds what a LoRA adapter changes in a module's weights. The adapter is the store's, or else its
 * matrices are among the external weights (see fata_weight). */
#ifndef FATA_MODEL_ADAPTER_H
#define FATA_MODEL_ADAPTER_H

#include "model/stored.h"

/* Sets the weight's `lora`, and replaces its values if the adapter saved others. `prefix` is the
 * manifest's. */
fata_status adapter_find(const weight_store *store, const char *prefix, found_weight *w, arena *a,
                         fata_error *err);

#endif
