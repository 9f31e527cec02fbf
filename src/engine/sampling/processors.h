/* The logits processors of a model's generation config, as biases for the sampler. They follow
 * transformers' processors of the same keys. */
#ifndef FATA_ENGINE_SAMPLING_PROCESSORS_H
#define FATA_ENGINE_SAMPLING_PROCESSORS_H

#include "backend/sampling.h"
#include "model/generation.h"

/* What the processors need to know of a sequence. */
typedef struct {
    const int32_t *tokens; /* [count]: the prompt, and the reply so far. */
    int prompt_count, count;
    int max_length; /* The count at which the sequence must end. */
    int32_t end_id; /* The tokenizer's, or NO_TOKEN. */
    const int32_t *stop_tokens;
    size_t stop_token_count;
    int min_tokens;  /* The request's, or 0 for the generation config's. */
    bool ignore_eos; /* Then no end-of-sequence token is banned or forced. */
    bool masked;     /* Then no token is forced, since the mask may not allow it. */
} token_history;

/* Whether processors_apply can change an entry of a request that has no min_tokens. */
bool processors_exist(const generation_config *g);

/* Adds the next token's biases to `entries`, which is [vocabulary]. Returns their expiry: the
 * sequence's length at which they may change, or INT_MAX. Until then the device can decode without
 * the host. */
int processors_apply(const generation_config *g, const token_history *h, sampler_entry *entries,
                     int vocabulary);

#endif
