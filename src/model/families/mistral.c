/* Mistral: Llama with a sliding window. */
#include "model/families/families.h"

decoder mistral_read(config *c, int64_t default_window, double default_epsilon,
                     double default_theta) {
    decoder d = decoder_read(c, &(decoder_defaults){.vocabulary = 32000,
                                                    .intermediate = 14336,
                                                    .positions = 131072,
                                                    .kv_heads = 8,
                                                    .epsilon = default_epsilon,
                                                    .theta = default_theta});
    decoder_read_window(c, &d, default_window, 0);
    return d;
}

void mistral_build(builder *b) {
    decoder d = mistral_read(b->config, 4096, 1e-6, 10000);
    decoder_build(b, &d);
}
