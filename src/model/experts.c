#include "model/experts.h"

#include "ir/compose.h"

typedef struct {
    builder *builder;
    const experts_spec *spec;
    const char *module;
    node_id places; /* [rows, chosen] */
} mixture;

/* x [rows, chosen or 1, 1, inputs] by each chosen expert's matrix. */
static node_id project(const mixture *m, const char *name, node_id x, int64_t outputs) {
    builder *b = m->builder;
    node_id stack =
        builder_stack(b, BUILDER_NAME(b, "%s.experts", m->module), name,
                      SHAPE(m->spec->count, outputs, graph_node(b->g, x)->shape.dims[3]));
    return graph_linear(b->g, x, graph_gather(b->g, stack, 0, m->places));
}

static node_id shares_of(graph *g, const experts_spec *spec, node_id logits, node_id chosen) {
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
    int64_t rows = b->step.rows;
    int64_t hidden = d->sizes.hidden;
    mixture m = {b, spec, BUILDER_NAME(b, "%s.%s", prefix, spec->module), 0};
    graph_scope(g, "%s.router", prefix);
    node_id router = builder_weight(b, WEIGHT_PLAIN, BUILDER_NAME(b, "%s.gate", m.module), "weight",
                                    SHAPE(spec->count, hidden));
    node_id logits = graph_linear(g, x, router);
    graph_scope(g, "%s.top_k", prefix);
    top_places top = graph_top_k(g, logits, spec->chosen);
    m.places = top.places;
    graph_scope(g, "%s.shares", prefix);
    node_id shares =
        graph_reshape(g, shares_of(g, spec, logits, top.values), SHAPE(rows, spec->chosen, 1, 1));

    graph_scope(g, "%s.gate_up", prefix);
    x = graph_reshape(g, x, SHAPE(rows, 1, 1, hidden));
    node_id gate = project(&m, spec->gate, x, spec->intermediate);
    node_id up = project(&m, spec->up, x, spec->intermediate);
    x = graph_binary(g, OP_MUL, graph_unary(g, d->activation, gate), up);
    graph_scope(g, "%s.down", prefix);
    x = graph_binary(g, OP_MUL, project(&m, spec->down, x, hidden), shares);
    return graph_reshape(g, graph_reduce(g, OP_SUM, x, 1), SHAPE(rows, hidden));
}
