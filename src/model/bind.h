/* The pass that joins a manifest's module to a checkpoint and an adapter. It runs once for a model,
 * and its result still has symbolic rows.
 *
 * Weights take the checkpoint's types, and a tied head becomes the embedding. A product with a
 * matrix in activation order (desc_act) permutes its operand to match, and a product with an
 * adapted matrix gains the term scale (x Aᵀ) Bᵀ. */
#ifndef FATA_MODEL_BIND_H
#define FATA_MODEL_BIND_H

#include "model/stored.h"

typedef struct {
    graph *graph;
    /* Both are in the order of their nodes. */
    LIST(weight_source) weights;
    LIST(state_declaration) states;
    int64_t positions;
} bound_module;

/* The result lives in `a`, and borrows from the manifest and the store. */
fata_status module_bind(const manifest *m, const manifest_module *module, const weight_store *store,
                        arena *a, bound_module *out, fata_error *err);

#endif
