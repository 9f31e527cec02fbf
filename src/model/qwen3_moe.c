/* Qwen3-MoE: Qwen3 with a mixture of experts in place of most MLPs. */
#include "model/experts.h"
#include "model/families.h"

static node_id mixture(builder *b, const decoder *d, int layer, const char *prefix, node_id x) {
    config *c = b->config;
    experts_spec spec = {"mlp", "gate_proj", "up_proj", "down_proj", .count = 0};
    spec.count = config_int(c, "num_experts", 128, 1, MAX_EXPERTS);
    spec.chosen = config_int(c, "num_experts_per_tok", 8, 1, MAX_CHOSEN);
    spec.intermediate = config_size(c, "moe_intermediate_size", 768);
    spec.normalises = config_flag(c, "norm_topk_prob", false);
    (void)layer;
    return layer_experts(b, d, &spec, prefix, x);
}

void qwen3_moe_build(builder *b) {
    decoder d = qwen_read(b->config, 0);
    d.qkv_bias = d.output_bias = config_flag(b->config, "attention_bias", false);
    d.head_norms = true;
    d.mlp = mixture;
    decoder_build(b, &d);
}
