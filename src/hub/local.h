/* Finds a model that is named by a path on this machine. */
#ifndef FATA_HUB_LOCAL_H
#define FATA_HUB_LOCAL_H

#include "base/error.h"

/* Whether the name is a path, and so no hub id. */
bool local_is_meant(const char *name);
/* As hub_resolve. */
fata_status local_resolve(const char *name, int parts, char **path, fata_error *err);

#endif
