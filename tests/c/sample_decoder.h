/* A decoder step as a sample. Its outputs are the next tokens and the logits. */
#ifndef FATA_TESTS_SAMPLE_DECODER_H
#define FATA_TESTS_SAMPLE_DECODER_H

#include "sample.h"

typedef struct {
    int rows, layers, width, hidden, vocabulary;
    int kv_heads, group, head_size; /* The last is even. */
    int requests, positions;
    int page_length; /* Or 0 for caches as a PersistentKernel has them. */
    dtype weights;
    bool layer_norm;  /* And biases; else RMSNorm. */
    bool head_norms;  /* Of queries and keys. */
    bool inner_first; /* Matrices are [K, N]. */
} decoder_sizes;

extern const decoder_sizes small_decoder;

/* Seeds that follow each other go through the head sizes, groups and weight types, and through
 * small, wide and long decoders. */
decoder_sizes decoder_sizes_of(uint64_t seed);

/* The caches start full of random rows. There are three runs: a step that gives requests several
 * consecutive positions, a step with idle rows, and a run of several steps. */
sample *sample_decoder(const decoder_sizes *sizes, uint64_t seed);

#endif
