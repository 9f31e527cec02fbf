#include "engine/scheduler/stops.h"

#include <stdlib.h>
#include <string.h>

#include "base/util.h"

/* A mark is 0xFF, and then the id's decimal digits, as bytes from MARK_ZERO on. */
enum { MARK_BYTES = 11, MARK_ZERO = 0xF5 };
/* Longer strings are not searched for special tokens. Every substring is looked up, which takes
 * quadratic time. */
enum { MOST_SEARCHED_BYTES = 128 };

/* Knuth, Morris and Pratt's matcher. */
struct stop_string {
    char *text;
    size_t length;
    size_t *borders; /* By prefix length: the longest shorter prefix that also ends it. */
    size_t progress; /* The longest prefix that ends the text so far. */
    size_t index;    /* A form with marks has that of the string which it stands for. */
    bool kept, has_marks;
};

static size_t follow(const stop_string *s, size_t progress, char byte) {
    while (progress == s->length || (progress > 0 && s->text[progress] != byte)) {
        progress = s->borders[progress];
    }
    return progress + (s->text[progress] == byte);
}

static fata_status grow(stop_set *s, size_t more, fata_error *err) {
    stop_string *strings = reallocarray(s->strings, s->count + more, sizeof *strings);
    if (!strings) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %zu stop strings", s->count + more);
    }
    s->strings = strings;
    return FATA_OK;
}

static fata_status copy_string(const char *text, size_t index, stop_string *s, fata_error *err) {
    if (!text || !text[0]) {
        return FAIL(err, FATA_INVALID, "stop string %zu is empty", index);
    }
    if (((unsigned char)text[0] & 0xC0) == 0x80) {
        return FAIL(err, FATA_INVALID, "stop string %zu begins inside a UTF-8 character", index);
    }
    s->length = strlen(text);
    s->text = strdup(text);
    return s->text ? FATA_OK : FAIL(err, FATA_NO_MEMORY, "no memory for stop string %zu", index);
}

fata_status stops_add(stop_set *s, const char *const *strings, size_t count, bool kept,
                      fata_error *err) {
    if (count == 0) {
        return FATA_OK;
    }
    if (!strings) {
        return FAIL(err, FATA_INVALID, "stop_count is %zu, but stops is NULL", count);
    }
    TRY(grow(s, count, err));
    for (size_t i = 0; i < count; i++, s->count++) {
        s->strings[s->count] = (stop_string){.kept = kept, .index = s->count};
        TRY(copy_string(strings[i], i, &s->strings[s->count], err));
    }
    return FATA_OK;
}

static void write_mark(int32_t token, char mark[MARK_BYTES + 1]) {
    mark[0] = (char)0xFF;
    for (int at = 1; at < MARK_BYTES; at++, token /= 10) {
        mark[at] = (char)(MARK_ZERO + token % 10);
    }
    mark[MARK_BYTES] = 0;
}

static bool has_text(const tokenizer *t, int32_t token) {
    size_t length;
    tokenizer_bytes(t, token, &length);
    return length > 0;
}

/* The length of the longest special token that begins the text, or 0. */
static size_t find_special(const tokenizer *t, const char *text, size_t length, int32_t *token) {
    for (; length > 0; length--) {
        *token = tokenizer_added_id(t, text, length);
        if (*token >= 0 && !has_text(t, *token)) {
            break;
        }
    }
    return length;
}

static stop_string with_marks(const stop_string *s, const tokenizer *t) {
    stop_string marked = {.kept = s->kept, .index = s->index};
    strbuf text = {0};
    for (size_t at = 0; at < s->length && s->length <= MOST_SEARCHED_BYTES;) {
        int32_t token;
        size_t length = find_special(t, s->text + at, s->length - at, &token);
        if (length) {
            char mark[MARK_BYTES + 1];
            write_mark(token, mark);
            strbuf_puts(&text, mark);
            marked.has_marks = true;
            at += length;
        } else {
            strbuf_append(&text, s->text + at++, 1);
        }
    }
    marked.length = text.length;
    marked.text = marked.has_marks ? strbuf_take(&text) : NULL;
    strbuf_free(&text);
    return marked;
}

static fata_status find_borders(stop_string *s, fata_error *err) {
    s->borders = calloc(s->length + 1, sizeof *s->borders);
    if (!s->borders) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for a stop string of %zu bytes", s->length);
    }
    for (size_t i = 1; i < s->length; i++) {
        s->borders[i + 1] = follow(s, s->borders[i], s->text[i]);
    }
    return FATA_OK;
}

/* Feeds the end of the prompt to the matcher. Each token gives at least one byte, so only the last
 * `s->length` tokens can be part of a match. */
static void follow_prompt(stop_string *s, const tokenizer *t, const int32_t *prompt, size_t count) {
    for (size_t i = count - MIN(count, s->length); i < count; i++) {
        char mark[MARK_BYTES + 1];
        size_t length;
        const char *bytes = tokenizer_bytes(t, prompt[i], &length);
        if (length == 0) {
            write_mark(prompt[i], mark);
            bytes = mark;
            length = MARK_BYTES;
        }
        for (size_t at = 0; at < length; at++) {
            s->progress = follow(s, s->progress, bytes[at]);
        }
    }
}

fata_status stops_start(stop_set *s, const tokenizer *t, const int32_t *prompt, int prompt_count,
                        fata_error *err) {
    size_t given = s->count;
    TRY(given ? grow(s, given, err) : FATA_OK);
    for (size_t i = 0; i < given; i++) {
        s->strings[s->count] = with_marks(&s->strings[i], t);
        s->count += s->strings[s->count].has_marks;
    }
    for (size_t i = 0; i < s->count; i++) {
        stop_string *string = &s->strings[i];
        TRY(find_borders(string, err));
        follow_prompt(string, t, prompt, string->kept ? (size_t)prompt_count : 0);
        s->longest_bytes = MAX(s->longest_bytes, string->length);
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

void stops_mark(const stop_set *s, int32_t token, strbuf *text) {
    char mark[MARK_BYTES + 1];
    write_mark(token, mark);
    for (size_t i = 0; i < s->count; i++) {
        if (s->strings[i].has_marks && strstr(s->strings[i].text, mark)) {
            strbuf_puts(text, mark);
            return;
        }
    }
}

size_t stops_unmark(char *text, size_t length) {
    size_t left = 0;
    for (size_t at = 0; at < length; at++) {
        text[left] = text[at];
        left += (unsigned char)text[at] < MARK_ZERO;
    }
    return left;
}

size_t stops_scan(stop_set *s, const char *text, size_t seen, size_t length, bool apply) {
    for (size_t i = 0; i < s->count && !apply; i++) {
        s->strings[i].progress = s->strings[i].kept ? s->strings[i].progress : 0;
    }
    size_t held = apply ? seen : 0;
    for (size_t at = seen; at < length; at++) {
        size_t cut = 0;
        held = 0;
        for (size_t i = 0; i < s->count; i++) {
            stop_string *string = &s->strings[i];
            if (!apply && !string->kept) {
                continue;
            }
            string->progress = follow(string, string->progress, text[at]);
            bool whole = string->progress == string->length;
            if (whole && (!s->matched || (!string->kept && string->length > cut))) {
                s->matched_index = string->index;
            }
            s->matched |= whole;
            if (!string->kept) {
                held = MAX(held, string->progress);
                cut = MAX(cut, whole ? string->length : 0);
            }
        }
        if (s->matched) {
            return at + 1 - cut;
        }
    }
    return length - held;
}
