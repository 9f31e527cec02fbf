/* Ministral 3: Mistral with YaRN, whose scores grow with the position. It is published inside
 * Mistral's multimodal model, as Mistral Small 3.1 is. */
#include <math.h>

#include "model/families/families.h"

static const char DEFAULTS[] =
    "{\"rope_parameters\": {\"rope_type\": \"yarn\", \"rope_theta\": 1e6, \"factor\": 16,"
    "\"original_max_position_embeddings\": 16384, \"mscale\": 1, \"mscale_all_dim\": 1,"
    "\"llama_4_scaling_beta\": 0.1}}";

/* The factor is 1 + beta log(1 + floor(position / the original context)). */
static node_id sharpen(builder *b, node_id scores) {
    graph *g = b->g;
    const rope_spec spec = {.scaling_key = "rope_scaling"};
    double beta = rope_setting(b, &spec, "llama_4_scaling_beta", 0);
    double length = rope_setting(b, &spec, "original_max_position_embeddings", MAX_POSITIONS);
    node_id position = graph_reshape(g, b->position, SHAPE(ROWS_EXTENT, 1, 1, 1));
    node_id passed = graph_binary(g, OP_QUOTIENT, position,
                                  graph_integer(g, (int64_t)fmin(length, MAX_POSITIONS)));
    node_id one = graph_real(g, 1);
    node_id growth =
        layer_scale(b, graph_unary(g, OP_LOG, graph_binary(g, OP_ADD, passed, one)), beta);
    return graph_binary(g, OP_MUL, scores, graph_binary(g, OP_ADD, growth, one));
}

static decoder read_ministral3(builder *b) {
    builder_defaults(b, DEFAULTS);
    decoder d = decoder_read(b->config, &(decoder_defaults){.vocabulary = 131072,
                                                            .intermediate = 14336,
                                                            .positions = 262144,
                                                            .kv_heads = 8,
                                                            .head_dim = 128,
                                                            .layers = 34,
                                                            .epsilon = 1e-5});
    decoder_read_window(b->config, &d, 0, 0);
    decoder_slide_all(&d);
    d.attention.adjust_scores = sharpen;
    return d;
}

void ministral3_build(builder *b) {
    decoder d = read_ministral3(b);
    decoder_build(b, &d);
}

static decoder read_text(builder *b) {
    const char *type = config_string(b->config, "model_type", "mistral");
    if (strcmp(type, "ministral3") == 0) {
        return read_ministral3(b);
    }
    if (strcmp(type, "mistral") != 0) {
        config_fail(b->config, FATA_UNSUPPORTED,
                    "text_config.model_type is \"%s\"; Fata supports ministral3 and mistral", type);
    }
    return mistral_read(b->config, 4096, 1e-6, 10000);
}

void mistral3_build(builder *b) {
    decoder d = decoder_read_wrapped(b, read_text);
    decoder_build(b, &d);
}
