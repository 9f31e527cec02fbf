/* A row for each architecture, with the names of its tensors and the function that writes its
 * config. */
#include "base/util.h"
#include "gguf/architectures.h"

#define YARN_WEIGHT ".rope.scaling.yarn_log_multiplier"
#define LAYER(stored, name) "blk.#." stored, "model.layers.#." name

static const module_name decoder_modules[] = {
    {"token_embd", "model.embed_tokens", .role = TENSOR_USUAL},
    {"output_norm", "model.norm", .role = TENSOR_NORM},
    {"output", "lm_head", .role = TENSOR_USUAL},
    {LAYER("attn_norm", "input_layernorm"), .role = TENSOR_NORM},
    {LAYER("attn_q", "self_attn.q_proj"), .role = TENSOR_QUERY},
    {LAYER("attn_k", "self_attn.k_proj"), .role = TENSOR_KEY},
    {LAYER("attn_v", "self_attn.v_proj"), .role = TENSOR_USUAL},
    {LAYER("attn_q_norm", "self_attn.q_norm"), .role = TENSOR_NORM},
    {LAYER("attn_k_norm", "self_attn.k_norm"), .role = TENSOR_NORM},
    {LAYER("attn_output", "self_attn.o_proj"), .role = TENSOR_USUAL},
    {LAYER("ffn_norm", "post_attention_layernorm"), .role = TENSOR_NORM},
    {LAYER("ffn_gate", "mlp.gate_proj"), .role = TENSOR_USUAL},
    {LAYER("ffn_up", "mlp.up_proj"), .role = TENSOR_USUAL},
    {LAYER("ffn_down", "mlp.down_proj"), .role = TENSOR_USUAL},
    {LAYER("ffn_gate_inp", "mlp.gate"), .role = TENSOR_ROUTER},
    {LAYER("ffn_gate_exps", "mlp.experts.*.gate_proj"), .role = TENSOR_EXPERTS},
    {LAYER("ffn_up_exps", "mlp.experts.*.up_proj"), .role = TENSOR_EXPERTS},
    {LAYER("ffn_down_exps", "mlp.experts.*.down_proj"), .role = TENSOR_EXPERTS},
    {0},
};

static const module_name gemma3_modules[] = {
    {LAYER("post_attention_norm", "post_attention_layernorm"), .role = TENSOR_NORM},
    {LAYER("ffn_norm", "pre_feedforward_layernorm"), .role = TENSOR_NORM},
    {LAYER("post_ffw_norm", "post_feedforward_layernorm"), .role = TENSOR_NORM},
    {0},
};

static const module_name gemma4_modules[] = {
    {"per_layer_token_embd", "model.embed_tokens_per_layer", .role = TENSOR_USUAL},
    {"per_layer_model_proj", "model.per_layer_model_projection", .role = TENSOR_USUAL},
    {"per_layer_proj_norm", "model.per_layer_projection_norm", .role = TENSOR_NORM},
    {LAYER("inp_gate", "per_layer_input_gate"), .role = TENSOR_USUAL},
    {LAYER("proj", "per_layer_projection"), .role = TENSOR_USUAL},
    {LAYER("post_norm", "post_per_layer_input_norm"), .role = TENSOR_NORM},
    {LAYER("layer_output_scale.weight", "layer_scalar"), .is_whole = true},
    {LAYER("pre_ffw_norm_2", "pre_feedforward_layernorm_2"), .role = TENSOR_NORM},
    {LAYER("post_ffw_norm_1", "post_feedforward_layernorm_1"), .role = TENSOR_NORM},
    {LAYER("post_ffw_norm_2", "post_feedforward_layernorm_2"), .role = TENSOR_NORM},
    {LAYER("ffn_gate_inp", "router.proj"), .role = TENSOR_ROUTER},
    {LAYER("ffn_gate_inp.scale", "router.scale"), .is_whole = true},
    {LAYER("ffn_down_exps.scale", "router.per_expert_scale"), .is_whole = true},
    {LAYER("ffn_gate_up_exps", "experts.*.gate_proj"), .role = TENSOR_GATES_AND_UPS},
    {LAYER("ffn_gate_exps", "experts.*.gate_proj"), .role = TENSOR_EXPERTS},
    {LAYER("ffn_up_exps", "experts.*.up_proj"), .role = TENSOR_EXPERTS},
    {LAYER("ffn_down_exps", "experts.*.down_proj"), .role = TENSOR_EXPERTS},
    {0},
};

