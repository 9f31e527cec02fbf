#include "engine/stops.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* Knuth, Morris and Pratt's matcher. */
struct stop_string {
    char *text;
    size_t length;
    size_t *borders; /* By prefix length: the longest shorter prefix that also ends it. */
    size_t progress; /* The longest prefix that ends the text so far. */
    int32_t token;   /* The special token that it spells, or -1. */
};

static size_t follow(const stop_string *s, size_t progress, char byte) {
    while (progress > 0 && s->text[progress] != byte) {
        progress = s->borders[progress];
    }
    return progress + (s->text[progress] == byte);
}

static fata_status read_string(const char *text, size_t index, stop_string *s, fata_error *err) {
    if (!text || !text[0]) {
        return FAIL(err, FATA_INVALID, "stop string %zu is empty", index);
    }
    if (((unsigned char)text[0] & 0xC0) == 0x80) {
        return FAIL(err, FATA_INVALID, "stop string %zu begins inside a UTF-8 character", index);
    }
    s->length = strlen(text);
    s->text = strdup(text);
    s->borders = calloc(s->length + 1, sizeof *s->borders);
    if (!s->text || !s->borders) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for a stop string of %zu bytes", s->length);
    }
    for (size_t i = 1; i < s->length; i++) {
        s->borders[i + 1] = follow(s, s->borders[i], text[i]);
    }
    return FATA_OK;
}

fata_status stops_open(const char *const *strings, size_t count, const fata_tokenizer *tokenizer,
                       stop_set *out, fata_error *err) {
    *out = (stop_set){0};
    if (count == 0) {
        return FATA_OK;
    }
    if (!strings) {
        return FAIL(err, FATA_INVALID, "stop_count is %zu, but stops is NULL", count);
    }
    out->strings = calloc(count, sizeof *out->strings);
    if (!out->strings) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %zu stop strings", count);
    }
    out->count = count;
    for (size_t i = 0; i < count; i++) {
        TRY(read_string(strings[i], i, &out->strings[i], err));
        int32_t token = fata_added_token(tokenizer, strings[i], out->strings[i].length);
        size_t text_bytes;
        fata_token_bytes(tokenizer, token, &text_bytes);
        out->strings[i].token = text_bytes ? -1 : token;
        out->longest_bytes = MAX(out->longest_bytes, out->strings[i].length);
    }
    return FATA_OK;
}

void stops_close(stop_set *s) {
    for (size_t i = 0; i < s->count; i++) {
        free(s->strings[i].text);
        free(s->strings[i].borders);
    }
    free(s->strings);
}

size_t stops_scan(stop_set *s, const char *text, size_t seen, size_t length) {
    size_t held = seen;
    for (size_t at = seen; at < length; at++) {
        size_t whole = 0;
        held = 0;
        for (size_t i = 0; i < s->count; i++) {
            stop_string *string = &s->strings[i];
            string->progress = follow(string, string->progress, text[at]);
            held = MAX(held, string->progress);
            whole = MAX(whole, string->progress == string->length ? string->length : 0);
        }
        if (whole) {
            s->matched = true;
            return at + 1 - whole;
        }
    }
    return length - held;
}

void stops_reset(stop_set *s) {
    for (size_t i = 0; i < s->count; i++) {
        s->strings[i].progress = 0;
    }
}

bool stops_has_token(const stop_set *s, int32_t token) {
    for (size_t i = 0; i < s->count; i++) {
        if (s->strings[i].token == token) {
            return true;
        }
    }
    return false;
}
