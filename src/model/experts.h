/* Mixture-of-experts layers: gated MLPs, of which a router picks the top k for each row. */
#ifndef FATA_MODEL_EXPERTS_H
#define FATA_MODEL_EXPERTS_H

#include "model/decoder.h"

enum { MAX_EXPERTS = 1024, MAX_CHOSEN = 16 };

typedef struct {
    /* The block's name within a layer. It holds "gate" and "experts.N". */
    const char *module;
    const char *gate, *up, *down; /* The projections' names within an expert. */
    int64_t count, chosen, intermediate;
    /* The routing weights are a softmax over the chosen experts, and not over all. */
    bool normalises;
} experts_spec;

/* Reads the number of experts and of experts per token. The names are set to Qwen3-MoE's. */
experts_spec experts_read(config *c, int64_t default_count, int64_t default_chosen);

/* Replaces decoder_build for a family with experts. A sliding window applies to all layers. */
void experts_build(builder *b, decoder *d);

/* Builds one layer's router and experts. Call it from the decoder's `mlp` hook. */
node_id layer_experts(builder *b, const decoder *d, const experts_spec *spec, const char *prefix,
                      node_id x);

#endif
