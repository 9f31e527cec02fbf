/* Decides which files a model needs, and from which commit. One walk over the files serves for
 * looking in the cache and for downloading. */
#include "hub/hub.h"

#include <string.h>

#include "base/file.h"
#include "base/util.h"
#include "hub/download.h"
#include "hub/listing.h"
#include "hub/local.h"
#include "hub/preview.h"
#include "hub/shard_index.h"

enum { NAME_LIMIT = 96, SNAPSHOT_DEPTH = 3 };

#define GGUF_ADVICE "for a GGUF file add its label, as in ORG/NAME:Q4_K_M"

/* Optional files come first, so an interrupted download never looks like a whole one. */
static const struct {
    int part;
    const char *name;
    bool required;
} small_files[] = {
    {HUB_CONFIG, "generation_config.json", false},
    {HUB_CONFIG, MODELOPT_CONFIG_FILE, false},
    {HUB_CONFIG, "config.json", true},
    {HUB_TOKENIZER, "tokenizer_config.json", false},
    {HUB_TOKENIZER, "special_tokens_map.json", false},
    {HUB_TOKENIZER, "added_tokens.json", false},
    {HUB_TOKENIZER, "chat_template.jinja", false},
    {HUB_TOKENIZER, "additional_chat_templates/default.jinja", false},
    {HUB_TOKENIZER, "additional_chat_templates/tool_use.jinja", false},
    {HUB_TOKENIZER, "chat_template.json", false},
};

/* What to do about a file that the cache knows nothing of. */
typedef enum { UNKNOWN_FAILS, UNKNOWN_IS_ABSENT, UNKNOWN_IS_FETCHED } unknown_policy;

typedef struct {
    arena memory;
    int parts;
    fata_progress_fn progress;
    void *user;
    const char *repo, *revision;
    const char *commit; /* NULL until known. */
    /* If a GGUF file is wanted: its label, the files that the hub has listed, and the choice. */
    const char *label;
    name_list listed;
    const char *gguf;
    hub_settings settings;
    hub_cache cache;
    hub_remote remote;
    unknown_policy policy;
} resolver;

static bool is_name(const char *text, size_t length) {
    static const char allowed[] =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_.";
    /* "--" separates the parts of a cache folder's name. */
    return length > 0 && length <= NAME_LIMIT && strspn(text, allowed) == length &&
           text[0] != '.' && !memmem(text, length, "--", 2) && !memmem(text, length, "..", 2);
}

static fata_status parse_id(resolver *r, const char *id, fata_error *err) {
    size_t length = strcspn(id, "@:");
    size_t slash = strcspn(id, "/");
    if (slash >= length || !is_name(id, slash) || !is_name(id + slash + 1, length - slash - 1)) {
        return FAIL(err, FATA_INVALID, "'%s' is neither a folder nor a hub id (ORG/NAME)", id);
    }
    r->repo = arena_strndup(&r->memory, id, length);
    const char *at = strchr(id, '@');
    const char *colon = strchr(id, ':');
    r->revision = at ? arena_strndup(&r->memory, at + 1, strcspn(at + 1, ":")) : "main";
    r->label = colon ? arena_strndup(&r->memory, colon + 1, strcspn(colon + 1, "@")) : NULL;
    if (r->label && !*r->label) {
        return FAIL(err, FATA_INVALID, "%s: the label is empty; " GGUF_ADVICE, id);
    }
    if (!path_stays_inside(r->revision)) {
        return FAIL(err, FATA_INVALID, "%s: '%s' is not a branch, tag or commit", r->repo,
                    r->revision);
    }
    return FATA_OK;
}

static bool is_cached(resolver *r, const char *name) {
    return file_exists(hub_cache_path(&r->cache, r->commit, name));
}

