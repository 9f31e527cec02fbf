#include "gguf/mixes.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/util.h"
#include "quant/import.h"

/* As llama-quantize makes them of most models. The last is as ModelOpt does. */
static const weight_mix mixes[] = {
    {"Q4_K_M", FORMAT_Q4_K, FORMAT_Q4_K, FORMAT_Q6_K, FORMAT_Q6_K},
    {"Q5_K_M", FORMAT_Q5_K, FORMAT_Q5_K, FORMAT_Q6_K, FORMAT_Q6_K},
    {"Q6_K", FORMAT_Q6_K, FORMAT_Q6_K, FORMAT_Q6_K, FORMAT_Q6_K},
    {"Q4_0", FORMAT_Q4_0, FORMAT_Q4_0, FORMAT_Q6_K, FORMAT_Q4_0},
    {"Q8_0", FORMAT_Q8_0, FORMAT_Q8_0, FORMAT_Q8_0, FORMAT_Q8_0},
    {"NVFP4", FORMAT_NVFP4, FORMAT_PLAIN, FORMAT_PLAIN, FORMAT_NVFP4},
};

const weight_mix *mix_named(const char *label) {
    for (int i = 0; i < COUNT_OF(mixes); i++) {
        if (strcasecmp(label, mixes[i].label) == 0) {
            return &mixes[i];
        }
    }
    return NULL;
}

void mix_list(strbuf *out) {
    for (int i = 0; i < COUNT_OF(mixes); i++) {
        strbuf_printf(out, "%s%s", i ? ", " : "", mixes[i].label);
    }
}

int mix_layer_of(const char *name) {
    static const char prefix[] = "layers.";
    const char *layer = strstr(name, prefix);
    return layer ? (int)MIN(strtoul(layer + strlen(prefix), NULL, 10), (unsigned long)INT16_MAX)
                 : -1;
}

/* The finer layers are the first and the last eighth, and every third between them. */
format_kind mix_linear_format(const weight_mix *mix, const char *name, int layers) {
    int layer = mix_layer_of(name);
    bool is_finer = layer < layers / 8 || layer >= 7 * layers / 8 || (layer - layers / 8) % 3 == 2;
    bool matters = strstr(name, ".v_proj") || strstr(name, ".down_proj") || strstr(name, ".w2");
    return is_finer && matters ? mix->finer : mix->usual;
}

format_kind mix_fit_format(format_kind kind, int64_t inputs) {
    if (!kind || inputs % import_block(kind).columns == 0) {
        return kind;
    }
    return kind == FORMAT_NVFP4 || inputs % import_block(FORMAT_Q8_0).columns ? FORMAT_PLAIN
           : kind == FORMAT_Q6_K                                              ? FORMAT_Q8_0
                                                                              : FORMAT_Q5_0;
}
