/* Reads JSON as text, for what json-c loses: it turns an integer beyond 64 bits into the nearest
 * that fits. Any text is safe here, though only JSON gives results that mean something. */
#ifndef FATA_APP_RAW_JSON_H
#define FATA_APP_RAW_JSON_H

#include "app/buffer.h"

enum { MAX_JSON_DEPTH = 64 };

/* Returns whether there is an integer beyond 64 bits, and writes the path of the first. */
bool raw_json_find_big_int(strview text, buffer *path);
/* Writes the text with 0 for each such integer. */
void raw_json_zero_big_ints(strview text, buffer *out);
/* The text of the value under a key of an object; empty if there is none. */
strview raw_json_member(strview object, const char *key);
/* Writes a value that json-c has accepted, as it is, but on one line and as strict JSON. */
void raw_json_copy(strview value, buffer *out);

#endif
