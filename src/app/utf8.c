#include "app/utf8.h"

#include "app/json.h"

bool utf8_is_valid(slice s) {
    bool is_whole = true;
    while (s.length > 0 && is_whole) {
        s = slice_from(s, utf8_first_length(s.at, s.length, &is_whole));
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
            size_t length = utf8_first_length(s.at, s.length, &is_whole);
            text_add(&mended, is_whole ? (slice){s.at, length} : slice_of("\xEF\xBF\xBD"));
            s = slice_from(s, length);
        }
        s = text_view(&mended);
    }
    json_put_string(out, s.at, s.length);
    buffer_close(&mended);
}
