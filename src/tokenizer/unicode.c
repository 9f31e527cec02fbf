#include "tokenizer/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/util.h"

enum { DECOMPOSITION_LIMIT = 4, CHAR_BITS = 21, INDEX_BITS = 35 };

bool unicode_is_space(int32_t c) {
    utf8proc_category_t category = utf8proc_category(c);
    return (c >= '\t' && c <= '\r') || c == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool unicode_is_word(int32_t c) {
    utf8proc_category_t category = utf8proc_category(c);
    bool is_joiner = c == 0x200C || c == 0x200D;
    bool is_enclosed_letter = (c >= 0x24B6 && c <= 0x24E9) || (c >= 0x1F130 && c <= 0x1F149) ||
                              (c >= 0x1F150 && c <= 0x1F169) || (c >= 0x1F170 && c <= 0x1F189);
    /* The range is the letters, the marks, Nd and Nl. */
    return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) ||
           category == UTF8PROC_CATEGORY_PC || is_joiner || is_enclosed_letter;
}

static uint64_t combining_class(int32_t c) {
    return (uint64_t)utf8proc_get_property(c)->combining_class;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a;
    uint64_t right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

/* A stable sort by combining class. utf8proc's own is quadratic in a run of marks. */
static fata_status sort_marks(int32_t *marks, size_t count, fata_error *err) {
    soft_buffer buffer = {0};
    TRY(soft_buffer_reserve(&buffer, count * sizeof(uint64_t), err));
    uint64_t *keys = buffer.bytes;
    for (size_t i = 0; i < count; i++) {
        keys[i] = (combining_class(marks[i]) << INDEX_BITS | i) << CHAR_BITS | (uint64_t)marks[i];
    }
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 0; i < count; i++) {
        marks[i] = (int32_t)(keys[i] & ((1U << CHAR_BITS) - 1));
    }
    free(keys);
    return FATA_OK;
}

/* Orders, composes and appends the decomposed characters, and empties their buffer. */
static fata_status flush_chars(soft_buffer *pending, soft_buffer *out, fata_error *err) {
    int32_t *chars = pending->bytes;
    size_t count = pending->length / sizeof *chars;
    for (size_t start = 0, end = 0; start < count; start = ++end) {
        while (end < count && combining_class(chars[end]) != 0) {
            end++;
        }
        if (end - start > 1) {
            TRY(sort_marks(chars + start, end - start, err));
        }
    }
    if (count > 1) {
        count = (size_t)utf8proc_normalize_utf32(chars, (utf8proc_ssize_t)count,
                                                 UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    }
    TRY(soft_buffer_reserve(out, 4 * count, err));
    for (size_t i = 0; i < count; i++) {
        out->length += (size_t)utf8proc_encode_char(chars[i], (uint8_t *)out->bytes + out->length);
    }
    pending->length = 0;
    return FATA_OK;
}

/* Whether nothing before `c` can combine with it, or with what follows it. U+11A7 is named because
 * some versions of utf8proc swallow it after a Hangul syllable. */
static bool starts_afresh(int32_t c) {
    return c < 0x300 || c == 0x11A7;
}

fata_status unicode_append_nfc(span text, soft_buffer *out, fata_error *err) {
    fata_status status = FATA_OK;
    soft_buffer pending = {0};
    for (size_t i = 0; i < text.length;) {
        int32_t c = span_next_char(text, &i);
        if (starts_afresh(c)) {
            TRY_OR_DONE(flush_chars(&pending, out, err));
        }
        int32_t parts[DECOMPOSITION_LIMIT];
        size_t count =
            (size_t)utf8proc_decompose_char(c, parts, COUNT_OF(parts), UTF8PROC_DECOMPOSE, NULL);
        span bytes = {(const char *)parts, MIN(count * sizeof *parts, sizeof parts)};
        TRY_OR_DONE(soft_buffer_append(&pending, bytes, err));
    }
    status = flush_chars(&pending, out, err);
done:
    free(pending.bytes);
    return status;
}