static fata_status fetch_file(resolver *r, const char *name, bool *exists, fata_error *err) {
    hub_file file;
    TRY(hub_remote_describe(&r->remote, r->commit, name, &file, err));
    if (file.commit && strcmp(file.commit, r->commit) != 0) {
        return FAIL(err, FATA_IO, "the hub offers %s of commit %s, expected %s", name, file.commit,
                    r->commit);
    }
    if (file.lacks_revision) {
        return FAIL(err, FATA_IO, "commit %s has left the hub; try again", r->commit);
    }
    *exists = file.exists;
    if (!file.exists) {
        hub_cache_set_absent(&r->cache, r->commit, name);
        return FATA_OK;
    }
    return hub_download(&r->remote, &r->cache, &file, r->progress, r->user, err);
}

static fata_status find_file(resolver *r, const char *name, bool *exists, fata_error *err) {
    *exists = is_cached(r, name);
    bool known = *exists || hub_cache_is_absent(&r->cache, r->commit, name);
    if (r->policy == UNKNOWN_IS_FETCHED && (!known || r->parts & HUB_REFRESH)) {
        return fetch_file(r, name, exists, err);
    }
    if (r->policy == UNKNOWN_FAILS && !known) {
        return FAIL(err, FATA_IO, "%s is not in the cache", name);
    }
    return FATA_OK;
}

static const char *place_searched(const resolver *r) {
    return r->policy == UNKNOWN_IS_FETCHED ? "repository" : "cache";
}

static fata_status require_file(resolver *r, const char *name, fata_error *err) {
    bool exists = false;
    TRY(find_file(r, name, &exists, err));
    if (!exists) {
        bool may_be_gguf = r->policy == UNKNOWN_IS_FETCHED && strcmp(name, "config.json") == 0;
        return FAIL(err, FATA_IO, "%s is not in the %s%s", name, place_searched(r),
                    may_be_gguf ? "; " GGUF_ADVICE : "");
    }
    return FATA_OK;
}

static fata_status require_vocabulary(resolver *r, fata_error *err) {
    bool exists = false;
    TRY(find_file(r, "tokenizer.json", &exists, err));
    if (exists) {
        return FATA_OK;
    }
    TRY(find_file(r, "merges.txt", &exists, err));
    if (exists) {
        TRY(find_file(r, "vocab.json", &exists, err));
    }
    return exists ? FATA_OK
                  : FAIL(err, FATA_IO,
                         "the %s has no tokenizer (tokenizer.json, or vocab.json with "
                         "merges.txt); " GGUF_ADVICE,
                         place_searched(r));
}

static fata_status require_shards(resolver *r, fata_error *err) {
    checkpoint_index index;
    TRY(checkpoint_index_open(hub_cache_path(&r->cache, r->commit, CHECKPOINT_INDEX_FILE), &index,
                              err));
    fata_status status = FATA_OK;
    for (int i = 0; i < index.shard_count && status == FATA_OK; i++) {
        status = require_file(r, index.shards[i], err);
    }
    checkpoint_index_close(&index);
    return status;
}

static fata_status explain_no_weights(resolver *r, fata_error *err) {
    static const char *const pickles[] = {"pytorch_model.bin", "pytorch_model.bin.index.json"};
    if (r->policy != UNKNOWN_IS_FETCHED) {
        return FAIL(err, FATA_IO, "%s is not in the cache", CHECKPOINT_SINGLE_FILE);
    }
    for (int i = 0; i < COUNT_OF(pickles); i++) {
        hub_file file;
        TRY(hub_remote_describe(&r->remote, r->commit, pickles[i], &file, err));
        if (file.exists) {
            return FAIL(err, FATA_UNSUPPORTED,
                        "its weights are pickle files (%s); only safetensors is supported",
                        pickles[i]);
        }
    }
    return FAIL(err, FATA_UNSUPPORTED, "the repository has neither %s nor %s; " GGUF_ADVICE,
                CHECKPOINT_SINGLE_FILE, CHECKPOINT_INDEX_FILE);
}

