/* DeepSeek-V3 and GLM-4.7-Flash: latent attention, and experts with sigmoid scores beside a shared
 * one. Their layers for multi-token prediction (MTP) are passed over. */
#include <inttypes.h>

#include "model/experts.h"
#include "model/families/families.h"
#include "model/latent_attention.h"

/* The defaults in which the two differ. */
typedef struct {
    decoder_defaults decoder;
    int64_t query_rank, key_dim, value_dim;
    int64_t experts, chosen, intermediate, groups, chosen_groups;
    double scale;
} variant;

// clang-format off
static const variant DEEPSEEK = {
    {129280, 18432, 4096, .head_dim = 64, .hidden = 7168, .layers = 61, .heads = 128},
    1536, 128, 128, 256, 8, 2048, 8, 4, 2.5};
static const variant GLM = {
    {154880, 10240, 202752, .head_dim = 64, .hidden = 2048, .layers = 47, .heads = 20, .epsilon = 1e-5},
    768, 192, 256, 64, 4, 1536, 1, 1, 1.8};
// clang-format on

static const variant *variant_of(const builder *b) {
    return strcmp(b->manifest->model_type, "glm4_moe_lite") == 0 ? &GLM : &DEEPSEEK;
}

/* As in transformers, null counts as false. */
static bool is_on(config *c, const char *key) {
    return config_flag(c, key, !config_is_null(c, key));
}

static node_id attend(const decoder_layer *l, node_id x) {
    config *c = l->builder->config;
    const variant *v = variant_of(l->builder);
    const attention_spec *usual = &l->decoder->attention;
    latent_spec spec = {.heads = usual->kv_heads * usual->group, .bias = l->decoder->output_bias};
    spec.query_rank =
        config_is_null(c, "q_lora_rank") ? 0 : config_size(c, "q_lora_rank", v->query_rank);
    spec.latent = config_int(c, "kv_lora_rank", 512, 1, MAX_HEAD_DIM);
    spec.key_dim = config_int(c, "qk_nope_head_dim", v->key_dim, 1, MAX_HEAD_DIM);
    spec.value_dim = config_int(c, "v_head_dim", v->value_dim, 1, MAX_HEAD_DIM);
    return layer_latent_attention(l, &spec, x);
}

static bool is_dense(const decoder_layer *l) {
    config *c = l->builder->config;
    if (variant_of(l->builder) == &DEEPSEEK) {
        return l->index < config_int(c, "first_k_dense_replace", 3, 0, INT64_MAX);
    }
    const json *types = config_find(c, "mlp_layer_types");
    const char *type = json_string(json_at(types, (size_t)l->index), NULL);
    if (types && (!type || (strcmp(type, "dense") != 0 && strcmp(type, "sparse") != 0))) {
        config_fail(c, FATA_INVALID, "mlp_layer_types has neither dense nor sparse for layer %d",
                    l->index);
    }
    return type ? strcmp(type, "dense") == 0 : l->index == 0;
}

static node_id mixture(const decoder_layer *l, node_id x) {
    config *c = l->builder->config;
    const variant *v = variant_of(l->builder);
    experts_spec spec =
        experts_read(c, (experts_defaults){v->experts, v->chosen, .count_key = "n_routed_experts"});
    experts_read_groups(c, &spec, v->groups, v->chosen_groups);
    spec.intermediate = config_size(c, "moe_intermediate_size", v->intermediate);
    spec.sigmoid = true;
    spec.normalises = is_on(c, "norm_topk_prob");
    spec.scale = config_real(c, "routed_scaling_factor", v->scale);
    spec.selection_bias = "mlp.gate.e_score_correction_bias";
    spec.shared = "mlp.shared_experts";
    spec.shared_intermediate =
        spec.intermediate * config_int(c, "n_shared_experts", 1, 0, MAX_EXPERTS);
    return is_dense(l) ? 0 : layer_experts(l, &spec, x, x);
}

/* DeepSeek's own code heeds these keys, and transformers assumes these values. */
static void refuse_other_routing(config *c) {
    if (strcmp(config_string(c, "scoring_func", "sigmoid"), "sigmoid") != 0 ||
        strcmp(config_string(c, "topk_method", "noaux_tc"), "noaux_tc") != 0 ||
        config_size(c, "moe_layer_freq", 1) != 1) {
        config_fail(c, FATA_UNSUPPORTED,
                    "Fata supports only the scoring_func sigmoid, the topk_method noaux_tc and a "
                    "moe_layer_freq of 1");
    }
}

void deepseek_v3_build(builder *b) {
    config *c = b->config;
    decoder d = decoder_read(c, &variant_of(b)->decoder);
    refuse_other_routing(c);
    d.rope.head_dim = config_int(c, "qk_rope_head_dim", 64, 1, MAX_HEAD_DIM);
    d.make_rope = is_on(c, "rope_interleave") ? rope_interleaved : rope_halves;
    d.output_bias = config_flag(c, "attention_bias", false);
    d.attend = attend;
    d.mlp = mixture;
    experts_build(b, &d);
    int64_t drafting = config_int(c, "num_nextn_predict_layers", 1, 0, MAX_LAYERS);
    for (int64_t i = d.layers; i < d.layers + drafting; i++) {
        builder_ignore(b, BUILDER_NAME(b, "layers.%" PRId64, i));
    }
}
