/* Llama, and the models that use its code, such as SmolLM2. */
#include "model/families.h"

decoder llama_read(config *c) {
    decoder d = decoder_read(
        c, &(decoder_defaults){.vocabulary = 32000, .intermediate = 11008, .positions = 2048});
    d.qkv_bias = d.output_bias = config_flag(c, "attention_bias", false);
    d.mlp_bias = config_flag(c, "mlp_bias", false);
    decoder_refuse_window(c, &d, INT64_MAX, 0);
    return d;
}

void llama_build(builder *b) {
    decoder d = llama_read(b->config);
    decoder_build(b, &d);
}
