/* Finds stop strings in a text that arrives in deltas. Matching goes byte by byte, so where the
 * deltas are cut changes nothing: the match that ends first wins, and of those the longest.
 *
 * A special token decodes to no text, yet a stop string such as "<|im_start|>user" should match it.
 * So each string that spells a special token gets a second form, in which a mark stands for the
 * token, and the same mark is put into the text when that token is generated. A mark consists of
 * bytes that UTF-8 never has, and is taken out before the caller sees the text. */
#ifndef FATA_ENGINE_SCHEDULER_STOPS_H
#define FATA_ENGINE_SCHEDULER_STOPS_H

#include "base/strbuf.h"
#include "tokenizer/tokenizer.h"

typedef struct stop_string stop_string;

/* A zeroed set is empty. */
typedef struct {
    stop_string *strings;
    size_t count;
    size_t longest_bytes; /* Set by stops_start. */
    bool matched;
    size_t matched_index; /* Of the string that matched, in the order in which they were added. */
} stop_set;

/* Copies the strings. A request's own string is cut from the reply. A `kept` one, as the generation
 * config's, stays in the reply, and is looked for even where stops_apply says no. */
fata_status stops_add(stop_set *s, const char *const *strings, size_t count, bool kept,
                      fata_error *err);
/* Builds the matchers. A kept string may begin in the prompt, as in transformers. */
fata_status stops_start(stop_set *s, const tokenizer *t, const int32_t *prompt, int prompt_count,
                        fata_error *err);
void stops_close(stop_set *s);

/* Appends the token's mark to the text, if any stop string contains that mark. */
void stops_mark(const stop_set *s, int32_t token, strbuf *text);
/* Takes the marks out of the first `length` bytes, and returns how many are left. */
size_t stops_unmark(char *text, size_t length);

/* `text` holds what was held back and, from `seen` on, a new delta. Unless `apply` is set, only
 * kept strings are looked for in the delta. Returns how many bytes to pass to the caller: after a
 * match those that belong to the reply, and otherwise those that cannot become part of one. */
size_t stops_scan(stop_set *s, const char *text, size_t seen, size_t length, bool apply);

#endif
