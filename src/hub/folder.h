/* Folders that users take for a model's. */
#ifndef FATA_HUB_FOLDER_H
#define FATA_HUB_FOLDER_H

#include "base/error.h"

#define HUB_ADAPTER_FILE "adapter_config.json"

/* Refuses an adapter's folder, and one of the hub's cache that holds a model's snapshots, saying
 * what to give instead. `parts` is as for hub_resolve. */
fata_status hub_check_folder(const char *folder, int parts, fata_error *err);

#endif
