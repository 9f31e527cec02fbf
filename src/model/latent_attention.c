#include "model/latent_attention.h"

#include <math.h>

#include "ir/compose.h"

/* transformers gives the two inner norms this epsilon, whatever rms_norm_eps says. */
static const double EPSILON = 1e-6;

/* [rows, heads, 1, width] */
static node_id project_queries(const decoder_layer *l, const latent_spec *spec, node_id x,
                               int64_t width) {
    builder *b = l->builder;
    const char *name = "self_attn.q_proj";
    if (spec->query_rank) {
        decoder_enter(l, "q_latent");
        x = layer_replicated(b, decoder_module(l, "self_attn.q_a_proj"), x, spec->query_rank,
                             spec->bias);
        decoder_enter(l, "q");
        x = layer_rms_norm(b, decoder_module(l, "self_attn.q_a_layernorm"), x, EPSILON);
        name = "self_attn.q_b_proj";
    }
    x = layer_linear(b, decoder_module(l, name), x, spec->heads * width, false);
    return graph_reshape(b->g, x, SHAPE(ROWS_EXTENT, spec->heads, 1, width));
}

/* The cache of each row's request, [rows, positions, 1, latent + turned]. */
static node_id cache_latents(const decoder_layer *l, const latent_spec *spec, node_id x,
                             int64_t turned) {
    builder *b = l->builder;
    graph *g = b->g;
    decoder_enter(l, "kv_latent");
    x = layer_replicated(b, decoder_module(l, "self_attn.kv_a_proj_with_mqa"), x,
                         spec->latent + turned, spec->bias);
    decoder_enter(l, "attention");
    x = graph_reshape(g, x, SHAPE(ROWS_EXTENT, 1, spec->latent + turned));
    node_id latent = layer_rms_norm(b, decoder_module(l, "self_attn.kv_a_layernorm"),
                                    graph_slice(g, x, -1, 0, spec->latent), EPSILON);
    node_id key = rope_apply(b, &l->ropes[0], graph_slice(g, x, -1, spec->latent, turned));
    return layer_cache(b, "latents", graph_concat(g, latent, key, -1), 0);
}

/* kv_b_proj has each head's key above its value. Returns [heads, count, latent]. */
static node_id expansion(const decoder_layer *l, const latent_spec *spec, const char *name,
                         int64_t first, int64_t count) {
    builder *b = l->builder;
    const char *module = decoder_module(l, "self_attn.kv_b_proj");
    node_id stack =
        builder_weight(b, WEIGHT_LINEAR, module, name, SHAPE(spec->heads, count, spec->latent));
    builder_binding(b, stack)->excerpt =
        (weight_excerpt){EXCERPT_BANDS, BUILDER_NAME(b, "%s%s.weight", b->prefix, module), first,
                         spec->key_dim + spec->value_dim};
    return stack;
}

/* GGUF has kv_b_proj cut up already, into a matrix for each head, and its keys' are transposed.
 * Returns that stack [heads, outputs, inputs], or 0 if the checkpoint has none. */
static node_id stored_by_head(const decoder_layer *l, const char *name, shape s) {
    builder *b = l->builder;
    const char *module = decoder_module(l, name);
    if (!builder_has(b, module, "0.weight")) {
        return 0;
    }
    node_id stack = builder_weight(b, WEIGHT_LINEAR, module, "weight", s);
    builder_binding(b, stack)->before_index = BUILDER_NAME(b, "%s%s.", b->prefix, module);
    builder_binding(b, stack)->after_index = ".weight";
    return stack;
}

node_id layer_latent_attention(const decoder_layer *l, const latent_spec *spec, node_id x) {
    builder *b = l->builder;
    graph *g = b->g;
    int64_t rows = ROWS_EXTENT;
    const rope_spec *turning = &l->decoder->rope;
    int64_t turned = turning->head_dim;
    node_id q = project_queries(l, spec, x, spec->key_dim + turned);
    decoder_enter(l, "absorb");
    node_id keys =
        stored_by_head(l, "self_attn.k_b_proj", SHAPE(spec->heads, spec->latent, spec->key_dim));
    node_id absorbed = keys ? graph_linear(g, graph_slice(g, q, -1, 0, spec->key_dim), keys)
                            : graph_matmul(g, graph_slice(g, q, -1, 0, spec->key_dim),
                                           expansion(l, spec, "keys", 0, spec->key_dim));

    node_id cache = cache_latents(l, spec, x, turned);
    attention_past past = {.keys = graph_transpose(g, cache, SHAPE(0, 2, 3, 1))};
    past.values = graph_transpose(g, graph_slice(g, cache, -1, 0, spec->latent), SHAPE(0, 2, 1, 3));
    q = rope_apply(b, &l->ropes[0], graph_slice(g, q, -1, spec->key_dim, turned));
    q = graph_reshape(g, graph_concat(g, absorbed, q, -1),
                      SHAPE(rows, 1, spec->heads, spec->latent + turned));
    double scale = rope_score_factor(b, turning) / sqrt((double)(spec->key_dim + turned));
    x = layer_attention(b, &(attention_spec){1, spec->heads, .scale = scale}, q, past);

    decoder_enter(l, "expand");
    x = graph_reshape(g, x, SHAPE(rows, spec->heads, 1, spec->latent));
    node_id values =
        stored_by_head(l, "self_attn.v_b_proj", SHAPE(spec->heads, spec->value_dim, spec->latent));
    values = values ? values : expansion(l, spec, "values", spec->key_dim, spec->value_dim);
    x = graph_linear(g, x, values);
    return graph_reshape(g, x, SHAPE(rows, spec->heads * spec->value_dim));
}
