#include "base/json.h"

#include <json-c/json.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"

enum { DEPTH_LIMIT = 64 };

static fata_status fail_at(const char *text, size_t offset, const char *cause, fata_error *err) {
    size_t line = 1;
    size_t column = 1;
    for (size_t i = 0; i < offset; i++) {
        line += text[i] == '\n';
        column = text[i] == '\n' ? 1 : column + 1;
    }
    return FAIL(err, FATA_INVALID, "invalid JSON at line %zu, column %zu: %s", line, column, cause);
}

fata_status json_parse(const char *text, size_t length, json **root, fata_error *err) {
    *root = NULL;
    if (length > JSON_LIMIT_BYTES) {
        return FAIL(err, FATA_INVALID, "JSON of %zu bytes; the limit is %d", length,
                    JSON_LIMIT_BYTES);
    }
    json_tokener *parser = json_tokener_new_ex(DEPTH_LIMIT);
    if (!parser) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for a JSON parser");
    }
    json_tokener_set_flags(parser, JSON_TOKENER_STRICT | JSON_TOKENER_VALIDATE_UTF8);
    json *value = json_tokener_parse_ex(parser, text, (int)length);
    enum json_tokener_error cause = json_tokener_get_error(parser);
    size_t end = json_tokener_get_parse_end(parser);
    json_tokener_free(parser);
    if (cause != json_tokener_success) {
        const char *why = cause == json_tokener_continue ? "the text ends too early"
                                                         : json_tokener_error_desc(cause);
        return fail_at(text, end < length ? end : length, why, err);
    }
    if (json_kind_of(value) < JSON_ARRAY || end < length) {
        json_free(value);
        return fail_at(text, end < length ? end : 0, "expected one object or array", err);
    }
    *root = value;
    return FATA_OK;
}

/* Above 2^53, a double no longer identifies a single integer. */
static bool is_whole_real(const json *value) {
    double number = json_kind_of(value) == JSON_REAL ? json_object_get_double(value) : NAN;
    return fabs(number) <= 0x1p53 && number == floor(number);
}

static void make_integers(json *value) {
    for (size_t i = 0; i < json_count(value); i++) {
        json *item = json_object_array_get_idx(value, i);
        make_integers(item);
        if (is_whole_real(item)) {
            json_object_array_put_idx(value, i, json_object_new_int64(json_int(item, 0)));
        }
    }
    for (json_member m = {0}; json_next(value, &m);) {
        make_integers((json *)m.value);
        if (is_whole_real(m.value)) {
            json_object_object_add(value, m.key, json_object_new_int64(json_int(m.value, 0)));
        }
    }
}

fata_status json_read_file(const char *path, json **root, fata_error *err) {
    char *text = NULL;
    size_t length = 0;
    *root = NULL;
    TRY(file_read_text(path, JSON_LIMIT_BYTES, &text, &length, err));
    fata_status status = json_parse(text, length, root, err);
    free(text);
    if (status == FATA_OK && json_kind_of(*root) != JSON_OBJECT) {
        json_free(*root);
        *root = NULL;
        status = FAIL(err, FATA_INVALID, "found a JSON array, expected an object");
    }
    if (status != FATA_OK) {
        error_prefix(err, "%s", path);
    }
    make_integers(*root);
    return status;
}

fata_status json_read_optional(const char *path, json **root, fata_error *err) {
    *root = NULL;
    return path_is_taken(path) ? json_read_file(path, root, err) : FATA_OK;
}

void json_free(json *root) {
    json_object_put(root);
}

json *json_keep(const json *value) {
    return json_object_get((json *)value);
}

static size_t count_keys(const json *value) {
    size_t count = 0;
    for (size_t i = 0; i < json_count(value); i++) {
        count += count_keys(json_at(value, i));
    }
    for (json_member m = {0}; json_next(value, &m);) {
        count += 1 + count_keys(m.value);
    }
    return count;
}

