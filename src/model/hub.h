/* Finds a model's files: in a folder, in huggingface_hub's cache, or by download into that cache.
 */
#ifndef FATA_MODEL_HUB_H
#define FATA_MODEL_HUB_H

#include "base/error.h"

enum { HUB_CONFIG = 1, HUB_TOKENIZER = 2, HUB_WEIGHTS = 4 };

/* `name` is a folder or a hub id (ORG/NAME, optionally @REVISION). `parts` says which files are
 * needed; only those are downloaded. `progress` may be NULL. The caller frees `*folder`. */
fata_status hub_resolve(const char *name, int parts, fata_progress_fn progress, void *user,
                        char **folder, fata_error *err);

#endif
