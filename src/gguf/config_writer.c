#include "gguf/config_writer.h"

#include <inttypes.h>
#include <math.h>

#include "base/util.h"
#include "gguf/vocabulary.h"

#define ORIGINAL_CONTEXT "original_max_position_embeddings"

enum { MAX_ROPE_FACTORS = 1 << 13 };

void writer_put_key(config_writer *w, const char *name) {
    bool is_first = w->text.text[w->text.length - 1] == '{';
    strbuf_printf(&w->text, "%s\"%s\": ", is_first ? "" : ", ", name);
}

void writer_put_json(config_writer *w, const char *name, const char *value) {
    writer_put_key(w, name);
    strbuf_puts(&w->text, value);
}

void writer_put_number(config_writer *w, const char *name, double value) {
    writer_put_key(w, name);
    strbuf_real(&w->text, value);
}

void writer_put_flag(config_writer *w, const char *name, bool value) {
    writer_put_json(w, name, value ? "true" : "false");
}

int64_t writer_copy_count(config_writer *w, const char *name, const char *key) {
    int64_t value = gguf_count(w->keys, key, GGUF_REQUIRED);
    writer_put_number(w, name, (double)value);
    return value;
}

bool writer_copy_real(config_writer *w, const char *name, const char *key) {
    bool has_key = gguf_has(w->keys, key);
    if (has_key) {
        writer_put_number(w, name, gguf_real(w->keys, key, 0));
    }
    return has_key;
}

bool writer_has_tensor(const config_writer *w, const char *name) {
    return gguf_tensor_named(w->file, name, NULL) != NULL;
}

int64_t gguf_head_size(gguf_keys *k) {
    int64_t heads = gguf_count(k, ".attention.head_count", GGUF_REQUIRED);
    int64_t hidden = gguf_count(k, ".embedding_length", GGUF_REQUIRED);
    return gguf_count(k, ".attention.key_length", hidden / MAX(heads, 1));
}

static void write_generation(config_writer *w) {
    id_list ends = gguf_end_ids(w->keys);
    writer_put_json(w, "eos_token_id", "[");
    for (int i = 0; i < ends.count; i++) {
        strbuf_printf(&w->text, "%s%d", i ? ", " : "", ends.at[i]);
    }
    strbuf_puts(&w->text, "]");
    /* The converter copies these from generation_config.json, but not do_sample. */
    bool samples = writer_copy_real(w, "temperature", "general.sampling.temp");
    samples |= writer_copy_real(w, "top_k", "general.sampling.top_k");
    samples |= writer_copy_real(w, "top_p", "general.sampling.top_p");
    samples |= writer_copy_real(w, "min_p", "general.sampling.min_p");
    writer_put_flag(w, "do_sample", samples);
    writer_copy_real(w, "repetition_penalty", "general.sampling.penalty_repeat");
}

void writer_put_common(config_writer *w) {
    const gguf_tensor *table = gguf_tensor_named(w->file, GGUF_EMBEDDING, NULL);
    if (!table) {
        gguf_fail(w->keys, FATA_INVALID, "tensor " GGUF_EMBEDDING " is missing");
    }
    writer_put_number(w, "vocab_size", table ? (double)table->shape[0] : 1);
    writer_copy_count(w, "hidden_size", ".embedding_length");
    writer_copy_count(w, "num_hidden_layers", ".block_count");
    writer_copy_count(w, "num_attention_heads", ".attention.head_count");
    writer_copy_count(w, "max_position_embeddings", ".context_length");
    writer_put_flag(w, "tie_word_embeddings", !writer_has_tensor(w, "output.weight"));
    if (!gguf_flag(w->keys, ".attention.causal", true)) {
        gguf_fail(w->keys, FATA_UNSUPPORTED, "%s is false, but Fata only generates text",
                  gguf_key(w->keys, ".attention.causal"));
    }
    write_generation(w);
}

static void copy_factors(config_writer *w, const char *name, const char *tensor, int64_t pairs) {
    const file_image *image;
    const gguf_tensor *t = gguf_tensor_named(w->file, tensor, &image);
    if (!t || t->type != gguf_type_named("F32") || t->rank != 1 || t->shape[0] != pairs ||
        pairs > MAX_ROPE_FACTORS) {
        gguf_fail(w->keys, FATA_INVALID, "tensor %s is not %" PRId64 " numbers of type F32", tensor,
                  pairs);
        return;
    }
    float *factors = ARENA_NEW(w->keys->arena, float, pairs);
    fata_error err;
    if (file_image_copy(image, image->bytes + t->offset_bytes, t->size, factors, NULL, &err)) {
        gguf_fail(w->keys, FATA_IO, "%s", err.message);
    }
    writer_put_json(w, name, "[");
    for (int64_t i = 0; i < pairs; i++) {
        if (!isfinite(factors[i]) || factors[i] <= 0) {
            gguf_fail(w->keys, FATA_INVALID, "tensor %s has a factor that is not positive", tensor);
        }
        strbuf_puts(&w->text, i ? ", " : "");
        strbuf_real(&w->text, factors[i]);
    }
    strbuf_puts(&w->text, "]");
}

static void refuse_unless_one(config_writer *w, const char *key, const char *where) {
    if (gguf_real(w->keys, key, 1) != 1) {
        gguf_fail(w->keys, FATA_UNSUPPORTED, "%s is not 1, which Fata does not support %s",
                  gguf_key(w->keys, key), where);
    }
}

