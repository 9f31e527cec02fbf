#include "gguf/architectures.h"

#include "base/util.h"
#include "gguf/ollama.h"

#define LAYER(stored, name) "blk.#." stored, "model.layers.#." name

static const module_name decoder_modules[] = {
    {"token_embd", "model.embed_tokens", TENSOR_USUAL},
    {"output_norm", "model.norm", TENSOR_NORM},
    {"output", "lm_head", TENSOR_USUAL},
    {LAYER("attn_norm", "input_layernorm"), TENSOR_NORM},
    {LAYER("attn_q", "self_attn.q_proj"), TENSOR_QUERY},
    {LAYER("attn_k", "self_attn.k_proj"), TENSOR_KEY},
    {LAYER("attn_v", "self_attn.v_proj"), TENSOR_USUAL},
    {LAYER("attn_q_norm", "self_attn.q_norm"), TENSOR_NORM},
    {LAYER("attn_k_norm", "self_attn.k_norm"), TENSOR_NORM},
    {LAYER("attn_output", "self_attn.o_proj"), TENSOR_USUAL},
    {LAYER("ffn_norm", "post_attention_layernorm"), TENSOR_NORM},
    {LAYER("ffn_gate", "mlp.gate_proj"), TENSOR_USUAL},
    {LAYER("ffn_up", "mlp.up_proj"), TENSOR_USUAL},
    {LAYER("ffn_down", "mlp.down_proj"), TENSOR_USUAL},
    {LAYER("ffn_gate_inp", "mlp.gate"), TENSOR_ROUTER},
    {LAYER("ffn_gate_exps", "mlp.experts.*.gate_proj"), TENSOR_EXPERTS},
    {LAYER("ffn_up_exps", "mlp.experts.*.up_proj"), TENSOR_EXPERTS},
    {LAYER("ffn_down_exps", "mlp.experts.*.down_proj"), TENSOR_EXPERTS},
    {0},
};

static const module_name gemma3_modules[] = {
    {LAYER("post_attention_norm", "post_attention_layernorm"), TENSOR_NORM},
    {LAYER("ffn_norm", "pre_feedforward_layernorm"), TENSOR_NORM},
    {LAYER("post_ffw_norm", "post_feedforward_layernorm"), TENSOR_NORM},
    {0},
};

static const module_name phi3_modules[] = {
    {LAYER("attn_qkv", "self_attn.qkv_proj"), TENSOR_USUAL},
    {LAYER("ffn_up", "mlp.gate_up_proj"), TENSOR_USUAL},
    {0},
};

