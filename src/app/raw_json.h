/* Scans JSON as text, to recover what json-c loses: it clamps a "big" integer, which is one beyond
 * 64 bits, to the nearest that fits. Any input is safe here, but only JSON gives meaningful
 * results. */
#ifndef FATA_APP_RAW_JSON_H
#define FATA_APP_RAW_JSON_H

#include "app/buffer.h"

enum { MAX_JSON_DEPTH = 64 };

/* Returns whether the text has a big integer, and appends the path of the first to `path`. */
bool raw_json_find_big_int(strview text, buffer *path);
/* Copies the text with 0 in place of each big integer. */
void raw_json_zero_big_ints(strview text, buffer *out);
/* Copies the text with each big integer as a string of its digits. */
void raw_json_quote_big_ints(strview text, buffer *out);
/* Returns the text of the value under a key of an object, or an empty view if the key is absent. */
strview raw_json_member(strview object, const char *key);
/* Copies a value that json-c has accepted, keeping its numbers exact, as strict JSON on one
 * line. */
void raw_json_copy(strview value, buffer *out);

#endif
