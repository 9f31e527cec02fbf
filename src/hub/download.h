/* Brings one file into the cache: under the blob's lock, to a temporary name that a later run can
 * resume, then verified and renamed. */
#ifndef FATA_HUB_DOWNLOAD_H
#define FATA_HUB_DOWNLOAD_H

#include "hub/cache.h"
#include "hub/remote.h"

/* A copy that is already in the cache is verified, and kept if right. `progress` may be NULL. */
fata_status hub_download(hub_remote *remote, const hub_cache *cache, const hub_file *file,
                         fata_progress_fn progress, void *user, fata_error *err);

#endif
