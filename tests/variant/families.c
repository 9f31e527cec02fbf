/* Families that Fata was not written for, stated only as graphs: Llama with interleaved RoPE,
 * soft-capped scores and a GELU gate; and experts with no gate. Linked in place of the library's
 * table. */
#include "model/families/families.h"
#include "model/experts.h"

static node_id soft_cap(builder *b, node_id scores) {
    graph *g = b->g;
    node_id cap = graph_real(g, config_real(b->config, "attn_logit_softcapping", 50));
    node_id squashed = graph_unary(g, OP_TANH, graph_binary(g, OP_DIV, scores, cap));
    return graph_binary(g, OP_MUL, cap, squashed);
}

static void variant_build(builder *b) {
    decoder d = llama_read(b->config);
    d.make_rope = rope_interleaved;
    d.attention.adjust_scores = soft_cap;
    d.activation = OP_GELU;
    decoder_build(b, &d);
}

static node_id squared_relu(builder *b, node_id gate, node_id up) {
    (void)gate;
    node_id positive = graph_unary(b->g, OP_RELU, up);
    return graph_binary(b->g, OP_MUL, positive, positive);
}

static node_id ungated_experts(const decoder_layer *l, node_id x) {
    config *c = l->builder->config;
    experts_spec spec = experts_read(c, (experts_defaults){0});
    spec.intermediate = config_size(c, "moe_intermediate_size", 0);
    spec.gate = NULL;
    spec.activate = squared_relu;
    return layer_experts(l, &spec, x, x);
}

static void ungated_build(builder *b) {
    decoder d = qwen_read(b->config, 0);
    d.head_norms = true;
    d.mlp = ungated_experts;
    experts_build(b, &d);
}

const model_family model_families[] = {
    {"llama", variant_build, 2}, {"qwen3_moe", ungated_build, NO_TOKEN}, {0}};
