/* A model's generation settings: the ids that end a reply, how to sample, and the other keys of
 * transformers' GenerationConfig. Every key that changes a reply is either read here or refused. */
#ifndef FATA_MODEL_GENERATION_H
#define FATA_MODEL_GENERATION_H

#include "base/arena.h"
#include "checkpoint/config.h"

/* The bias is added to the last token's logit whenever the text ends in the tokens before it. */
typedef struct {
    const int32_t *tokens;
    int count;
    float bias;
} sequence_bias;

typedef LIST(int32_t) token_list;

typedef struct {
    arena arena;
    token_list end_ids; /* Of config.json and generation_config.json, distinct. */
    fata_sampling sampling;
    /* If set, the key of a sampling filter that Fata lacks, so only greedy decoding is correct. */
    const char *unsupported_cutoff;
    /* 0 means off. max_length and min_length include the prompt. */
    int32_t max_new_tokens, max_length, min_new_tokens, min_length, no_repeat_ngram_size;
    int32_t forced_bos_id, forced_eos_id; /* Or NO_TOKEN. */
    LIST(sequence_bias) biases;           /* sequence_bias, bad_words_ids and suppress_tokens. */
    token_list begin_suppressed;
    LIST(const char *) stop_strings;
} generation_config;

/* `model` is config.json, and `own` is generation_config.json. If `own` is NULL, the settings come
 * from `model`, where older models have them. `default_end_id` is used if `model` has no
 * eos_token_id. Free `out` after a failure too. */
fata_status generation_read(config *model, int32_t default_end_id, config *own,
                            generation_config *out, fata_error *err);
void generation_free(generation_config *g);

bool generation_is_end(const generation_config *g, int32_t token);

#endif
