#include "model/random_shapes.h"

#include <string.h>

#include "base/util.h"

#define LLAMA3(factor)                                                     \
    ", \"rope_scaling\": {\"rope_type\": \"llama3\", \"factor\": " #factor \
    ", \"low_freq_factor\": 1, \"high_freq_factor\": 4, "                  \
    "\"original_max_position_embeddings\": 8192}"
#define WINDOW(tokens) ", \"sliding_window\": " #tokens
#define GEMMA4(full_kv_heads)                                         \
    WINDOW(1024)                                                      \
    ", \"final_logit_softcapping\": 30, \"attention_k_eq_v\": true, " \
    "\"hidden_size_per_layer_input\": 0, \"num_global_key_value_heads\": " #full_kv_heads
#define MXFP4 ", \"quantization_config\": {\"quant_method\": \"mxfp4\"}"

static const struct {
    const char *name, *family;
    int hidden, layers, heads, kv_heads, head_dim, intermediate, vocabulary, positions;
    bool tied;
    int theta;
    const char *epsilon, *more;
} shapes[] = {
    // clang-format off
    {"smollm2-135m",  "llama",  576, 30,  9,  3,  64,  1536,  49152,   8192, true,   100000, "1e-5", ""},
    {"qwen2.5-0.5b",  "qwen2",  896, 24, 14,  2,  64,  4864, 151936,  32768, true,  1000000, "1e-6", ""},
    {"qwen3-0.6b",    "qwen3", 1024, 28, 16,  8, 128,  3072, 151936,  40960, true,  1000000, "1e-6", ""},
    {"qwen3-1.7b",    "qwen3", 2048, 28, 16,  8, 128,  6144, 151936,  40960, true,  1000000, "1e-6", ""},
    {"qwen3-8b",      "qwen3", 4096, 36, 32,  8, 128, 12288, 151936,  40960, false, 1000000, "1e-6", ""},
    {"qwen3-30b-a3b", "qwen3_moe", 2048, 48, 32, 4, 128, 6144, 151936, 40960, false, 1000000, "1e-6",
     ", \"num_experts\": 128, \"num_experts_per_tok\": 8, \"moe_intermediate_size\": 768, \"norm_topk_prob\": true"},
    {"llama-3.2-1b",  "llama", 2048, 16, 32,  8,  64,  8192, 128256, 131072, true,   500000, "1e-5", LLAMA3(32)},
    {"llama-3.1-8b",  "llama", 4096, 32, 32,  8, 128, 14336, 128256, 131072, false,  500000, "1e-5", LLAMA3(8)},
    {"llama-3.1-70b", "llama", 8192, 80, 64,  8, 128, 28672, 128256, 131072, false,  500000, "1e-5", LLAMA3(8)},
    {"mistral-7b",  "mistral", 4096, 32, 32,  8, 128, 14336,  32768,  32768, false, 1000000, "1e-5", WINDOW(null)},
    {"mixtral-8x7b", "mixtral", 4096, 32, 32, 8, 128, 14336,  32000,  32768, false, 1000000, "1e-5",
     ", \"num_local_experts\": 8, \"num_experts_per_tok\": 2"},
    {"gemma-3-1b", "gemma3_text", 1152, 26, 4, 1, 256, 6912, 262144, 32768, true,  1000000, "1e-6", WINDOW(512)},
    {"phi-3-mini",    "phi3",  3072, 32, 32, 32,  96,  8192,  32064,   4096, false,   10000, "1e-5", WINDOW(2047)},
    {"gpt2",          "gpt2",   768, 12, 12, 12,  64,  3072,  50257,   1024, true,        0, "1e-5", ""},
    {"ministral-3-8b", "ministral3", 4096, 34, 32, 8, 128, 14336, 131072, 262144, false, 1000000, "1e-5", ""},
    {"gpt-oss-20b", "gpt_oss", 2880, 24, 64,  8,  64,  2880, 201088, 131072, false,  150000, "1e-5",
     ", \"num_local_experts\": 32" MXFP4},
    {"gpt-oss-120b", "gpt_oss", 2880, 36, 64, 8,  64,  2880, 201088, 131072, false,  150000, "1e-5", MXFP4},
    {"gemma-4-e4b", "gemma4_text", 2560, 42, 8, 2, 256, 10240, 262144, 131072, true, 1000000, "1e-6",
     ", \"final_logit_softcapping\": 30, \"num_kv_shared_layers\": 18"},
    {"gemma-4-12b", "gemma4_unified_text", 3840, 48, 16, 8, 256, 15360, 262144, 262144, true, 1000000, "1e-6",
     GEMMA4(1)},
    {"gemma-4-26b-a4b", "gemma4_text", 2816, 30, 16, 8, 256, 2112, 262144, 262144, true, 1000000, "1e-6",
     GEMMA4(2) ", \"enable_moe_block\": true, \"num_experts\": 128, \"top_k_experts\": 8, \"moe_intermediate_size\": 704"},
    {"gemma-4-31b", "gemma4_text", 5376, 60, 32, 16, 256, 21504, 262144, 262144, true, 1000000, "1e-6",
     GEMMA4(4)},
    {"glm-4.7-flash", "glm4_moe_lite", 2048, 47, 20, 20, 64, 10240, 154880, 202752, false, 1000000, "1e-5", ""},
    {"deepseek-v3", "deepseek_v3", 7168, 61, 128, 128, 64, 18432, 129280, 163840, false, 10000, "1e-6",
     ", \"rope_scaling\": {\"type\": \"yarn\", \"factor\": 40, \"mscale\": 1, \"mscale_all_dim\": 1, "
     "\"original_max_position_embeddings\": 4096}, \"quantization_config\": {\"quant_method\": \"fp8\"}"},
    {"lfm2.5-1.2b", "lfm2", 2048, 16, 32,  8,  64, 12288,  65536, 128000, true,  1000000, "1e-5",
     ", \"full_attn_idxs\": [2, 5, 8, 10, 12, 14]"},
    // clang-format on
};

bool random_shape_config(const char *name, strbuf *out) {
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        if (strcmp(name, shapes[i].name) != 0) {
            continue;
        }
        /* With no end-of-sequence id, a reply's length does not depend on the weights. */
        strbuf_printf(out,
                      "{\"model_type\": \"%s\", \"hidden_size\": %d, \"num_hidden_layers\": %d, "
                      "\"num_attention_heads\": %d, \"num_key_value_heads\": %d, \"head_dim\": %d, "
                      "\"intermediate_size\": %d, \"vocab_size\": %d, "
                      "\"max_position_embeddings\": %d, \"tie_word_embeddings\": %s, "
                      "\"rope_theta\": %d, \"rms_norm_eps\": %s, \"eos_token_id\": null%s}",
                      shapes[i].family, shapes[i].hidden, shapes[i].layers, shapes[i].heads,
                      shapes[i].kv_heads, shapes[i].head_dim, shapes[i].intermediate,
                      shapes[i].vocabulary, shapes[i].positions, shapes[i].tied ? "true" : "false",
                      shapes[i].theta, shapes[i].epsilon, shapes[i].more);
        return true;
    }
    return false;
}

void random_shape_names(strbuf *out) {
    for (int i = 0; i < COUNT_OF(shapes); i++) {
        strbuf_printf(out, "%s%s", i ? ", " : "", shapes[i].name);
    }
}
