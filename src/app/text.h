/* String views, UTF-8 decoding, and printing that keeps untrusted text from controlling a
 * terminal. */
#ifndef FATA_APP_TEXT_H
#define FATA_APP_TEXT_H

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

/* Borrowed bytes, which need not end with a NUL. */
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
/* Returns the offset of the first occurrence of `text`, or `s.length` if there is none. */
size_t strview_find(strview s, const char *text);
/* These drop white space. */
strview strview_trim_start(strview s);
strview strview_trim_end(strview s);

enum { UTF8_ACCEPT, UTF8_INVALID = -1 };

/* Advances a UTF-8 validator by one byte. The state is UTF8_ACCEPT at the start and after each
 * complete character, positive inside a character, and UTF8_INVALID after a wrong byte. */
int utf8_next_state(int state, unsigned char byte);
/* Returns the length in bytes of the first character of a text that is not empty. If that character
 * is invalid or cut off, it clears `*is_whole` and returns how many bytes one U+FFFD would
 * replace. */
size_t utf8_first_length(const char *text, size_t length, bool *is_whole);
bool utf8_is_valid(strview s);
/* Counts characters. */
size_t utf8_count(strview s);

/* Writes control characters other than tabs and line ends as \uXXXX, and bytes that are not UTF-8
 * as \xXX. The first is also JSON's escape, so escaping a JSON text does not change its value. */
void put_escaped(FILE *out, const char *text, size_t length);
/* Prints to stdout: through put_escaped if that is a terminal, and otherwise byte for byte. */
void print_safely(const char *text, size_t length);

/* Writes a time in UTC in the form of RFC 3339, such as 2025-01-31T12:00:00Z. */
void put_date(FILE *out, int64_t unix_seconds);

#endif
