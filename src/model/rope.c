#include "model/rope.h"

#include <inttypes.h>
#include <math.h>

#include "base/util.h"

typedef struct {
    builder *builder;
    const char *section; /* The config's object of settings. */
    int64_t pairs;
    double theta;
    float *frequencies; /* One a pair. */
    double amplitude;
} rope_settings;

static const char *key(const rope_settings *s, const char *name) {
    return BUILDER_NAME(s->builder, "%s.%s", s->section, name);
}

/* As in transformers, a zero counts as absent. */
static double optional(const rope_settings *s, const char *name, double otherwise) {
    double value = config_real(s->builder->config, key(s, name), 0);
    return value != 0 ? value : otherwise;
}

static double required(const rope_settings *s, const char *name) {
    double value = optional(s, name, 0);
    if (value == 0) {
        config_fail(s->builder->config, FATA_INVALID, "%s is missing or 0", key(s, name));
        return 1;
    }
    return value;
}

static double original_positions(const rope_settings *s) {
    static const char name[] = "original_max_position_embeddings";
    config *c = s->builder->config;
    return (double)config_size(c, name, config_size(c, key(s, name), s->builder->step.positions));
}

/* Divides a frequency by `factor` to the degree `share`, which is clamped to 0..1. */
static void slow_down(rope_settings *s, int64_t pair, double factor, double share) {
    share = fmin(fmax(share, 0), 1);
    s->frequencies[pair] = (float)(s->frequencies[pair] * (1 - share + share / factor));
}

static void scale_linear(rope_settings *s) {
    double factor = required(s, "factor");
    for (int64_t pair = 0; pair < s->pairs; pair++) {
        slow_down(s, pair, factor, 1);
    }
}

static void scale_llama3(rope_settings *s) {
    double factor = required(s, "factor");
    double low = required(s, "low_freq_factor");
    double high = required(s, "high_freq_factor");
    double positions = original_positions(s);
    for (int64_t pair = 0; pair < s->pairs; pair++) {
        double turns = positions * s->frequencies[pair] / (2 * M_PI);
        slow_down(s, pair, factor,
                  turns < low    ? 1
                  : turns > high ? 0
                                 : (high - turns) / (high - low));
    }
}

