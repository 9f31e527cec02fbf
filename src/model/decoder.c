#include "model/decoder.h"

#include <inttypes.h>
#include <math.h>

#include "base/util.h"
#include "ir/compose.h"

#define OR(value, otherwise) ((value) != 0 ? (value) : (otherwise))

attention_spec decoder_heads(config *c, int64_t heads, int64_t kv_heads, int64_t head_dim) {
    if (heads % kv_heads) {
        config_fail(c, FATA_INVALID,
                    "num_attention_heads is %" PRId64
                    ", expected a multiple of num_key_value_heads, %" PRId64,
                    heads, kv_heads);
    }
    return (attention_spec){kv_heads, heads / kv_heads, head_dim,
                            .scale = 1 / sqrt((double)head_dim)};
}

static attention_spec read_attention(config *c, const decoder_defaults *defaults, int64_t hidden) {
    int64_t heads = config_int(c, "num_attention_heads", OR(defaults->heads, 32), 1, MAX_HEADS);
    bool ungrouped = !defaults->kv_heads || config_is_null(c, "num_key_value_heads");
    int64_t kv_heads =
        config_size(c, "num_key_value_heads", ungrouped ? heads : defaults->kv_heads);
    int64_t head_dim =
        config_int(c, "head_dim", OR(defaults->head_dim, hidden / heads), 1, MAX_HEAD_DIM);
    return decoder_heads(c, heads, kv_heads, head_dim);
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

bool decoder_lists_layer(config *c, const char *key, int layer) {
    const json *listed = config_find(c, key);
    bool found = false;
    bool valid = !listed || json_kind_of(listed) == JSON_ARRAY;
    for (size_t i = 0; valid && i < json_count(listed); i++) {
        valid = json_is_whole(json_at(listed, i));
        found |= json_int(json_at(listed, i), -1) == layer;
    }
    if (!valid) {
        config_fail(c, FATA_INVALID, "%s is not a list of layers' numbers", key);
    }
    return found;
}

void decoder_alternate(config *c, decoder *d, int64_t period) {
    for (int i = 0; i < d->layers && !config_find(c, "layer_types"); i++) {
        d->slides[i] = (i + 1) % period != 0;
    }
}

void decoder_split_rope(decoder *d, double sliding_theta) {
    d->rope.layer_type = "full_attention";
    d->sliding_rope = d->rope;
    d->sliding_rope.name = "sliding_rope";
    d->sliding_rope.layer_type = "sliding_attention";
    d->sliding_rope.scaling_key = NULL;
    d->sliding_rope.theta = sliding_theta;
}

void decoder_slide_all(decoder *d) {
    for (int i = 0; i < d->layers; i++) {
        d->slides[i] = true;
    }
}

decoder decoder_read_wrapped(builder *b, decoder (*read)(builder *b)) {
    config *c = b->config;
    bool tied = config_flag(c, "tie_word_embeddings", true);
    c->inner = config_find(c, "text_config");
    if (json_kind_of(c->inner) != JSON_OBJECT) {
        config_fail(c, FATA_INVALID, "text_config is missing or not an object");
    }
    if (!config_flag(c, "is_causal", true)) {
        config_fail(c, FATA_UNSUPPORTED,
                    "text_config.is_causal is false; Fata only generates text");
    }
    int64_t end_id = json_int(config_find(c, "eos_token_id"), -1);
    b->manifest->end_id =
        end_id >= 0 && end_id <= INT32_MAX ? (int32_t)end_id : b->manifest->end_id;
    decoder d = read(b);
    d.tied = tied;
    /* transformers has one set of names in memory, and another in some files. */
    d.sizes.prefix = "model.language_model.";
    if (b->checkpoint &&
        checkpoint_has(b->checkpoint, "language_model.model.embed_tokens.weight")) {
        d.sizes.prefix = "language_model.model.";
        b->head_name = "language_model." HEAD_WEIGHT;
    }
    return d;
}

const char *decoder_module(const decoder_layer *l, const char *name) {
    return BUILDER_NAME(l->builder, "layers.%d.%s", l->index, name);
}

void decoder_enter(const decoder_layer *l, const char *name) {
    graph_scope(l->builder->g, "%s", decoder_module(l, name));
}

node_id decoder_norm(const decoder_layer *l, const char *name, node_id x) {
    return l->decoder->norm(l->builder, decoder_module(l, name), x, l->decoder->epsilon);
}

bool decoder_shares_cache(const decoder_layer *l) {
    return l->index >= l->decoder->layers - l->decoder->sharing_layers;
}

static attention_spec attention_of(const decoder_layer *l) {
    const decoder *d = l->decoder;
    bool slides = d->slides[l->index];
    attention_spec spec =
        slides && d->sliding_attention.kv_heads ? d->sliding_attention : d->attention;
    spec.window = slides ? d->window : 0;
    if (d->sinks) {
        node_id sinks = builder_weight(l->builder, WEIGHT_PLAIN, decoder_module(l, "self_attn"),
                                       "sinks", SHAPE(spec.kv_heads * spec.group));
        spec.sinks = graph_reshape(l->builder->g, sinks, SHAPE(spec.kv_heads, spec.group, 1));
    }
    return spec;
}

/* Projects the first `count` of q, k and v. */
static void project(const decoder_layer *l, const attention_spec *spec, node_id x, int count,
                    node_id parts[3]) {
    static const char *const names[] = {"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
    builder *b = l->builder;
    int64_t kv_width = spec->kv_heads * spec->head_dim;
    int64_t widths[] = {kv_width * spec->group, kv_width, kv_width};
    const char *scopes[] = {decoder_module(l, "q"), decoder_module(l, "k"), decoder_module(l, "v")};
    if (l->decoder->fused) {
        layer_fused_linear(b, decoder_module(l, "self_attn.qkv_proj"), x, 3, widths, scopes, parts);
    }
    for (int i = 0; i < count && !l->decoder->fused; i++) {
        graph_scope(b->g, "%s", scopes[i]);
        parts[i] = layer_linear(b, decoder_module(l, names[i]), x, widths[i], l->decoder->qkv_bias);
    }
    decoder_enter(l, "attention");
}

/* Checkpoints keep the projections of keys and values, though such a layer does not use them. */
static attention_heads share_heads(const decoder_layer *l, const attention_spec *spec, node_id x) {
    static const char *const unused[] = {"self_attn.k_proj", "self_attn.k_norm",
                                         "self_attn.v_proj"};
    builder *b = l->builder;
    bool slides = l->decoder->slides[l->index];
    attention_heads heads = l->heads[slides];
    if (!heads.k) {
        config_fail(b->config, FATA_INVALID,
                    "layer %d shares keys and values, but no earlier layer of its type has any",
                    l->index);
    }
    for (int i = 0; i < COUNT_OF(unused); i++) {
        builder_ignore(b, decoder_module(l, unused[i]));
    }
    node_id parts[3];
    project(l, spec, x, 1, parts);
    x = graph_reshape(b->g, parts[0],
                      SHAPE(ROWS_EXTENT, spec->kv_heads, spec->group, spec->head_dim));
    x = l->decoder->head_norms ? decoder_norm(l, "self_attn.q_norm", x) : x;
    heads.q = rope_apply(b, &l->ropes[slides], x);
    return heads;
}

static attention_heads make_heads(const decoder_layer *l, const attention_spec *spec, node_id x) {
    builder *b = l->builder;
    const decoder *d = l->decoder;
    bool slides = d->slides[l->index];
    int count = d->keys_are_values && !slides ? 2 : 3;
    node_id parts[3];
    project(l, spec, x, count, parts);
    attention_heads heads = layer_heads(b, spec, parts[0], parts[1], parts[count - 1]);
    if (d->head_norms) {
        heads.q = decoder_norm(l, "self_attn.q_norm", heads.q);
        heads.k = decoder_norm(l, "self_attn.k_norm", heads.k);
    }
    heads.v = d->value_norms ? graph_rms_norm(b->g, heads.v, d->epsilon) : heads.v;
    heads.q = rope_apply(b, &l->ropes[slides], heads.q);
    heads.k = rope_apply(b, &l->ropes[slides], heads.k);
    return heads;
}

/* A layer that shares keys and values appends them to a cache of its own, so its kernel need not
 * wait at a barrier for the other's append. The engine gives both caches one memory. */
static node_id attend_by_groups(decoder_layer *l, node_id x) {
    attention_spec spec = attention_of(l);
    attention_heads *heads = &l->heads[l->decoder->slides[l->index]];
    *heads = decoder_shares_cache(l) ? share_heads(l, &spec, x) : make_heads(l, &spec, x);
    return layer_attention(l->builder, &spec, heads->q, layer_remember(l->builder, &spec, *heads));
}

static node_id attend(decoder_layer *l) {
    const decoder *d = l->decoder;
    decoder_enter(l, "q");
    node_id x = decoder_norm(l, "input_layernorm", l->residual);
    x = d->attend ? d->attend(l, x) : attend_by_groups(l, x);
    decoder_enter(l, "o");
    x = layer_linear(l->builder, decoder_module(l, "self_attn.o_proj"), x, d->sizes.hidden,
                     d->output_bias);
    return d->post_norms ? decoder_norm(l, "post_attention_layernorm", x) : x;
}

node_id decoder_mlp(const decoder_layer *l, const char *name, int64_t width, const char *down,
                    node_id x) {
    builder *b = l->builder;
    const decoder *d = l->decoder;
    const char *module = decoder_module(l, name);
    node_id parts[2];
    if (d->fused) {
        const char *scopes[] = {b->g->scope, b->g->scope};
        layer_fused_linear(b, BUILDER_NAME(b, "%s.gate_up_proj", module), x, 2,
                           (int64_t[]){width, width}, scopes, parts);
    } else {
        parts[0] = layer_linear(b, BUILDER_NAME(b, "%s.gate_proj", module), x, width, d->mlp_bias);
        parts[1] = layer_linear(b, BUILDER_NAME(b, "%s.up_proj", module), x, width, d->mlp_bias);
    }
    x = graph_binary(b->g, OP_MUL, graph_unary(b->g, d->activation, parts[0]), parts[1]);
    decoder_enter(l, down);
    return layer_linear(b, BUILDER_NAME(b, "%s.down_proj", module), x, d->sizes.hidden,
                        d->mlp_bias);
}

static node_id feed_forward(const decoder_layer *l) {
    const decoder *d = l->decoder;
    decoder_enter(l, "gate_up");
    const char *norm = d->post_norms ? "pre_feedforward_layernorm" : "post_attention_layernorm";
    node_id x = decoder_norm(l, norm, l->residual);
    node_id y = d->mlp ? d->mlp(l, x) : 0;
    y = y ? y : decoder_mlp(l, "mlp", d->intermediate, "down", x);
    return d->post_norms ? decoder_norm(l, "post_feedforward_layernorm", y) : y;
}

void decoder_build(builder *b, const decoder *d) {
    builder_sizes sizes = d->sizes;
    sizes.positions = rope_max_positions(b, &d->rope);
    decoder_layer l = {b, d,
                       .residual = layer_scale(b, builder_begin(b, &sizes), d->embedding_scale)};
    l.layer_inputs = d->begin ? d->begin(b, d, l.residual) : 0;
    l.ropes[0] = d->make_rope(b, &d->rope);
    l.ropes[1] = d->sliding_rope.name ? d->make_rope(b, &d->sliding_rope) : l.ropes[0];
    for (; l.index < d->layers; l.index++) {
        l.residual = graph_binary(b->g, OP_ADD, l.residual, attend(&l));
        l.residual = graph_binary(b->g, OP_ADD, l.residual, feed_forward(&l));
        l.residual = d->end_layer ? d->end_layer(&l, l.residual) : l.residual;
    }
    graph_scope(b->g, "head");
    builder_end(b, d->norm(b, "norm", l.residual, d->epsilon), d->tied, d->logit_cap);
}
