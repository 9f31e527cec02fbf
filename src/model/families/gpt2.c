/* GPT-2: learned positions, LayerNorm, and weights that are stored as [inputs, outputs]. */
#include <inttypes.h>
#include <math.h>

#include "ir/compose.h"
#include "model/families/families.h"

typedef struct {
    builder *builder;
    int64_t hidden, heads, intermediate;
    double epsilon;
    op_kind activation;
    bool scale_by_width, scale_by_depth;
    bool is_linear; /* Matrices lie as [outputs, inputs] after all, as GGUF has them. */
    int layer;
} gpt2;

static const char *module(const gpt2 *m, const char *name) {
    return BUILDER_NAME(m->builder, "h.%d.%s", m->layer, name);
}

static void enter(const gpt2 *m, const char *scope) {
    graph_scope(m->builder->g, "layers.%d.%s", m->layer, scope);
}

typedef struct {
    node_id weight, bias;
} affine;

static affine read_affine(const gpt2 *m, const char *name, int64_t inputs, int64_t outputs) {
    affine a = {0};
    name = module(m, name);
    a.weight = builder_weight(m->builder, WEIGHT_LINEAR, name, "weight",
                              m->is_linear ? SHAPE(outputs, inputs) : SHAPE(inputs, outputs));
    a.bias = builder_weight(m->builder, WEIGHT_PLAIN, name, "bias", SHAPE(outputs));
    builder_binding(m->builder, a.weight)->transposed = !m->is_linear;
    return a;
}

static node_id apply(const gpt2 *m, affine a, node_id x) {
    graph *g = m->builder->g;
    x = m->is_linear ? graph_linear(g, x, a.weight) : graph_matmul(g, x, a.weight);
    return graph_binary(g, OP_ADD, x, a.bias);
}

static node_id attend(const gpt2 *m, node_id x) {
    static const char *const scopes[] = {"q", "k", "v"};
    builder *b = m->builder;
    enter(m, "q");
    x = layer_norm(b, module(m, "ln_1"), x, m->epsilon);
    affine joined = read_affine(m, "attn.c_attn", m->hidden, 3 * m->hidden);
    node_id parts[3];
    for (int i = 0; i < 3; i++) {
        enter(m, scopes[i]);
        affine part;
        part.weight = graph_slice(b->g, joined.weight, !m->is_linear, i * m->hidden, m->hidden);
        part.bias = graph_slice(b->g, joined.bias, 0, i * m->hidden, m->hidden);
        parts[i] = apply(m, part, x);
    }
    enter(m, "attention");
    attention_spec spec = {m->heads, 1, m->hidden / m->heads, .scale = 1};
    spec.scale /= m->scale_by_width ? sqrt((double)spec.head_dim) : 1;
    spec.scale /= m->scale_by_depth ? m->layer + 1 : 1;
    attention_heads heads = layer_heads(b, &spec, parts[0], parts[1], parts[2]);
    x = layer_attention(b, &spec, heads.q, layer_remember(b, &spec, heads));
    enter(m, "o");
    return apply(m, read_affine(m, "attn.c_proj", m->hidden, m->hidden), x);
}

static node_id feed_forward(const gpt2 *m, node_id x) {
    graph *g = m->builder->g;
    enter(m, "up");
    x = layer_norm(m->builder, module(m, "ln_2"), x, m->epsilon);
    x = apply(m, read_affine(m, "mlp.c_fc", m->hidden, m->intermediate), x);
    x = graph_unary(g, m->activation, x);
    enter(m, "down");
    return apply(m, read_affine(m, "mlp.c_proj", m->intermediate, m->hidden), x);
}

/* transformers also accepts the key that other families use for a size, and prefers it. */
static const char *size_key(const config *c, const char *own, const char *common) {
    return config_find(c, common) ? common : own;
}

static gpt2 read_layers(builder *b) {
    config *c = b->config;
    gpt2 m = {.builder = b};
    m.hidden = config_size(c, size_key(c, "n_embd", "hidden_size"), 768);
    m.heads = config_size(c, size_key(c, "n_head", "num_attention_heads"), 12);
    m.intermediate = config_size(c, "n_inner", 4 * m.hidden);
    m.epsilon = config_real(c, "layer_norm_epsilon", 1e-5);
    m.activation = layer_activation(c, "activation_function", "gelu_new");
    m.scale_by_width = config_flag(c, "scale_attn_weights", true);
    m.scale_by_depth = config_flag(c, "scale_attn_by_inverse_layer_idx", false);
    m.is_linear = config_flag(c, "fata_linear_layout", false);
    config_refuse(c, "add_cross_attention", "cross-attention");
    if (m.hidden % m.heads) {
        config_fail(c, FATA_INVALID,
                    "n_embd is %" PRId64 ", expected a multiple of n_head, %" PRId64, m.hidden,
                    m.heads);
    }
    return m;
}

void gpt2_build(builder *b) {
    config *c = b->config;
    graph *g = b->g;
    gpt2 m = read_layers(b);
    builder_sizes sizes = {"transformer.", "wte", .hidden = m.hidden};
    sizes.vocabulary = config_size(c, "vocab_size", 50257);
    sizes.positions = config_size(c, size_key(c, "n_positions", "max_position_embeddings"), 1024);
    int64_t layers = config_int(c, size_key(c, "n_layer", "num_hidden_layers"), 12, 1, MAX_LAYERS);

    node_id x = builder_begin(b, &sizes);
    node_id position_table =
        builder_weight(b, WEIGHT_PLAIN, "wpe", "weight", SHAPE(sizes.positions, m.hidden));
    x = graph_binary(g, OP_ADD, x, graph_gather(g, position_table, 0, b->position));
    for (; m.layer < layers; m.layer++) {
        x = graph_binary(g, OP_ADD, x, attend(&m, x));
        x = graph_binary(g, OP_ADD, x, feed_forward(&m, x));
    }
    graph_scope(g, "head");
    x = layer_norm(b, "ln_f", x, m.epsilon);
    builder_end(b, x, config_flag(c, "tie_word_embeddings", true), 0);
}
