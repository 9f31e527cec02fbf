#include "app/text.h"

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

bool slice_equals(slice a, slice b) {
    return a.length == b.length && slice_begins(a, b);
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
