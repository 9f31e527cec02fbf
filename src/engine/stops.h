/* Finds stop strings in a text that comes in pieces. It goes byte by byte, so the pieces change
 * nothing: the match that ends first wins, and of those the longest. */
#ifndef FATA_ENGINE_STOPS_H
#define FATA_ENGINE_STOPS_H

#include "base/error.h"

typedef struct stop_string stop_string;

typedef struct {
    stop_string *strings;
    size_t count;
    size_t longest_bytes;
    bool matched;
} stop_set;

/* Copies the strings. Close `out` after a failure too. */
fata_status stops_open(const char *const *strings, size_t count, const fata_tokenizer *tokenizer,
                       stop_set *out, fata_error *err);
void stops_close(stop_set *s);

/* `text` has what was held back, and from `seen` on a new piece. Returns how many of its bytes lie
 * before a match, or else before what may still become one. */
size_t stops_scan(stop_set *s, const char *text, size_t seen, size_t length);
/* Forgets the text so far. */
void stops_reset(stop_set *s);
/* Whether a string spells this special token. */
bool stops_has_token(const stop_set *s, int32_t token);

#endif
