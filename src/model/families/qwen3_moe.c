/* Qwen3-MoE: Qwen3 with a mixture of experts in place of most MLPs. */
#include "model/experts.h"
#include "model/families/families.h"

static bool is_dense(config *c, int layer) {
    bool is_listed = decoder_lists_layer(c, "mlp_only_layers", layer);
    return (layer + 1) % config_size(c, "decoder_sparse_step", 1) != 0 || is_listed;
}

static node_id mixture(const decoder_layer *l, node_id x) {
    config *c = l->builder->config;
    experts_spec spec = experts_read(c, (experts_defaults){.count = 128, .chosen = 8});
    spec.intermediate = config_size(c, "moe_intermediate_size", 768);
    spec.normalises = config_flag(c, "norm_topk_prob", false);
    return is_dense(c, l->index) ? 0 : layer_experts(l, &spec, x, x);
}

void qwen3_moe_build(builder *b) {
    config *c = b->config;
    decoder d = decoder_read(c, &(decoder_defaults){.vocabulary = 151936,
                                                    .intermediate = 6144,
                                                    .positions = 32768,
                                                    .kv_heads = 4,
                                                    .hidden = 2048,
                                                    .layers = 24});
    decoder_read_window(c, &d, 4096, 0);
    decoder_slide_all(&d);
    d.window = config_flag(c, "use_sliding_window", false) ? d.window : 0;
    d.qkv_bias = d.output_bias = config_flag(c, "attention_bias", false);
    d.head_norms = true;
    d.mlp = mixture;
    experts_build(b, &d);
}
