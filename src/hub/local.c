#include "hub/local.h"

#include <string.h>

#include "base/file.h"
#include "gguf/file.h"
#include "hub/hub.h"
#include "hub/listing.h"
#include "hub/shard_index.h"

static bool folder_has(arena *a, const char *folder, const char *name) {
    return path_is_taken(arena_printf(a, "%s/%s", folder, name));
}

static bool has_weights(arena *a, const char *folder) {
    return folder_has(a, folder, CHECKPOINT_SINGLE_FILE) ||
           folder_has(a, folder, CHECKPOINT_INDEX_FILE);
}

/* Whether only a tokenizer is wanted, and the folder has its files. */
static bool serves_tokenizer(arena *a, const char *folder, int parts) {
    return parts & HUB_TOKENIZER && !(parts & HUB_WEIGHTS) &&
           (folder_has(a, folder, "tokenizer.json") || folder_has(a, folder, "vocab.json"));
}

/* The name comes from an untrusted file, so it is quoted only if it is printable ASCII. */
static const char *quote_base_model(arena *a, const char *folder) {
    enum { QUOTE_LIMIT = 200 };
    json *config = NULL;
    json_read_file(arena_printf(a, "%s/" LORA_CONFIG_FILE, folder), &config, NULL);
    size_t length = 0;
    const char *name = json_string(json_get(config, "base_model_name_or_path"), &length);
    bool is_plain = name && length > 0 && length <= QUOTE_LIMIT;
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

/* Refuses two kinds of folder that users mistake for a model's, and says what to give instead: an
 * adapter's folder, and the folder of the hub's cache that holds all of a model's snapshots. */
static fata_status check_folder(arena *a, const char *folder, int parts, fata_error *err) {
    bool has_config = folder_has(a, folder, "config.json");
    if (!has_config && folder_has(a, folder, "snapshots")) {
        hub_cache cache = {.memory = a, .folder = folder};
        const char *commit = hub_cache_commit(&cache, "main");
        return FAIL(err, FATA_INVALID,
                    "%s is a model's cache, with a folder for each revision; give the model's hub "
                    "id (%s), or its subfolder snapshots/%s",
                    folder, hub_id_of(a, folder), commit ? commit : "COMMIT");
    }
    /* Trainers save the tokenizer with an adapter, and that alone may be used. */
    if (folder_has(a, folder, LORA_CONFIG_FILE) && !(has_config && has_weights(a, folder)) &&
        !serves_tokenizer(a, folder, parts)) {
        return FAIL(err, FATA_INVALID,
                    "%s is a LoRA adapter, not a model; give its base model%s, and this folder as "
                    "the adapter (--lora)",
                    folder, quote_base_model(a, folder));
    }
    return FATA_OK;
}

/* A folder without safetensors stands for the one GGUF model in it. */
static fata_status resolve_folder(arena *a, const char *folder, int parts, char **path,
                                  fata_error *err) {
    TRY(check_folder(a, folder, parts, err));
    name_list files = {0};
    const char *gguf;
    if (!has_weights(a, folder) && !serves_tokenizer(a, folder, parts)) {
        listing_of_folder(a, folder, 0, &files);
    }
    TRY(gguf_blame(folder, gguf_choose_file(a, &files, NULL, &gguf, err), err));
    *path = xstrdup(gguf ? arena_printf(a, "%s/%s", folder, gguf) : folder);
    return FATA_OK;
}

bool local_is_meant(const char *name) {
    return folder_exists(name) || file_exists(name) ||
           (gguf_has_extension(name) && !strchr(name, ':'));
}

fata_status local_resolve(const char *name, int parts, char **path, fata_error *err) {
    if (folder_exists(name)) {
        arena memory = {0};
        fata_status status = resolve_folder(&memory, name, parts, path, err);
        arena_free(&memory);
        return status;
    }
    TRY(gguf_check_magic(name, err));
    *path = xstrdup(name);
    return FATA_OK;
}
