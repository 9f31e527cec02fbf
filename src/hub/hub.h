/* Finds a model's files: in a folder, in huggingface_hub's cache, or by download into that cache.
 */
#ifndef FATA_HUB_HUB_H
#define FATA_HUB_HUB_H

#include "base/error.h"

#define LORA_CONFIG_FILE "adapter_config.json"
#define MODELOPT_CONFIG_FILE "hf_quant_config.json"

enum {
    HUB_CONFIG = 1,    /* config.json, and any configs of generation and of ModelOpt. */
    HUB_TOKENIZER = 2, /* The vocabulary, and its settings and chat templates if there are any. */
    HUB_WEIGHTS = 4,   /* model.safetensors, or the index and its shards. */
    HUB_REFRESH = 8    /* Ask the hub for the newest commit, and replace damaged cached files. */
};

/* `name` is a folder, a GGUF file or a hub id: ORG/NAME, optionally with @REVISION, and with :LABEL
 * for a GGUF file. `parts` says which files are needed; only those are downloaded. `progress` may
 * be NULL. `*path`, which the caller frees, is a folder, or else a GGUF file that has all the
 * parts.
 *
 * Without HUB_REFRESH, a revision stays at its cached commit, and cached files cost no request. A
 * folder is refused only if it is plainly something else. Threads and processes may share the
 * cache. */
fata_status hub_resolve(const char *name, int parts, fata_progress_fn progress, void *user,
                        char **path, fata_error *err);

#endif
