/* The decoder that Llama and its relatives share: RMSNorm, RoPE, grouped attention, a gated MLP. */
#ifndef FATA_MODEL_DECODER_H
#define FATA_MODEL_DECODER_H

#include "model/layers.h"
#include "model/rope.h"

/* What a family takes for keys that its config lacks. */
typedef struct {
    int64_t vocabulary, intermediate, positions;
    int64_t kv_heads; /* 0 means as many as query heads. */
    int64_t head_dim; /* 0 means hidden / heads. */
    /* For the rest, 0 means Llama's. */
    int64_t hidden, layers, heads;
    double epsilon, theta;
    bool tied;
} decoder_defaults;

typedef struct decoder decoder;

struct decoder {
    builder_sizes sizes;
    int64_t layers, intermediate;
    double epsilon;
    op_kind activation;
    attention_spec attention;
    int64_t window;          /* Of the layers that slide, or 0. */
    bool slides[MAX_LAYERS]; /* By layer. */
    rope_spec rope;
    rope_spec sliding_rope; /* If it has a name, the layers that slide take this one. */
    rope (*make_rope)(builder *b, const rope_spec *spec);
    node_id (*norm)(builder *b, const char *module, node_id x, double epsilon);
    /* Replaces a layer's MLP, unless it is NULL or gives 0. `prefix` is "layers.N", and x is
     * normalised. The scope on entry is the dense MLP's first. */
    node_id (*mlp)(builder *b, const decoder *d, int layer, const char *prefix, node_id x);
    double embedding_scale;
    bool tied;
    bool qkv_bias, output_bias, mlp_bias;
    bool head_norms; /* Of each query and key head. */
    bool post_norms; /* Of what attention and the MLP add to the residual. */
    bool fused;      /* q, k and v are one matrix, and so are gate and up. They have no biases. */
};

/* Has no biases, no windows and only Llama's norms. */
decoder decoder_read(config *c, const decoder_defaults *defaults);
/* Reads sliding_window, whose default is `window` (0 for none). The layers from `first_layer` on
 * slide, unless layer_types says otherwise. */
void decoder_read_window(config *c, decoder *d, int64_t window, int64_t first_layer);
/* For a family in which transformers ignores layer_types. */
void decoder_slide_all(decoder *d);
void decoder_build(builder *b, const decoder *d);

#endif
