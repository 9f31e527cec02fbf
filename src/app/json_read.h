/* Parses and validates the JSON that clients and models write, on top of json-c. A key whose value
 * is null counts as absent. A value of the wrong type or range sets an error that names its path,
 * such as messages[2].role, and then also counts as absent. */
#ifndef FATA_APP_JSON_READ_H
#define FATA_APP_JSON_READ_H

#include <json-c/json.h>

#include "app/api_error.h"
#include "app/text.h"
#include "app/values.h"

enum { MAX_TAKEN_KEYS = 64, PATH_BYTES = 200 };

typedef struct json_object json;

/* Parses one JSON object, which an error calls `name`. Returns NULL on an error. The caller frees
 * the result with json_object_put. */
json *document_parse(strview text, const char *name, api_error *error);
/* Serialises a value. The text is valid until the value is changed or printed again. */
strview document_print(json *value);
json *document_string(strview text);
json *document_object(void);
json *document_array(void);
/* Sets a member to a string. */
void document_set_text(json *object, const char *key, strview text);
/* Sets a member to a value that the caller keeps too. NULL sets nothing. */
void document_share(json *object, const char *key, json *value);
/* NULL if the member is absent, or `object` is no object. */
json *member_of(const json *object, const char *key);
bool string_is(json *value, const char *text);
/* The text of a string and the length of an array. A value of another type counts as empty. */
strview string_of(json *value);
size_t count_of(const json *value);

/* A reader of one object. It records the keys that were read, so that the rest can be refused or
 * ignored. */
typedef struct {
    json *object; /* NULL reads as an empty object. */
    api_error *error;
    char path[PATH_BYTES];
    const char *taken[MAX_TAKEN_KEYS];
    int taken_count;
} fields;

/* Return readers of the object at `f[key]` and of the one at `f[key][index]`. */
fields fields_child(fields *f, const char *key);
fields fields_item(fields *f, const char *key, size_t index);

/* Sets a 400 whose message is the key's path followed by the formatted text. Returns false. */
__attribute__((format(printf, 3, 4))) bool field_refuse(fields *f, const char *key,
                                                        const char *format, ...);
/* Sets a 400 of the form "PATH is VALUE; expected EXPECTED". Returns false. */
bool field_mismatch(fields *f, const char *key, const char *expected);

/* Each of these marks the key as read. */
json *field_any(fields *f, const char *key);
json *field_typed(fields *f, const char *key, json_type type);
/* As field_typed, but an absent key is an error too. */
json *field_required(fields *f, const char *key, json_type type);
/* NULL when absent. */
const char *field_string(fields *f, const char *key);
bool field_flag(fields *f, const char *key, bool fallback);
/* Returns the index of the key's value in `words`, which ends with NULL. */
int field_word(fields *f, const char *key, const char *const *words, int fallback);
optional_real field_real(fields *f, const char *key, double min, double max);
int64_t field_integer(fields *f, const char *key, int64_t min, int64_t max, int64_t fallback);

/* A key that the server does not implement but accepts: with any value, or only with the `neutral`
 * one, which asks for nothing. An example is {"best_of", "1"}. */
typedef struct {
    const char *key;     /* NULL ends a table. */
    const char *neutral; /* JSON text, NULL to accept any value, or NO_VALUE. */
} ignored_key;

#define NO_VALUE "null"

/* Refuses each key that was neither read nor listed in `ignored`, which may be NULL. Returns
 * whether there is still no error. */
bool fields_finish(fields *f, const ignored_key *ignored);
/* As fields_finish, but such a key is only logged, once for the process. Clients send new keys
 * sooner than servers learn them. */
bool fields_ignore_rest(fields *f, const ignored_key *ignored);

#endif
