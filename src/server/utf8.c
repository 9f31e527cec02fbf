#include "server/utf8.h"

#include "app/json.h"

/* States 1 to 3 count the bytes that are missing. The others narrow the second byte, which rules
 * out overlong forms, surrogates and values past U+10FFFF. */
int utf8_step(int state, unsigned char byte) {
    static const struct {
        unsigned char lead, least, most;
        int next;
    } states[] = {
        {0},
        {0, 0x80, 0xBF, UTF8_BETWEEN},
        {0, 0x80, 0xBF, 1},
        {0, 0x80, 0xBF, 2},
        {0xE0, 0xA0, 0xBF, 1},
        {0xED, 0x80, 0x9F, 1},
        {0xF0, 0x90, 0xBF, 2},
        {0xF4, 0x80, 0x8F, 2},
    };
    if (state != UTF8_BETWEEN) {
        bool fits = byte >= states[state].least && byte <= states[state].most;
        return fits ? states[state].next : UTF8_INVALID;
    }
    if (byte < 0xC2 || byte > 0xF4) {
        return byte < 0x80 ? UTF8_BETWEEN : UTF8_INVALID;
    }
    for (int i = 0; i < (int)(sizeof states / sizeof *states); i++) {
        if (states[i].lead == byte) {
            return i;
        }
    }
    return 1 + (byte >= 0xE0) + (byte >= 0xF0);
}

/* The length of the first character, or of the longest run that could have begun one. */
static size_t first_character(slice s, bool *is_whole) {
    int state = UTF8_BETWEEN;
    size_t length = 0;
    do {
        state = utf8_step(state, (unsigned char)s.at[length++]);
    } while (state > UTF8_BETWEEN && length < s.length);
    *is_whole = state == UTF8_BETWEEN;
    return length - (state == UTF8_INVALID && length > 1);
}

bool utf8_is_valid(slice s) {
    bool is_whole = true;
    while (s.length > 0 && is_whole) {
        s = slice_from(s, first_character(s, &is_whole));
    }
    return is_whole;
}

size_t utf8_count(slice s) {
    size_t count = 0;
    for (size_t i = 0; i < s.length; i++) {
        count += ((unsigned char)s.at[i] & 0xC0) != 0x80;
    }
    return count;
}

void put_text(FILE *out, slice s) {
    buffer mended = {0};
    if (!utf8_is_valid(s)) {
        while (s.length > 0) {
            bool is_whole;
            size_t length = first_character(s, &is_whole);
            text_add(&mended, is_whole ? (slice){s.at, length} : slice_of("\xEF\xBF\xBD"));
            s = slice_from(s, length);
        }
        s = text_view(&mended);
    }
    json_put_string(out, s.at, s.length);
    buffer_close(&mended);
}