static const module_name gpt_oss_modules[] = {
    {LAYER("post_attention_norm", "post_attention_layernorm"), .role = TENSOR_NORM},
    {LAYER("attn_sinks.weight", "self_attn.sinks"), .is_whole = true},
    {LAYER("ffn_gate_inp", "mlp.router"), .role = TENSOR_ROUTER},
    {LAYER("ffn_gate_exps.bias", "mlp.experts.gate_proj_bias"), TENSOR_TABLE, true},
    {LAYER("ffn_up_exps.bias", "mlp.experts.up_proj_bias"), TENSOR_TABLE, true},
    {LAYER("ffn_down_exps.bias", "mlp.experts.down_proj_bias"), TENSOR_TABLE, true},
    {0},
};

static const module_name deepseek2_modules[] = {
    {LAYER("attn_q_a", "self_attn.q_a_proj"), .role = TENSOR_USUAL},
    {LAYER("attn_q_a_norm", "self_attn.q_a_layernorm"), .role = TENSOR_NORM},
    {LAYER("attn_q_b", "self_attn.q_b_proj"), .role = TENSOR_USUAL},
    {LAYER("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"), .role = TENSOR_USUAL},
    {LAYER("attn_kv_a_norm", "self_attn.kv_a_layernorm"), .role = TENSOR_NORM},
    {LAYER("attn_kv_b", "self_attn.kv_b_proj"), .role = TENSOR_USUAL},
    {LAYER("attn_k_b", "self_attn.k_b_proj.*"), .role = TENSOR_EXPERTS},
    {LAYER("attn_v_b", "self_attn.v_b_proj.*"), .role = TENSOR_EXPERTS},
    {LAYER("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"), .is_whole = true},
    {LAYER("ffn_gate_shexp", "mlp.shared_experts.gate_proj"), .role = TENSOR_USUAL},
    {LAYER("ffn_up_shexp", "mlp.shared_experts.up_proj"), .role = TENSOR_USUAL},
    {LAYER("ffn_down_shexp", "mlp.shared_experts.down_proj"), .role = TENSOR_USUAL},
    {0},
};

static const module_name lfm2_modules[] = {
    {"token_embd_norm", "model.embedding_norm", .role = TENSOR_NORM},
    {LAYER("attn_norm", "operator_norm"), .role = TENSOR_NORM},
    {LAYER("attn_q_norm", "self_attn.q_layernorm"), .role = TENSOR_NORM},
    {LAYER("attn_k_norm", "self_attn.k_layernorm"), .role = TENSOR_NORM},
    {LAYER("attn_output", "self_attn.out_proj"), .role = TENSOR_USUAL},
    {LAYER("shortconv.in_proj", "conv.in_proj"), .role = TENSOR_USUAL},
    {LAYER("shortconv.conv", "conv.conv"), .role = TENSOR_TAPS},
    {LAYER("shortconv.out_proj", "conv.out_proj"), .role = TENSOR_USUAL},
    {LAYER("ffn_norm", "ffn_norm"), .role = TENSOR_NORM},
    {LAYER("ffn_gate", "feed_forward.w1"), .role = TENSOR_USUAL},
    {LAYER("ffn_down", "feed_forward.w2"), .role = TENSOR_USUAL},
    {LAYER("ffn_up", "feed_forward.w3"), .role = TENSOR_USUAL},
    {0},
};

static const module_name phi3_modules[] = {
    {LAYER("attn_qkv", "self_attn.qkv_proj"), .role = TENSOR_USUAL},
    {LAYER("ffn_up", "mlp.gate_up_proj"), .role = TENSOR_USUAL},
    {0},
};

static const module_name gpt2_modules[] = {
    {"token_embd", "transformer.wte", .role = TENSOR_USUAL},
    {"position_embd", "transformer.wpe", .role = TENSOR_TABLE},
    {"output_norm", "transformer.ln_f", .role = TENSOR_NORM},
    {"output", "lm_head", .role = TENSOR_USUAL},
    {"blk.#.attn_norm", "transformer.h.#.ln_1", .role = TENSOR_NORM},
    {"blk.#.attn_qkv", "transformer.h.#.attn.c_attn", .role = TENSOR_USUAL},
    {"blk.#.attn_output", "transformer.h.#.attn.c_proj", .role = TENSOR_USUAL},
    {"blk.#.ffn_norm", "transformer.h.#.ln_2", .role = TENSOR_NORM},
    {"blk.#.ffn_up", "transformer.h.#.mlp.c_fc", .role = TENSOR_USUAL},
    {"blk.#.ffn_down", "transformer.h.#.mlp.c_proj", .role = TENSOR_USUAL},
    {0},
};

