/* The token mask of constrained decoding: the tokens that a request allows next. The sampler knows
 * no masks, so the other tokens get a bias of -inf. */
#ifndef FATA_ENGINE_SAMPLING_MASK_H
#define FATA_ENGINE_SAMPLING_MASK_H

#include "backend/sampling.h"
#include "base/error.h"

/* A zeroed mask allows every token. */
typedef struct {
    uint32_t *allowed, *before; /* This mask and the last, with a bit for each token. */
    uint32_t *ends;             /* The end-of-sequence tokens. */
    int vocabulary, words;
    bool changed; /* Since the last mask_apply, so the sampler needs new biases. */
} token_mask;

void mask_open(token_mask *mask, int vocabulary);
void mask_close(token_mask *mask);

/* Starts the next mask, and returns its bits, which are clear. */
uint32_t *mask_begin(token_mask *mask);
/* Allows or bans an end-of-sequence token. Ignores an id that is outside the vocabulary. */
void mask_set_end(token_mask *mask, int32_t token, bool allowed);
/* Completes the mask. Returns whether it allows any token besides the ends. */
bool mask_finish(token_mask *mask);

void mask_apply(token_mask *mask, sampler_entry *entries);

#endif
