/* Qwen2 and Qwen2.5: Llama with biases on queries, keys and values. */
#include "model/families/families.h"

decoder qwen_read(config *c, int64_t default_head_dim) {
    decoder d = decoder_read(c, &(decoder_defaults){.vocabulary = 151936,
                                                    .intermediate = 22016,
                                                    .positions = 32768,
                                                    .kv_heads = 32,
                                                    .head_dim = default_head_dim});
    decoder_read_window(c, &d, 4096, config_int(c, "max_window_layers", 28, 0, INT64_MAX));
    d.window = config_flag(c, "use_sliding_window", false) ? d.window : 0;
    return d;
}

void qwen2_build(builder *b) {
    decoder d = qwen_read(b->config, 0);
    d.qkv_bias = true;
    decoder_build(b, &d);
}
