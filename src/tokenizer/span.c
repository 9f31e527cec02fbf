#include "tokenizer/span.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"

span span_of(const char *text) {
    return (span){text, strlen(text)};
}

span span_from_json(const json *value) {
    span s = {0};
    s.at = json_string(value, &s.length);
    return s;
}

bool span_is(span s, const char *text) {
    return s.at && s.length == strlen(text) && memcmp(s.at, text, s.length) == 0;
}

bool span_starts_with(span s, span prefix) {
    return s.length >= prefix.length && memcmp(s.at, prefix.at, prefix.length) == 0;
}

bool span_is_one_char(span s) {
    return s.length > 0 && utf8_decode(s.at, s.length, &(int32_t){0}) == s.length;
}

fata_status span_check_utf8(span s, fata_error *err) {
    for (size_t i = 0; i < s.length;) {
        unsigned char lead = (unsigned char)s.at[i];
        size_t bytes = lead < 0x80 ? 1 : utf8_decode(s.at + i, s.length - i, &(int32_t){0});
        if (bytes == 0) {
            return FAIL(err, FATA_INVALID, "invalid UTF-8 at byte offset %zu (0x%02X)", i, lead);
        }
        i += bytes;
    }
    return FATA_OK;
}

int32_t span_next_char(span s, size_t *offset) {
    int32_t lead = (unsigned char)s.at[(*offset)++];
    if (lead < 0x80) {
        return lead;
    }
    int more = 1 + (lead >= 0xE0) + (lead >= 0xF0);
    int32_t c = lead & (0x3F >> more);
    while (more-- > 0) {
        c = c << 6 | (s.at[(*offset)++] & 0x3F);
    }
    return c;
}

int32_t span_previous_char(span s, size_t *offset) {
    do {
        --*offset;
    } while ((s.at[*offset] & 0xC0) == 0x80);
    size_t start = *offset;
    return span_next_char(s, &start);
}

fata_status soft_buffer_reserve(soft_buffer *b, size_t extra_bytes, fata_error *err) {
    if (b->bytes && extra_bytes <= b->capacity - b->length) {
        return FATA_OK;
    }
    size_t capacity = MAX(b->length + extra_bytes, 2 * b->capacity + 64);
    void *larger = realloc(b->bytes, capacity);
    if (!larger) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for a tokenizer buffer of %zu bytes", capacity);
    }
    b->bytes = larger;
    b->capacity = capacity;
    return FATA_OK;
}

fata_status soft_buffer_append(soft_buffer *b, span added, fata_error *err) {
    TRY(soft_buffer_reserve(b, added.length, err));
    memcpy((char *)b->bytes + b->length, added.at, added.length);
    b->length += added.length;
    return FATA_OK;
}
