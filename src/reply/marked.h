/* A reply's text, with a record of which bytes came from a marker's token, and the search for
 * delimiters in it.
 *
 * A marker is an added token that a delimiter's pattern names, such as </think>. The text holds its
 * letters even if the token is special. The same letters in other tokens are "spelled", and match
 * no delimiter: a model may well reason about "</think>". */
#ifndef FATA_REPLY_MARKED_H
#define FATA_REPLY_MARKED_H

#include "base/arena.h"
#include "tokenizer/span.h"
#include "tokenizer/tokenizer.h"

enum {
    BYTE_MARKER = 1,
    BYTE_SPECIAL = 2, /* Its token has no text, so it shows only as part of a call. */
    BYTE_HIDDEN = 4,  /* It never shows. */
};

/* A zeroed one is empty. */
typedef struct {
    strbuf bytes; /* Valid UTF-8. */
    strbuf flags; /* One for each byte. If there are none, spelled markers count too. */
    bool has_ended;
    void *scratch; /* For searches. */
} marked_text;

void marked_append(marked_text *t, span bytes, int flags);
void marked_free(marked_text *t);
span marked_slice(const marked_text *t, size_t start, size_t end);
/* Whether any byte of the range came from a marker's token. */
bool marked_has_marker(const marked_text *t, size_t start, size_t end);
/* The offset of the first byte from `at` on that is not white space, or the text's length. */
size_t marked_skip_spaces(const marked_text *t, size_t at);

static inline bool is_space(char c) {
    return c == ' ' || (c >= '\t' && c <= '\r');
}

span without_spaces(span s);

typedef struct {
    span text;
    int32_t token;
} marker;

typedef LIST(marker) marker_list;

/* A regex in Python's syntax, in which `.` takes line ends too. Immutable. A zeroed one matches
 * nothing. */
typedef struct {
    void *regex;
    marker_list markers;
    int name_group, value_group; /* 0 if there is none. */
} delimiter;

/* `name_group` and "value" are the groups that a match reports. */
fata_status delimiter_compile(arena *a, const tokenizer *tokens, const char *pattern,
                              const char *name_group, delimiter *out, fata_error *err);
void delimiter_free(delimiter *d);
/* Returns the pattern that matches just this text. */
const char *pattern_of_literal(arena *a, const char *text);

typedef enum {
    MATCH_NONE,
    MATCH_PENDING, /* The text ends inside what may become a match, or a longer one. */
    MATCH_WHOLE
} match_kind;

typedef struct {
    match_kind kind;
    size_t start, end; /* Without a match, both are the text's length. */
    span name, value;  /* Valid until the text grows. */
} match;

enum {
    FIND_HERE = 1,      /* Only at `from`. */
    FIND_SPELLED = 2,   /* Spelled markers count. */
    FIND_NOT_EMPTY = 4, /* An empty match does not count. */
};

/* Finds the first match from `from` on. More text never changes a whole one. */
match delimiter_find(const delimiter *d, marked_text *t, size_t from, int options);
/* The result of a search that finds nothing. */
match match_none(const marked_text *t);
/* Whether `a` goes before `b`: it starts sooner, or at the same byte is pending or longer. */
bool match_precedes(match a, match b);

#endif
