#include "model/experts.h"

#include <inttypes.h>

#include "ir/compose.h"

/* transformers 5 keeps a layer's experts in two tensors. In the first, each has its gate above its
 * up projection. */
#define FUSED_GATE_UP "gate_up_proj"
#define FUSED_DOWN "down_proj"

static const float EMBEDDING_DEVIATION = 4;

experts_spec experts_read(config *c, int64_t default_count, int64_t default_chosen) {
    static const char *const keys[] = {"num_experts", "num_local_experts"};
    const char *key = keys[!config_find(c, keys[0])];
    experts_spec spec = {"mlp", "gate_proj", "up_proj", "down_proj",
                         .count = config_int(c, key, default_count, 1, MAX_EXPERTS)};
    spec.chosen = config_int(c, "num_experts_per_tok", default_chosen, 1, MAX_CHOSEN);
    int64_t other = config_int(c, keys[1], spec.count, 1, MAX_EXPERTS);
    if (other != spec.count) {
        config_fail(c, FATA_INVALID, "%s is %" PRId64 ", but %s is %" PRId64, keys[0], spec.count,
                    keys[1], other);
    }
    if (spec.chosen > spec.count) {
        config_fail(c, FATA_INVALID,
                    "num_experts_per_tok is %" PRId64 ", expected at most %s, %" PRId64,
                    spec.chosen, key, spec.count);
    }
    return spec;
}

void experts_build(builder *b, decoder *d) {
    decoder_slide_all(d);
    b->has_experts = true;
    decoder_build(b, d);
    /* Random models get a larger embedding. Otherwise what the layers add to every token alike
     * would drown it, and all tokens would be routed to the same experts. A tied model is left
     * alone, since it would then only repeat its input token. */
    if (!d->tied) {
        builder_binding(b, b->embedding)->deviation = EMBEDDING_DEVIATION;
    }
}

typedef struct {
    builder *builder;
    const experts_spec *spec;
    const char *module;
    node_id indices; /* [rows, chosen] */
    bool fused;
} mixture;

/* A checkpoint has the matrices as "experts.N.`name`", or stacked already as "experts.`name`". */
static node_id find_stack(const mixture *m, const char *name, int64_t outputs, int64_t inputs) {
    builder *b = m->builder;
    const char *module = BUILDER_NAME(b, "%s.experts", m->module);
    node_id stack =
        builder_weight(b, WEIGHT_LINEAR, module, name, SHAPE(m->spec->count, outputs, inputs));
    if (!m->fused) {
        weight_binding *binding = builder_binding(b, stack);
        binding->before_index = BUILDER_NAME(b, "%s%s.", b->prefix, module);
        binding->after_index = BUILDER_NAME(b, ".%s.weight", name);
    }
    return stack;
}

/* Multiplies x [rows, chosen or 1, 1, inputs] by each chosen expert's matrix. */
static node_id project(const mixture *m, const char *name, node_id x, int64_t outputs) {
    graph *g = m->builder->g;
    node_id stack = find_stack(m, name, outputs, layer_width(g, x));
    return graph_linear(g, x, graph_gather(g, stack, 0, m->indices));
}

/* A fused gate_up_proj stays one weight, so that it can be used in place without a copy. Each half
 * has its own gather, because the fuser would write a shared one to memory. */
static void project_gate_up(const mixture *m, node_id x, node_id results[2]) {
    graph *g = m->builder->g;
    int64_t outputs = m->spec->intermediate;
    if (!m->fused) {
        results[0] = project(m, m->spec->gate, x, outputs);
        results[1] = project(m, m->spec->up, x, outputs);
        return;
    }
    node_id stack = find_stack(m, FUSED_GATE_UP, 2 * outputs, layer_width(g, x));
    for (int i = 0; i < 2; i++) {
        node_id both = graph_gather(g, stack, 0, m->indices);
        results[i] = graph_linear(g, x, graph_slice(g, both, 2, i * outputs, outputs));
    }
}

static node_id routing_weights(graph *g, const experts_spec *spec, node_id logits, node_id chosen) {
    if (spec->normalises) {
        return graph_softmax(g, chosen, -1);
    }
    node_id top = graph_slice(g, chosen, -1, 0, 1);
    node_id all = graph_unary(g, OP_EXP, graph_binary(g, OP_SUB, logits, top));
    return graph_binary(g, OP_DIV, graph_unary(g, OP_EXP, graph_binary(g, OP_SUB, chosen, top)),
                        graph_reduce(g, OP_SUM, all, -1));
}

node_id layer_experts(builder *b, const decoder *d, const experts_spec *spec, const char *prefix,
                      node_id x) {
    graph *g = b->g;
    int64_t rows = ROWS_EXTENT;
    int64_t hidden = d->sizes.hidden;
    mixture m = {b, spec, BUILDER_NAME(b, "%s.%s", prefix, spec->module), .indices = 0};
    m.fused = builder_has(b, m.module, "experts." FUSED_GATE_UP);
    graph_scope(g, "%s.router", prefix);
    node_id router =
        builder_weight(b, WEIGHT_ROUTER, m.module, "gate.weight", SHAPE(spec->count, hidden));
    node_id logits = graph_linear(g, x, router);
    graph_scope(g, "%s.top_k", prefix);
    top_k top = graph_top_k(g, logits, spec->chosen);
    m.indices = top.indices;
    graph_scope(g, "%s.shares", prefix);
    node_id weights = graph_reshape(g, routing_weights(g, spec, logits, top.values),
                                    SHAPE(rows, spec->chosen, 1, 1));

    graph_scope(g, "%s.gate_up", prefix);
    x = graph_reshape(g, x, SHAPE(rows, 1, 1, hidden));
    node_id parts[2];
    project_gate_up(&m, x, parts);
    x = graph_binary(g, OP_MUL, graph_unary(g, d->activation, parts[0]), parts[1]);
    graph_scope(g, "%s.down", prefix);
    x = graph_binary(g, OP_MUL, project(&m, m.fused ? FUSED_DOWN : spec->down, x, hidden), weights);
    return graph_reshape(g, graph_reduce(g, OP_SUM, x, 1), SHAPE(rows, hidden));
}
