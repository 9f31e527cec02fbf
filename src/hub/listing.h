/* The names of all files of a commit, by which a GGUF file is chosen. The hub's answer is kept in
 * the cache, so that a cached model opens with no request. Names live in the cache's arena. */
#ifndef FATA_HUB_LISTING_H
#define FATA_HUB_LISTING_H

#include "gguf/file_names.h"
#include "hub/cache.h"
#include "hub/remote.h"

/* `*commit` is NULL if the hub has no such revision. */
fata_status listing_fetch(hub_remote *remote, const hub_cache *cache, const char *revision,
                          const char **commit, name_list *out, fata_error *err);
/* Returns false if the cache has no listing of the commit. */
bool listing_recall(const hub_cache *cache, const char *commit, name_list *out);

/* Appends the paths of the files in a folder, and in its subfolders down to `depth`. */
void listing_of_folder(arena *a, const char *folder, int depth, name_list *out);

#endif
