/* Strict JSON, read through json-c. Values are borrowed from their root. Every getter takes NULL
 * and values of another type, so a lookup can be chained and checked once. */
#ifndef FATA_BASE_JSON_H
#define FATA_BASE_JSON_H

#include "base/strbuf.h"

enum { JSON_LIMIT_BYTES = 256 << 20 };

/* JSON's null is the NULL pointer. */
typedef struct json_object json;

typedef enum {
    JSON_NULL,
    JSON_BOOL,
    JSON_INT,
    JSON_REAL,
    JSON_STRING,
    JSON_ARRAY,
    JSON_OBJECT
} json_kind;

/* The root must be an object or an array. The message gives line and column. */
fata_status json_parse(const char *text, size_t length, json **root, fata_error *err);
/* The root must be an object. The message names the file. Tools that know only doubles write an id
 * as 151645.0, so whole numbers in a file become JSON_INT. */
fata_status json_read_file(const char *path, json **root, fata_error *err);
/* The same, but `*root` is NULL if nothing has that name; see path_is_taken. */
fata_status json_read_optional(const char *path, json **root, fata_error *err);
void json_free(json *root);
/* Makes a value a root of its own, which outlives the present one. */
json *json_keep(const json *value);

/* Whether `root` has every key of `text` unchanged. json-c keeps only the last of two equal keys,
 * and truncates a key at a NUL. */
bool json_keeps_keys(const char *text, size_t length, const json *root);

json_kind json_kind_of(const json *value);
/* NULL when the key is absent or null. */
const json *json_get(const json *object, const char *key);
bool json_has(const json *object, const char *key);
size_t json_count(const json *array);
const json *json_at(const json *array, size_t index);

/* NULL when not a string. `length` may be NULL. */
const char *json_string(const json *value, size_t *length);
bool json_flag(const json *value, bool otherwise);
/* An integer, or a real that equals one. */
bool json_is_whole(const json *value);
/* Accepts any value for which json_is_whole holds. Integers past 64 bits are clamped. */
int64_t json_int(const json *value, int64_t otherwise);
/* Takes integers too. */
double json_real(const json *value, double otherwise);

/* The value at a JSON Pointer, such as "/a/0", or NULL. */
const json *json_pointer(const json *root, const char *pointer);
/* A value's text, which is valid until it is printed again. */
const char *json_print(const json *value);

void json_set_flag(json *object, const char *key, bool value);
void json_set_string(json *object, const char *key, const char *bytes, size_t length);

/* Members in file order: `for (json_member m = {0}; json_next(object, &m);)`. */
typedef struct {
    const char *key;
    const json *value;
    const void *entry;
} json_member;

bool json_next(const json *object, json_member *member);

/* Appends `bytes`, which are UTF-8, as a quoted JSON string, escaping as Python's json.dumps does
 * with ensure_ascii off. */
void json_write_string(strbuf *out, const char *bytes, size_t length);

#endif
