/* The token mask of constrained decoding: the tokens that a request allows next. */
#ifndef FATA_ENGINE_SAMPLING_MASK_H
#define FATA_ENGINE_SAMPLING_MASK_H

#include "base/error.h"

typedef struct {
    uint32_t *allowed; /* A bit for each token. */
    uint32_t *ends;    /* The end-of-sequence tokens. */
    int vocabulary, words;
} token_mask;

void mask_open(token_mask *mask, int vocabulary);
void mask_close(token_mask *mask);

/* Starts the next mask, and returns its bits, which are clear. */
uint32_t *mask_begin(token_mask *mask);
/* Allows or bans an end-of-sequence token. Ignores an id that is outside the vocabulary. */
void mask_set_end(token_mask *mask, int32_t token, bool allowed);
/* Completes the mask. Returns whether it allows any token besides the ends. */
bool mask_finish(token_mask *mask);

#endif
