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
} decoder_defaults;

typedef struct {
    builder_sizes sizes;
    int64_t layers, intermediate;
    double epsilon;
    op_kind activation;
    attention_spec attention;
    rope (*make_rope)(builder *b, int64_t head_dim);
    bool tied;
    bool qkv_bias, output_bias, mlp_bias;
    bool head_norms; /* RMSNorm of each query and key head. */
} decoder;

/* Has no biases and no head norms. */
decoder decoder_read(config *c, const decoder_defaults *defaults);
void decoder_build(builder *b, const decoder *d);

/* Fails if a layer's sliding window is shorter than the context. Unless layer_types says otherwise,
 * the layers from `first_layer` on have a window. `window` is the default of sliding_window. */
void decoder_refuse_window(config *c, const decoder *d, int64_t window, int64_t first_layer);

#endif