static void write_experts(config_writer *w) {
    writer_copy_count(w, "num_experts", ".expert_count");
    writer_copy_count(w, "num_experts_per_tok", ".expert_used_count");
}

/* Mistral and Mixtral are "llama" too. The file does not keep Mistral's window. */
static void write_llama(config_writer *w) {
    bool has_experts = gguf_count(w->keys, ".expert_count", 0) > 0;
    writer_put_decoder(w, has_experts ? "mixtral" : "llama");
    if (has_experts) {
        write_experts(w);
    }
}

/* Mistral Small has no factor on its scores. */
static void write_mistral3(config_writer *w) {
    double beta = gguf_real(w->keys, ".attention.temperature_scale", 0);
    writer_put_layers(w, beta != 0 ? "ministral3" : "llama", gguf_decoder_sizes(w->keys));
    writer_begin_rope(w, "rope_scaling", gguf_head_size(w->keys));
    writer_put_number(w, "mscale", 1);
    writer_copy_real(w, "mscale_all_dim", YARN_WEIGHT);
    writer_put_number(w, "llama_4_scaling_beta", beta);
    writer_end_rope(w);
}

static void write_qwen2(config_writer *w) {
    writer_put_decoder(w, "qwen2");
}

static void write_qwen3(config_writer *w) {
    writer_put_decoder(w, "qwen3");
}

static void write_qwen3_moe(config_writer *w) {
    writer_put_decoder(w, "qwen3_moe");
    write_experts(w);
    writer_copy_count(w, "moe_intermediate_size", ".expert_feed_forward_length");
    writer_put_flag(w, "norm_topk_prob", true);
}

/* Returns whether there is one. */
static bool write_window(config_writer *w) {
    int64_t window = gguf_count(w->keys, ".attention.sliding_window", 0);
    writer_put_json(w, "sliding_window", "null");
    if (window) {
        writer_put_number(w, "sliding_window", (double)window);
    }
    return window > 0;
}

/* The key is the period of full layers, or says of each layer whether it slides. */
static void write_window_pattern(config_writer *w, int64_t default_period) {
    static const char key[] = ".attention.sliding_window_pattern";
    const gguf_value *v = gguf_find_value(w->keys->header, gguf_key(w->keys, key));
    if (!write_window(w)) {
        writer_put_number(w, "sliding_window_pattern", 1);
    } else if (!v || !v->is_array) {
        writer_put_number(w, "sliding_window_pattern",
                          (double)gguf_count(w->keys, key, default_period));
    } else if (gguf_numbers(w->keys, key)) {
        writer_put_json(w, "layer_types", "[");
        for (size_t i = 0; i < MIN(v->count, (size_t)GGUF_MAX_TENSORS); i++) {
            strbuf_printf(&w->text, "%s\"%s_attention\"", i ? ", " : "",
                          gguf_number_at(v, i) != 0 ? "sliding" : "full");
        }
        strbuf_puts(&w->text, "]");
    }
}

static void write_gemma3(config_writer *w) {
    enum { LAYERS_OF_27B = 62 };
    gguf_keys *k = w->keys;
    writer_put_decoder(w, "gemma3_text");
    write_window_pattern(w, 6);
    writer_copy_real(w, "rope_local_base_freq", ".rope.freq_base_swa");
    writer_copy_real(w, "final_logit_softcapping", ".final_logit_softcapping");
    /* The file lacks the scale of attention. llama.cpp too tells by depth the one that differs. */
    int64_t heads = gguf_count(k, ".attention.head_count", 1);
    int64_t width = gguf_count(k, ".block_count", 0) == LAYERS_OF_27B
                        ? gguf_count(k, ".embedding_length", 0) / MAX(heads, 1)
                        : gguf_head_size(k);
    writer_put_number(w, "query_pre_attn_scalar", (double)width);
}

/* The last layer is always a full one, and has the widest MLP. */
static void write_gemma4_layers(config_writer *w) {
    static const char kv_heads[] = ".attention.head_count_kv";
    static const char widths[] = ".feed_forward_length";
    gguf_keys *k = w->keys;
    int64_t last = MIN(gguf_count(k, ".block_count", GGUF_REQUIRED), GGUF_MAX_TENSORS) - 1;
    int64_t firsts[2] = {last, last}; /* The first full layer, and the first that slides. */
    for (int64_t i = last; i >= 0 && k->status == FATA_OK; i--) {
        firsts[gguf_count_of_layer(k, ".attention.sliding_window_pattern", i) != 0] = i;
    }
    decoder_sizes sizes = {gguf_count_of_layer(k, kv_heads, firsts[1]),
                           gguf_count(k, ".attention.key_length_swa", GGUF_REQUIRED),
                           gguf_count_of_layer(k, widths, 0)};
    writer_put_layers(w, "gemma4_text", sizes);
    writer_put_flag(w, "use_double_wide_mlp",
                    gguf_count_of_layer(k, widths, last) != sizes.intermediate);
    writer_put_number(w, "global_head_dim", (double)gguf_head_size(k));
    writer_put_number(w, "num_global_key_value_heads",
                      (double)gguf_count_of_layer(k, kv_heads, last));
    const char *values = arena_printf(k->arena, "blk.%d.attn_v.weight", (int)firsts[0]);
    writer_put_flag(w, "attention_k_eq_v", !writer_has_tensor(w, values));
}

