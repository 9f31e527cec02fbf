/* LFM2 and LFM2.5: most layers have a gated short convolution in place of attention. Its modules
 * have names of their own, so it takes only its sizes from the decoder. */
#include "base/util.h"
#include "model/families/families.h"

enum { MOST_TAPS = 16 };

static bool attends(const decoder_layer *l) {
    config *c = l->builder->config;
    const json *types = config_find(c, "layer_types");
    const char *type = json_string(json_at(types, (size_t)l->index), NULL);
    if (types && (!type || (strcmp(type, "conv") != 0 && strcmp(type, "full_attention") != 0))) {
        config_fail(c, FATA_INVALID, "layer_types has neither conv nor full_attention for layer %d",
                    l->index);
    }
    return type ? strcmp(type, "conv") != 0
                : !config_find(c, "full_attn_idxs") ||
                      decoder_lists_layer(c, "full_attn_idxs", l->index);
}

static node_id linear(const decoder_layer *l, const char *scope, const char *name, node_id x,
                      int64_t outputs, bool bias) {
    decoder_enter(l, scope);
    return layer_linear(l->builder, decoder_module(l, name), x, outputs, bias);
}

static node_id attend(const decoder_layer *l, node_id x) {
    builder *b = l->builder;
    const attention_spec *spec = &l->decoder->attention;
    int64_t width = spec->kv_heads * spec->head_dim;
    node_id q = linear(l, "q", "self_attn.q_proj", x, width * spec->group, false);
    node_id k = linear(l, "k", "self_attn.k_proj", x, width, false);
    node_id v = linear(l, "v", "self_attn.v_proj", x, width, false);
    decoder_enter(l, "attention");
    attention_heads heads = layer_heads(b, spec, q, k, v);
    heads.q = rope_apply(b, &l->ropes[0], decoder_norm(l, "self_attn.q_layernorm", heads.q));
    heads.k = rope_apply(b, &l->ropes[0], decoder_norm(l, "self_attn.k_layernorm", heads.k));
    x = layer_attention(b, spec, heads.q, layer_remember(b, spec, heads));
    return linear(l, "o", "self_attn.out_proj", x, l->decoder->sizes.hidden, false);
}

/* in_proj gives B, C and x, and the result is C convolution(B x). */
static node_id convolve(const decoder_layer *l, node_id x) {
    builder *b = l->builder;
    graph *g = b->g;
    int64_t width = l->decoder->sizes.hidden;
    bool bias = config_flag(b->config, "conv_bias", false);
    const char *module = decoder_module(l, "conv.in_proj");
    const char *in = decoder_module(l, "conv_in");
    const char *scopes[] = {in, decoder_module(l, "conv_gate"), in};
    node_id parts[3];
    layer_fused_linear(b, module, x, 3, (int64_t[]){width, width, width}, scopes, parts);
    node_id biases = bias ? builder_weight(b, WEIGHT_PLAIN, module, "bias", SHAPE(3 * width)) : 0;
    for (int i = 0; i < 3 && bias; i++) {
        parts[i] = graph_binary(g, OP_ADD, parts[i], graph_slice(g, biases, 0, i * width, width));
    }
    decoder_enter(l, "conv");
    int64_t taps = config_int(b->config, "conv_L_cache", 3, 1, MOST_TAPS);
    x = layer_short_convolution(b, decoder_module(l, "conv.conv"),
                                graph_binary(g, OP_MUL, parts[0], parts[2]), taps, bias);
    return linear(l, "conv_out", "conv.out_proj", graph_binary(g, OP_MUL, x, parts[1]), width,
                  bias);
}

static node_id feed_forward(const decoder_layer *l, node_id x) {
    graph *g = l->builder->g;
    node_id gate = linear(l, "gate_up", "feed_forward.w1", x, l->decoder->intermediate, false);
    node_id up = linear(l, "gate_up", "feed_forward.w3", x, l->decoder->intermediate, false);
    x = graph_binary(g, OP_MUL, graph_unary(g, OP_SILU, gate), up);
    return linear(l, "down", "feed_forward.w2", x, l->decoder->sizes.hidden, false);
}

static int64_t read_intermediate(config *c, int64_t stated) {
    static const char key[] = "block_ffn_dim_multiplier";
    int64_t width = config_size(c, "block_ff_dim", stated);
    if (!config_flag(c, "block_auto_adjust_ff_dim", true)) {
        return width;
    }
    width = 2 * width / 3;
    double scaled = MIN(config_real(c, key, 1) * (double)width, INT32_MAX);
    return config_is_null(c, key)
               ? width
               : round_up((int64_t)scaled, config_size(c, "block_multiple_of", 256));
}

void lfm2_build(builder *b) {
    config *c = b->config;
    decoder d = decoder_read(c, &(decoder_defaults){.vocabulary = 65536,
                                                    .intermediate = 12288,
                                                    .positions = 128000,
                                                    .kv_heads = 8,
                                                    .hidden = 2560,
                                                    .theta = 1e6,
                                                    .tied = true});
    d.intermediate = read_intermediate(c, d.intermediate);
    d.epsilon = config_real(c, "norm_eps", 1e-5);
    d.sizes.positions = rope_max_positions(b, &d.rope);
    node_id x = builder_begin(b, &d.sizes);
    for (decoder_layer l = {b, &d, .ropes = {rope_halves(b, &d.rope)}}; l.index < d.layers;
         l.index++) {
        node_id normed = decoder_norm(&l, "operator_norm", x);
        x = graph_binary(b->g, OP_ADD, x, attends(&l) ? attend(&l, normed) : convolve(&l, normed));
        x = graph_binary(b->g, OP_ADD, x, feed_forward(&l, decoder_norm(&l, "ffn_norm", x)));
    }
    graph_scope(b->g, "head");
    x = layer_rms_norm(b, "embedding_norm", x, d.epsilon);
    builder_end(b, x, config_flag(c, "tie_embedding", d.tied), 0);
}
