/* What the names of GGUF files say: which are shards of one model, and which has a label such as
 * Q4_K_M. Results live in the arena. */
#ifndef FATA_GGUF_FILE_NAMES_H
#define FATA_GGUF_FILE_NAMES_H

#include "base/arena.h"

typedef LIST(const char *) name_list;

bool gguf_has_extension(const char *path);

/* The paths of all shards, given one that ends as "-00002-of-00003.gguf" does. Any other path is
 * the only one. */
fata_status gguf_list_shards(arena *a, const char *path, name_list *out, fata_error *err);

/* Picks the one model among `files` that has the label, or that whole name. With no label there
 * must be only one model; if there is none at all, `*out` is NULL. Of shards it gives the first. */
fata_status gguf_choose_file(arena *a, const name_list *files, const char *label, const char **out,
                             fata_error *err);

#endif
