#include "hub/listing.h"

#include <dirent.h>
#include <string.h>

#include "base/file.h"
#include "hub/shard_index.h"

/* The number is the version of the format, which is the hub's own JSON. */
#define LISTINGS_FOLDER ".fata-listings-1"

static const char *listing_path(const hub_cache *cache, const char *commit) {
    return arena_printf(cache->memory, "%s/" LISTINGS_FOLDER "/%s", cache->folder, commit);
}

/* Returns the commit, or NULL if this is no listing. */
static const char *read_listing(arena *a, const json *root, name_list *out) {
    const char *commit = json_string(json_get(root, "sha"), NULL);
    const json *files = json_get(root, "siblings");
    *out = (name_list){0};
    for (size_t i = 0; i < json_count(files); i++) {
        const char *name = json_string(json_get(json_at(files, i), "rfilename"), NULL);
        if (name && path_stays_inside(name)) {
            LIST_PUSH(a, *out, arena_printf(a, "%s", name));
        }
    }
    return commit && hub_is_commit(commit) && json_kind_of(files) == JSON_ARRAY
               ? arena_printf(a, "%s", commit)
               : NULL;
}

/* A failure, as in a read-only cache, only costs another request next time. */
static void keep_listing(const hub_cache *cache, const char *commit, const strbuf *text) {
    const char *folder = arena_printf(cache->memory, "%s/" LISTINGS_FOLDER, cache->folder);
    if (folder_make(folder, NULL) == FATA_OK) {
        file_write_atomic(listing_path(cache, commit), text->text, text->length, NULL);
    }
}

fata_status listing_fetch(hub_remote *remote, const hub_cache *cache, const char *revision,
                          const char **commit, name_list *out, fata_error *err) {
    strbuf text = {0};
    json *root = NULL;
    bool exists;
    fata_status status;
    *commit = NULL;
    TRY_OR_DONE(hub_remote_list(remote, revision, &text, &exists, err));
    if (!exists) {
        goto done;
    }
    json_parse(text.length ? text.text : "", text.length, &root, NULL);
    *commit = read_listing(cache->memory, root, out);
    if (*commit) {
        keep_listing(cache, *commit, &text);
    } else {
        status = FAIL(err, FATA_IO, "the reply is no list of files; is this a Hugging Face hub?");
    }
done:
    json_free(root);
    strbuf_free(&text);
    return status;
}

bool listing_recall(const hub_cache *cache, const char *commit, name_list *out) {
    json *root = NULL;
    json_read_file(listing_path(cache, commit), &root, NULL);
    bool is_kept = read_listing(cache->memory, root, out) != NULL;
    json_free(root);
    return is_kept;
}

void listing_of_folder(arena *a, const char *folder, int depth, name_list *out) {
    DIR *entries = opendir(folder);
    for (const struct dirent *e; entries && (e = readdir(entries));) {
        const char *path = arena_printf(a, "%s/%s", folder, e->d_name);
        /* Hidden files include those that macOS leaves beside each copy. */
        if (e->d_name[0] == '.') {
            continue;
        }
        if (!folder_exists(path)) {
            LIST_PUSH(a, *out, path + strlen(folder) + 1);
        } else if (depth > 0) {
            int first = out->count;
            listing_of_folder(a, path, depth - 1, out);
            for (int i = first; i < out->count; i++) {
                out->at[i] = arena_printf(a, "%s/%s", e->d_name, out->at[i]);
            }
        }
    }
    if (entries) {
        closedir(entries);
    }
}
