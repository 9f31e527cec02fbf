/* Prompt lookup (n-gram speculation): finds an earlier place where the text's last tokens occur,
 * and guesses that what followed there comes again. Every guess is scored against the real next
 * token, whether or not it became a draft, so learning the odds costs no step. */
#ifndef FATA_ENGINE_SPECULATION_LOOKUP_H
#define FATA_ENGINE_SPECULATION_LOOKUP_H

#include "base/error.h"

/* Longer matches count as this long. */
enum { LOOKUP_LONG_MATCH = 12 };

typedef struct {
    int32_t *table; /* Maps an n-gram's hash to the position after its last occurrence, or 0. */
    uint64_t size;
    int source;  /* The position of the token that is guessed to come next. */
    int matched; /* The length of the match that ends there; 0 when there is no guess. */
    float chances[LOOKUP_LONG_MATCH + 1]; /* That a guess is right, by `matched`. */
} lookup;

/* Indexes the first `count` tokens of a text that may grow to `most`. */
fata_status lookup_open(lookup *l, const int32_t *tokens, int count, int most, fata_error *err);
void lookup_close(lookup *l);

/* Indexes the last of `count` tokens, in constant time. */
void lookup_push(lookup *l, const int32_t *tokens, int count);

/* The chance that a guess is right if the `before` guesses before it are. */
float lookup_chance(const lookup *l, int before);

#endif
