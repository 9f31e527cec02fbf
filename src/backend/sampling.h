/* What the sampler is given, and what it gives. The host and the device compile this same text. */
#ifndef FATA_BACKEND_SAMPLING_H
#define FATA_BACKEND_SAMPLING_H

enum { SAMPLER_TOKEN_BITS = 20, SAMPLER_VOCABULARY = 1 << SAMPLER_TOKEN_BITS, SAMPLER_TOPS = 20 };

/* Of one request. */
typedef struct {
    unsigned long long seed;
    float temperature; /* 0 is greedy. */
    int top_k;         /* 0 is all. */
    float top_p, min_p;
    float repetition, presence, frequency;
    int adjusts; /* Whether its sampler_entry values apply. */
    int scores;  /* Whether it wants token_scores. */
    int tops;    /* How many of the likeliest tokens those list. */
} sampler_settings;

/* Of one request and one token. */
typedef struct {
    float bias;
    unsigned in_prompt : 1, in_reply : 31;
} sampler_entry;

/* The sampler's device memory. Without `logits`, a row's token is the graph's argmax, unchecked.
 * Without `settings`, every row's source is STEP_ARGMAX. */
typedef struct {
    const float *logits;              /* [rows, vocabulary] */
    const sampler_settings *settings; /* [requests] */
    sampler_entry *entries;           /* [requests, vocabulary] */
    int vocabulary;                   /* With settings, at most SAMPLER_VOCABULARY. */
} sampler_memory;

/* Natural logarithms of the model's own probabilities, before any setting. */
typedef struct {
    float logprob;
    int top_tokens[SAMPLER_TOPS];
    float top_logprobs[SAMPLER_TOPS];
} token_scores;

#endif
