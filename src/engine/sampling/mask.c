#include "engine/sampling/mask.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/util.h"

enum { WORD_BITS = 32 };

void mask_open(token_mask *mask, int vocabulary) {
    size_t words = (size_t)ceil_div(vocabulary, WORD_BITS);
    *mask = (token_mask){.allowed = xcalloc(words, sizeof(uint32_t)),
                         .before = xcalloc(words, sizeof(uint32_t)),
                         .ends = xcalloc(words, sizeof(uint32_t)),
                         .vocabulary = vocabulary,
                         .words = (int)words};
}

void mask_close(token_mask *mask) {
    free(mask->allowed);
    free(mask->before);
    free(mask->ends);
}

uint32_t *mask_begin(token_mask *mask) {
    uint32_t *next = mask->before;
    mask->before = mask->allowed;
    mask->allowed = next;
    return memset(next, 0, (size_t)mask->words * sizeof *next);
}

void mask_set_end(token_mask *mask, int32_t token, bool allowed) {
    if (token >= 0 && token < mask->vocabulary) {
        uint32_t bit = 1U << token % WORD_BITS;
        uint32_t *word = &mask->allowed[token / WORD_BITS];
        *word = allowed ? *word | bit : *word & ~bit;
        mask->ends[token / WORD_BITS] |= bit;
    }
}

bool mask_finish(token_mask *mask) {
    mask->allowed[mask->words - 1] &= ~0U >> (mask->words * WORD_BITS - mask->vocabulary);
    uint32_t goes_on = 0;
    for (int i = 0; i < mask->words; i++) {
        goes_on |= mask->allowed[i] & ~mask->ends[i];
        mask->changed |= mask->allowed[i] != mask->before[i];
    }
    return goes_on != 0;
}

void mask_apply(token_mask *mask, sampler_entry *entries) {
    for (int token = 0; token < mask->vocabulary; token++) {
        if (!(mask->allowed[token / WORD_BITS] >> token % WORD_BITS & 1)) {
            entries[token].bias = -INFINITY;
        }
    }
    mask->changed = false;
}
