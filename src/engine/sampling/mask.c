#include "engine/sampling/mask.h"

#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/util.h"

enum { WORD_BITS = 32 };

void mask_open(token_mask *mask, int vocabulary) {
    size_t words = (size_t)ceil_div(vocabulary, WORD_BITS);
    *mask = (token_mask){.allowed = xcalloc(words, sizeof(uint32_t)),
                         .ends = xcalloc(words, sizeof(uint32_t)),
                         .vocabulary = vocabulary,
                         .words = (int)words};
}

void mask_close(token_mask *mask) {
    free(mask->allowed);
    free(mask->ends);
}

uint32_t *mask_begin(token_mask *mask) {
    return memset(mask->allowed, 0, (size_t)mask->words * sizeof *mask->allowed);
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
    }
    return goes_on != 0;
}
