/* gpt-oss: attention with sinks and biases, a short window in every other layer, and experts with
 * biases and a clamped gate. */
#include "model/experts.h"
#include "model/families/families.h"

static const char DEFAULTS[] =
    "{\"rope_parameters\": {\"rope_type\": \"yarn\", \"factor\": 32, \"truncate\": false,"
    "\"original_max_position_embeddings\": 4096}}";
static const double LIMIT = 7, SHARPNESS = 1.702;

/* (up + 1) gate sigmoid(SHARPNESS gate), as a SiLU, so that the gate has one user. */
static node_id activate(builder *b, node_id gate, node_id up) {
    graph *g = b->g;
    node_id limit = graph_real(g, LIMIT);
    gate = layer_scale(b, graph_binary(g, OP_MINIMUM, gate, limit), SHARPNESS);
    gate = layer_scale(b, graph_unary(g, OP_SILU, gate), 1 / SHARPNESS);
    up = graph_ternary(g, OP_CLAMP, up, graph_real(g, -LIMIT), limit);
    return graph_binary(g, OP_MUL, gate, graph_binary(g, OP_ADD, up, graph_real(g, 1)));
}

static node_id mixture(const decoder_layer *l, node_id x) {
    experts_spec spec =
        experts_read(l->builder->config, (experts_defaults){.count = 128, .chosen = 4});
    spec.router = "mlp.router";
    spec.intermediate = l->decoder->intermediate;
    spec.normalises = spec.router_bias = spec.interleaved = true;
    spec.activate = activate;
    return layer_experts(l, &spec, x, x);
}

void gpt_oss_build(builder *b) {
    config *c = b->config;
    builder_defaults(b, DEFAULTS);
    decoder d = decoder_read(c, &(decoder_defaults){.vocabulary = 201088,
                                                    .intermediate = 2880,
                                                    .positions = 131072,
                                                    .kv_heads = 8,
                                                    .head_dim = 64,
                                                    .hidden = 2880,
                                                    .layers = 36,
                                                    .heads = 64,
                                                    .epsilon = 1e-5,
                                                    .theta = 150000});
    decoder_read_window(c, &d, 128, 0);
    decoder_alternate(c, &d, 2);
    /* OpenAI's code heeds this key and transformers does not, so only here do they agree. */
    if (config_real(c, "swiglu_limit", LIMIT) != LIMIT) {
        config_fail(c, FATA_UNSUPPORTED, "swiglu_limit is %g; Fata supports %g",
                    config_real(c, "swiglu_limit", LIMIT), LIMIT);
    }
    d.qkv_bias = d.output_bias = config_flag(c, "attention_bias", true);
    d.sinks = true;
    d.mlp = mixture;
    experts_build(b, &d);
}
