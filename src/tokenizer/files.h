/* The files of a model's folder that bear on its tokenizer, parsed. */
#ifndef FATA_TOKENIZER_FILES_H
#define FATA_TOKENIZER_FILES_H

#include "base/arena.h"
#include "base/json.h"

typedef struct {
    const char *path;
    json *root; /* NULL when the file is absent. */
} tokenizer_file;

typedef struct {
    arena arena;
    tokenizer_file main; /* tokenizer.json. Without it, the path names the next two. */
    /* Read only when that is absent. `merges` is a list of the lines of merges.txt. */
    tokenizer_file vocab, merges;
    tokenizer_file config; /* tokenizer_config.json */
    tokenizer_file model;  /* config.json */
    /* Read only when the config has no "added_tokens_decoder", which replaced them. */
    tokenizer_file special_map, legacy_added;
    /* json-c truncates keys at a NUL, so this string replaces NUL in the vocabulary's keys. It is
     * NULL if no key has one. */
    const char *nul_stand_in;
} tokenizer_files;

/* Fills a zeroed struct, which needs tokenizer_files_free even after a failure. */
fata_status tokenizer_files_read(tokenizer_files *files, const char *folder, fata_error *err);
void tokenizer_files_free(tokenizer_files *files);

/* Passes `status` on, putting the file's path before the message of a failure. */
static inline fata_status tokenizer_file_blame(const tokenizer_file *file, fata_status status,
                                               fata_error *err) {
    if (status != FATA_OK) {
        error_prefix(err, "%s", file->path);
    }
    return status;
}

#endif