static fata_status require_weights(resolver *r, fata_error *err) {
    bool exists = false;
    /* Other clients cache a sharded model without recording that the single file is absent, so a
     * cached index is enough to skip that file. */
    if (is_cached(r, CHECKPOINT_SINGLE_FILE) || !is_cached(r, CHECKPOINT_INDEX_FILE)) {
        TRY(find_file(r, CHECKPOINT_SINGLE_FILE, &exists, err));
    }
    if (exists) {
        return FATA_OK;
    }
    TRY(find_file(r, CHECKPOINT_INDEX_FILE, &exists, err));
    return exists ? require_shards(r, err) : explain_no_weights(r, err);
}

/* Other clients keep no listing, so without the hub the choice is among the cached files. */
static fata_status choose_gguf(resolver *r, fata_error *err) {
    name_list files = r->listed;
    if (r->policy != UNKNOWN_IS_FETCHED && !listing_recall(&r->cache, r->commit, &files)) {
        if (r->policy == UNKNOWN_FAILS) {
            return FAIL(err, FATA_IO, "the list of files is not in the cache");
        }
        listing_of_folder(&r->memory, hub_cache_snapshot(&r->cache, r->commit), SNAPSHOT_DEPTH,
                          &files);
    }
    return gguf_choose_file(&r->memory, &files, r->label, &r->gguf, err);
}

static fata_status preview_shard(resolver *r, const char *name, bool is_first, fata_error *err) {
    if (r->policy != UNKNOWN_IS_FETCHED || is_cached(r, name)) {
        return FATA_OK;
    }
    hub_file file;
    TRY(hub_remote_describe(&r->remote, r->commit, name, &file, err));
    return file.exists ? preview_gguf(&r->remote, &file, is_first, r->progress, r->user, err)
                       : FAIL(err, FATA_IO, "%s is not in the repository", name);
}

static fata_status require_gguf(resolver *r, fata_error *err) {
    TRY(choose_gguf(r, err));
    name_list shards;
    TRY(gguf_list_shards(&r->memory, r->gguf, &shards, err));
    for (int i = 0; i < shards.count; i++) {
        TRY(preview_shard(r, shards.at[i], i == 0, err));
    }
    for (int i = 0; i < shards.count; i++) {
        TRY(require_file(r, shards.at[i], err));
    }
    return FATA_OK;
}

static fata_status gather(resolver *r, unknown_policy policy, fata_error *err) {
    r->policy = policy;
    if (!r->commit) {
        return FAIL(err, FATA_IO, "revision %s is not in the cache", r->revision);
    }
    if (r->label) {
        return require_gguf(r, err);
    }
    for (int i = 0; i < COUNT_OF(small_files); i++) {
        bool exists = false;
        if (r->parts & small_files[i].part) {
            TRY(small_files[i].required ? require_file(r, small_files[i].name, err)
                                        : find_file(r, small_files[i].name, &exists, err));
        }
    }
    if (r->parts & HUB_TOKENIZER) {
        TRY(require_vocabulary(r, err));
    }
    return r->parts & HUB_WEIGHTS ? require_weights(r, err) : FATA_OK;
}

static fata_status check_commit(const resolver *r, const char *commit, fata_error *err) {
    return hub_is_commit(r->revision) && strcmp(commit, r->revision) != 0
               ? FAIL(err, FATA_IO, "the hub offers commit %s, expected %s", commit, r->revision)
               : FATA_OK;
}

/* A GGUF repository has no file of a known name to ask about, but its listing has the commit. */
static fata_status choose_listed_commit(resolver *r, const char **commit, fata_error *err) {
    if (r->commit && !(r->parts & HUB_REFRESH)) {
        TRY(listing_fetch(&r->remote, &r->cache, r->commit, commit, &r->listed, err));
    }
    if (!*commit) {
        TRY(listing_fetch(&r->remote, &r->cache, r->revision, commit, &r->listed, err));
    }
    return *commit ? check_commit(r, *commit, err)
                   : FAIL(err, FATA_IO, "no such model or revision (%s) on the hub", r->revision);
}

