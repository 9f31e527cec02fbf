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
    for (int i = 0; i < b->step.weights.count && !d->tied; i++) {
        weight_source *source = &b->step.weights.at[i];
        source->deviation =
            source->node == b->step.embedding ? EMBEDDING_DEVIATION : source->deviation;
    }
}

/* Checks that an expert's matrix can be stacked with expert 0's. An error is recorded in the
 * graph. */
static void check_alike(builder *b, const char *module, stored_matrix m, stored_matrix first) {
    graph *g = b->g;
    if (g->status != FATA_OK) {
        return;
    }
    if (m.order) {
        g->status = FAIL(&g->error, FATA_UNSUPPORTED,
                         "%s%s is quantised in activation order (desc_act or actorder), which Fata "
                         "does not support in experts",
                         b->prefix, module);
    } else if (m.type != first.type || !format_equal(m.format, first.format)) {
        strbuf forms = {0};
        for (int i = 0; i < 2; i++) {
            const stored_matrix *own = i ? &first : &m;
            strbuf_puts(&forms, i ? ", but that of expert 0 is " : "");
            if (own->format.kind) {
                format_print(own->format, &forms);
            } else {
                strbuf_puts(&forms, dtype_table[own->type].name);
            }
        }
        g->status = FAIL(&g->error, FATA_UNSUPPORTED,
                         "%s%s is %s; a layer's experts need one type and format", b->prefix,
                         module, forms.text);
        strbuf_free(&forms);
    }
}

/* Stacks the matrices "`module`.N.`name`" of all experts into one weight of the shape `s`, which
 * is [experts, outputs, inputs]. They may be quantised. */
static node_id stack_of_modules(builder *b, const char *module, const char *name, shape s) {
    weight_part *parts = ARENA_NEW(b->g->arena, weight_part, s.dims[0]);
    stored_matrix first = {0};
    /* Random matrices are all alike. */
    for (int i = 0; i < (b->checkpoint ? s.dims[0] : 1); i++) {
        const char *own = BUILDER_NAME(b, "%s.%d.%s", module, i, name);
        stored_matrix m = builder_find_matrix(b, own, s.dims[1], s.dims[2]);
        first = i ? first : m;
        check_alike(b, own, m, first);
        parts[i] = m.part;
    }
    return builder_stack(b, BUILDER_NAME(b, "%s%s.%s", b->prefix, module, name), first.type,
                         first.format, s, parts);
}

/* The same for a checkpoint that has them stacked already, as the tensor "`module`.`name`". */
static node_id stack_of_tensor(builder *b, const char *module, const char *name, shape s) {
    const char *whole = BUILDER_NAME(b, "%s%s.%s", b->prefix, module, name);
    stored_tensor stored = builder_find_tensor(b, whole, &s);
    weight_part *parts = ARENA_NEW(b->g->arena, weight_part, s.dims[0]);
    int64_t matrix_bytes = s.dims[1] * s.dims[2] * dtype_table[stored.type].bytes;
    for (int i = 0; i < s.dims[0] && stored.bytes; i++) {
        parts[i] = (weight_part){.bytes = (const char *)stored.bytes + i * matrix_bytes,
                                 .external = stored.external,
                                 .file = stored.file};
    }
    return builder_stack(b, whole, stored.type, format_of(FORMAT_PLAIN), s, parts);
}

typedef struct {
    builder *builder;
    const experts_spec *spec;
    const char *module;
    node_id indices; /* [rows, chosen] */
    bool fused;
} mixture;

static node_id find_stack(const mixture *m, const char *name, int64_t outputs, int64_t inputs) {
    builder *b = m->builder;
    return (m->fused ? stack_of_tensor : stack_of_modules)(
        b, BUILDER_NAME(b, "%s.experts", m->module), name, SHAPE(m->spec->count, outputs, inputs));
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
    int64_t rows = b->step.rows;
    int64_t hidden = d->sizes.hidden;
    mixture m = {b, spec, BUILDER_NAME(b, "%s.%s", prefix, spec->module), .indices = 0};
    m.fused = builder_has(b, m.module, "experts." FUSED_GATE_UP);
    graph_scope(g, "%s.router", prefix);
    linear router =
        builder_linear_as_stored(b, BUILDER_NAME(b, "%s.gate", m.module), spec->count, hidden);
    node_id logits = builder_multiply(b, router, x, 0, spec->count);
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
