#include "model/experts.h"

#include <inttypes.h>
#include <math.h>

#include "ir/compose.h"

/* transformers 5 keeps a layer's experts in two tensors. In the first, each has its gate above its
 * up projection. */
#define FUSED_GATE_UP "gate_up_proj"
#define FUSED_DOWN "down_proj"

static const float EMBEDDING_DEVIATION = 4;

experts_spec experts_read(config *c, experts_defaults defaults) {
    const char *keys[] = {defaults.count_key ? defaults.count_key : "num_experts",
                          "num_local_experts"};
    const char *key = keys[!config_find(c, keys[0]) && config_find(c, keys[1])];
    const char *chosen_key = defaults.chosen_key ? defaults.chosen_key : "num_experts_per_tok";
    experts_spec spec = {
        "mlp.experts", "mlp.gate",  "gate_proj",
        "up_proj",     "down_proj", .count = config_int(c, key, defaults.count, 1, MAX_EXPERTS)};
    spec.chosen = config_int(c, chosen_key, defaults.chosen, 1, MAX_CHOSEN);
    int64_t other = config_int(c, keys[1], spec.count, 1, MAX_EXPERTS);
    if (other != spec.count) {
        config_fail(c, FATA_INVALID, "%s is %" PRId64 ", but %s is %" PRId64, keys[0], spec.count,
                    keys[1], other);
    }
    if (spec.chosen > spec.count) {
        config_fail(c, FATA_INVALID, "%s is %" PRId64 ", expected at most %s, %" PRId64, chosen_key,
                    spec.chosen, key, spec.count);
    }
    return spec;
}

void experts_read_groups(config *c, experts_spec *spec, int64_t groups, int64_t chosen_groups) {
    spec->groups = config_int(c, "n_group", groups, 1, spec->count);
    spec->chosen_groups = config_int(c, "topk_group", chosen_groups, 1, spec->groups);
    if (spec->count % spec->groups ||
        spec->count / spec->groups * spec->chosen_groups < spec->chosen) {
        config_fail(c, FATA_INVALID,
                    "n_group is %" PRId64 " and topk_group %" PRId64 ", but %" PRId64
                    " experts need equal groups, of which the chosen hold %" PRId64,
                    spec->groups, spec->chosen_groups, spec->count, spec->chosen);
    }
}

void experts_build(builder *b, const decoder *d) {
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
    const decoder_layer *layer;
    builder *builder;
    const experts_spec *spec;
    const char *module;
    node_id indices; /* [rows, chosen] */
    bool fused;
} mixture;

/* A tensor with an element for each expert. */
static node_id by_expert(const mixture *m, weight_kind kind, const char *name) {
    builder *b = m->builder;
    return builder_weight(b, kind, BUILDER_NAME(b, "layers.%d", m->layer->index), name,
                          SHAPE(m->spec->count));
}

static node_id router_logits(const mixture *m, node_id x) {
    builder *b = m->builder;
    const experts_spec *spec = m->spec;
    node_id router = builder_weight(b, WEIGHT_ROUTER, decoder_module(m->layer, spec->router),
                                    "weight", SHAPE(spec->count, layer_width(b->g, x)));
    x = graph_linear(b->g, x, router);
    return spec->router_bias
               ? graph_binary(b->g, OP_ADD, x,
                              by_expert(m, WEIGHT_PLAIN, BUILDER_NAME(b, "%s.bias", spec->router)))
               : x;
}

/* Whether each element is among the `count` largest along the last axis. */
static node_id is_among_best(graph *g, node_id x, int64_t count) {
    return graph_binary(g, OP_LESS, graph_ranks(g, x), graph_real(g, (double)count));
}

/* A NaN counts as the best of its group, and its group as the best, so it is never hidden. */
static node_id keep_best_groups(graph *g, const experts_spec *spec, node_id keys) {
    int64_t rows = ROWS_EXTENT;
    node_id grouped = graph_reshape(g, keys, SHAPE(rows, spec->groups, spec->count / spec->groups));
    node_id best =
        graph_ternary(g, OP_SELECT, is_among_best(g, grouped, 2), grouped, graph_real(g, 0));
    node_id sums = graph_reshape(g, graph_reduce(g, OP_SUM, best, -1), SHAPE(rows, spec->groups));
    node_id kept =
        graph_reshape(g, is_among_best(g, sums, spec->chosen_groups), SHAPE(rows, spec->groups, 1));
    node_id masked = graph_ternary(g, OP_SELECT, kept, grouped, graph_real(g, -INFINITY));
    return graph_reshape(g, masked, SHAPE(rows, spec->count));
}