static void write_gemma4(config_writer *w) {
    gguf_keys *k = w->keys;
    write_gemma4_layers(w);
    write_window_pattern(w, 6);
    writer_put_number(w, "num_kv_shared_layers",
                      (double)gguf_count(k, ".attention.shared_kv_layers", 0));
    writer_put_number(w, "hidden_size_per_layer_input",
                      (double)gguf_count(k, ".embedding_length_per_layer_input", 0));
    const gguf_tensor *table = gguf_tensor_named(w->file, "per_layer_token_embd.weight", NULL);
    writer_put_number(w, "vocab_size_per_layer_input", table ? (double)table->shape[0] : 1);
    writer_copy_real(w, "final_logit_softcapping", ".final_logit_softcapping");
    if (gguf_count(k, ".expert_count", 0)) {
        writer_put_flag(w, "enable_moe_block", true);
        writer_copy_count(w, "num_experts", ".expert_count");
        writer_copy_count(w, "top_k_experts", ".expert_used_count");
        writer_copy_count(w, "moe_intermediate_size", ".expert_feed_forward_length");
    }
    /* The full layers' pairs that do not rotate have a huge factor. */
    writer_put_json(w, "rope_parameters", "{\"sliding_attention\": {");
    writer_copy_real(w, "rope_theta", ".rope.freq_base_swa");
    strbuf_puts(&w->text, "}");
    writer_begin_rope(w, "full_attention", gguf_head_size(k));
    strbuf_puts(&w->text, "}");
    writer_end_rope(w);
}

static void write_gpt_oss(config_writer *w) {
    writer_put_decoder(w, "gpt_oss");
    write_experts(w);
    write_window_pattern(w, 2);
    writer_copy_count(w, "intermediate_size", ".expert_feed_forward_length");
}

static void write_deepseek2_experts(config_writer *w) {
    enum { SIGMOID = 2 };
    gguf_keys *k = w->keys;
    int64_t dense = gguf_count(k, ".leading_dense_block_count", 0);
    /* Files of GLM-4.7-Flash may lack the key, but only sigmoid scores have this bias. */
    bool has_bias =
        writer_has_tensor(w, arena_printf(k->arena, "blk.%d.exp_probs_b.bias", (int)dense));
    if (gguf_count(k, ".expert_gating_func", has_bias ? SIGMOID : 0) != SIGMOID) {
        gguf_fail(k, FATA_UNSUPPORTED,
                  "the experts are chosen as in DeepSeek-V2; Fata supports V3's sigmoid scores");
    }
    writer_copy_count(w, "n_routed_experts", ".expert_count");
    writer_copy_count(w, "num_experts_per_tok", ".expert_used_count");
    writer_copy_count(w, "n_shared_experts", ".expert_shared_count");
    writer_copy_count(w, "moe_intermediate_size", ".expert_feed_forward_length");
    writer_put_number(w, "first_k_dense_replace", (double)dense);
    writer_put_number(w, "n_group", (double)gguf_count(k, ".expert_group_count", 1));
    writer_put_number(w, "topk_group", (double)gguf_count(k, ".expert_group_used_count", 1));
    writer_put_number(w, "routed_scaling_factor", gguf_real(k, ".expert_weights_scale", 1));
    writer_put_flag(w, "norm_topk_prob", gguf_flag(k, ".expert_weights_norm", false));
}

