/* Gemma 4's text model. Its full layers have wider heads than its sliding ones. The 26B runs
 * experts beside each MLP. The E models give each layer an embedding, and their last layers share
 * KV. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "ir/compose.h"
#include "model/experts.h"
#include "model/families/families.h"

#define ROPE_DEFAULTS                                                             \
    "\"rope_parameters\": {\"full_attention\": {\"rope_type\": \"proportional\"," \
    "\"partial_rotary_factor\": 0.25}}"

static const char DEFAULTS[] = "{" ROPE_DEFAULTS "}";
static const char UNIFIED_DEFAULTS[] =
    "{\"max_position_embeddings\": 262144, \"sliding_window\": 1024,"
    "\"hidden_size_per_layer_input\": 0, " ROPE_DEFAULTS "}";

/* [rows, layers, width], or 0. */
static node_id embed_for_layers(builder *b, const decoder *d, node_id x) {
    graph *g = b->g;
    int64_t width = config_int(b->config, "hidden_size_per_layer_input", 256, 0, CONFIG_MAX_SIZE);
    if (!width) {
        return 0;
    }
    shape all = SHAPE(ROWS_EXTENT, d->layers, width);
    int64_t vocabulary = config_size(b->config, "vocab_size_per_layer_input", 262144);
    graph_scope(g, "layer_inputs");
    x = layer_replicated(b, "per_layer_model_projection", x, d->layers * width, false);
    x = graph_reshape(g, layer_scale(b, x, 1 / sqrt((double)d->sizes.hidden)), all);
    x = layer_rms_norm(b, "per_layer_projection_norm", x, d->epsilon);
    node_id table = builder_weight(b, WEIGHT_EMBEDDING, "embed_tokens_per_layer", "weight",
                                   SHAPE(vocabulary, d->layers * width));
    node_id own = graph_reshape(g, graph_gather(g, table, 0, b->token), all);
    x = graph_binary(g, OP_ADD, x, layer_scale(b, own, sqrt((double)width)));
    return layer_scale(b, x, sqrt(0.5));
}

static node_id end_layer(const decoder_layer *l, node_id x) {
    builder *b = l->builder;
    graph *g = b->g;
    if (l->layer_inputs) {
        int64_t width = layer_width(g, l->layer_inputs);
        decoder_enter(l, "input_gate");
        node_id y = layer_replicated(b, decoder_module(l, "per_layer_input_gate"), x, width, false);
        /* The layer's number is data, so that all layers share one kernel's code. */
        const float *number = arena_copy(g->arena, &(float){(float)l->index}, sizeof *number);
        node_id index =
            graph_cast(g, builder_table(b, decoder_module(l, "index"), number, 1), DTYPE_I32);
        node_id own =
            graph_reshape(g, graph_gather(g, l->layer_inputs, 1, index), SHAPE(ROWS_EXTENT, width));
        y = graph_binary(g, OP_MUL, graph_unary(g, l->decoder->activation, y), own);
        decoder_enter(l, "input");
        y = layer_replicated(b, decoder_module(l, "per_layer_projection"), y, layer_width(g, x),
                             false);
        x = graph_binary(g, OP_ADD, x, decoder_norm(l, "post_per_layer_input_norm", y));
    }
    const char *layer = BUILDER_NAME(b, "layers.%d", l->index);
    return graph_binary(g, OP_MUL, x,
                        builder_weight(b, WEIGHT_GAIN, layer, "layer_scalar", SHAPE(1)));
}

static node_id mixture(const decoder_layer *l) {
    builder *b = l->builder;
    graph *g = b->g;
    int64_t hidden = l->decoder->sizes.hidden;
    experts_spec spec = experts_read(b->config, (experts_defaults){.chosen_key = "top_k_experts"});
    spec.module = "experts";
    spec.router = "router.proj";
    spec.expert_scales = "router.per_expert_scale";
    spec.intermediate = config_size(b->config, "moe_intermediate_size", 0);
    spec.normalises = true;
    node_id gain =
        builder_weight(b, WEIGHT_GAIN, decoder_module(l, "router"), "scale", SHAPE(hidden));
    node_id routed =
        graph_binary(g, OP_MUL, graph_rms_norm(g, l->residual, l->decoder->epsilon), gain);
    routed = layer_scale(b, routed, 1 / sqrt((double)hidden));
    return layer_experts(l, &spec, routed,
                         decoder_norm(l, "pre_feedforward_layernorm_2", l->residual));
}

