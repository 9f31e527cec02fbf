#include "model/layers.h"

#include <math.h>

#include "base/util.h"
#include "ir/compose.h"

int64_t layer_width(const graph *g, node_id x) {
    const shape *s = &graph_node(g, x)->shape;
    return s->rank ? s->dims[s->rank - 1] : 1;
}

static node_id add_bias(builder *b, const char *module, node_id x) {
    node_id bias = builder_weight(b, WEIGHT_PLAIN, module, "bias", SHAPE(layer_width(b->g, x)));
    return graph_binary(b->g, OP_ADD, x, bias);
}

static node_id add_matrix(builder *b, const char *module, node_id x, int64_t outputs) {
    return builder_weight(b, WEIGHT_LINEAR, module, "weight", SHAPE(outputs, layer_width(b->g, x)));
}

node_id layer_linear(builder *b, const char *module, node_id x, int64_t outputs, bool bias) {
    node_id y = graph_linear(b->g, x, add_matrix(b, module, x, outputs));
    return bias ? add_bias(b, module, y) : y;
}

node_id layer_replicated(builder *b, const char *module, node_id x, int64_t outputs, bool bias) {
    int matrix = b->module.weights.count;
    node_id y = layer_linear(b, module, x, outputs, bias);
    b->module.weights.at[matrix].replicated = true;
    return y;
}

void layer_fused_linear(builder *b, const char *module, node_id x, int count,
                        const int64_t *outputs, const char *const *scopes, node_id *results) {
    int64_t total = 0;
    for (int i = 0; i < count; i++) {
        total += outputs[i];
    }
    node_id matrix = add_matrix(b, module, x, total);
    for (int64_t i = 0, first = 0; i < count; first += outputs[i++]) {
        graph_scope(b->g, "%s", scopes[i]);
        results[i] = graph_linear(b->g, x, graph_slice(b->g, matrix, 0, first, outputs[i]));
    }
}

node_id layer_scale(builder *b, node_id x, double factor) {
    return factor == 1 ? x : graph_binary(b->g, OP_MUL, x, graph_real(b->g, factor));
}

node_id layer_rms_norm(builder *b, const char *module, node_id x, double epsilon) {
    graph *g = b->g;
    node_id gain = builder_weight(b, WEIGHT_GAIN, module, "weight", SHAPE(layer_width(g, x)));
    return graph_binary(g, OP_MUL, graph_rms_norm(g, x, epsilon), gain);
}

node_id layer_norm(builder *b, const char *module, node_id x, double epsilon) {
    node_id centred = graph_binary(b->g, OP_SUB, x, graph_mean(b->g, x, -1));
    return add_bias(b, module, layer_rms_norm(b, module, centred, epsilon));
}

op_kind layer_activation(config *c, const char *key, const char *otherwise) {
    static const struct {
        const char *name;
        op_kind op;
    } known[] = {
        {"silu", OP_SILU},           {"swish", OP_SILU},
        {"gelu", OP_GELU},           {"gelu_new", OP_GELU_TANH},
        {"gelu_fast", OP_GELU_TANH}, {"gelu_pytorch_tanh", OP_GELU_TANH},
        {"relu", OP_RELU},
    };
    const char *name = config_string(c, key, otherwise);
    for (int i = 0; i < COUNT_OF(known); i++) {
        if (strcmp(name, known[i].name) == 0) {
            return known[i].op;
        }
    }
    config_fail(c, FATA_UNSUPPORTED,
                "%s is \"%s\"; Fata supports silu, relu, gelu and gelu's tanh forms", key, name);
    return OP_SILU;
}

attention_heads layer_heads(builder *b, const attention_spec *spec, node_id q, node_id k,
                            node_id v) {
    int64_t rows = ROWS_EXTENT;
    attention_heads heads;
    heads.q = graph_reshape(b->g, q, SHAPE(rows, spec->kv_heads, spec->group, spec->head_dim));
    heads.k = graph_reshape(b->g, k, SHAPE(rows, spec->kv_heads, spec->head_dim));
    heads.v = graph_reshape(b->g, v, SHAPE(rows, spec->kv_heads, spec->head_dim));
    return heads;
}

node_id layer_cache(builder *b, const char *name, node_id fresh, int64_t window) {
    graph *g = b->g;
    shape entry = SHAPE(graph_node(g, fresh)->shape.dims[1], layer_width(g, fresh));
    node_id cache = builder_cache(b, BUILDER_NAME(b, "%s.%s", g->scope, name), entry, window);
    return graph_gather(g, graph_append(g, cache, b->request, b->position, fresh), 0, b->request);
}