static const module_name gpt2_modules[] = {
    {"token_embd", "transformer.wte", TENSOR_USUAL},
    {"position_embd", "transformer.wpe", TENSOR_POSITIONS},
    {"output_norm", "transformer.ln_f", TENSOR_NORM},
    {"output", "lm_head", TENSOR_USUAL},
    {"blk.#.attn_norm", "transformer.h.#.ln_1", TENSOR_NORM},
    {"blk.#.attn_qkv", "transformer.h.#.attn.c_attn", TENSOR_USUAL},
    {"blk.#.attn_output", "transformer.h.#.attn.c_proj", TENSOR_USUAL},
    {"blk.#.ffn_norm", "transformer.h.#.ln_2", TENSOR_NORM},
    {"blk.#.ffn_up", "transformer.h.#.mlp.c_fc", TENSOR_USUAL},
    {"blk.#.ffn_down", "transformer.h.#.mlp.c_proj", TENSOR_USUAL},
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

static const gguf_architecture architectures[] = {
    {"llama", {decoder_modules}, write_llama, .interleaves_heads = true},
    {"qwen2", {decoder_modules}, .write_config = write_qwen2},
    {"qwen3", {decoder_modules}, .write_config = write_qwen3},
    {"qwen3moe", {decoder_modules}, .write_config = write_qwen3_moe},
    {"gemma3", {gemma3_modules, decoder_modules}, write_gemma3, .shifts_gains = true},
    {"phi3", {phi3_modules, decoder_modules}, .write_config = write_phi3},
    {"gpt2", {gpt2_modules}, .write_config = write_gpt2},
};

/* GGUF holds more than models. */
static void refuse_other_contents(gguf_keys *k) {
    const char *type = gguf_text(k, "general.type", "model");
    if (strcmp(k->architecture, "clip") == 0) {
        gguf_fail(k, FATA_INVALID, "this is a projector for images or sound (mmproj), not a model");
    } else if (strcmp(type, "adapter") == 0) {
        gguf_fail(k, FATA_INVALID, "this is a LoRA adapter, not a model");
    } else if (strcmp(type, "imatrix") == 0) {
        gguf_fail(k, FATA_INVALID, "this is an importance matrix, not a model");
    } else if (!*k->architecture) {
        gguf_fail(k, FATA_INVALID, "general.architecture is missing");
    }
}

fata_status gguf_find_architecture(const gguf_header *h, const gguf_architecture **out,
                                   fata_error *err) {
    arena scratch = {0};
    gguf_keys k = gguf_keys_of(h, &scratch);
    refuse_other_contents(&k);
    gguf_refuse_ollama_dialect(&k);
    strbuf known = {0};
    *out = NULL;
    for (int i = 0; i < COUNT_OF(architectures); i++) {
        *out = strcmp(k.architecture, architectures[i].name) == 0 ? &architectures[i] : *out;
        strbuf_printf(&known, "%s%s", i ? ", " : "", architectures[i].name);
    }
    if (!*out) {
        gguf_fail(&k, FATA_UNSUPPORTED, "general.architecture is \"%.200s\"; Fata supports %s",
                  k.architecture, known.text);
    }
    strbuf_free(&known);
    arena_free(&scratch);
    return gguf_keys_check(&k, err);
}

fata_status gguf_check_types(const gguf_header *h, fata_error *err) {
    for (int i = 0; i < h->tensors.count; i++) {
        const gguf_tensor *t = &h->tensors.at[i];
        if (!gguf_type_is_supported(t->type)) {
            strbuf known = {0};
            gguf_list_supported_types(&known);
            error_set(err, "tensor %s has type %s; Fata supports %s", t->name, t->type->name,
                      known.text);
            strbuf_free(&known);
            return FATA_UNSUPPORTED;
        }
    }
    return FATA_OK;
}

/* Rewrites a tensor's name by a pair of patterns, or gives NULL if `from` does not match. */
static const char *rewrite(const char *name, const char *from, const char *to, arena *a) {
    const char *layer = "";
    int layer_digits = 0;
    for (size_t digits; *from; from++, name += digits) {
        bool is_index = *from == '#' || *from == '*';
        digits = is_index ? strspn(name, "0123456789") : *from == *name;
        if (!digits) {
            return NULL;
        }
        layer = *from == '#' ? name : layer;
        layer_digits = *from == '#' ? (int)digits : layer_digits;
    }
    if (strcmp(name, ".weight") != 0 && strcmp(name, ".bias") != 0) {
        return NULL;
    }
    int before = (int)strcspn(to, "#");
    return arena_printf(a, "%.*s%.*s%s%s", before, to, layer_digits, layer,
                        to + before + (to[before] == '#'), name);
}

static const char *translate(const gguf_architecture *architecture, const char *name,
                             bool is_stored, gguf_role *role, arena *a) {
    for (const module_name *const *list = architecture->modules; *list; list++) {
        for (const module_name *m = *list; m->stored; m++) {
            const char *other = is_stored ? rewrite(name, m->stored, m->name, a)
                                          : rewrite(name, m->name, m->stored, a);
            if (other) {
                *role = m->role;
                return other;
            }
        }
    }
    return NULL;
}

const char *gguf_name_in_model(const gguf_architecture *architecture, const char *stored,
                               gguf_role *role, arena *a) {
    return translate(architecture, stored, true, role, a);
}

const char *gguf_name_in_file(const gguf_architecture *architecture, const char *name, arena *a) {
    const char *stored = translate(architecture, name, false, &(gguf_role){0}, a);
    return stored ? stored : name;
}
