/* A family that Fata was not written for, stated only as a graph: Llama with interleaved RoPE,
 * soft-capped scores and a GELU gate. Linked in place of the library's table. */
#include "model/families/families.h"

static rope rope_interleaved(builder *b, const rope_spec *spec) {
    graph *g = b->g;
    rope r = rope_angles(b, spec, 1);
    node_id column = graph_iota(g, spec->head_dim);
    node_id two = graph_integer(g, 2);
    node_id even = graph_binary(g, OP_MUL, graph_binary(g, OP_QUOTIENT, column, two), two);
    node_id odd = graph_binary(g, OP_ADD, even, graph_integer(g, 1));
    r.partner = graph_binary(g, OP_SUB, odd, graph_binary(g, OP_REMAINDER, column, two));
    return r;
}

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

const model_family model_families[] = {{"llama", variant_build, 2}, {0}};
