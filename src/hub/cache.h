/* One model's part of huggingface_hub's cache:
 *
 *     models--ORG--NAME/refs/REVISION           the commit
 *                       blobs/ETAG              a file's contents
 *                       snapshots/COMMIT/FILE   a link to its blob
 *                       .no_exist/COMMIT/FILE   empty: the commit has no such file
 *     .locks/models--ORG--NAME/ETAG.lock        held while the blob is written
 *
 * Every change is a rename, so a kill at any point leaves it usable. Callers vouch for names. */
#ifndef FATA_HUB_CACHE_H
#define FATA_HUB_CACHE_H

#include "base/arena.h"

typedef struct {
    arena *memory; /* Borrowed. Holds every string returned here. */
    const char *folder, *locks;
} hub_cache;

hub_cache hub_cache_locate(arena *a, const char *root, const char *repo);

bool hub_is_commit(const char *text);

/* NULL when the revision has no usable entry. A commit stands for itself. */
const char *hub_cache_commit(const hub_cache *c, const char *revision);
fata_status hub_cache_set_commit(const hub_cache *c, const char *revision, const char *commit,
                                 fata_error *err);

const char *hub_cache_snapshot(const hub_cache *c, const char *commit);
const char *hub_cache_path(const hub_cache *c, const char *commit, const char *file);
const char *hub_cache_blob(const hub_cache *c, const char *etag);

bool hub_cache_is_absent(const hub_cache *c, const char *commit, const char *file);
/* Records that the commit lacks the file. A failure, as in a read-only cache, is ignored, since it
 * only costs another request next time. */
void hub_cache_set_absent(const hub_cache *c, const char *commit, const char *file);

/* Puts a finished blob in a snapshot. */
fata_status hub_cache_link(const hub_cache *c, const char *commit, const char *file,
                           const char *etag, fata_error *err);

typedef enum { HUB_LOCK_HELD, HUB_LOCK_BUSY, HUB_LOCK_UNSUPPORTED } hub_lock_state;

/* Prepares for writing a blob, without waiting. With HUB_LOCK_HELD, closing `*fd` releases the
 * lock; otherwise `*fd` is -1. */
fata_status hub_cache_try_lock(const hub_cache *c, const char *etag, hub_lock_state *state, int *fd,
                               fata_error *err);

#endif