/* `scores` are logits, unless they are sigmoids. `chosen` are the best of them, in order. */
static node_id normalise(graph *g, const experts_spec *spec, node_id scores, node_id chosen) {
    if (spec->sigmoid && spec->normalises) {
        node_id total = graph_reduce(g, OP_SUM, chosen, -1);
        return graph_binary(g, OP_DIV, chosen,
                            graph_binary(g, OP_ADD, total, graph_real(g, 1e-20)));
    }
    if (spec->sigmoid || spec->normalises) {
        return spec->sigmoid ? chosen : graph_softmax(g, chosen, -1);
    }
    node_id top = graph_slice(g, chosen, -1, 0, 1);
    node_id all = graph_unary(g, OP_EXP, graph_binary(g, OP_SUB, scores, top));
    return graph_binary(g, OP_DIV, graph_unary(g, OP_EXP, graph_binary(g, OP_SUB, chosen, top)),
                        graph_reduce(g, OP_SUM, all, -1));
}

/* Sets the indices, and returns the experts' weights, [rows, chosen, 1, 1]. */
static node_id route(mixture *m, node_id x) {
    graph *g = m->builder->g;
    const experts_spec *spec = m->spec;
    decoder_enter(m->layer, "router");
    node_id scores = router_logits(m, x);
    scores = spec->sigmoid ? graph_unary(g, OP_SIGMOID, scores) : scores;
    decoder_enter(m->layer, "top_k");
    node_id keys = scores;
    if (spec->selection_bias) {
        keys = graph_binary(g, OP_ADD, keys, by_expert(m, WEIGHT_PLAIN, spec->selection_bias));
    }
    keys = spec->chosen_groups < spec->groups ? keep_best_groups(g, spec, keys) : keys;
    top_k top = graph_top_k_by(g, keys, scores, spec->chosen);
    m->indices = top.indices;
    decoder_enter(m->layer, "shares");
    node_id weights = normalise(g, spec, scores, top.values);
    weights = layer_scale(m->builder, weights, spec->scale != 0 ? spec->scale : 1);
    if (spec->expert_scales) {
        node_id scales = by_expert(m, WEIGHT_GAIN, spec->expert_scales);
        weights = graph_binary(g, OP_MUL, weights, graph_gather(g, scales, 0, m->indices));
    }
    return graph_reshape(g, weights, SHAPE(ROWS_EXTENT, spec->chosen, 1, 1));
}