static double yarn_amplitude(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

/* The pair that makes this many turns in the original context. */
static double yarn_pair(const rope_settings *s, double turns) {
    return (double)s->pairs * log(original_positions(s) / (turns * 2 * M_PI)) / log(s->theta);
}

static void scale_yarn(rope_settings *s) {
    config *c = s->builder->config;
    double factor =
        optional(s, "factor", (double)s->builder->step.positions / original_positions(s));
    double weight = optional(s, "mscale", 0);
    double weight_of_all = optional(s, "mscale_all_dim", 0);
    double amplitude = weight != 0 && weight_of_all != 0
                           ? yarn_amplitude(factor, weight) / yarn_amplitude(factor, weight_of_all)
                           : yarn_amplitude(factor, 1);
    s->amplitude = config_real(c, key(s, "attention_factor"), amplitude);

    double low = yarn_pair(s, optional(s, "beta_fast", 32));
    double high = yarn_pair(s, optional(s, "beta_slow", 1));
    if (config_flag(c, key(s, "truncate"), !config_is_null(c, key(s, "truncate")))) {
        low = floor(low);
        high = ceil(high);
    }
    low = fmax(low, 0);
    high = fmin(high, (double)(2 * s->pairs - 1));
    for (int64_t pair = 0; pair < s->pairs; pair++) {
        slow_down(s, pair, factor, ((double)pair - low) / (high == low ? 0.001 : high - low));
    }
}

static void scale_frequencies(rope_settings *s) {
    config *c = s->builder->config;
    const char *type =
        config_string(c, key(s, "rope_type"), config_string(c, key(s, "type"), "default"));
    if (strcmp(type, "linear") == 0) {
        scale_linear(s);
    } else if (strcmp(type, "llama3") == 0) {
        scale_llama3(s);
    } else if (strcmp(type, "yarn") == 0) {
        scale_yarn(s);
    } else if (strcmp(type, "default") != 0) {
        config_fail(c, FATA_UNSUPPORTED,
                    "the RoPE type is \"%s\"; Fata supports default, linear, llama3 and yarn",
                    type);
    }
}

/* The older key wins unless it is empty. */
static const char *find_section(config *c) {
    const json *older = config_find(c, "rope_scaling");
    bool empty = json_kind_of(older) == JSON_OBJECT && !json_next(older, &(json_member){0});
    const char *name = older && !empty ? "rope_scaling" : "rope_parameters";
    const json *section = config_find(c, name);
    if (section && json_kind_of(section) != JSON_OBJECT) {
        config_fail(c, FATA_INVALID, "%s is not an object", name);
    }
    for (json_member m = {0}; json_next(section, &m);) {
        if (json_kind_of(m.value) == JSON_OBJECT) {
            config_fail(c, FATA_UNSUPPORTED, "%s.%s: Fata does not support RoPE by layer type",
                        name, m.key);
        }
    }
    return name;
}

static rope_settings read_settings(builder *b, int64_t head_dim) {
    config *c = b->config;
    rope_settings s = {b, find_section(c), ceil_div(head_dim, 2), .amplitude = 1};
    s.theta = config_real(c, key(&s, "rope_theta"), config_real(c, "rope_theta", 10000));
    if (s.theta <= 1) {
        config_fail(c, FATA_INVALID, "rope_theta is %g, expected more than 1", s.theta);
    }
    if (optional(&s, "partial_rotary_factor", config_real(c, "partial_rotary_factor", 1)) != 1) {
        config_fail(c, FATA_UNSUPPORTED, "Fata supports only a partial_rotary_factor of 1");
    }
    if (head_dim % 2) {
        config_fail(c, FATA_INVALID, "head_dim is %" PRId64 ", but RoPE needs pairs", head_dim);
    }
    s.frequencies = ARENA_NEW(b->g->arena, float, s.pairs);
    for (int64_t pair = 0; pair < s.pairs; pair++) {
        /* In float32, as the models were trained. */
        s.frequencies[pair] = 1 / powf((float)s.theta, (float)pair / (float)s.pairs);
    }
    scale_frequencies(&s);
    return s;
}

rope rope_angles(builder *b, int64_t head_dim, int64_t distance) {
    graph *g = b->g;
    rope_settings s = read_settings(b, head_dim);
    float *frequencies = ARENA_NEW(g->arena, float, head_dim);
    float *signs = ARENA_NEW(g->arena, float, head_dim);
    for (int64_t column = 0; column < head_dim; column++) {
        frequencies[column] = s.frequencies[column / (2 * distance) * distance + column % distance];
        signs[column] = (float)(column / distance % 2 ? s.amplitude : -s.amplitude);
    }
    graph_scope(g, "rope");
    node_id position = graph_reshape(g, b->position, SHAPE(b->step.rows, 1));
    node_id frequency = builder_table(b, "rope.frequencies", frequencies, head_dim);
    node_id angle = graph_binary(g, OP_MUL, position, frequency);
    node_id sign = builder_table(b, "rope.signs", signs, head_dim);
    rope r = {.cos = graph_unary(g, OP_COS, angle)};
    if (s.amplitude != 1) {
        r.cos = graph_binary(g, OP_MUL, r.cos, graph_real(g, s.amplitude));
    }
    r.sin = graph_binary(g, OP_MUL, graph_unary(g, OP_SIN, angle), sign);
    return r;
}

rope rope_halves(builder *b, int64_t head_dim) {
    graph *g = b->g;
    int64_t half = ceil_div(head_dim, 2);
    rope r = rope_angles(b, head_dim, half);
    node_id column = graph_iota(g, head_dim);
    node_id shifted = graph_binary(g, OP_ADD, column, graph_integer(g, half));
    r.partner = graph_binary(g, OP_REMAINDER, shifted, graph_integer(g, head_dim));
    return r;
}

node_id rope_apply(builder *b, const rope *r, node_id x) {
    graph *g = b->g;
    shape spread = graph_node(g, x)->shape;
    for (int i = 1; i < spread.rank - 1; i++) {
        spread.dims[i] = 1;
    }
    node_id kept = graph_binary(g, OP_MUL, x, graph_reshape(g, r->cos, spread));
    node_id partners = graph_gather(g, x, -1, r->partner);
    node_id turned = graph_binary(g, OP_MUL, partners, graph_reshape(g, r->sin, spread));
    return graph_binary(g, OP_ADD, kept, turned);
}
