#include "gguf/ollama.h"

#include "base/util.h"

static void refuse(gguf_keys *k, const char *sign) {
    gguf_fail(k, FATA_UNSUPPORTED,
              "this is Ollama's dialect of GGUF (%s), which Fata does not support; take the "
              "model's GGUF from Hugging Face, as ORG/NAME:Q4_K_M",
              sign);
}

static void refuse_architectures(gguf_keys *k) {
    static const char *const own[] = {"gptoss", "qwen25vl", "deepseekocr", "glmocr", "glm4moelite"};
    for (int i = 0; i < COUNT_OF(own); i++) {
        if (strcmp(k->architecture, own[i]) == 0) {
            refuse(k, arena_printf(k->arena, "the architecture %s", own[i]));
        }
    }
}

static void refuse_names(gguf_keys *k) {
    if (strcmp(k->architecture, "lfm2") == 0 && gguf_find_tensor(k->header, "output_norm.weight")) {
        refuse(k, "LFM2 with output_norm.weight");
    }
}

/* llama.cpp keeps the towers for images and sound in a file of their own. */
static void refuse_towers(gguf_keys *k) {
    static const char *const prefixes[] = {"v.", "a.", "mm.", "mtp."};
    for (int t = 0; t < k->header->tensors.count && k->status == FATA_OK; t++) {
        const char *name = k->header->tensors.at[t].name;
        for (int i = 0; i < COUNT_OF(prefixes); i++) {
            if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0) {
                refuse(k, arena_printf(k->arena, "it has tensor %s", name));
            }
        }
    }
}

static void refuse_keys(gguf_keys *k) {
    static const char *const own[] = {".mm.tokens_per_image", ".vision.block_count",
                                      ".rope.global.freq_base", ".rope.local.freq_base",
                                      ".ssm.v_head_reordered"};
    for (int i = 0; i < COUNT_OF(own); i++) {
        if (gguf_has(k, own[i])) {
            refuse(k, arena_printf(k->arena, "it has %s", gguf_key(k, own[i])));
        }
    }
    /* Its Llama files have this key too, and are plain. */
    static const char padding[] = "tokenizer.ggml.add_padding_token";
    if (strcmp(k->architecture, "gemma3") == 0 && gguf_has(k, padding)) {
        refuse(k, arena_printf(k->arena, "Gemma 3 with %s", padding));
    }
}

void gguf_refuse_ollama_dialect(gguf_keys *k) {
    refuse_architectures(k);
    refuse_keys(k);
    refuse_names(k);
    refuse_towers(k);
}
