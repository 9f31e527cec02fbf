/* Mixtral: Mistral with a mixture of experts in place of each MLP. */
#include "model/experts.h"
#include "model/families/families.h"

static node_id mixture(builder *b, const decoder *d, int layer, const char *prefix, node_id x) {
    (void)layer;
    experts_spec spec = experts_read(b->config, 8, 2);
    spec.intermediate = d->intermediate;
    spec.normalises = true;
    /* transformers 5 gives the modules the usual names as it loads them. */
    if (!builder_has(b, BUILDER_NAME(b, "%s.%s", prefix, spec.module), "gate.weight")) {
        spec.module = "block_sparse_moe";
        spec.gate = "w1";
        spec.up = "w3";
        spec.down = "w2";
    }
    return layer_experts(b, d, &spec, prefix, x);
}

void mixtral_build(builder *b) {
    decoder d = mistral_read(b->config, 0, 1e-5, 1e6);
    d.mlp = mixture;
    experts_build(b, &d);
}
