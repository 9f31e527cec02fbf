#include "app/json_read.h"

#include <assert.h>
#include <ctype.h>
#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdarg.h>

#include "app/log.h"
#include "app/memory.h"
#include "app/raw_json.h"

enum { SHOWN_BYTES = 60 };

/* Even when strict, json-c takes NaN, 1. and 01.5, and would print them as they came. */
static bool is_json_real(json *value) {
    const char *text = json_object_get_userdata(value);
    if (!text || !isfinite(json_object_get_double(value))) {
        return false;
    }
    text += *text == '-';
    size_t digits = strspn(text, "0123456789");
    return (digits == 1 || (digits > 1 && *text != '0')) &&
           (text[digits] != '.' || isdigit((unsigned char)text[digits + 1]));
}

static bool has_good_numbers(json *value) {
    bool good = !json_object_is_type(value, json_type_double) || is_json_real(value);
    for (size_t i = 0; i < count_of(value) && good; i++) {
        good = has_good_numbers(json_object_array_get_idx(value, i));
    }
    if (json_object_is_type(value, json_type_object)) {
        json_object_iter member;
        json_object_object_foreachC(value, member) {
            good = good && has_good_numbers(member.val);
        }
    }
    return good;
}

json *document_parse(strview text, const char *name, api_error *error) {
    json_tokener *parser = must(json_tokener_new_ex(MAX_JSON_DEPTH));
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT);
    json *root = json_tokener_parse_ex(parser, text.at, (int)text.length);
    enum json_tokener_error cause = json_tokener_get_error(parser);
    size_t end = json_tokener_get_parse_end(parser);
    json_tokener_free(parser);
    bool ok = true;
    buffer path = {0};
    if (!utf8_is_valid(text)) {
        ok = REFUSE(error, "%s is not UTF-8", name);
    } else if (raw_json_find_big_int(text, &path)) {
        strview place = buffer_view(&path);
        ok = REFUSE(error, "%s has an integer beyond 64 bits at %.*s", name,
                    place.length < PATH_BYTES ? (int)place.length : PATH_BYTES, place.at);
    } else if (cause == json_tokener_error_depth) {
        ok = REFUSE(error, "%s nests deeper than the limit of %d levels", name, MAX_JSON_DEPTH);
    } else if (cause != json_tokener_success) {
        ok = REFUSE(error, "%s is not JSON: at byte %zu, %s", name, end,
                    cause == json_tokener_continue ? "it ends too early"
                                                   : json_tokener_error_desc(cause));
    } else if (!json_object_is_type(root, json_type_object) || end < text.length) {
        ok = REFUSE(error, "%s is not one JSON object", name);
    } else if (!has_good_numbers(root)) {
        ok = REFUSE(error, "%s has a number that is malformed or not finite", name);
    }
    buffer_close(&path);
    if (!ok) {
        json_object_put(root);
    }
    return ok ? root : NULL;
}

strview document_print(json *value) {
    strview text;
    text.at =
        json_object_to_json_string_length(value, JSON_C_TO_STRING_NOSLASHESCAPE, &text.length);
    return text;
}

json *document_string(strview text) {
    return must(json_object_new_string_len(text.at, (int)text.length));
}

json *document_object(void) {
    return must(json_object_new_object());
}

json *document_array(void) {
    return must(json_object_new_array());
}

void document_set_text(json *object, const char *key, strview text) {
    json_object_object_add(object, key, document_string(text));
}

void document_share(json *object, const char *key, json *value) {
    if (value) {
        json_object_object_add(object, key, json_object_get(value));
    }
}

json *member_of(const json *object, const char *key) {
    return json_object_object_get(object, key);
}

bool string_is(json *value, const char *text) {
    return strview_equals(string_of(value), strview_of(text));
}

strview string_of(json *value) {
    if (!json_object_is_type(value, json_type_string)) {
        return strview_of("");
    }
    return (strview){json_object_get_string(value), (size_t)json_object_get_string_len(value)};
}

size_t count_of(const json *value) {
    return json_object_is_type(value, json_type_array) ? json_object_array_length(value) : 0;
}

/* Writes the path of a key, such as options.top_k. A path that is too long ends with "...". */
static void join(char path[PATH_BYTES], const fields *f, const char *key) {
    if (snprintf(path, PATH_BYTES, "%s%s%s", f->path, *f->path ? "." : "", key) >= PATH_BYTES) {
        memset(path + PATH_BYTES - 4, '.', 3);
    }
}

bool field_refuse(fields *f, const char *key, const char *format, ...) {
    char path[PATH_BYTES];
    char rest[sizeof(fata_error)];
    join(path, f, key);
    va_list args;
    va_start(args, format);
    vsnprintf(rest, sizeof rest, format, args);
    va_end(args);
    return REFUSE(f->error, "%s %s", path, rest);
}

static bool mismatch(fields *f, const char *key, json *value, const char *expected) {
    strview found = value ? document_print(value) : strview_of("missing");
    return field_refuse(f, key, "is %.*s%s; expected %s", SHOWN_BYTES, found.at,
                        found.length > SHOWN_BYTES ? "..." : "", expected);
}

bool field_mismatch(fields *f, const char *key, const char *expected) {
    return mismatch(f, key, json_object_object_get(f->object, key), expected);
}

static const char *type_name(json_type type) {
    static const char *const names[] = {[json_type_boolean] = "true or false",
                                        [json_type_object] = "an object",
                                        [json_type_array] = "an array",
                                        [json_type_string] = "a string"};
    return names[type];
}

