/* What a model's configs say of generating: the ids that end a reply, how to sample, and the other
 * keys of transformers' GenerationConfig. Each that changes a reply is read here, or refused. */
#ifndef FATA_MODEL_GENERATION_H
#define FATA_MODEL_GENERATION_H

#include "base/arena.h"
#include "checkpoint/config.h"

/* The last token gets the bias wherever the text ends in the others. */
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
    /* Unless NULL, the key of a cut-off that Fata lacks, so that only greedy decoding is right. */
    const char *unsupported_cutoff;
    /* 0 is off. A length counts the prompt too. */
    int32_t max_new_tokens, max_length, min_new_tokens, min_length, no_repeat_ngram_size;
    int32_t forced_bos_id, forced_eos_id; /* Or NO_TOKEN. */
    LIST(sequence_bias) biases;           /* sequence_bias, bad_words_ids and suppress_tokens. */
    token_list begin_suppressed;
    LIST(const char *) stop_strings;
} generation_config;

/* `default_end_id` stands for an eos_token_id that `model` lacks. The settings are those of `own`,
 * or if that is NULL of `model`, where older models have them. Free `out` after a failure too. */
fata_status generation_read(config *model, int32_t default_end_id, config *own,
                            generation_config *out, fata_error *err);
void generation_free(generation_config *g);

bool generation_is_end(const generation_config *g, int32_t token);

#endif