/* Chooses a commit that the hub serves. Mirrors answer 404 alike for a missing model, revision or
 * file, so only after this does a 404 mean that a file is absent. */
static fata_status choose_commit(resolver *r, const char **commit, fata_error *err) {
    const char *probe = r->parts & (HUB_CONFIG | HUB_WEIGHTS) ? "config.json" : "tokenizer.json";
    hub_file file = {0};
    if (r->commit && !(r->parts & HUB_REFRESH)) {
        TRY(hub_remote_describe(&r->remote, r->commit, probe, &file, err));
    }
    if (!file.commit) {
        TRY(hub_remote_describe(&r->remote, r->revision, probe, &file, err));
    }
    if (!file.exists && !file.lacks_revision) {
        hub_file adapter;
        TRY(hub_remote_describe(&r->remote, r->revision, LORA_CONFIG_FILE, &adapter, err));
        if (adapter.exists) {
            return FAIL(err, FATA_INVALID,
                        "it is a LoRA adapter, not a model; give its base model, and a folder with "
                        "the adapter's files as the adapter (--lora)");
        }
    }
    if (!file.commit) {
        return FAIL(err, FATA_IO,
                    "no such model or revision (%s) on the hub, or it has no %s; " GGUF_ADVICE,
                    r->revision, probe);
    }
    *commit = file.commit;
    return check_commit(r, file.commit, err);
}

static fata_status resolve(resolver *r, fata_error *err) {
    bool refresh = r->parts & HUB_REFRESH;
    r->commit = hub_cache_commit(&r->cache, r->revision);
    if (r->settings.offline) {
        fata_status status = refresh ? FAIL(err, FATA_IO, "cannot ask for the newest commit")
                                     : gather(r, UNKNOWN_IS_ABSENT, err);
        if (status != FATA_OK) {
            error_prefix(err, "HF_HUB_OFFLINE is set");
        }
        return status;
    }
    if (!refresh && gather(r, UNKNOWN_FAILS, NULL) == FATA_OK) {
        return FATA_OK;
    }
    const char *chosen = NULL;
    fata_status status = (r->label ? choose_listed_commit : choose_commit)(r, &chosen, err);
    /* If the hub is unreachable or no longer serves the cached commit, that commit is still used,
     * provided that its required files are cached. */
    bool is_served = status == FATA_OK && r->commit && strcmp(chosen, r->commit) == 0;
    if (!refresh && !is_served && gather(r, UNKNOWN_IS_ABSENT, NULL) == FATA_OK) {
        return FATA_OK;
    }
    TRY(status);
    r->commit = chosen;
    TRY(gather(r, UNKNOWN_IS_FETCHED, err));
    /* The ref is written last, so that an interrupted update leaves the old commit in use. */
    return hub_cache_set_commit(&r->cache, r->revision, r->commit, err);
}

fata_status hub_resolve(const char *name, int parts, fata_progress_fn progress, void *user,
                        char **path, fata_error *err) {
    *path = NULL;
    if (local_is_meant(name)) {
        return local_resolve(name, parts, path, err);
    }
    resolver r = {.parts = parts, .progress = progress, .user = user};
    fata_status status = FATA_OK;
    TRY_OR_DONE(parse_id(&r, name, err));
    r.settings = hub_settings_read(&r.memory);
    if (!r.settings.cache) {
        status = FAIL(err, FATA_IO, "%s: no folder for downloads; set HOME or HF_HOME", name);
        goto done;
    }
    r.cache = hub_cache_locate(&r.memory, r.settings.cache, r.repo);
    r.remote = (hub_remote){.memory = &r.memory, .settings = &r.settings, .repo = r.repo};
    status = resolve(&r, err);
    if (status == FATA_OK) {
        *path = xstrdup(r.label ? hub_cache_path(&r.cache, r.commit, r.gguf)
                                : hub_cache_snapshot(&r.cache, r.commit));
    } else {
        error_prefix(err, "%s", name);
    }
done:
    hub_remote_close(&r.remote);
    arena_free(&r.memory);
    return status;
}
