#include "hub/folder.h"

#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "hub/cache.h"
#include "hub/hub.h"
#include "hub/shard_index.h"

static bool has(arena *a, const char *folder, const char *name) {
    return path_is_taken(arena_printf(a, "%s/%s", folder, name));
}

/* The name comes from a file, so it is quoted only if a terminal would just show it. */
static const char *quote_base_model(arena *a, const char *folder) {
    enum { NAME_LIMIT = 200 };
    json *config = NULL;
    json_read_file(arena_printf(a, "%s/" HUB_ADAPTER_FILE, folder), &config, NULL);
    size_t length = 0;
    const char *name = json_string(json_get(config, "base_model_name_or_path"), &length);
    bool is_plain = name && length > 0 && length <= NAME_LIMIT;
    for (size_t i = 0; is_plain && i < length; i++) {
        is_plain = name[i] >= ' ' && name[i] <= '~';
    }
    const char *quoted = is_plain ? arena_printf(a, " (%s)", name) : "";
    json_free(config);
    return quoted;
}

/* ORG/NAME from a path that ends in models--ORG--NAME. */
static const char *hub_id_of(arena *a, const char *folder) {
    const char *org = strstr(folder, "models--");
    org = org ? org + strlen("models--") : "";
    const char *dashes = strstr(org, "--");
    return dashes ? arena_printf(a, "%.*s/%.*s", (int)(dashes - org), org,
                                 (int)strcspn(dashes + 2, "/"), dashes + 2)
                  : "ORG/NAME";
}

static fata_status check(arena *a, const char *folder, int parts, fata_error *err) {
    bool has_config = has(a, folder, "config.json");
    if (!has_config && has(a, folder, "snapshots")) {
        hub_cache cache = {.memory = a, .folder = folder};
        const char *commit = hub_cache_commit(&cache, "main");
        return FAIL(err, FATA_INVALID,
                    "%s is a model's cache, with a folder for each revision; give the model's hub "
                    "id (%s), or its subfolder snapshots/%s",
                    folder, hub_id_of(a, folder), commit ? commit : "COMMIT");
    }
    bool has_weights =
        has(a, folder, CHECKPOINT_SINGLE_FILE) || has(a, folder, CHECKPOINT_INDEX_FILE);
    /* Trainers save the tokenizer with an adapter, and that alone may be used. */
    bool serves_tokenizer = parts & HUB_TOKENIZER && !(parts & HUB_WEIGHTS) &&
                            (has(a, folder, "tokenizer.json") || has(a, folder, "vocab.json"));
    if (has(a, folder, HUB_ADAPTER_FILE) && !(has_config && has_weights) && !serves_tokenizer) {
        return FAIL(err, FATA_INVALID,
                    "%s is a LoRA adapter, not a model; give its base model%s, and this folder as "
                    "the adapter (--lora)",
                    folder, quote_base_model(a, folder));
    }
    return FATA_OK;
}

fata_status hub_check_folder(const char *folder, int parts, fata_error *err) {
    arena memory = {0};
    fata_status status = check(&memory, folder, parts, err);
    arena_free(&memory);
    return status;
}
