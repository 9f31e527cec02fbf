/* Prompt lookup: guesses that a text goes on as it did where its last tokens came before. Every
 * guess is scored against the token that follows, drafted or not, so learning costs no step. */
#ifndef FATA_ENGINE_SPECULATION_LOOKUP_H
#define FATA_ENGINE_SPECULATION_LOOKUP_H

#include "base/error.h"

/* Matches of this length and longer are alike. */
enum { LOOKUP_LONG_MATCH = 12 };

typedef struct {
    int32_t *table; /* By the hash of a few tokens: the position that last followed them, or 0. */
    uint64_t size;
    int source;  /* The position of the token that is guessed to come next. */
    int matched; /* The tokens before it that equal the text's last; 0 when there is no guess. */
    float chances[LOOKUP_LONG_MATCH + 1]; /* That a guess is right, by `matched`. */
} lookup;

/* Begins with `count` tokens, of at most `most`. */
fata_status lookup_open(lookup *l, const int32_t *tokens, int count, int most, fata_error *err);
void lookup_close(lookup *l);

/* Takes in the last of `count` tokens, in constant time. */
void lookup_push(lookup *l, const int32_t *tokens, int count);

/* The chance that a guess is right if the `before` guesses before it are. */
float lookup_chance(const lookup *l, int before);

#endif
