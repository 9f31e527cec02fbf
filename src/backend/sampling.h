/* What the sampler is given, and what it gives. The host and the device compile this same text. */
#ifndef FATA_BACKEND_SAMPLING_H
#define FATA_BACKEND_SAMPLING_H

enum { SAMPLER_TOKEN_BITS = 20, SAMPLER_VOCABULARY = 1 << SAMPLER_TOKEN_BITS, SAMPLER_TOPS = 20 };

/* Of one request and one token. */
typedef struct {
    float bias;
    unsigned in_prompt : 1, in_reply : 31;
} sampler_entry;

/* Of one request. */
typedef struct {
    unsigned long long seed;
    sampler_entry *entries; /* [vocabulary], or NULL if it has no biases or penalties. */
    float temperature;      /* 0 is greedy. */
    int top_k;              /* 0 is all. */
    float top_p, min_p;
    float repetition, presence, frequency;
    int masked; /* Whether each of its draws needs a mask. */
    int scores; /* Whether it wants token_scores. */
    int tops;   /* How many of the likeliest tokens those list. */
} sampler_settings;

/* The sampler's memory. Without `logits`, a token is the graph's argmax, unchecked. Without
 * `settings`, every output's source is STEP_ARGMAX.
 *
 * A mask has a bit for each token that it allows. The host posts it while steps run, and then sets
 * its last word to the position of the row that it is for. */
typedef struct {
    const float *logits;              /* [outputs, vocabulary] */
    const sampler_settings *settings; /* [requests] */
    unsigned *posted_masks;           /* [requests, mask_words], in mapped host memory. */
    unsigned *masks;                  /* The same on the device, for a GPU to copy them to. */
    int mask_words;
    int vocabulary; /* With settings, at most SAMPLER_VOCABULARY. */
} sampler_memory;

/* Natural logarithms of the model's own probabilities, before any setting. */
typedef struct {
    float logprob;
    int top_tokens[SAMPLER_TOPS];
    float top_logprobs[SAMPLER_TOPS];
} token_scores;

#endif
