/* Checked lookups in a model's config.json.
 *
 * Errors are sticky, so a caller need not check each lookup. The first bad value records its error
 * in the config, the lookup returns a usable value, and config_check reports the error later. A key
 * may be "outer.inner". A null value counts as absent, except to config_is_null. */
#ifndef FATA_CHECKPOINT_CONFIG_H
#define FATA_CHECKPOINT_CONFIG_H

#include "base/json.h"

/* Above any real model's sizes, and low enough that a product of two never overflows. */
enum { CONFIG_MAX_SIZE = 1 << 24 };

typedef struct {
    json *root;
    const json *inner;  /* If set, lookups start from this nested object, such as text_config. */
    json *defaults;     /* If set, it has the values of outermost keys that are absent. */
    const char *source; /* Borrowed. Names the file in messages. */
    fata_status status;
    fata_error error;
} config;

PRINTF_LIKE(3) void config_fail(config *c, fata_status status, const char *format, ...);
fata_status config_check(const config *c, fata_error *err);

const json *config_find(const config *c, const char *key);
bool config_is_null(const config *c, const char *key);

/* A whole number from `least` to `most`. */
int64_t config_int(config *c, const char *key, int64_t otherwise, int64_t least, int64_t most);
/* From 1 to CONFIG_MAX_SIZE. */
int64_t config_size(config *c, const char *key, int64_t otherwise);
/* A number that is not negative, and is finite in float32. */
double config_real(config *c, const char *key, double otherwise);
bool config_flag(config *c, const char *key, bool otherwise);
const char *config_string(config *c, const char *key, const char *otherwise);

/* Fails unless the key is absent, false or 0. `what` names the feature that it asks for. */
void config_refuse(config *c, const char *key, const char *what);

#endif