static bool is_taken(const fields *f, const char *key) {
    bool found = false;
    for (int i = 0; i < f->taken_count; i++) {
        found |= strcmp(f->taken[i], key) == 0;
    }
    return found;
}

json *field_any(fields *f, const char *key) {
    json *value = json_object_object_get(f->object, key);
    if (value && !is_taken(f, key)) {
        assert(f->taken_count < MAX_TAKEN_KEYS);
        f->taken[f->taken_count++] = key;
    }
    return value;
}

json *field_typed(fields *f, const char *key, json_type type) {
    return field_any(f, key) ? field_required(f, key, type) : NULL;
}

json *field_required(fields *f, const char *key, json_type type) {
    json *value = field_any(f, key);
    return json_object_is_type(value, type) || field_mismatch(f, key, type_name(type)) ? value
                                                                                       : NULL;
}

fields fields_child(fields *f, const char *key) {
    fields child = {.object = field_typed(f, key, json_type_object), .error = f->error};
    join(child.path, f, key);
    return child;
}

fields fields_item(fields *f, const char *key, size_t index) {
    char name[PATH_BYTES];
    snprintf(name, sizeof name, "%s[%zu]", key, index);
    fields item = {.object = json_object_array_get_idx(field_any(f, key), index),
                   .error = f->error};
    join(item.path, f, name);
    if (!json_object_is_type(item.object, json_type_object)) {
        mismatch(f, name, item.object, type_name(json_type_object));
        item.object = NULL;
    }
    return item;
}

const char *field_string(fields *f, const char *key) {
    return json_object_get_string(field_typed(f, key, json_type_string));
}

bool field_flag(fields *f, const char *key, bool fallback) {
    json *value = field_typed(f, key, json_type_boolean);
    return value ? json_object_get_boolean(value) : fallback;
}

int field_word(fields *f, const char *key, const char *const *words, int fallback) {
    json *value = field_any(f, key);
    int count = 0;
    for (; words[count]; count++) {
        if (string_is(value, words[count])) {
            return count;
        }
    }
    if (value) {
        buffer expected = {0};
        for (int i = 0; i < count; i++) {
            const char *before = i == 0 ? "" : i + 1 < count ? ", " : " or ";
            fprintf(buffer_stream(&expected), "%s%s", before, words[i]);
        }
        field_mismatch(f, key, buffer_view(&expected).at);
        buffer_close(&expected);
    }
    return fallback;
}

/* NaN for what is not a number. */
static double real_of(const json *value) {
    bool is_number =
        json_object_is_type(value, json_type_int) || json_object_is_type(value, json_type_double);
    return is_number ? json_object_get_double(value) : NAN;
}

optional_real field_real(fields *f, const char *key, double min, double max) {
    json *value = field_any(f, key);
    double real = real_of(value);
    if (real >= min && real <= max) {
        return (optional_real){true, (float)fmax(-FLT_MAX, fmin(real, FLT_MAX))};
    }
    if (value) {
        char expected[SHOWN_BYTES];
        snprintf(expected, sizeof expected, "a number from %g to %g", min, max);
        field_mismatch(f, key, expected);
    }
    return (optional_real){0};
}

int64_t field_integer(fields *f, const char *key, int64_t min, int64_t max, int64_t fallback) {
    json *value = field_any(f, key);
    double real = real_of(value);
    if (real >= (double)min && real <= (double)max && real == floor(real)) {
        return json_object_get_int64(value);
    }
    if (value) {
        char expected[2 * SHOWN_BYTES];
        snprintf(expected, sizeof expected, "a whole number from %" PRId64 " to %" PRId64, min,
                 max);
        field_mismatch(f, key, expected);
    }
    return fallback;
}

static void refuse_key(fields *f, const char *key) {
    field_refuse(f, key, "is not supported");
}

/* The indices are left out of the path, so that all items of a list share one line. */
static void log_key(fields *f, const char *key) {
    fields general = {0};
    size_t length = 0;
    for (const char *at = f->path; *at; at++) {
        general.path[length++] = *at;
        at += *at == '[' ? strspn(at + 1, "0123456789") : 0;
    }
    char path[PATH_BYTES];
    join(path, &general, key);
    log_once("ignoring the unknown key", strview_of(path));
}

typedef void (*unknown_key_fn)(fields *f, const char *key);

static void check_unread_key(fields *f, const char *key, json *value, const ignored_key *ignored,
                             unknown_key_fn on_unknown) {
    while (ignored && ignored->key && strcmp(ignored->key, key) != 0) {
        ignored++;
    }
    if (!ignored || !ignored->key) {
        on_unknown(f, key);
    } else if (ignored->neutral) {
        json *neutral = json_tokener_parse(ignored->neutral);
        if (!neutral) {
            refuse_key(f, key);
        } else if (!json_object_equal(value, neutral) && real_of(value) != real_of(neutral)) {
            field_refuse(f, key, "is not supported, unless it is %s", ignored->neutral);
        }
        json_object_put(neutral);
    }
}

static bool check_unread(fields *f, const ignored_key *ignored, unknown_key_fn on_unknown) {
    if (f->object) {
        json_object_iter member;
        json_object_object_foreachC(f->object, member) {
            if (member.val && !is_taken(f, member.key) && !f->error->status) {
                check_unread_key(f, member.key, member.val, ignored, on_unknown);
            }
        }
    }
    return !f->error->status;
}

bool fields_finish(fields *f, const ignored_key *ignored) {
    return check_unread(f, ignored, refuse_key);
}

bool fields_ignore_rest(fields *f, const ignored_key *ignored) {
    return check_unread(f, ignored, log_key);
}
