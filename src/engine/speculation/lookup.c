#include "engine/speculation/lookup.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/util.h"

/* The lengths of the n-grams in the table. */
static const int NGRAM_LENGTHS[] = {1, 2, 4};
/* Each chance is a moving average, in which the latest guess has this weight. */
static const float LEARNING_RATE = 0.1F;
enum {
    ENTRIES_AN_NGRAM = 4,
    /* Before any guess is scored, a match of n tokens has the chance n^2 / (n^2 + this). */
    EVEN_ODDS_SQUARE = 12,
};

static int32_t *entry_of(const lookup *l, const int32_t *tokens, int end, int length) {
    return &l->table[hash_bytes(tokens + end - length, (size_t)length * sizeof *tokens, 0) %
                     l->size];
}

/* Looks up the n-grams that end the first `count` tokens, keeps the longest match, and enters them
 * in the table. */
static void search(lookup *l, const int32_t *tokens, int count) {
    for (int i = 0; i < COUNT_OF(NGRAM_LENGTHS) && NGRAM_LENGTHS[i] <= count; i++) {
        int32_t *entry = entry_of(l, tokens, count, NGRAM_LENGTHS[i]);
        int source = *entry < count ? *entry : 0;
        int matched = 0;
        while (matched < MIN(source, LOOKUP_LONG_MATCH) &&
               tokens[source - 1 - matched] == tokens[count - 1 - matched]) {
            matched++;
        }
        if (matched > l->matched) {
            l->source = source;
            l->matched = matched;
        }
        *entry = count;
    }
}

fata_status lookup_open(lookup *l, const int32_t *tokens, int count, int most, fata_error *err) {
    *l = (lookup){.size = (uint64_t)most * COUNT_OF(NGRAM_LENGTHS) * ENTRIES_AN_NGRAM};
    l->table = calloc(l->size, sizeof *l->table);
    if (!l->table) {
        return FAIL(err, FATA_NO_MEMORY, "no memory to look up %d tokens", most);
    }
    for (int matched = 0; matched <= LOOKUP_LONG_MATCH; matched++) {
        l->chances[matched] =
            (float)(matched * matched) / (float)(matched * matched + EVEN_ODDS_SQUARE);
    }
    for (int end = 1; end <= count; end++) {
        l->matched = 0;
        search(l, tokens, end);
    }
    return FATA_OK;
}

void lookup_close(lookup *l) {
    free(l->table);
}

void lookup_push(lookup *l, const int32_t *tokens, int count) {
    if (l->matched) {
        bool right = tokens[l->source++] == tokens[count - 1];
        l->chances[l->matched] += LEARNING_RATE * ((float)right - l->chances[l->matched]);
        l->matched = right ? MIN(l->matched + 1, LOOKUP_LONG_MATCH) : 0;
    }
    search(l, tokens, count);
}

float lookup_chance(const lookup *l, int before) {
    return l->matched ? l->chances[MIN(l->matched + before, LOOKUP_LONG_MATCH)] : 0;
}