attention_past layer_remember(builder *b, const attention_spec *spec, attention_heads heads) {
    graph *g = b->g;
    attention_past past;
    past.keys =
        graph_transpose(g, layer_cache(b, "keys", heads.k, spec->window), SHAPE(0, 2, 3, 1));
    past.values =
        graph_transpose(g, layer_cache(b, "values", heads.v, spec->window), SHAPE(0, 2, 1, 3));
    return past;
}

static node_id mask_past(builder *b, node_id scores, int64_t window) {
    graph *g = b->g;
    node_id last = graph_reshape(g, b->position, SHAPE(ROWS_EXTENT, 1, 1, 1));
    node_id before = graph_binary(g, OP_SUB, last, graph_integer(g, window));
    node_id seen = graph_binary(g, OP_LESS, before, graph_iota(g, b->manifest->positions));
    return graph_ternary(g, OP_SELECT, seen, scores, graph_real(g, -INFINITY));
}

/* The fuser turns this mask into the loop's bound only if it comes last before the softmax. */
static node_id mask_future(builder *b, node_id scores) {
    graph *g = b->g;
    node_id last = graph_reshape(g, b->position, SHAPE(ROWS_EXTENT, 1, 1, 1));
    node_id seen = graph_binary(g, OP_LESS_EQUAL, graph_iota(g, b->manifest->positions), last);
    return graph_ternary(g, OP_SELECT, seen, scores, graph_real(g, -INFINITY));
}

static node_id softmax_with_sinks(graph *g, node_id scores, node_id sinks) {
    node_id top = graph_reduce(g, OP_MAX, scores, -1);
    node_id e = graph_unary(g, OP_EXP, graph_binary(g, OP_SUB, scores, top));
    node_id total = graph_reduce(g, OP_SUM, e, -1);
    node_id sunk = graph_unary(g, OP_EXP, graph_binary(g, OP_SUB, sinks, top));
    return graph_binary(g, OP_DIV, e, graph_binary(g, OP_ADD, total, sunk));
}

node_id layer_attention(builder *b, const attention_spec *spec, node_id q, attention_past past) {
    graph *g = b->g;
    node_id scores = layer_scale(b, graph_matmul(g, q, past.keys), spec->scale);
    if (spec->adjust_scores) {
        scores = spec->adjust_scores(b, scores);
    }
    if (spec->window) {
        scores = mask_past(b, scores, spec->window);
    }
    scores = mask_future(b, scores);
    node_id weights =
        spec->sinks ? softmax_with_sinks(g, scores, spec->sinks) : graph_softmax(g, scores, -1);
    node_id mixed = graph_matmul(g, weights, past.values);
    return graph_reshape(g, mixed,
                         SHAPE(ROWS_EXTENT, spec->kv_heads * spec->group * layer_width(g, mixed)));
}

/* What each row's request has in `past`, [rows x positions, width], so many positions back. */
static node_id look_back(builder *b, node_id past, int64_t distance) {
    graph *g = b->g;
    int64_t positions = b->manifest->positions;
    node_id zero = graph_integer(g, 0);
    node_id wanted = graph_binary(g, OP_SUB, b->position, graph_integer(g, distance));
    node_id near = graph_ternary(g, OP_CLAMP, wanted, zero, graph_integer(g, positions - 1));
    node_id row = graph_cast(g, graph_iota(g, ROWS_EXTENT), DTYPE_I64);
    node_id first = graph_binary(g, OP_MUL, row, graph_integer(g, positions));
    node_id found = graph_gather(g, past, 0, graph_binary(g, OP_ADD, first, near));
    node_id exists =
        graph_reshape(g, graph_binary(g, OP_LESS_EQUAL, zero, wanted), SHAPE(ROWS_EXTENT, 1));
    return graph_ternary(g, OP_SELECT, exists, found, graph_real(g, 0));
}

node_id layer_short_convolution(builder *b, const char *module, node_id x, int64_t taps,
                                bool bias) {
    graph *g = b->g;
    int64_t width = layer_width(g, x);
    node_id weights = builder_weight(b, WEIGHT_PLAIN, module, "weight", SHAPE(width, 1, taps));
    weights = graph_reshape(g, weights, SHAPE(width, taps));
    node_id past =
        layer_cache(b, "inputs", graph_reshape(g, x, SHAPE(ROWS_EXTENT, 1, width)), taps);
    past = graph_reshape(g, past, SHAPE(symbol_extent(SYMBOL_ROWS, b->manifest->positions), width));
    node_id sum = 0;
    for (int64_t tap = 0; tap < taps; tap++) {
        node_id weight = graph_gather(g, weights, 1, graph_integer(g, tap));
        node_id term = graph_binary(g, OP_MUL, look_back(b, past, taps - 1 - tap), weight);
        sum = tap ? graph_binary(g, OP_ADD, sum, term) : term;
    }
    return bias ? add_bias(b, module, sum) : sum;
}