bool json_keeps_keys(const char *text, size_t length, const json *root) {
    static const char nul[] = "\\u0000";
    size_t keys = 0;
    bool in_string = false;
    bool has_nul = false; /* Whether the latest string holds a NUL. */
    for (size_t i = 0; i < length; i++) {
        if (text[i] == '"') {
            has_nul &= in_string;
            in_string = !in_string;
        } else if (text[i] == '\\') {
            has_nul |= length - i >= strlen(nul) && memcmp(text + i, nul, strlen(nul)) == 0;
            i++;
        } else if (text[i] == ':' && !in_string) {
            if (has_nul) {
                return false;
            }
            keys++;
        }
    }
    return keys == count_keys(root);
}

json_kind json_kind_of(const json *value) {
    static const json_kind kinds[] = {
        [json_type_null] = JSON_NULL,     [json_type_boolean] = JSON_BOOL,
        [json_type_int] = JSON_INT,       [json_type_double] = JSON_REAL,
        [json_type_string] = JSON_STRING, [json_type_array] = JSON_ARRAY,
        [json_type_object] = JSON_OBJECT,
    };
    return kinds[json_object_get_type(value)];
}

const json *json_get(const json *object, const char *key) {
    json *value = NULL;
    json_object_object_get_ex(object, key, &value);
    return value;
}

bool json_has(const json *object, const char *key) {
    return json_object_object_get_ex(object, key, NULL);
}

size_t json_count(const json *array) {
    return json_kind_of(array) == JSON_ARRAY ? json_object_array_length(array) : 0;
}

const json *json_at(const json *array, size_t index) {
    return index < json_count(array) ? json_object_array_get_idx(array, index) : NULL;
}

const char *json_string(const json *value, size_t *length) {
    bool is_string = json_kind_of(value) == JSON_STRING;
    if (length) {
        *length = is_string ? (size_t)json_object_get_string_len(value) : 0;
    }
    return is_string ? json_object_get_string((json *)value) : NULL;
}

bool json_flag(const json *value, bool otherwise) {
    return json_kind_of(value) == JSON_BOOL ? json_object_get_boolean(value) != 0 : otherwise;
}

bool json_is_whole(const json *value) {
    return json_kind_of(value) == JSON_INT || is_whole_real(value);
}

int64_t json_int(const json *value, int64_t otherwise) {
    return json_is_whole(value) ? json_object_get_int64(value) : otherwise;
}

double json_real(const json *value, double otherwise) {
    json_kind kind = json_kind_of(value);
    return kind == JSON_INT || kind == JSON_REAL ? json_object_get_double(value) : otherwise;
}

const json *json_pointer(const json *root, const char *pointer) {
    json *value = NULL;
    return json_pointer_get((json *)root, pointer, &value) == 0 ? value : NULL;
}

const char *json_print(const json *value) {
    return json_object_to_json_string_ext((json *)value, JSON_C_TO_STRING_NOSLASHESCAPE);
}

void json_set_flag(json *object, const char *key, bool value) {
    json_object_object_add(object, key, json_object_new_boolean(value));
}

void json_set_string(json *object, const char *key, const char *bytes, size_t length) {
    json_object_object_add(object, key, json_object_new_string_len(bytes, (int)length));
}

bool json_next(const json *object, json_member *member) {
    if (json_kind_of(object) != JSON_OBJECT) {
        return false;
    }
    const struct lh_entry *last = member->entry;
    const struct lh_entry *entry = last ? last->next : json_object_get_object(object)->head;
    if (entry) {
        *member = (json_member){entry->k, entry->v, entry};
    }
    return entry != NULL;
}

void json_write_string(strbuf *out, const char *bytes, size_t length) {
    static const char special[] = "\"\\\b\f\n\r\t";
    static const char letters[] = "\"\\bfnrt";
    strbuf_puts(out, "\"");
    for (size_t i = 0; i < length; i++) {
        const char *found = memchr(special, bytes[i], sizeof special - 1);
        if (found) {
            strbuf_printf(out, "\\%c", letters[found - special]);
        } else if ((unsigned char)bytes[i] < 0x20) {
            strbuf_printf(out, "\\u%04x", (unsigned)bytes[i]);
        } else {
            strbuf_append(out, bytes + i, 1);
        }
    }
    strbuf_puts(out, "\"");
}
