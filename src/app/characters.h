/* Reads UTF-8 a character at a time, and keeps text from steering a terminal. */
#ifndef FATA_APP_CHARACTERS_H
#define FATA_APP_CHARACTERS_H

#include <stdbool.h>
#include <stdio.h>

enum { UTF8_BETWEEN, UTF8_INVALID = -1 };

/* The state of a decoder after one more byte. It begins as UTF8_BETWEEN. */
int utf8_step(int state, unsigned char byte);
/* The length of the first character, or of the longest run that could have begun one. The text
 * must not be empty. */
size_t utf8_first_length(const char *text, size_t length, bool *is_whole);

/* Writes control characters as \uXXXX, but for tabs and line ends, and what is not UTF-8 as \xXX.
 * So JSON keeps its value. */
void put_escaped(FILE *out, const char *text, size_t length);
/* To stdout: escaped on a terminal, and else byte for byte. */
void print_safely(const char *text, size_t length);

#endif
