/* Scans JSON as text, to recover what json-c loses: it clamps a "big" integer, which is one beyond
 * 64 bits, to the nearest that fits. Any input is safe here, but only JSON gives meaningful
 * results. */
#ifndef FATA_APP_RAW_JSON_H
#define FATA_APP_RAW_JSON_H

#include "app/buffer.h"

enum { MAX_JSON_DEPTH = 64 };

/* Returns whether the text has a big integer, and appends the path of the first to `path`. */
bool raw_json_find_big_int(strview text, buffer *path);
/* Copies the text with each big integer between `before` and `after`. */
void raw_json_wrap_big_ints(strview text, const char *before, const char *after, buffer *out);
/* Returns the text of the value under a key of an object, or an empty view if the key is absent. */
strview raw_json_member(strview object, const char *key);
/* Writes a sequel to the unfinished object `start`. It gives each key again, with the value null,
 * and adds the key `mark`. The object stays unfinished. */
void raw_json_void_members(strview start, const char *mark, buffer *out);

#endif
