/* Makes the manifest of a model from its config, with the code of its family. Nothing else calls a
 * family. */
#ifndef FATA_MODEL_DESCRIBE_H
#define FATA_MODEL_DESCRIBE_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "ir/manifest.h"

typedef struct {
    config *config;
    const checkpoint *checkpoint; /* May be NULL. */
    bool is_random;               /* If set, weights have the config's dtype. */
    int64_t asked_context;        /* The context length that the caller asked for, or 0. */
} family_input;

/* The manifest lives in `a`, and has passed manifest_check. */
fata_status family_describe(const family_input *input, arena *a, manifest *out, fata_error *err);

#endif
