#include "model/decoder.h"

#include <inttypes.h>
#include <math.h>

#include "base/util.h"

enum { MAX_HEADS = 1 << 12, MAX_HEAD_DIM = 1 << 14 };

static attention_spec read_attention(config *c, const decoder_defaults *defaults, int64_t hidden) {
    int64_t heads = config_int(c, "num_attention_heads", 32, 1, MAX_HEADS);
    bool ungrouped = !defaults->kv_heads || config_is_null(c, "num_key_value_heads");
    int64_t kv_heads =
        config_size(c, "num_key_value_heads", ungrouped ? heads : defaults->kv_heads);
    if (heads % kv_heads) {
        config_fail(c, FATA_INVALID,
                    "num_attention_heads is %" PRId64
                    ", expected a multiple of num_key_value_heads, %" PRId64,
                    heads, kv_heads);
    }
    int64_t head_dim = config_int(
        c, "head_dim", defaults->head_dim ? defaults->head_dim : hidden / heads, 1, MAX_HEAD_DIM);
    return (attention_spec){kv_heads, heads / kv_heads, head_dim,
                            .scale = 1 / sqrt((double)head_dim)};
}

decoder decoder_read(config *c, const decoder_defaults *defaults) {
    decoder d = {.sizes = {"model.", "embed_tokens"}, .make_rope = rope_halves};
    d.sizes.vocabulary = config_size(c, "vocab_size", defaults->vocabulary);
    d.sizes.hidden = config_size(c, "hidden_size", 4096);
    d.sizes.positions = config_size(c, "max_position_embeddings", defaults->positions);
    d.layers = config_int(c, "num_hidden_layers", 32, 1, MAX_LAYERS);
    d.intermediate = config_size(c, "intermediate_size", defaults->intermediate);
    d.epsilon = config_real(c, "rms_norm_eps", 1e-6);
    d.activation = layer_activation(c, "hidden_act", "silu");
    d.attention = read_attention(c, defaults, d.sizes.hidden);
    d.tied = config_flag(c, "tie_word_embeddings", false);
    return d;
}

void decoder_refuse_window(config *c, const decoder *d, int64_t window, int64_t first_layer) {
    const json *types = config_find(c, "layer_types");
    bool slides = !types && first_layer < d->layers;
    for (size_t i = 0; i < json_count(types); i++) {
        const char *type = json_string(json_at(types, i), NULL);
        if (type && strcmp(type, "sliding_attention") == 0) {
            slides = true;
        } else if (!type || strcmp(type, "full_attention") != 0) {
            config_fail(c, FATA_UNSUPPORTED, "layer_types has %s; Fata supports full_attention",
                        type ? type : "an entry that is not a string");
        }
    }
    if (!slides || config_is_null(c, "sliding_window")) {
        return;
    }
    window = config_int(c, "sliding_window", window, 1, INT64_MAX);
    if (window < d->sizes.positions) {
        config_fail(c, FATA_UNSUPPORTED,
                    "sliding_window is %" PRId64 " of %" PRId64
                    " positions, but Fata does not support sliding windows",
                    window, d->sizes.positions);
    }
}

typedef struct {
    builder *builder;
    const decoder *decoder;
    rope rope;
    int index;
} layer;

static const char *module(const layer *l, const char *name) {
    return BUILDER_NAME(l->builder, "layers.%d.%s", l->index, name);
}

static void enter(const layer *l, const char *scope) {
    graph_scope(l->builder->g, "%s", module(l, scope));
}

static node_id attend(const layer *l, node_id x) {
    builder *b = l->builder;
    const decoder *d = l->decoder;
    int64_t kv_width = d->attention.kv_heads * d->attention.head_dim;
    enter(l, "q");
    x = layer_rms_norm(b, module(l, "input_layernorm"), x, d->epsilon);
    node_id q = layer_linear(b, module(l, "self_attn.q_proj"), x, kv_width * d->attention.group,
                             d->qkv_bias);
    enter(l, "k");
    node_id k = layer_linear(b, module(l, "self_attn.k_proj"), x, kv_width, d->qkv_bias);
    enter(l, "v");
    node_id v = layer_linear(b, module(l, "self_attn.v_proj"), x, kv_width, d->qkv_bias);

    enter(l, "attention");
    attention_heads heads = layer_heads(b, &d->attention, q, k, v);
    if (d->head_norms) {
        heads.q = layer_rms_norm(b, module(l, "self_attn.q_norm"), heads.q, d->epsilon);
        heads.k = layer_rms_norm(b, module(l, "self_attn.k_norm"), heads.k, d->epsilon);
    }
    heads.q = rope_apply(b, &l->rope, heads.q);
    heads.k = rope_apply(b, &l->rope, heads.k);
    x = layer_attention(b, &d->attention, heads);
    enter(l, "o");
    return layer_linear(b, module(l, "self_attn.o_proj"), x, d->sizes.hidden, d->output_bias);
}

static node_id feed_forward(const layer *l, node_id x) {
    builder *b = l->builder;
    const decoder *d = l->decoder;
    enter(l, "gate_up");
    x = layer_rms_norm(b, module(l, "post_attention_layernorm"), x, d->epsilon);
    node_id gate = layer_linear(b, module(l, "mlp.gate_proj"), x, d->intermediate, d->mlp_bias);
    node_id up = layer_linear(b, module(l, "mlp.up_proj"), x, d->intermediate, d->mlp_bias);
    x = graph_binary(b->g, OP_MUL, graph_unary(b->g, d->activation, gate), up);
    enter(l, "down");
    return layer_linear(b, module(l, "mlp.down_proj"), x, d->sizes.hidden, d->mlp_bias);
}

void decoder_build(builder *b, const decoder *d) {
    node_id x = builder_begin(b, &d->sizes);
    layer l = {b, d, d->make_rope(b, d->attention.head_dim), 0};
    for (; l.index < d->layers; l.index++) {
        x = graph_binary(b->g, OP_ADD, x, attend(&l, x));
        x = graph_binary(b->g, OP_ADD, x, feed_forward(&l, x));
    }
    graph_scope(b->g, "head");
    builder_end(b, layer_rms_norm(b, "norm", x, d->epsilon), d->tied);
}
