/* Mixtral: Mistral with a mixture of experts in place of each MLP. */
#include "model/experts.h"
#include "model/families/families.h"

static node_id mixture(const decoder_layer *l, node_id x) {
    experts_spec spec =
        experts_read(l->builder->config, (experts_defaults){.count = 8, .chosen = 2});
    spec.intermediate = l->decoder->intermediate;
    spec.normalises = true;
    /* transformers 5 gives the modules the usual names as it loads them. */
    if (!builder_has(l->builder, decoder_module(l, spec.router), "weight")) {
        spec.module = "block_sparse_moe.experts";
        spec.router = "block_sparse_moe.gate";
        spec.gate = "w1";
        spec.up = "w3";
        spec.down = "w2";
    }
    return layer_experts(l, &spec, x, x);
}

void mixtral_build(builder *b) {
    decoder d = mistral_read(b->config, 0, 1e-5, 1e6);
    decoder_slide_all(&d);
    d.mlp = mixture;
    experts_build(b, &d);
}
