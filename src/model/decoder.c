#include "model/decoder.h"

#include <inttypes.h>
#include <math.h>

#include "base/util.h"

enum { MAX_HEADS = 1 << 12, MAX_HEAD_DIM = 1 << 14 };

#define OR(value, otherwise) ((value) != 0 ? (value) : (otherwise))

static attention_spec read_attention(config *c, const decoder_defaults *defaults, int64_t hidden) {
    int64_t heads = config_int(c, "num_attention_heads", OR(defaults->heads, 32), 1, MAX_HEADS);
    bool ungrouped = !defaults->kv_heads || config_is_null(c, "num_key_value_heads");
    int64_t kv_heads =
        config_size(c, "num_key_value_heads", ungrouped ? heads : defaults->kv_heads);
    if (heads % kv_heads) {
        config_fail(c, FATA_INVALID,
                    "num_attention_heads is %" PRId64
                    ", expected a multiple of num_key_value_heads, %" PRId64,
                    heads, kv_heads);
    }
    int64_t head_dim =
        config_int(c, "head_dim", OR(defaults->head_dim, hidden / heads), 1, MAX_HEAD_DIM);
    return (attention_spec){kv_heads, heads / kv_heads, head_dim,
                            .scale = 1 / sqrt((double)head_dim)};
}

decoder decoder_read(config *c, const decoder_defaults *defaults) {
    decoder d = {.sizes = {"model.", "embed_tokens"},
                 .make_rope = rope_halves,
                 .norm = layer_rms_norm,
                 .embedding_scale = 1};
    d.sizes.vocabulary = config_size(c, "vocab_size", defaults->vocabulary);
    d.sizes.hidden = config_size(c, "hidden_size", OR(defaults->hidden, 4096));
    d.sizes.positions = config_size(c, "max_position_embeddings", defaults->positions);
    d.layers = config_int(c, "num_hidden_layers", OR(defaults->layers, 32), 1, MAX_LAYERS);
    d.intermediate = config_size(c, "intermediate_size", defaults->intermediate);
    d.epsilon = config_real(c, "rms_norm_eps", OR(defaults->epsilon, 1e-6));
    d.activation = layer_activation(c, "hidden_act", "silu");
    d.attention = read_attention(c, defaults, d.sizes.hidden);
    d.tied = config_flag(c, "tie_word_embeddings", defaults->tied);
    d.rope = (rope_spec){.name = "rope",
                         .head_dim = d.attention.head_dim,
                         .positions = d.sizes.positions,
                         .theta = config_real(c, "rope_theta", OR(defaults->theta, 10000)),
                         .scaling_key = "rope_scaling"};
    return d;
}

void decoder_read_window(config *c, decoder *d, int64_t window, int64_t first_layer) {
    const json *types = config_find(c, "layer_types");
    if (types && (int64_t)json_count(types) != d->layers) {
        config_fail(c, FATA_INVALID, "layer_types has %zu entries, expected %" PRId64,
                    json_count(types), d->layers);
    }
    for (int i = 0; i < d->layers; i++) {
        const char *type = json_string(json_at(types, (size_t)i), NULL);
        d->slides[i] = types ? type && strcmp(type, "sliding_attention") == 0 : i >= first_layer;
        if (types && !d->slides[i] && (!type || strcmp(type, "full_attention") != 0)) {
            config_fail(c, FATA_UNSUPPORTED,
                        "layer_types has %s; Fata supports full_attention and sliding_attention",
                        type ? type : "an entry that is not a string");
        }
    }
    if (config_find(c, "sliding_window")) {
        window = config_int(c, "sliding_window", 1, 1, INT64_MAX);
    } else if (config_is_null(c, "sliding_window")) {
        window = 0;
    }
    d->window = window < d->sizes.positions ? window : 0;
}

void decoder_slide_all(decoder *d) {
    for (int i = 0; i < d->layers; i++) {
        d->slides[i] = true;
    }
}

typedef struct {
    builder *builder;
    const decoder *decoder;
    rope rope, sliding_rope;
    int index;
} layer;

static const char *module(const layer *l, const char *name) {
    return BUILDER_NAME(l->builder, "layers.%d.%s", l->index, name);
}

static void enter(const layer *l, const char *scope) {
    graph_scope(l->builder->g, "%s", module(l, scope));
}

static node_id normalise(const layer *l, const char *name, node_id x) {
    return l->decoder->norm(l->builder, module(l, name), x, l->decoder->epsilon);
}