static node_id feed_forward(const decoder_layer *l, node_id x) {
    config *c = l->builder->config;
    bool doubles = config_flag(c, "use_double_wide_mlp", false) && decoder_shares_cache(l);
    int64_t width = l->decoder->intermediate * (doubles ? 2 : 1);
    if (!config_flag(c, "enable_moe_block", false)) {
        return decoder_mlp(l, "mlp", width, "down", x);
    }
    decoder_enter(l, "shared_gate_up");
    x = decoder_norm(l, "post_feedforward_layernorm_1",
                     decoder_mlp(l, "mlp", width, "shared_down", x));
    node_id y = decoder_norm(l, "post_feedforward_layernorm_2", mixture(l));
    return graph_binary(l->builder->g, OP_ADD, x, y);
}

/* transformers writes the full layers' heads as an entry of per_layer_config for each of them. */
static void read_layer_configs(config *c, const decoder *d, int64_t *width, int64_t *kv_heads) {
    const attention_spec *usual = &d->sliding_attention;
    int64_t sizes[MAX_LAYERS][2] = {{0}};
    for (json_member layer = {0}; json_next(config_find(c, "per_layer_config"), &layer);) {
        char *end;
        long index = strtol(layer.key, &end, 10);
        for (json_member m = {0}; json_next(layer.value, &m);) {
            bool is_count = strcmp(m.key, "num_key_value_heads") == 0;
            int64_t value = json_int(m.value, 0);
            if (*end || index < 0 || index >= d->layers || value < 1 || value > MAX_HEAD_DIM ||
                (!is_count && strcmp(m.key, "head_dim") != 0)) {
                config_fail(c, FATA_UNSUPPORTED,
                            "per_layer_config has %s.%s; Fata supports a layer's head_dim and "
                            "num_key_value_heads",
                            layer.key, m.key);
                return;
            }
            sizes[index][is_count] = value;
        }
    }
    for (int64_t i = d->layers - 1; i >= 0; i--) {
        int64_t own_width = sizes[i][0] ? sizes[i][0] : usual->head_dim;
        int64_t own_heads = sizes[i][1] ? sizes[i][1] : usual->kv_heads;
        if (i == d->layers - 1) {
            *width = own_width;
            *kv_heads = own_heads;
        }
        if (own_width != (d->slides[i] ? usual->head_dim : *width) ||
            own_heads != (d->slides[i] ? usual->kv_heads : *kv_heads)) {
            config_fail(c, FATA_UNSUPPORTED,
                        "per_layer_config gives layer %" PRId64 " heads of its own; Fata supports "
                        "one change for all full layers",
                        i);
        }
    }
}

static void read_full_heads(config *c, decoder *d) {
    d->sliding_attention = d->attention;
    int64_t heads = d->attention.kv_heads * d->attention.group;
    int64_t width = config_int(c, "global_head_dim", 512, 1, MAX_HEAD_DIM);
    int64_t kv_heads = d->attention.kv_heads;
    if (config_find(c, "per_layer_config")) {
        read_layer_configs(c, d, &width, &kv_heads);
    } else if (d->keys_are_values) {
        kv_heads = config_size(c, "num_global_key_value_heads", kv_heads);
    }
    d->attention = decoder_heads(c, heads, kv_heads, width);
    d->attention.scale = d->sliding_attention.scale = 1;
    d->rope.head_dim = d->attention.head_dim;
}

static decoder read_text(builder *b) {
    config *c = b->config;
    builder_defaults(b, strstr(b->manifest->model_type, "unified") ? UNIFIED_DEFAULTS : DEFAULTS);
    decoder d = gemma_read(c, 262144, 30);
    decoder_read_window(c, &d, 512, 0);
    decoder_alternate(c, &d, 6);
    d.slides[d.layers - 1] = false;
    decoder_split_rope(&d, 10000);
    d.rope.scaling_key = NULL;
    d.keys_are_values = config_flag(c, "attention_k_eq_v", false);
    read_full_heads(c, &d);
    d.sharing_layers = config_int(c, "num_kv_shared_layers", 0, 0, d.layers - 1);
    d.logit_cap = config_real(c, "final_logit_softcapping", 0);
    d.value_norms = b->has_experts = b->has_layer_configs = true;
    d.begin = embed_for_layers;
    d.mlp = feed_forward;
    d.end_layer = end_layer;
    if (strcmp(config_string(c, "use_bidirectional_attention", "vision"), "vision") != 0) {
        config_refuse(c, "use_bidirectional_attention", "attention to later tokens");
    }
    return d;
}

void gemma4_text_build(builder *b) {
    decoder d = read_text(b);
    decoder_build(b, &d);
}

void gemma4_build(builder *b) {
    decoder d = decoder_read_wrapped(b, read_text);
    decoder_build(b, &d);
}
