/* Finds stop strings in a text that comes in pieces. It goes byte by byte, so the pieces change
 * nothing: the match that ends first wins, and of those the longest.
 *
 * A special token has no text. If a string spells it, the token is put in the text as a mark, of
 * bytes that UTF-8 never has, and the string is also looked for with that mark in it. */
#ifndef FATA_ENGINE_SCHEDULER_STOPS_H
#define FATA_ENGINE_SCHEDULER_STOPS_H

#include "base/strbuf.h"
#include "tokenizer/tokenizer.h"

typedef struct stop_string stop_string;

/* A zeroed one is empty. */
typedef struct {
    stop_string *strings;
    size_t count;
    size_t longest_bytes; /* Once it has started. */
    bool matched;
} stop_set;

/* Copies the strings. `kept` ones stay in the text, and apply to all of it. */
fata_status stops_add(stop_set *s, const char *const *strings, size_t count, bool kept,
                      fata_error *err);
/* Builds the matchers. A kept string may begin in the prompt, as in transformers. */
fata_status stops_start(stop_set *s, const tokenizer *t, const int32_t *prompt, int prompt_count,
                        fata_error *err);
void stops_close(stop_set *s);

/* Appends the token's mark, if a string has it. */
void stops_mark(const stop_set *s, int32_t token, strbuf *text);
/* Takes the marks out of the first `length` bytes, and returns how many are left. */
size_t stops_unmark(char *text, size_t length);

/* `text` has what was held back, and from `seen` on a new piece. Unless they `apply` to that piece,
 * only kept strings are looked for. Returns how many bytes belong to the reply if there is a match,
 * or else how many lie before what may still become one. */
size_t stops_scan(stop_set *s, const char *text, size_t seen, size_t length, bool apply);

#endif
