#include "app/text.h"

#include <time.h>
#include <unistd.h>

bool strview_starts_with(strview s, strview start) {
    return s.length >= start.length && memcmp(s.at, start.at, start.length) == 0;
}

bool strview_equals(strview a, strview b) {
    return a.length == b.length && strview_starts_with(a, b);
}

bool strview_ends_with(strview s, strview end) {
    return s.length >= end.length &&
           strview_starts_with(strview_from(s, s.length - end.length), end);
}

size_t strview_find(strview s, const char *text) {
    const char *found = memmem(s.at, s.length, text, strlen(text));
    return found ? (size_t)(found - s.at) : s.length;
}

static bool is_blank(char c) {
    return c == ' ' || c == '\n' || c == '\t' || c == '\r';
}

strview strview_trim_start(strview s) {
    while (s.length > 0 && is_blank(*s.at)) {
        s = strview_from(s, 1);
    }
    return s;
}

strview strview_trim_end(strview s) {
    while (s.length > 0 && is_blank(s.at[s.length - 1])) {
        s.length--;
    }
    return s;
}

/* States 1 to 3 count the continuation bytes that are still missing. States 4 to 7 follow a first
 * byte that restricts the second, which rules out overlong forms, surrogates and values past
 * U+10FFFF. */
int utf8_next_state(int state, unsigned char byte) {
    static const struct {
        unsigned char first_byte, min, max;
        int next;
    } states[] = {
        {0},
        {0, 0x80, 0xBF, UTF8_ACCEPT},
        {0, 0x80, 0xBF, 1},
        {0, 0x80, 0xBF, 2},
        {0xE0, 0xA0, 0xBF, 1},
        {0xED, 0x80, 0x9F, 1},
        {0xF0, 0x90, 0xBF, 2},
        {0xF4, 0x80, 0x8F, 2},
    };
    if (state != UTF8_ACCEPT) {
        bool fits = byte >= states[state].min && byte <= states[state].max;
        return fits ? states[state].next : UTF8_INVALID;
    }
    if (byte < 0xC2 || byte > 0xF4) {
        return byte < 0x80 ? UTF8_ACCEPT : UTF8_INVALID;
    }
    for (int i = 0; i < (int)(sizeof states / sizeof *states); i++) {
        if (states[i].first_byte == byte) {
            return i;
        }
    }
    return 1 + (byte >= 0xE0) + (byte >= 0xF0);
}

size_t utf8_first_length(const char *text, size_t length, bool *is_whole) {
    int state = UTF8_ACCEPT;
    size_t taken = 0;
    do {
        state = utf8_next_state(state, (unsigned char)text[taken++]);
    } while (state > UTF8_ACCEPT && taken < length);
    *is_whole = state == UTF8_ACCEPT;
    return taken - (state == UTF8_INVALID && taken > 1);
}

bool utf8_is_valid(strview s) {
    bool is_whole = true;
    while (s.length > 0 && is_whole) {
        s = strview_from(s, utf8_first_length(s.at, s.length, &is_whole));
    }
    return is_whole;
}

size_t utf8_count(strview s) {
    size_t count = 0;
    for (size_t i = 0; i < s.length; i++) {
        count += ((unsigned char)s.at[i] & 0xC0) != 0x80;
    }
    return count;
}

static uint32_t code_point(const char *character, size_t length) {
    uint32_t code = (unsigned char)*character & (length == 1 ? 0x7FU : 0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        code = code << 6 | ((unsigned char)character[i] & 0x3FU);
    }
    return code;
}

/* Unicode's control characters, which begin a terminal's commands; its line and paragraph
 * separators; and its Bidi_Control characters, which reorder what is shown. */
static bool is_control(uint32_t code) {
    static const uint32_t ranges[][2] = {
        {0x00, 0x08},     {0x0B, 0x1F},     {0x7F, 0x9F},     {0x061C, 0x061C},
        {0x200E, 0x200F}, {0x2028, 0x202E}, {0x2066, 0x2069},
    };
    bool found = false;
    for (size_t i = 0; i < sizeof ranges / sizeof *ranges; i++) {
        found |= code >= ranges[i][0] && code <= ranges[i][1];
    }
    return found;
}

void put_escaped(FILE *out, const char *text, size_t length) {
    for (size_t at = 0, taken; at < length; at += taken) {
        bool is_whole;
        taken = utf8_first_length(text + at, length - at, &is_whole);
        bool ends_line = text[at] == '\r' && at + 1 < length && text[at + 1] == '\n';
        if (!is_whole) {
            fprintf(out, "\\x%02x", (unsigned char)text[at]);
            taken = 1;
        } else if (is_control(code_point(text + at, taken)) && !ends_line) {
            fprintf(out, "\\u%04x", code_point(text + at, taken));
        } else {
            fwrite(text + at, 1, taken, out);
        }
    }
}

void print_safely(const char *text, size_t length) {
    if (isatty(STDOUT_FILENO)) {
        put_escaped(stdout, text, length);
    } else {
        fwrite(text, 1, length, stdout);
    }
}

void put_date(FILE *out, int64_t unix_seconds) {
    struct tm parts;
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&(time_t){unix_seconds}, &parts));
    fputs(date, out);
}
