/* Reads JSON as text, for what json-c loses: it turns an integer beyond 64 bits into the nearest
 * that fits. Any text is safe here, though only JSON gives results that mean something. */
#ifndef FATA_APP_LEXEMES_H
#define FATA_APP_LEXEMES_H

#include "app/text.h"

/* Returns whether there is an integer beyond 64 bits, and writes the path of the first. */
bool lexemes_find_wide(slice text, buffer *path);
/* Writes the text with 0 for each such integer. */
void lexemes_zero_wide(slice text, buffer *out);
/* The text of the value under a key of an object; empty if there is none. */
slice lexemes_member(slice object, const char *key);
/* Writes a value that json-c has accepted, as it is, but on one line and as strict JSON. */
void lexemes_copy(slice value, buffer *out);

#endif
