#include "checkpoint/config.h"

#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

void config_fail(config *c, fata_status status, const char *format, ...) {
    if (c->status != FATA_OK) {
        return;
    }
    va_list args;
    va_start(args, format);
    vsnprintf(c->error.message, sizeof c->error.message, format, args);
    va_end(args);
    c->status = status;
}

fata_status config_check(const config *c, fata_error *err) {
    return c->status == FATA_OK ? FATA_OK
                                : FAIL(err, c->status, "%s: %s", c->source, c->error.message);
}

/* Follows a dotted key to the object that holds its last part, and moves `*key` to that part. */
static const json *holder(const config *c, const char **key) {
    const json *top = c->inner ? c->inner : c->root;
    for (const json *object = top;;) {
        char part[64];
        size_t length = strcspn(*key, ".");
        snprintf(part, sizeof part, "%.*s", (int)length, *key);
        if (object == top && !json_get(top, part) && json_get(c->defaults, part)) {
            object = c->defaults;
        }
        if (!(*key)[length]) {
            return object;
        }
        object = json_get(object, part);
        *key += length + 1;
    }
}

const json *config_find(const config *c, const char *key) {
    const json *object = holder(c, &key);
    return json_get(object, key);
}

bool config_is_null(const config *c, const char *key) {
    const json *object = holder(c, &key);
    return json_has(object, key) && !json_get(object, key);
}

/* Returns NULL if the key is absent, or records an error if it has another kind. A whole number
 * passes as both JSON_INT and JSON_REAL. */
static const json *find_kind(config *c, const char *key, json_kind kind) {
    static const char *const names[] = {
        [JSON_BOOL] = "true or false", [JSON_INT] = "a whole number", [JSON_REAL] = "a real number",
        [JSON_STRING] = "a string",    [JSON_ARRAY] = "a list",       [JSON_OBJECT] = "an object",
    };
    const json *value = config_find(c, key);
    json_kind found = json_kind_of(value);
    bool is_number = kind == JSON_INT || kind == JSON_REAL;
    if (value && found != kind && !(is_number && json_is_whole(value))) {
        config_fail(c, FATA_INVALID, "%s is %s, expected %s", key, names[found], names[kind]);
        return NULL;
    }
    return value;
}

int64_t config_int(config *c, const char *key, int64_t otherwise, int64_t least, int64_t most) {
    int64_t value = json_int(find_kind(c, key, JSON_INT), otherwise);
    if (value < least || value > most) {
        config_fail(c, FATA_INVALID, "%s is %" PRId64 ", expected %" PRId64 " to %" PRId64, key,
                    value, least, most);
        return least;
    }
    return value;
}

int64_t config_size(config *c, const char *key, int64_t otherwise) {
    return config_int(c, key, otherwise, 1, CONFIG_MAX_SIZE);
}

double config_real(config *c, const char *key, double otherwise) {
    double value = json_real(find_kind(c, key, JSON_REAL), otherwise);
    if (!(value >= 0 && value <= FLT_MAX)) {
        config_fail(c, FATA_INVALID, "%s is %g, expected a finite float32 that is not negative",
                    key, value);
        return otherwise;
    }
    return value;
}

bool config_flag(config *c, const char *key, bool otherwise) {
    return json_flag(find_kind(c, key, JSON_BOOL), otherwise);
}

const char *config_string(config *c, const char *key, const char *otherwise) {
    const json *value = find_kind(c, key, JSON_STRING);
    return value ? json_string(value, NULL) : otherwise;
}

void config_refuse(config *c, const char *key, const char *what) {
    const json *value = config_find(c, key);
    if (value && json_flag(value, true) && json_real(value, 1) != 0) {
        config_fail(c, FATA_UNSUPPORTED, "%s is set, but Fata does not support %s", key, what);
    }
}
