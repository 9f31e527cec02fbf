/* Llama, and the models that use its code, such as SmolLM2. */
#include <inttypes.h>
#include <string.h>

#include "model/families/families.h"

decoder llama_read(config *c) {
    decoder d = decoder_read(
        c, &(decoder_defaults){.vocabulary = 32000, .intermediate = 11008, .positions = 2048});
    d.qkv_bias = d.output_bias = config_flag(c, "attention_bias", false);
    d.mlp_bias = config_flag(c, "mlp_bias", false);
    /* transformers applies a window to Llama's KV cache but not to its mask, so there is no
     * consistent result to match. */
    decoder_read_window(c, &d, 0, 0);
    if (d.window && memchr(d.slides, true, sizeof d.slides)) {
        config_fail(c, FATA_UNSUPPORTED,
                    "sliding_window is %" PRId64 " of %" PRId64
                    " positions, but Llama has no sliding window",
                    d.window, d.sizes.positions);
    }
    return d;
}

void llama_build(builder *b) {
    decoder d = llama_read(b->config);
    decoder_build(b, &d);
}
