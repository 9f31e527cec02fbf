#include "gguf/file_names.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/strbuf.h"
#include "base/util.h"

#define EXTENSION ".gguf"
#define SHARD_ENDING "-#####-of-#####" EXTENSION

enum { SHARD_DIGITS = 5, MAX_SHARDS = 1000 };

bool gguf_has_extension(const char *path) {
    size_t length = strlen(path);
    return length >= strlen(EXTENSION) &&
           strcasecmp(path + length - strlen(EXTENSION), EXTENSION) == 0;
}

/* 0 if the path is no shard's. */
static int shard_count(const char *path) {
    size_t length = strlen(path);
    if (length < strlen(SHARD_ENDING)) {
        return 0;
    }
    const char *ending = path + length - strlen(SHARD_ENDING);
    for (size_t i = 0; ending[i]; i++) {
        bool is_digit = ending[i] >= '0' && ending[i] <= '9';
        if (SHARD_ENDING[i] == '#' ? !is_digit : ending[i] != SHARD_ENDING[i]) {
            return 0;
        }
    }
    return (int)strtol(path + length - strlen(EXTENSION) - SHARD_DIGITS, NULL, 10);
}

/* The length of a path less its extension and any shard's numbers. */
static int stem_length(const char *path) {
    return (int)(strlen(path) - strlen(shard_count(path) ? SHARD_ENDING : EXTENSION));
}

static const char *shard_path(arena *a, const char *path, int index) {
    return arena_printf(a, "%.*s-%05d-of-%05d" EXTENSION, stem_length(path), path, index + 1,
                        shard_count(path));
}

fata_status gguf_list_shards(arena *a, const char *path, name_list *out, fata_error *err) {
    int count = shard_count(path);
    if (count > MAX_SHARDS) {
        return FAIL(err, FATA_INVALID, "%s is one of %d shards; the limit is %d", path, count,
                    MAX_SHARDS);
    }
    *out = (name_list){0};
    for (int i = 0; i < MAX(count, 1); i++) {
        LIST_PUSH(a, *out, count ? shard_path(a, path, i) : arena_printf(a, "%s", path));
    }
    return FATA_OK;
}

static const char *base_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

/* Finds `word` between separators. An underscore may come before it but not after, so that Q4_K is
 * not found in Q4_K_M. */
static const char *find_word(const char *path, const char *word) {
    for (const char *at = path; *word && (at = strcasestr(at, word)); at++) {
        if ((at == path || strchr("-._/", at[-1])) && strchr("-.", at[strlen(word)])) {
            return at;
        }
    }
    return NULL;
}

/* Vision projectors, importance matrices and drafts lie beside models, with the same labels. */
static bool is_companion(const char *path) {
    static const char *const prefixes[] = {"mtp-", "eagle3-", "dflash-", "dspark-"};
    const char *name = base_name(path);
    bool found = strcasestr(name, "mmproj") || strncasecmp(name, "imatrix", strlen("imatrix")) == 0;
    for (int i = 0; i < COUNT_OF(prefixes); i++) {
        found |= strncasecmp(name, prefixes[i], strlen(prefixes[i])) == 0;
    }
    return found || strcasestr(name, "imatrix" EXTENSION);
}

static bool same_stem(const char *a, const char *b) {
    return stem_length(a) == stem_length(b) && strncmp(a, b, (size_t)stem_length(a)) == 0;
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* One path for each model, sorted. Some are published both whole and in shards, and the whole one,
 * which sorts after them, wins. */
static name_list list_models(arena *a, const name_list *files) {
    name_list models = {0};
    for (int i = 0; i < files->count; i++) {
        const char *path = files->at[i];
        if (gguf_has_extension(path)) {
            LIST_PUSH(a, models, shard_count(path) ? shard_path(a, path, 0) : path);
        }
    }
    if (models.count) {
        qsort(models.at, (size_t)models.count, sizeof *models.at, compare_paths);
    }
    int kept = 0;
    for (int i = 0; i < models.count; i++) {
        if (i + 1 == models.count || !same_stem(models.at[i], models.at[i + 1])) {
            models.at[kept++] = models.at[i];
        }
    }
    models.count = kept;
    return models;
}

/* How well a file fits, or 0 if not at all. Unsloth's "UD-Q6_K" gives way to a plain Q6_K. */
static int fit(const char *path, const char *label) {
    if (!label) {
        return !is_companion(path);
    }
    if (strcmp(path, label) == 0) {
        return 4;
    }
    if (strcmp(base_name(path), label) == 0) {
        return 3;
    }
    const char *at = is_companion(path) ? NULL : find_word(path, label);
    return !at ? 0 : at - path >= 3 && strncasecmp(at - 3, "UD-", 3) == 0 ? 1 : 2;
}

/* Names the files without the start that all share, since a message has little room. */
static const char *join_endings(arena *a, const name_list *paths) {
    const char *first = base_name(paths->at[0]);
    size_t shared = paths->count > 2 ? strlen(first) : 0;
    for (int i = 1; i < paths->count; i++) {
        while (shared && (strncmp(first, base_name(paths->at[i]), shared) != 0 ||
                          !strchr("-.", first[shared - 1]) || (int)shared > stem_length(first))) {
            shared--;
        }
    }
    strbuf text = {0};
    for (int i = 0; i < paths->count; i++) {
        strbuf_printf(&text, "%s%s%s", i ? ", " : "", shared ? "*" : "",
                      shared ? base_name(paths->at[i]) + shared : paths->at[i]);
    }
    const char *joined = arena_printf(a, "%s", text.text);
    strbuf_free(&text);
    return joined;
}

fata_status gguf_choose_file(arena *a, const name_list *files, const char *label, const char **out,
                             fata_error *err) {
    name_list models = list_models(a, files);
    name_list best = {0};
    name_list offered = {0};
    for (int i = 0, most = 1; i < models.count; i++) {
        int own = fit(models.at[i], label);
        best.count = own > most ? 0 : best.count;
        most = MAX(most, own);
        if (own == most) {
            LIST_PUSH(a, best, models.at[i]);
        }
        if (!is_companion(models.at[i])) {
            LIST_PUSH(a, offered, models.at[i]);
        }
    }
    *out = best.count == 1 ? best.at[0] : NULL;
    if (best.count > 1) {
        return FAIL(err, FATA_INVALID, "several GGUF files fit, so give one's name: %s",
                    join_endings(a, &best));
    }
    if (*out || !label) {
        return FATA_OK;
    }
    return offered.count
               ? FAIL(err, FATA_INVALID, "no GGUF file has the label %s; there are %s", label,
                      join_endings(a, &offered))
               : FAIL(err, FATA_INVALID, "there is no GGUF file to have the label %s", label);
}