static attention_heads project_heads(const layer *l, node_id x) {
    static const char *const names[] = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
    builder *b = l->builder;
    const decoder *d = l->decoder;
    int64_t kv_width = d->attention.kv_heads * d->attention.head_dim;
    int64_t widths[] = {kv_width * d->attention.group, kv_width, kv_width};
    const char *scopes[] = {module(l, "q"), module(l, "k"), module(l, "v")};
    node_id parts[3];
    if (d->fused) {
        layer_fused_linear(b, module(l, "self_attn.qkv_proj"), x, 3, widths, scopes, parts);
    } else {
        for (int i = 0; i < 3; i++) {
            graph_scope(b->g, "%s", scopes[i]);
            parts[i] = layer_linear(b, module(l, names[i]), x, widths[i], d->qkv_bias);
        }
    }
    enter(l, "attention");
    return layer_heads(b, &d->attention, parts[0], parts[1], parts[2]);
}

static node_id attend(const layer *l, node_id x) {
    builder *b = l->builder;
    const decoder *d = l->decoder;
    enter(l, "q");
    attention_heads heads = project_heads(l, normalise(l, "input_layernorm", x));
    if (d->head_norms) {
        heads.q = normalise(l, "self_attn.q_norm", heads.q);
        heads.k = normalise(l, "self_attn.k_norm", heads.k);
    }
    const rope *r = d->slides[l->index] ? &l->sliding_rope : &l->rope;
    heads.q = rope_apply(b, r, heads.q);
    heads.k = rope_apply(b, r, heads.k);
    attention_spec spec = d->attention;
    spec.window = d->slides[l->index] ? d->window : 0;
    x = layer_attention(b, &spec, heads);
    enter(l, "o");
    x = layer_linear(b, module(l, "self_attn.o_proj"), x, d->sizes.hidden, d->output_bias);
    return d->post_norms ? normalise(l, "post_attention_layernorm", x) : x;
}

static node_id dense_mlp(const layer *l, node_id x) {
    builder *b = l->builder;
    const decoder *d = l->decoder;
    node_id parts[2];
    if (d->fused) {
        int64_t widths[] = {d->intermediate, d->intermediate};
        const char *scopes[] = {b->g->scope, b->g->scope};
        layer_fused_linear(b, module(l, "mlp.gate_up_proj"), x, 2, widths, scopes, parts);
    } else {
        parts[0] = layer_linear(b, module(l, "mlp.gate_proj"), x, d->intermediate, d->mlp_bias);
        parts[1] = layer_linear(b, module(l, "mlp.up_proj"), x, d->intermediate, d->mlp_bias);
    }
    x = graph_binary(b->g, OP_MUL, graph_unary(b->g, d->activation, parts[0]), parts[1]);
    enter(l, "down");
    return layer_linear(b, module(l, "mlp.down_proj"), x, d->sizes.hidden, d->mlp_bias);
}

static node_id feed_forward(const layer *l, node_id x) {
    builder *b = l->builder;
    const decoder *d = l->decoder;
    enter(l, "gate_up");
    x = normalise(l, d->post_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm", x);
    node_id y = d->mlp ? d->mlp(b, d, l->index, BUILDER_NAME(b, "layers.%d", l->index), x) : 0;
    y = y ? y : dense_mlp(l, x);
    return d->post_norms ? normalise(l, "post_feedforward_layernorm", y) : y;
}

void decoder_build(builder *b, const decoder *d) {
    builder_sizes sizes = d->sizes;
    sizes.positions = rope_max_positions(b, &d->rope);
    node_id x = builder_begin(b, &sizes);
    if (d->embedding_scale != 1) {
        x = graph_binary(b->g, OP_MUL, x, graph_real(b->g, d->embedding_scale));
    }
    layer l = {.builder = b, .decoder = d, .rope = d->make_rope(b, &d->rope)};
    l.sliding_rope = d->sliding_rope.name ? d->make_rope(b, &d->sliding_rope) : l.rope;
    for (; l.index < d->layers; l.index++) {
        x = graph_binary(b->g, OP_ADD, x, attend(&l, x));
        x = graph_binary(b->g, OP_ADD, x, feed_forward(&l, x));
    }
    graph_scope(b->g, "head");
    builder_end(b, d->norm(b, "norm", x, d->epsilon), d->tied);
}
