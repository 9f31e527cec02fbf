#include "reply/types.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#include "base/util.h"

/* Bounds the walk over a schema, whose references may form circles. */
enum { MAX_VISITS = 200 };

static int type_named(const json *name) {
    static const struct {
        const char *name;
        int type;
    } names[] = {{"string", TYPE_STRING},   {"integer", TYPE_NUMBER}, {"number", TYPE_NUMBER},
                 {"boolean", TYPE_BOOLEAN}, {"null", TYPE_NULL},      {"array", TYPE_ARRAY},
                 {"object", TYPE_OBJECT}};
    for (int i = 0; i < COUNT_OF(names); i++) {
        if (span_is(span_from_json(name), names[i].name)) {
            return names[i].type;
        }
    }
    return 0;
}

static int type_of_value(const json *value) {
    static const int types[] = {
        [JSON_NULL] = TYPE_NULL,    [JSON_BOOL] = TYPE_BOOLEAN,  [JSON_INT] = TYPE_NUMBER,
        [JSON_REAL] = TYPE_NUMBER,  [JSON_STRING] = TYPE_STRING, [JSON_ARRAY] = TYPE_ARRAY,
        [JSON_OBJECT] = TYPE_OBJECT};
    return types[json_kind_of(value)];
}

/* The target of the schema's "$ref", as in "#/$defs/Place", or NULL. */
static const json *referenced(const json *root, const json *schema) {
    const char *path = json_string(json_get(schema, "$ref"), NULL);
    if (!path || *path++ != '#') {
        return NULL;
    }
    arena a = {0};
    while (*path == '/') {
        size_t length = strcspn(++path, "/");
        root = json_get(root, arena_strndup(&a, path, length));
        path += length;
    }
    arena_free(&a);
    return root;
}

static int types_of(const json *root, const json *schema, int *visits) {
    static const char *const lists[] = {"anyOf", "oneOf", "allOf"};
    static const char *const quoting[] = {"pattern", "format", "minLength", "maxLength",
                                          "oneOf",   "allOf",  "not",       "if"};
    if (!schema || ++*visits > MAX_VISITS) {
        return 0;
    }
    const json *named = json_get(schema, "type");
    int types = type_named(named) | types_of(root, referenced(root, schema), visits);
    for (size_t i = 0; i < json_count(named); i++) {
        types |= type_named(json_at(named, i));
    }
    for (int i = 0; i < COUNT_OF(lists); i++) {
        const json *list = json_get(schema, lists[i]);
        for (size_t j = 0; j < json_count(list); j++) {
            types |= types_of(root, json_at(list, j), visits);
        }
    }
    for (int i = 0; i < COUNT_OF(quoting); i++) {
        types |= json_has(schema, quoting[i]) ? MASK_QUOTES : 0;
    }
    const json *values = json_get(schema, "enum");
    for (size_t i = 0; i < json_count(values) && !named; i++) {
        types |= type_of_value(json_at(values, i));
    }
    if (!named) {
        types |= json_has(schema, "const") ? type_of_value(json_get(schema, "const")) : 0;
        types |= json_has(schema, "properties") ? TYPE_OBJECT : 0;
        types |= json_has(schema, "items") ? TYPE_ARRAY : 0;
    }
    return types | (types && json_flag(json_get(schema, "nullable"), false) ? TYPE_NULL : 0);
}

int types_of_parameter(const json *parameters, const char *key) {
    const json *target = referenced(parameters, parameters);
    const json *object = target ? target : parameters;
    const json *schema = json_get(json_get(object, "properties"), key);
    int visits = 0;
    return types_of(parameters, schema ? schema : json_get(object, "additionalProperties"),
                    &visits);
}

static const struct {
    const char *word, *json;
    int type;
} words[] = {
    {"true", "true", TYPE_BOOLEAN}, {"false", "false", TYPE_BOOLEAN}, {"null", "null", TYPE_NULL},
    {"None", "null", TYPE_NULL},    {"1", "true", TYPE_BOOLEAN},      {"0", "false", TYPE_BOOLEAN},
};

/* The case of "True" says nothing, but "none" and "NULL" are likelier to be meant as strings. */
static bool begins_word(int index, span start) {
    return start.length <= strlen(words[index].word) &&
           (words[index].type == TYPE_BOOLEAN ? strncasecmp : strncmp)(start.at, words[index].word,
                                                                       start.length) == 0;
}

static int type_of_first_byte(char c) {
    if (c == '-' || c == '+' || isdigit((unsigned char)c)) {
        return TYPE_NUMBER;
    }
    return c == '{' ? TYPE_OBJECT : c == '[' || c == '(' ? TYPE_ARRAY : 0;
}

bool types_may_fit(int types, span start) {
    start = without_spaces(start);
    if (start.length == 0) {
        return (types & TYPES_BUT_STRING) != 0;
    }
    int possible = type_of_first_byte(*start.at);
    for (int i = 0; i < COUNT_OF(words); i++) {
        possible |= begins_word(i, start) ? words[i].type : 0;
    }
    return (types & possible) != 0;
}

bool types_convert(int types, span text, const raw_quotes *quotes, strbuf *out) {
    text = without_spaces(text);
    int type = text.length > 0 ? types & type_of_first_byte(*text.at) : 0;
    if (type) {
        /* JSON has no "+5" and no "07". */
        while (type == TYPE_NUMBER && !(types & TYPE_STRING) && text.length > 1 &&
               (*text.at == '+' || *text.at == '0') && isdigit((unsigned char)text.at[1])) {
            text = span_slice(text, 1, text.length);
        }
        return literal_convert(text, quotes, out);
    }
    for (int i = 0; i < COUNT_OF(words); i++) {
        if (types & words[i].type && text.length == strlen(words[i].word) && begins_word(i, text)) {
            strbuf_puts(out, words[i].json);
            return true;
        }
    }
    return false;
}
