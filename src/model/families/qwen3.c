/* Qwen3: Llama with a norm on each query and key head. */
#include "model/families/families.h"

void qwen3_build(builder *b) {
    decoder d = qwen_read(b->config, 128);
    d.qkv_bias = d.output_bias = config_flag(b->config, "attention_bias", false);
    d.head_norms = true;
    decoder_build(b, &d);
}
