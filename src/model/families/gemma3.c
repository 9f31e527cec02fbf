/* Gemma 3's text model: four norms a layer, and five sliding layers to each full one. */
#include <math.h>

#include "ir/compose.h"
#include "model/families/families.h"

/* Gemma stores a norm's gain minus one. */
static node_id norm(builder *b, const char *module, node_id x, double epsilon) {
    graph *g = b->g;
    node_id stored = builder_weight(b, WEIGHT_PLAIN, module, "weight", SHAPE(layer_width(g, x)));
    node_id gain = graph_binary(g, OP_ADD, stored, graph_real(g, 1));
    return graph_binary(g, OP_MUL, graph_rms_norm(g, x, epsilon), gain);
}

decoder gemma_read(config *c, int64_t default_vocabulary, int64_t default_layers) {
    decoder d = decoder_read(c, &(decoder_defaults){.vocabulary = default_vocabulary,
                                                    .intermediate = 9216,
                                                    .positions = 131072,
                                                    .kv_heads = 4,
                                                    .head_dim = 256,
                                                    .hidden = 2304,
                                                    .layers = default_layers,
                                                    .heads = 8,
                                                    .theta = 1e6,
                                                    .tied = true});
    d.activation = layer_activation(c, "hidden_activation", "gelu_pytorch_tanh");
    d.qkv_bias = d.output_bias = config_flag(c, "attention_bias", false);
    d.embedding_scale = sqrt((double)d.sizes.hidden);
    d.head_norms = d.post_norms = true;
    return d;
}

static decoder read_text(builder *b) {
    config *c = b->config;
    decoder d = gemma_read(c, 262208, 26);
    decoder_read_window(c, &d, 4096, 0);
    decoder_alternate(c, &d, config_size(c, "sliding_window_pattern", 6));
    decoder_split_rope(&d, config_real(c, "rope_local_base_freq", 10000));
    d.attention.scale = 1 / sqrt((double)config_size(c, "query_pre_attn_scalar", 256));
    d.norm = norm;
    config_refuse(c, "final_logit_softcapping", "a cap on the logits");
    config_refuse(c, "use_bidirectional_attention", "attention to later tokens");
    return d;
}

void gemma3_text_build(builder *b) {
    decoder d = read_text(b);
    decoder_build(b, &d);
}

void gemma3_build(builder *b) {
    decoder d = decoder_read_wrapped(b, read_text);
    decoder_build(b, &d);
}
