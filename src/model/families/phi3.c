/* Phi-3, Phi-3.5 and Phi-4: Llama with fused projections, a sliding window, and RoPE that may
 * rotate only a part of each head. */
#include "model/families/families.h"

void phi3_build(builder *b) {
    config *c = b->config;
    decoder d = decoder_read(c, &(decoder_defaults){.vocabulary = 32064,
                                                    .intermediate = 8192,
                                                    .positions = 4096,
                                                    .hidden = 3072,
                                                    .epsilon = 1e-5});
    decoder_read_window(c, &d, 0, 0);
    decoder_slide_all(&d);
    d.fused = true;
    d.rope.partial = true;
    d.rope.only_longrope = true;
    d.rope.original_positions = 4096;
    decoder_build(b, &d);
}