/* A checkpoint has the matrices as "experts.N.`name`", or stacked already as "experts.`name`". */
static node_id find_stack(const mixture *m, const char *name, int64_t outputs, int64_t inputs) {
    builder *b = m->builder;
    node_id stack =
        builder_weight(b, WEIGHT_LINEAR, m->module, name, SHAPE(m->spec->count, outputs, inputs));
    if (!m->fused) {
        weight_binding *binding = builder_binding(b, stack);
        binding->before_index = BUILDER_NAME(b, "%s%s.", b->prefix, m->module);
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

/* Projections with biases, of which a checkpoint has each on its own, as GGUF does. */
static void project_apart(const mixture *m, const char *const *names, int count, node_id x,
                          int64_t outputs, node_id *results) {
    builder *b = m->builder;
    graph *g = b->g;
    for (int i = 0; i < count; i++) {
        node_id y = project(m, names[i], x, outputs);
        node_id bias =
            builder_weight(b, WEIGHT_PLAIN, m->module, BUILDER_NAME(b, "%s_bias", names[i]),
                           SHAPE(m->spec->count, outputs));
        bias = graph_reshape(g, bias, SHAPE(m->spec->count, 1, outputs));
        results[i] = graph_binary(g, OP_ADD, y, graph_gather(g, bias, 0, m->indices));
    }
}

/* The `count` projections whose columns take turns in `tensor`, with their biases. Each becomes a
 * stack of its own, since the rows of a matrix must lie together to be streamed. */
static void project_interleaved(const mixture *m, const char *tensor, const char *const *names,
                                int count, node_id x, int64_t outputs, node_id *results) {
    builder *b = m->builder;
    graph *g = b->g;
    if (!m->fused) {
        project_apart(m, names, count, x, outputs, results);
        return;
    }
    int64_t experts = m->spec->count;
    node_id biases = builder_weight(b, WEIGHT_PLAIN, m->module, BUILDER_NAME(b, "%s_bias", tensor),
                                    SHAPE(experts, outputs * count));
    biases = graph_reshape(g, biases, SHAPE(experts, outputs, count));
    for (int i = 0; i < count; i++) {
        int stack = b->module.weights.count;
        node_id y = project(m, names[i], x, outputs);
        b->module.weights.at[stack].excerpt = (weight_excerpt){
            EXCERPT_COLUMNS, BUILDER_NAME(b, "%s%s.%s", b->prefix, m->module, tensor), i, count};
        node_id bias = graph_transpose_matrix(g, graph_slice(g, biases, 2, i, 1));
        results[i] = graph_binary(g, OP_ADD, y, graph_gather(g, bias, 0, m->indices));
    }
}

/* A fused gate_up_proj stays one weight, so that it can be used in place without a copy. Each half
 * has its own gather, because the fuser would write a shared one to memory. */
static void project_fused(const mixture *m, node_id x, node_id results[2]) {
    graph *g = m->builder->g;
    int64_t outputs = m->spec->intermediate;
    node_id stack = find_stack(m, FUSED_GATE_UP, 2 * outputs, layer_width(g, x));
    for (int i = 0; i < 2; i++) {
        node_id both = graph_gather(g, stack, 0, m->indices);
        results[i] = graph_linear(g, x, graph_slice(g, both, 2, i * outputs, outputs));
    }
}

static node_id expand(const mixture *m, node_id x) {
    graph *g = m->builder->g;
    const experts_spec *spec = m->spec;
    op_kind activation = m->layer->decoder->activation;
    node_id parts[2] = {0};
    if (spec->interleaved) {
        const char *names[] = {spec->gate, spec->up};
        project_interleaved(m, FUSED_GATE_UP, names, 2, x, spec->intermediate, parts);
    } else if (spec->gate && m->fused) {
        project_fused(m, x, parts);
    } else {
        parts[0] = spec->gate ? project(m, spec->gate, x, spec->intermediate) : 0;
        parts[1] = project(m, spec->up, x, spec->intermediate);
    }
    return spec->activate ? spec->activate(m->builder, parts[0], parts[1])
                          : graph_binary(g, OP_MUL, graph_unary(g, activation, parts[0]), parts[1]);
}

static node_id contract(const mixture *m, node_id x, int64_t hidden) {
    if (m->spec->interleaved) {
        project_interleaved(m, FUSED_DOWN, &m->spec->down, 1, x, hidden, &x);
        return x;
    }
    return project(m, m->fused ? FUSED_DOWN : m->spec->down, x, hidden);
}

node_id layer_experts(const decoder_layer *l, const experts_spec *spec, node_id routed, node_id x) {
    builder *b = l->builder;
    graph *g = b->g;
    int64_t hidden = layer_width(g, x);
    mixture m = {l, b, spec, .module = decoder_module(l, spec->module)};
    m.fused = spec->interleaved ? !builder_has(b, m.module, "0.down_proj.weight")
                                : builder_has(b, m.module, FUSED_DOWN);
    node_id weights = route(&m, routed);
    /* The shared MLP streams while the router chooses. */
    node_id shared = 0;
    if (spec->shared_intermediate) {
        decoder_enter(l, "shared_gate_up");
        shared = decoder_mlp(l, spec->shared, spec->shared_intermediate, "shared_down", x);
    }
    decoder_enter(l, "gate_up");
    x = expand(&m, graph_reshape(g, x, SHAPE(ROWS_EXTENT, 1, 1, hidden)));
    decoder_enter(l, "down");
    x = graph_binary(g, OP_MUL, contract(&m, x, hidden), weights);
    x = graph_reshape(g, graph_reduce(g, OP_SUM, x, 1), SHAPE(ROWS_EXTENT, hidden));
    return shared ? graph_binary(g, OP_ADD, x, shared) : x;
}
