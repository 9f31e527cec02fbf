/* Memory and text for the server. What it allocates is bounded by its limits, so running out of
 * memory aborts. */
#ifndef FATA_APP_TEXT_H
#define FATA_APP_TEXT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

typedef struct {
    const char *at;
    size_t length;
} strview;

static inline strview strview_of(const char *text) {
    return (strview){text, strlen(text)};
}

static inline strview strview_from(strview s, size_t first) {
    return (strview){s.at + first, s.length - first};
}

bool strview_equals(strview a, strview b);
bool strview_starts_with(strview s, strview start);
bool strview_ends_with(strview s, strview end);
/* Where `text` first occurs, or the slice's length. */
size_t strview_find(strview s, const char *text);
/* These drop white space. */
strview strview_trim_start(strview s);
strview strview_trim_end(strview s);

enum { UTF8_ACCEPT, UTF8_INVALID = -1 };

/* The state of a decoder after one more byte. It begins as UTF8_ACCEPT. */
int utf8_next_state(int state, unsigned char byte);
/* The length of the first character, or of the longest run that could have begun one. The text
 * must not be empty. */
size_t utf8_first_length(const char *text, size_t length, bool *is_whole);
bool utf8_is_valid(strview s);
/* Counts characters. */
size_t utf8_count(strview s);

/* Writes control characters as \uXXXX, but for tabs and line ends, and what is not UTF-8 as \xXX.
 * So JSON keeps its value. */
void put_escaped(FILE *out, const char *text, size_t length);
/* To stdout: escaped on a terminal, and else byte for byte. */
void print_safely(const char *text, size_t length);

/* The date and time in UTC, as RFC 3339 has them. */
void put_date(FILE *out, int64_t unix_seconds);

#endif
