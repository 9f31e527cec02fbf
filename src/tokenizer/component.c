#include "tokenizer/component.h"

#include <string.h>

#include "base/util.h"

enum { GROWTH_LIMIT = 4096 };

typedef struct {
    const json *at[COMPONENT_OP_LIMIT];
    int count;
} op_list;

static fata_status flatten(const component_format *format, const json *value, op_list *ops,
                           fata_error *err) {
    const char *type = json_string(json_get(value, "type"), NULL);
    if (!type) {
        return FAIL(err, FATA_INVALID, "%s: expected an object with a \"type\"", format->name);
    }
    if (strcmp(type, "Sequence") != 0) {
        if (ops->count == COMPONENT_OP_LIMIT) {
            return FAIL(err, FATA_UNSUPPORTED, "%s: more than %d operations", format->name,
                        COMPONENT_OP_LIMIT);
        }
        ops->at[ops->count++] = value;
        return FATA_OK;
    }
    const json *inner = json_get(value, format->sequence_key);
    if (json_kind_of(inner) != JSON_ARRAY) {
        return FAIL(err, FATA_INVALID, "%s Sequence: \"%s\" must be an array", format->name,
                    format->sequence_key);
    }
    for (size_t i = 0; i < json_count(inner); i++) {
        TRY(flatten(format, json_at(inner, i), ops, err));
    }
    return FATA_OK;
}

static fata_status read_op(const component_format *format, const json *op, void *component,
                           arena *a, fata_error *err) {
    const char *type = json_string(json_get(op, "type"), NULL);
    for (int i = 0; i < format->reader_count; i++) {
        if (strcmp(type, format->readers[i].type) == 0) {
            fata_status status = format->readers[i].read(component, a, op, err);
            if (status != FATA_OK) {
                error_prefix(err, "%s %s", format->name, type);
            }
            return status;
        }
    }
    const char *known = "Sequence";
    for (int i = 0; i < format->reader_count; i++) {
        known = arena_printf(a, "%s, %s", known, format->readers[i].type);
    }
    return FAIL(err, FATA_UNSUPPORTED, "%s \"%s\" is not supported (supported: %s)", format->name,
                type, known);
}

/* Estimates the largest factor by which the operation can lengthen a text. */
static double growth_of(const json *op) {
    if (strcmp(json_string(json_get(op, "type"), NULL), "ByteLevel") == 0) {
        return 2;
    }
    static const char *const keys[] = {"content", "replacement", "prepend"};
    size_t put = 0;
    for (int i = 0; i < COUNT_OF(keys); i++) {
        put += span_from_json(json_get(op, keys[i])).length;
    }
    size_t taken = span_from_json(json_get(json_get(op, "pattern"), "String")).length;
    /* A regex may match between any two characters. */
    return taken ? MAX((double)put / (double)taken, 1) : (double)put + 1;
}

fata_status component_read(const component_format *format, const json *value, void *component,
                           arena *a, fata_error *err) {
    op_list ops = {0};
    if (value) {
        TRY(flatten(format, value, &ops, err));
    }
    double growth = 1;
    for (int i = 0; i < ops.count; i++) {
        TRY(read_op(format, ops.at[i], component, a, err));
        growth *= growth_of(ops.at[i]);
    }
    if (growth > GROWTH_LIMIT) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "%s: its operations can make a text over %d times as long", format->name,
                    GROWTH_LIMIT);
    }
    return FATA_OK;
}

fata_status component_string(arena *a, const json *op, const char *key, span *out,
                             fata_error *err) {
    span text = span_from_json(json_get(op, key));
    if (!text.at) {
        return FAIL(err, FATA_INVALID, "\"%s\" must be a string", key);
    }
    *out = (span){arena_strndup(a, text.at, text.length), text.length};
    return FATA_OK;
}

fata_status component_char(arena *a, const json *op, const char *key, span *out, fata_error *err) {
    TRY(component_string(a, op, key, out, err));
    if (!span_is_one_char(*out)) {
        return FAIL(err, FATA_INVALID, "\"%s\" is \"%.*s\", expected one character", key,
                    SPAN_SHOWN(*out));
    }
    return FATA_OK;
}

fata_status component_metaspace(arena *a, const json *op, span *replacement, prepend_scheme *scheme,
                                fata_error *err) {
    TRY(component_char(a, op, "replacement", replacement, err));
    span name = span_from_json(json_get(op, "prepend_scheme"));
    if (!json_flag(json_get(op, "add_prefix_space"), true) || span_is(name, "never")) {
        *scheme = PREPEND_NEVER;
    } else if (!name.at || span_is(name, "always")) {
        *scheme = PREPEND_ALWAYS;
    } else if (span_is(name, "first")) {
        *scheme = PREPEND_FIRST;
    } else {
        return FAIL(err, FATA_INVALID, "prepend_scheme is \"%s\", expected always, first or never",
                    name.at);
    }
    return FATA_OK;
}
