/* What the tokenizer's components pass to each other: borrowed spans of text, and buffers whose
 * size depends on the input, so that running out of memory is an error and not an abort. Text is
 * validated once, so every span holds whole UTF-8 characters. */
#ifndef FATA_TOKENIZER_SPAN_H
#define FATA_TOKENIZER_SPAN_H

#include "base/json.h"

/* Not NUL-terminated. May hold NULs. */
typedef struct {
    const char *at;
    size_t length;
} span;

/* For "%.*s" in a message. */
#define SPAN_SHOWN(s) (int)((s).length < 200 ? (s).length : 200), (s).at

static inline span span_slice(span s, size_t start, size_t end) {
    return (span){s.at + start, end - start};
}

span span_of(const char *text);
/* `at` is NULL when the value is not a string. */
span span_from_json(const json *value);
bool span_is(span s, const char *text);
bool span_starts_with(span s, span prefix);
bool span_is_one_char(span s);

/* Fails with the offset of the first byte that is not UTF-8. */
fata_status span_check_utf8(span s, fata_error *err);
/* Reads the character at `*offset` and moves past it. */
int32_t span_next_char(span s, size_t *offset);
/* Reads the character that ends at `*offset` and moves before it. */
int32_t span_previous_char(span s, size_t *offset);

/* A zeroed struct is empty. The owner frees `bytes`. */
typedef struct {
    void *bytes;
    size_t length, capacity;
} soft_buffer;

/* Makes room for `extra_bytes` past the length. */
fata_status soft_buffer_reserve(soft_buffer *b, size_t extra_bytes, fata_error *err);
fata_status soft_buffer_append(soft_buffer *b, span added, fata_error *err);

static inline span soft_buffer_span(const soft_buffer *b) {
    return (span){b->bytes ? b->bytes : "", b->length};
}

/* Appends to a buffer of int32_t. */
static inline fata_status soft_buffer_push_id(soft_buffer *b, int32_t id, fata_error *err) {
    return soft_buffer_append(b, (span){(const char *)&id, sizeof id}, err);
}

#endif
