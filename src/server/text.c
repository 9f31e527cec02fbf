#include "server/text.h"

#include <event2/util.h>
#include <time.h>

#include "app/json.h"

void *must(void *memory) {
    if (!memory) {
        say("out of memory");
        abort();
    }
    return memory;
}

void *grow(void *items, int count, int *capacity, size_t size) {
    if (count < *capacity) {
        return items;
    }
    *capacity = 2 * count + 8;
    return must(realloc(items, (size_t)*capacity * size));
}

bool slice_begins(slice s, slice start) {
    return s.length >= start.length && memcmp(s.at, start.at, start.length) == 0;
}

bool slice_ends(slice s, slice end) {
    return s.length >= end.length && slice_begins(slice_from(s, s.length - end.length), end);
}

size_t slice_find(slice s, const char *text) {
    const char *found = memmem(s.at, s.length, text, strlen(text));
    return found ? (size_t)(found - s.at) : s.length;
}

static bool is_blank(char c) {
    return c == ' ' || c == '\n' || c == '\t' || c == '\r';
}

slice slice_trim_start(slice s) {
    while (s.length > 0 && is_blank(*s.at)) {
        s = slice_from(s, 1);
    }
    return s;
}

slice slice_trim_end(slice s) {
    while (s.length > 0 && is_blank(s.at[s.length - 1])) {
        s.length--;
    }
    return s;
}

FILE *text_stream(buffer *b) {
    if (!b->stream && !buffer_open(b)) {
        abort();
    }
    return b->stream;
}

void text_add(buffer *b, slice s) {
    if (s.length > 0) {
        fwrite(s.at, 1, s.length, text_stream(b));
    }
}

slice text_view(buffer *b) {
    if (b->stream && !buffer_sync(b)) {
        abort();
    }
    return (slice){b->stream ? b->bytes : "", b->length};
}

void text_drop(buffer *b, size_t first_bytes) {
    if (first_bytes > 0) {
        slice rest = slice_from(text_view(b), first_bytes);
        memmove(b->bytes, rest.at, rest.length);
        fseek(b->stream, (long)rest.length, SEEK_SET);
    }
}

void text_clear(buffer *b) {
    text_drop(b, text_view(b).length);
}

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

void random_id(char id[ID_BYTES]) {
    unsigned char bytes[ID_BYTES / 2];
    evutil_secure_rng_get_bytes(bytes, sizeof bytes);
    for (size_t i = 0; i < sizeof bytes; i++) {
        snprintf(id + 2 * i, 3, "%02x", bytes[i]);
    }
}

double now_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

void put_date(FILE *out, int64_t unix_seconds) {
    struct tm parts;
    char date[32];
    strftime(date, sizeof date, "%Y-%m-%dT%H:%M:%SZ", gmtime_r(&(time_t){unix_seconds}, &parts));
    fputs(date, out);
}