static void write_yarn(config_writer *w) {
    writer_copy_real(w, "beta_fast", ".rope.scaling.yarn_beta_fast");
    writer_copy_real(w, "beta_slow", ".rope.scaling.yarn_beta_slow");
    writer_copy_real(w, "attention_factor", ".rope.scaling.yarn_attn_factor");
    /* Early files of gpt-oss, which does not truncate, lack the key. */
    bool truncates = strcmp(w->keys->architecture, "gpt-oss") != 0;
    writer_put_flag(w, "truncate", gguf_flag(w->keys, ".rope.scaling.yarn_truncate", truncates));
    refuse_unless_one(w, ".rope.scaling.yarn_ext_factor", "in YaRN");
}

/* The type of scaling, and its settings. Llama 3's scaling is stored as a factor for each
 * frequency, which is longrope with one list for all contexts. Returns whether the original context
 * length applies. */
static bool write_scaling(config_writer *w, int64_t pairs) {
    static const char amplitude[] = ".rope.scaling.attn_factor";
    gguf_keys *k = w->keys;
    const char *type = gguf_text(k, ".rope.scaling.type", "linear");
    double factor = gguf_real(k, ".rope.scaling.factor", gguf_real(k, ".rope.scale_linear", 0));
    bool is_yarn = strcmp(type, "yarn") == 0;
    bool is_scaled = factor != 0 && factor != 1 && (is_yarn || strcmp(type, "linear") == 0);
    bool has_one_list = writer_has_tensor(w, GGUF_ROPE_FACTORS);
    bool has_two_lists =
        writer_has_tensor(w, GGUF_ROPE_LONG_FACTORS) || strcmp(type, "longrope") == 0;
    if (!is_yarn && !has_two_lists && strcmp(type, "linear") != 0 && strcmp(type, "none") != 0) {
        gguf_fail(k, FATA_UNSUPPORTED, "%s is \"%.200s\"; Fata supports linear, yarn and longrope",
                  gguf_key(k, ".rope.scaling.type"), type);
    }
    if (is_scaled + has_one_list + has_two_lists > 1) {
        gguf_fail(k, FATA_UNSUPPORTED, "RoPE is scaled in two ways, which Fata does not support");
    }
    if (has_one_list || has_two_lists) {
        writer_put_json(w, "rope_type", "\"longrope\"");
        writer_put_number(w, "attention_factor", gguf_real(k, amplitude, 1));
        copy_factors(w, "short_factor", has_one_list ? GGUF_ROPE_FACTORS : GGUF_ROPE_SHORT_FACTORS,
                     pairs);
        copy_factors(w, "long_factor", has_one_list ? GGUF_ROPE_FACTORS : GGUF_ROPE_LONG_FACTORS,
                     pairs);
        return has_two_lists;
    }
    refuse_unless_one(w, amplitude, "without longrope");
    if (is_scaled) {
        writer_put_json(w, "rope_type", is_yarn ? "\"yarn\"" : "\"linear\"");
        writer_put_number(w, "factor", factor);
    }
    if (is_scaled && is_yarn) {
        write_yarn(w);
    }
    return is_yarn;
}

void writer_begin_rope(config_writer *w, const char *name, int64_t head_size) {
    int64_t columns = gguf_count(w->keys, ".rope.dimension_count", head_size);
    w->context = gguf_count(w->keys, ".context_length", GGUF_REQUIRED);
    writer_put_json(w, name, "{");
    writer_put_number(w, "rope_theta", gguf_real(w->keys, ".rope.freq_base", 10000));
    if (columns != head_size && head_size) {
        /* The half keeps the share from rounding down to a column less. */
        writer_put_number(w, "partial_rotary_factor", ((double)columns + 0.5) / (double)head_size);
    }
    if (write_scaling(w, columns / 2)) {
        w->context = gguf_count(w->keys, ".rope.scaling.original_context_length", w->context);
    }
    writer_put_number(w, ORIGINAL_CONTEXT, (double)w->context);
}

void writer_end_rope(config_writer *w) {
    strbuf_puts(&w->text, "}");
    /* Some families take it only from here. */
    writer_put_number(w, ORIGINAL_CONTEXT, (double)w->context);
}

decoder_sizes gguf_decoder_sizes(gguf_keys *k) {
    int64_t heads = gguf_count(k, ".attention.head_count", GGUF_REQUIRED);
    return (decoder_sizes){gguf_count(k, ".attention.head_count_kv", heads), gguf_head_size(k),
                           gguf_count(k, ".feed_forward_length", GGUF_REQUIRED)};
}

void writer_put_layers(config_writer *w, const char *model_type, decoder_sizes sizes) {
    static const char epsilon[] = ".attention.layer_norm_rms_epsilon";
    gguf_keys *k = w->keys;
    writer_put_json(w, "model_type", arena_printf(k->arena, "\"%s\"", model_type));
    writer_put_common(w);
    writer_put_number(w, "num_key_value_heads", (double)sizes.kv_heads);
    writer_put_number(w, "head_dim", (double)sizes.head_size);
    writer_put_number(w, "intermediate_size", (double)sizes.intermediate);
    if (!writer_copy_real(w, "rms_norm_eps", epsilon)) {
        gguf_fail(k, FATA_INVALID, "%s is missing", gguf_key(k, epsilon));
    }
    writer_put_flag(w, "attention_bias", writer_has_tensor(w, "blk.0.attn_output.bias"));
    writer_put_flag(w, "mlp_bias", writer_has_tensor(w, "blk.0.ffn_up.bias"));
}

void writer_put_decoder(config_writer *w, const char *model_type) {
    writer_put_layers(w, model_type, gguf_decoder_sizes(w->keys));
    writer_begin_rope(w, "rope_scaling", gguf_head_size(w->keys));
    writer_end_rope(w);
}
