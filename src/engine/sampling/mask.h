/* The tokens that a request allows next. The sampler sees the others as banned by a bias. */
#ifndef FATA_ENGINE_SAMPLING_MASK_H
#define FATA_ENGINE_SAMPLING_MASK_H

#include "backend/sampling.h"
#include "base/error.h"

/* A zeroed one allows everything. */
typedef struct {
    uint32_t *allowed, *before; /* A bit a token. */
    uint32_t *ends;             /* Those of `allowed` that end the reply. */
    int vocabulary, words;
    bool changed; /* Since mask_apply. */
} token_mask;

void mask_open(token_mask *mask, int vocabulary);
void mask_close(token_mask *mask);

/* Starts the next mask, and returns its bits, which are clear. */
uint32_t *mask_begin(token_mask *mask);
/* Ignores an id that is outside the vocabulary. */
void mask_set_end(token_mask *mask, int32_t token, bool allowed);
/* Returns whether it allows a token that is not an end. */
bool mask_finish(token_mask *mask);

void mask_apply(token_mask *mask, sampler_entry *entries);

#endif
