/* The environment variables that Fata shares with huggingface_hub. */
#ifndef FATA_HUB_SETTINGS_H
#define FATA_HUB_SETTINGS_H

#include "base/arena.h"

typedef struct {
    const char *cache;        /* NULL when there is no home folder either. */
    const char *endpoint;     /* With no slash at its end. */
    const char *token;        /* NULL when there is none. */
    const char *token_source; /* Its variable or file, for messages. */
    bool lacks_profile;       /* HF_PROFILE is set, but no token is stored for it. */
    bool offline;
    int metadata_timeout_s, download_timeout_s;
} hub_settings;

/* The strings live in `a`. */
hub_settings hub_settings_read(arena *a);

#endif
