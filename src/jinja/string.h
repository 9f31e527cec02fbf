/* Python's string algorithms over UTF-8. Offsets are in bytes. Every value here is a string. */
#ifndef FATA_JINJA_STRING_H
#define FATA_JINJA_STRING_H

#include "jinja/value.h"

/* Like jinja_next_char, but reads the character that ends at `*at` and moves before it. */
int32_t jinja_previous_char(jinja_value s, size_t *at);
void jinja_put_char(jinja_run *run, jinja_buffer *to, int32_t c);
/* Where character `index` starts; the length if there are too few. */
size_t jinja_char_offset(jinja_run *run, jinja_value s, size_t index);
bool jinja_is_space(int32_t c);
bool jinja_is_printable(int32_t c);

typedef enum { JINJA_LEFT = 1, JINJA_RIGHT = 2, JINJA_BOTH = 3 } jinja_side;

/* Strips white space unless `chars` is a string. */
jinja_value jinja_strip(jinja_run *run, jinja_value s, jinja_value chars, jinja_side side);
/* The first `part` at or after `from`, or SIZE_MAX. */
size_t jinja_search(jinja_run *run, jinja_value s, jinja_value part, size_t from);
/* The last `part` that ends at or before `to`, or SIZE_MAX. */
size_t jinja_search_back(jinja_run *run, jinja_value s, jinja_value part, size_t to);
/* A negative `limit` means none. */
jinja_value jinja_replace(jinja_run *run, jinja_value s, jinja_value old, jinja_value replacement,
                          int64_t limit);
jinja_value jinja_split_lines(jinja_run *run, jinja_value s, bool keep_ends);
/* HTML-escapes a string unless it is marked safe, and marks it. */
jinja_value jinja_escape(jinja_run *run, jinja_value s);

typedef enum { JINJA_LOWER, JINJA_UPPER, JINJA_CAPITALIZE, JINJA_TITLE } jinja_case;

jinja_value jinja_change_case(jinja_run *run, jinja_value s, jinja_case mode);
/* Python's islower and isupper. */
bool jinja_has_case(jinja_run *run, jinja_value s, jinja_case mode);

/* Python's int() and float(). Undefined when the string is no such number. */
jinja_value jinja_read_int(jinja_run *run, jinja_value s, int base);
jinja_value jinja_read_real(jinja_run *run, jinja_value s);

#endif
