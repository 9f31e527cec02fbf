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

static void read_layer_types(config *c, decoder *d) {
    decoder_read_window(c, d, 4096, 0);
    int64_t pattern = config_size(c, "sliding_window_pattern", 6);
    for (int i = 0; i < d->layers && !config_find(c, "layer_types"); i++) {
        d->slides[i] = (i + 1) % pattern != 0;
    }
    d->rope.layer_type = "full_attention";
    d->sliding_rope = d->rope;
    d->sliding_rope.name = "sliding_rope";
    d->sliding_rope.layer_type = "sliding_attention";
    d->sliding_rope.scaling_key = NULL;
    d->sliding_rope.theta = config_real(c, "rope_local_base_freq", 10000);
}

static decoder read_text(config *c) {
    decoder d = decoder_read(c, &(decoder_defaults){.vocabulary = 262208,
                                                    .intermediate = 9216,
                                                    .positions = 131072,
                                                    .kv_heads = 4,
                                                    .head_dim = 256,
                                                    .hidden = 2304,
                                                    .layers = 26,
                                                    .heads = 8,
                                                    .theta = 1e6,
                                                    .tied = true});
    read_layer_types(c, &d);
    d.activation = layer_activation(c, "hidden_activation", "gelu_pytorch_tanh");
    d.attention.scale = 1 / sqrt((double)config_size(c, "query_pre_attn_scalar", 256));
    d.qkv_bias = d.output_bias = config_flag(c, "attention_bias", false);
    d.embedding_scale = sqrt((double)d.sizes.hidden);
    d.norm = norm;
    d.head_norms = d.post_norms = true;
    config_refuse(c, "final_logit_softcapping", "a cap on the logits");
    config_refuse(c, "use_bidirectional_attention", "attention to later tokens");
    return d;
}

void gemma3_text_build(builder *b) {
    decoder d = read_text(b->config);
    decoder_build(b, &d);
}

/* The text model of a checkpoint that also has a vision tower, which is left unread. */
void gemma3_build(builder *b) {
    config *c = b->config;
    bool tied = config_flag(c, "tie_word_embeddings", true);
    c->inner = config_find(c, "text_config");
    if (json_kind_of(c->inner) != JSON_OBJECT) {
        config_fail(c, FATA_INVALID, "text_config is missing or not an object");
    }
    config_refuse(c, "per_layer_config", "layers of different shapes");
    if (!config_flag(c, "is_causal", true)) {
        config_fail(c, FATA_UNSUPPORTED,
                    "text_config.is_causal is false; Fata only generates text");
    }
    decoder d = read_text(c);
    d.tied = tied;
    /* transformers has one set of names in memory, and another in files. */
    d.sizes.prefix = "model.language_model.";
    if (b->checkpoint &&
        checkpoint_has(b->checkpoint, "language_model.model.embed_tokens.weight")) {
        d.sizes.prefix = "language_model.model.";
        b->head_name = "language_model." HEAD_WEIGHT;
    }
    decoder_build(b, &d);
    c->inner = NULL;
}
