/* Multi-head latent attention (MLA), in its absorbed form. The cache holds one short row for each
 * position: the latent from which every head's key and value would be expanded, and a key with RoPE
 * that all heads share. Each head's query is taken to the latent's space instead, and its result
 * back from there. So all heads share one read of the cache. */
#ifndef FATA_MODEL_LATENT_ATTENTION_H
#define FATA_MODEL_LATENT_ATTENTION_H

#include "model/decoder.h"

typedef struct {
    int64_t heads;
    int64_t query_rank; /* 0 if the queries come from one matrix. */
    int64_t latent;
    int64_t key_dim, value_dim; /* Of a head. The key's columns with RoPE come on top. */
    bool bias;                  /* Of the projections to the two ranks. */
} latent_spec;

/* For the decoder's hook `attend`. Its RoPE gives the number of columns that rotate. */
node_id layer_latent_attention(const decoder_layer *l, const latent_spec *spec, node_id x);

#endif
