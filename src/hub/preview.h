/* Reads the header of a GGUF file on the hub, to refuse it before its gigabytes are downloaded. */
#ifndef FATA_HUB_PREVIEW_H
#define FATA_HUB_PREVIEW_H

#include "hub/remote.h"

/* Checks the tensors' types and, of a model's first shard, the architecture. `progress`, which may
 * be NULL, can cancel while the transfer waits. */
fata_status preview_gguf(hub_remote *remote, const hub_file *file, bool is_first,
                         fata_progress_fn progress, void *user, fata_error *err);

#endif
