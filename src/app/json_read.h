/* Reads the JSON that clients and models write. A key that is null counts as absent. A value of the
 * wrong type or range is reported by its path, and then also counts as absent. */
#ifndef FATA_APP_JSON_READ_H
#define FATA_APP_JSON_READ_H

#include <json-c/json.h>

#include "app/api_error.h"
#include "app/text.h"
#include "app/values.h"

enum { MAX_TAKEN_KEYS = 48, PATH_BYTES = 200 };

typedef struct json_object json;

/* Returns an object, or NULL with a problem. The caller frees it with json_object_put. */
json *document_parse(strview text, const char *name, api_error *error);
/* Valid until the value is changed or printed again. */
strview document_print(json *value);
json *document_string(strview text);
/* Empty for anything but a string, or an array. */
strview string_of(json *value);
size_t count_of(const json *value);

/* An object, and which of its keys have been read. */
typedef struct {
    json *object; /* NULL has no keys. */
    api_error *error;
    char path[PATH_BYTES];
    const char *taken[MAX_TAKEN_KEYS];
    int taken_count;
} fields;

/* The object under a key, and the object at an index of the array under a key. */
fields fields_child(fields *f, const char *key);
fields fields_item(fields *f, const char *key, size_t index);

/* Reports "PATH.KEY " and the rest. Returns false. */
__attribute__((format(printf, 3, 4))) bool field_refuse(fields *f, const char *key,
                                                        const char *format, ...);
/* Reports the value under the key, and what was expected in its place. Returns false. */
bool field_mismatch(fields *f, const char *key, const char *expected);

/* Each of these marks the key as read. */
json *field_any(fields *f, const char *key);
json *field_typed(fields *f, const char *key, json_type type);
/* The same, and the key must be there. */
json *field_required(fields *f, const char *key, json_type type);
/* NULL when absent. */
const char *field_string(fields *f, const char *key);
bool field_flag(fields *f, const char *key, bool fallback);
optional_real field_real(fields *f, const char *key, double min, double max);
int64_t field_integer(fields *f, const char *key, int64_t min, int64_t max, int64_t fallback);

/* A key that is not read. It is harmless with any value, or else only with the `neutral` one. */
typedef struct {
    const char *key;     /* NULL ends a table. */
    const char *neutral; /* JSON, or NULL. */
} ignored_key;

/* Refuses each other key that was not read. Returns whether there is still no problem. */
bool fields_finish(fields *f, const ignored_key *ignored);

#endif
