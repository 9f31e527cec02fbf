/* A mixture of gated MLPs, of which a router picks a few for each row. */
#ifndef FATA_MODEL_EXPERTS_H
#define FATA_MODEL_EXPERTS_H

#include "model/decoder.h"

enum { MAX_EXPERTS = 1024, MAX_CHOSEN = 16 };

typedef struct {
    const char *module;           /* Within a layer. It holds "gate" and "experts.N". */
    const char *gate, *up, *down; /* Within an expert. */
    int64_t count, chosen, intermediate;
    bool normalises; /* The chosen experts' shares sum to 1. Else those of all do. */
} experts_spec;

/* Reads how many experts there are and how many are chosen. The names are the usual ones. */
experts_spec experts_read(config *c, int64_t default_count, int64_t default_chosen);

/* As decoder_build, for a family with experts. Its window is that of all layers. */
void experts_build(builder *b, decoder *d);

/* As decoder.mlp. */
node_id layer_experts(builder *b, const decoder *d, const experts_spec *spec, const char *prefix,
                      node_id x);

#endif
