#include "gguf/keys.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

gguf_keys gguf_keys_of(const gguf_header *h, arena *a) {
    gguf_keys k = {h, a, .architecture = ""};
    k.architecture = gguf_text(&k, "general.architecture", "");
    return k;
}

void gguf_fail(gguf_keys *k, fata_status status, const char *format, ...) {
    if (k->status == FATA_OK) {
        va_list args;
        va_start(args, format);
        vsnprintf(k->error.message, sizeof k->error.message, format, args);
        va_end(args);
        k->status = status;
    }
}

fata_status gguf_keys_check(const gguf_keys *k, fata_error *err) {
    return k->status == FATA_OK ? FATA_OK : FAIL(err, k->status, "%s", k->error.message);
}

const char *gguf_key(const gguf_keys *k, const char *key) {
    return key[0] == '.' ? arena_printf(k->arena, "%.200s%s", k->architecture, key) : key;
}

bool gguf_has(const gguf_keys *k, const char *key) {
    return gguf_find_value(k->header, gguf_key(k, key)) != NULL;
}

static const gguf_value *find(gguf_keys *k, const char *key, bool is_array, bool is_text) {
    static const char *const kinds[2][2] = {{"a number", "a string"},
                                            {"an array of numbers", "an array of strings"}};
    const gguf_value *v = gguf_find_value(k->header, gguf_key(k, key));
    if (v && (v->is_array != is_array || (v->type == GGUF_STRING) != is_text)) {
        gguf_fail(k, FATA_INVALID, "%s is %s, expected %s", v->key,
                  kinds[v->is_array][v->type == GGUF_STRING], kinds[is_array][is_text]);
        return NULL;
    }
    return v;
}

int64_t gguf_count_of_layer(gguf_keys *k, const char *key, int64_t layer) {
    const gguf_value *v = gguf_find_value(k->header, gguf_key(k, key));
    if (!v || (v->is_array && (uint64_t)layer >= v->count)) {
        gguf_fail(k, FATA_INVALID, "%s is %s", gguf_key(k, key), v ? "too short" : "missing");
        return 1;
    }
    double value =
        find(k, key, v->is_array, false) ? gguf_number_at(v, v->is_array ? (size_t)layer : 0) : 1;
    if (!(value >= 0 && value <= UINT32_MAX && value == floor(value))) {
        gguf_fail(k, FATA_INVALID, "%s is %g, expected a whole number of 32 bits", v->key, value);
        return 1;
    }
    return (int64_t)value;
}

int64_t gguf_count(gguf_keys *k, const char *key, int64_t otherwise) {
    const gguf_value *v = gguf_find_value(k->header, gguf_key(k, key));
    if (!v && otherwise != GGUF_REQUIRED) {
        return otherwise;
    }
    int64_t value = gguf_count_of_layer(k, key, 0);
    for (size_t i = 1; v && i < v->count && k->status == FATA_OK; i++) {
        if (gguf_number_at(v, i) != (double)value) {
            gguf_fail(k, FATA_UNSUPPORTED, "%s differs by layer, which Fata does not support",
                      v->key);
        }
    }
    return value;
}

/* The decimal that a float32 was made from, such as 1e-6. With it a model has its original's graph,
 * and so shares its cached kernels and tunings. */
static double shortest_decimal(double value) {
    for (int digits = 1; digits < FLT_DECIMAL_DIG; digits++) {
        char text[32];
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (strtof(text, NULL) == value) {
            return strtod(text, NULL);
        }
    }
    return value;
}

double gguf_real(gguf_keys *k, const char *key, double otherwise) {
    const gguf_value *v = find(k, key, false, false);
    if (v && !isfinite(gguf_number_at(v, 0))) {
        gguf_fail(k, FATA_INVALID, "%s is not a finite number", v->key);
        return otherwise;
    }
    double value = v ? gguf_number_at(v, 0) : otherwise;
    return v && v->type == GGUF_F32 ? shortest_decimal(value) : value;
}

bool gguf_flag(gguf_keys *k, const char *key, bool otherwise) {
    return gguf_real(k, key, otherwise) != 0;
}

const char *gguf_text(gguf_keys *k, const char *key, const char *otherwise) {
    const gguf_value *v = find(k, key, false, true);
    if (!v) {
        return otherwise;
    }
    const char *at = v->at;
    size_t length;
    const char *text = gguf_next_string(&at, &length);
    if (!gguf_is_text(text, length)) {
        gguf_fail(k, FATA_INVALID, "%s is not UTF-8 text", v->key);
        return otherwise;
    }
    return arena_strndup(k->arena, text, length);
}

const gguf_value *gguf_numbers(gguf_keys *k, const char *key) {
    return find(k, key, true, false);
}

const gguf_value *gguf_strings(gguf_keys *k, const char *key) {
    return find(k, key, true, true);
}
