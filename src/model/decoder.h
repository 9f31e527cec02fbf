/* The decoder that Llama and its relatives share: RMSNorm, RoPE, grouped-query attention and a
 * gated MLP. A family calls decoder_read, changes the fields in which it differs, and calls
 * decoder_build. */
#ifndef FATA_MODEL_DECODER_H
#define FATA_MODEL_DECODER_H

#include "model/layers.h"
#include "model/rope.h"

/* A family's defaults for keys that config.json leaves out. */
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
    int64_t window;          /* The sliding window's length, or 0 for none. */
    bool slides[MAX_LAYERS]; /* Which layers use the sliding window. */
    rope_spec rope;
    rope_spec sliding_rope; /* If it has a name, sliding-window layers use it instead. */
    rope (*make_rope)(builder *b, const rope_spec *spec);
    node_id (*norm)(builder *b, const char *module, node_id x, double epsilon);
    /* An optional hook that builds a layer's MLP. If it returns 0, the layer gets the dense MLP.
     * `prefix` is "layers.N", x is already normalised, and the scope on entry is
     * "layers.N.gate_up". */
    node_id (*mlp)(builder *b, const decoder *d, int layer, const char *prefix, node_id x);
    double embedding_scale;
    bool tied;
    bool qkv_bias, output_bias, mlp_bias;
    bool head_norms; /* Each query and key head is normalised (QK norm). */
    /* The outputs of attention and the MLP are normalised before the residual add. */
    bool post_norms;
    bool fused; /* q, k and v are one matrix, and so are gate and up. They have no biases. */
};

/* Reads the keys that all these families share. The result has no biases, no sliding window and
 * only Llama's norms. */
decoder decoder_read(config *c, const decoder_defaults *defaults);
/* Reads sliding_window, whose default is `window` (0 for none). The layers from `first_layer` on
 * slide, unless layer_types says otherwise. */
void decoder_read_window(config *c, decoder *d, int64_t window, int64_t first_layer);
/* Makes every layer use the window, for a family in which transformers ignores layer_types. */
void decoder_slide_all(decoder *d);
void decoder_build(builder *b, const decoder *d);

#endif