/* In all but early files, key_length and value_length are those of the latent. */
static void write_deepseek2(config_writer *w) {
    gguf_keys *k = w->keys;
    int64_t turned = gguf_count(k, ".rope.dimension_count", GGUF_REQUIRED);
    int64_t keys = gguf_count(k, ".attention.key_length_mla", gguf_head_size(k));
    int64_t values = gguf_count(k, ".attention.value_length", GGUF_REQUIRED);
    int64_t drafting = gguf_count(k, ".nextn_predict_layers", 0);
    decoder_sizes sizes = gguf_decoder_sizes(k);
    sizes.head_size = turned;
    writer_put_layers(w, "deepseek_v3", sizes);
    writer_put_number(w, "num_hidden_layers",
                      (double)(gguf_count(k, ".block_count", GGUF_REQUIRED) - drafting));
    writer_put_number(w, "num_nextn_predict_layers", (double)drafting);
    writer_put_json(w, "q_lora_rank", "null");
    if (gguf_count(k, ".attention.q_lora_rank", 0)) {
        writer_copy_count(w, "q_lora_rank", ".attention.q_lora_rank");
    }
    writer_copy_count(w, "kv_lora_rank", ".attention.kv_lora_rank");
    writer_put_number(w, "qk_rope_head_dim", (double)turned);
    writer_put_number(w, "qk_nope_head_dim", (double)(keys - turned));
    writer_put_number(w, "v_head_dim",
                      (double)gguf_count(k, ".attention.value_length_mla", values));
    write_deepseek2_experts(w);
    writer_begin_rope(w, "rope_scaling", turned);
    /* The file has a tenth of mscale_all_dim, and mscale is the same in all such models. */
    writer_put_number(w, "mscale", 10 * gguf_real(k, YARN_WEIGHT, 0));
    writer_put_number(w, "mscale_all_dim", 10 * gguf_real(k, YARN_WEIGHT, 0));
    writer_end_rope(w);
}

/* A layer with no KV heads has a convolution. */
static void write_lfm2(config_writer *w) {
    gguf_keys *k = w->keys;
    int64_t layers = MIN(gguf_count(k, ".block_count", GGUF_REQUIRED), GGUF_MAX_TENSORS);
    decoder_sizes sizes = {1, gguf_head_size(k),
                           gguf_count(k, ".feed_forward_length", GGUF_REQUIRED)};
    writer_put_json(w, "layer_types", "[");
    for (int64_t i = 0; i < layers && k->status == FATA_OK; i++) {
        int64_t heads = gguf_count_of_layer(k, ".attention.head_count_kv", i);
        sizes.kv_heads = MAX(sizes.kv_heads, heads);
        strbuf_printf(&w->text, "%s\"%s\"", i ? ", " : "", heads ? "full_attention" : "conv");
    }
    strbuf_puts(&w->text, "]");
    writer_put_layers(w, "lfm2", sizes);
    writer_put_flag(w, "block_auto_adjust_ff_dim", false);
    writer_copy_count(w, "conv_L_cache", ".shortconv.l_cache");
    writer_copy_real(w, "norm_eps", ".attention.layer_norm_rms_epsilon");
    if (gguf_count(k, ".attention.sliding_window", 0)) {
        gguf_fail(k, FATA_UNSUPPORTED, "Fata does not support a sliding window in LFM2");
    }
    writer_begin_rope(w, "rope_scaling", sizes.head_size);
    writer_end_rope(w);
}

static void write_phi3(config_writer *w) {
    writer_put_decoder(w, "phi3");
    write_window(w);
}

static void write_gpt2(config_writer *w) {
    writer_put_json(w, "model_type", "\"gpt2\"");
    writer_put_common(w);
    writer_copy_count(w, "n_inner", ".feed_forward_length");
    writer_copy_real(w, "layer_norm_epsilon", ".attention.layer_norm_epsilon");
    writer_put_flag(w, "fata_linear_layout", true);
}

const gguf_architecture gguf_architectures[] = {
    {"llama", {decoder_modules}, write_llama, .interleaves_heads = true},
    {"mistral3", {decoder_modules}, write_mistral3, .interleaves_heads = true},
    {"qwen2", {decoder_modules}, .write_config = write_qwen2},
    {"qwen3", {decoder_modules}, .write_config = write_qwen3},
    {"qwen3moe", {decoder_modules}, .write_config = write_qwen3_moe},
    {"gemma3", {gemma3_modules, decoder_modules}, write_gemma3, .shifts_gains = true},
    {"gemma4", {gemma4_modules, gemma3_modules, decoder_modules}, .write_config = write_gemma4},
    {"gpt-oss", {gpt_oss_modules, decoder_modules}, .write_config = write_gpt_oss},
    {"deepseek2", {deepseek2_modules, decoder_modules}, .write_config = write_deepseek2},
    {"lfm2", {lfm2_modules, decoder_modules}, .write_config = write_lfm2},
    {"phi3", {phi3_modules, decoder_modules}, .write_config = write_phi3},
    {"gpt2", {gpt2_modules}, .write_config = write_gpt2},
    {0},
};
