#include "model/rope.h"

#include <inttypes.h>
#include <math.h>

#include "base/util.h"

typedef struct {
    builder *builder;
    const rope_spec *spec;
    const char *section; /* The config's object of settings. */
    const char *type;
    int64_t pairs; /* The pairs of columns that rotate, which are a head's first columns. */
    double theta;
    float *frequencies; /* One for each pair. */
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
    int64_t otherwise = s->spec->original_positions;
    otherwise = otherwise ? otherwise : config_size(c, key(s, name), s->spec->positions);
    return (double)config_size(c, name, otherwise);
}

/* Interpolates between a frequency (`share` 0) and that frequency divided by `factor` (`share` 1).
 * `share` is clamped to that range. */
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

static double stretch(const rope_settings *s) {
    return optional(s, "factor", (double)s->spec->positions / original_positions(s));
}

static double yarn_amplitude(double factor, double weight) {
    return factor <= 1 ? 1 : 0.1 * weight * log(factor) + 1;
}

/* The fractional index of the pair that rotates this many times over the original context. */
static double yarn_pair(const rope_settings *s, double turns) {
    return (double)s->pairs * log(original_positions(s) / (turns * 2 * M_PI)) / log(s->theta);
}

static void scale_yarn(rope_settings *s) {
    config *c = s->builder->config;
    double factor = stretch(s);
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

static bool takes_long_factors(const rope_settings *s) {
    return (double)MIN(s->builder->asked_context, s->spec->positions) > original_positions(s);
}

/* Checks the list `name`, and divides the frequencies by it if it `applies`. */
static void slow_down_by_list(rope_settings *s, const char *name, bool applies) {
    config *c = s->builder->config;
    const json *factors = config_find(c, key(s, name));
    for (int64_t pair = 0; pair < s->pairs; pair++) {
        double factor = json_real(json_at(factors, (size_t)pair), 0);
        if ((int64_t)json_count(factors) != s->pairs || !isfinite(factor) || factor <= 0) {
            config_fail(c, FATA_INVALID, "%s is not a list of %" PRId64 " positive numbers",
                        key(s, name), s->pairs);
            return;
        }
        slow_down(s, pair, factor, applies);
    }
}

static void scale_longrope(rope_settings *s) {
    slow_down_by_list(s, "short_factor", !takes_long_factors(s));
    slow_down_by_list(s, "long_factor", takes_long_factors(s));
    double factor = stretch(s);
    double amplitude = factor <= 1 ? 1 : sqrt(1 + log(factor) / log(original_positions(s)));
    s->amplitude = config_real(s->builder->config, key(s, "attention_factor"), amplitude);
}

static double rotating_share(const rope_settings *s) {
    return optional(s, "partial_rotary_factor",
                    config_real(s->builder->config, "partial_rotary_factor", 1));
}

static bool is_proportional(const rope_settings *s) {
    return strcmp(s->type, "proportional") == 0;
}

/* The pairs span the whole head, but only the first of them rotate. */
static void scale_proportional(rope_settings *s) {
    double rotating = floor(rotating_share(s) * (double)s->pairs);
    for (int64_t pair = 0; pair < s->pairs; pair++) {
        slow_down(s, pair, (double)pair < rotating ? optional(s, "factor", 1) : INFINITY, 1);
    }
}

static void scale_frequencies(rope_settings *s) {
    if (strcmp(s->type, "linear") == 0) {
        scale_linear(s);
    } else if (strcmp(s->type, "llama3") == 0) {
        scale_llama3(s);
    } else if (strcmp(s->type, "yarn") == 0) {
        scale_yarn(s);
    } else if (strcmp(s->type, "longrope") == 0) {
        scale_longrope(s);
    } else if (is_proportional(s)) {
        scale_proportional(s);
    } else if (strcmp(s->type, "default") != 0) {
        config_fail(s->builder->config, FATA_UNSUPPORTED,
                    "the RoPE type is \"%s\"; Fata supports default, linear, llama3, yarn, "
                    "longrope and proportional",
                    s->type);
    }
}

static const char *newer_section(builder *b, const rope_spec *spec) {
    return spec->layer_type ? BUILDER_NAME(b, "rope_parameters.%s", spec->layer_type)
                            : "rope_parameters";
}

/* Finds the config's object of RoPE settings. rope_scaling, the older key, wins over
 * rope_parameters unless it is empty. */
static const char *find_section(builder *b, const rope_spec *spec) {
    config *c = b->config;
    const json *older = spec->scaling_key ? config_find(c, spec->scaling_key) : NULL;
    bool empty = json_kind_of(older) == JSON_OBJECT && !json_next(older, &(json_member){0});
    const char *name = older && !empty ? spec->scaling_key : newer_section(b, spec);
    const json *section = config_find(c, name);
    if (section && json_kind_of(section) != JSON_OBJECT) {
        config_fail(c, FATA_INVALID, "%s is not an object", name);
    }
    for (json_member m = {0}; json_next(section, &m);) {
        if (json_kind_of(m.value) == JSON_OBJECT) {
            config_fail(c, FATA_UNSUPPORTED, "%s.%s: this family has no RoPE by layer type", name,
                        m.key);
        }
    }
    return name;
}

static int64_t read_pairs(const rope_settings *s) {
    config *c = s->builder->config;
    double share = is_proportional(s) ? fmax(rotating_share(s), 1) : rotating_share(s);
    int64_t columns = (int64_t)((double)s->spec->head_dim * fmin(share, 1));
    if (share != 1 && !s->spec->partial) {
        config_fail(c, FATA_UNSUPPORTED, "this family has only a partial_rotary_factor of 1");
    } else if (share > 1 || (share < 1 && (columns % 2 || !columns))) {
        config_fail(c, FATA_INVALID,
                    "partial_rotary_factor is %g, expected one that leaves some pairs of a head's "
                    "%" PRId64 " columns",
                    share, s->spec->head_dim);
    } else if (columns % 2) {
        config_fail(c, FATA_INVALID, "head_dim is %" PRId64 ", but RoPE needs pairs", columns);
    }
    return MAX(columns / 2, 1);
}

static rope_settings read_settings(builder *b, const rope_spec *spec) {
    config *c = b->config;
    rope_settings s = {b, spec, find_section(b, spec), .amplitude = 1};
    s.type = config_string(c, key(&s, "rope_type"), config_string(c, key(&s, "type"), "default"));
    if (spec->only_longrope && (strcmp(s.type, "su") == 0 || strcmp(s.type, "yarn") == 0)) {
        s.type = "longrope";
    }
    /* With settings by layer type, rope_scaling adds to rope_parameters and does not replace it. */
    const char *newer_theta = BUILDER_NAME(b, "%s.rope_theta", newer_section(b, spec));
    s.theta = spec->layer_type ? config_real(c, newer_theta, spec->theta) : spec->theta;
    s.theta = config_real(c, key(&s, "rope_theta"), s.theta);
    if (s.theta <= 1) {
        config_fail(c, FATA_INVALID, "rope_theta is %g, expected more than 1", s.theta);
    }
    s.pairs = read_pairs(&s);
    s.frequencies = ARENA_NEW(b->g->arena, float, s.pairs);
    for (int64_t pair = 0; pair < s.pairs; pair++) {
        /* In float32, as the models were trained. */
        s.frequencies[pair] = 1 / powf((float)s.theta, (float)pair / (float)s.pairs);
    }
    scale_frequencies(&s);
    return s;
}

int64_t rope_max_positions(builder *b, const rope_spec *spec) {
    rope_settings s = read_settings(b, spec);
    bool is_short = strcmp(s.type, "longrope") == 0 && !takes_long_factors(&s);
    return is_short ? MIN((int64_t)original_positions(&s), spec->positions) : spec->positions;
}

double rope_setting(builder *b, const rope_spec *spec, const char *name, double otherwise) {
    return optional(&(rope_settings){b, spec, .section = find_section(b, spec)}, name, otherwise);
}

double rope_score_factor(builder *b, const rope_spec *spec) {
    rope_settings s = read_settings(b, spec);
    double weight = strcmp(s.type, "default") == 0 ? 0 : optional(&s, "mscale_all_dim", 0);
    return weight != 0 ? pow(yarn_amplitude(required(&s, "factor"), weight), 2) : 1;
}

static node_id table(const rope_settings *s, const char *name, const float *values) {
    return builder_table(s->builder, BUILDER_NAME(s->builder, "%s.%s", s->spec->name, name), values,
                         s->spec->head_dim);
}

/* The cosine's factor. Columns that do not rotate are not scaled either. */
static node_id amplitudes(const rope_settings *s) {
    graph *g = s->builder->g;
    if (2 * s->pairs == s->spec->head_dim) {
        return graph_real(g, s->amplitude);
    }
    float *values = ARENA_NEW(g->arena, float, s->spec->head_dim);
    for (int64_t column = 0; column < s->spec->head_dim; column++) {
        values[column] = column < 2 * s->pairs ? (float)s->amplitude : 1;
    }
    return table(s, "amplitudes", values);
}

/* Builds the cosines and sines. A column that does not rotate gets the frequency 0, so it keeps its
 * value whatever its partner is. */
static rope angles(const rope_settings *s, int64_t distance) {
    builder *b = s->builder;
    graph *g = b->g;
    float *frequencies = ARENA_NEW(g->arena, float, s->spec->head_dim);
    float *signs = ARENA_NEW(g->arena, float, s->spec->head_dim);
    for (int64_t column = 0; column < MIN(2 * s->pairs, s->spec->head_dim); column++) {
        frequencies[column] =
            s->frequencies[column / (2 * distance) * distance + column % distance];
        signs[column] = (float)(column / distance % 2 ? s->amplitude : -s->amplitude);
    }
    graph_scope(g, "%s", s->spec->name);
    node_id position = graph_reshape(g, b->position, SHAPE(ROWS_EXTENT, 1));
    node_id angle = graph_binary(g, OP_MUL, position, table(s, "frequencies", frequencies));
    node_id sign = table(s, "signs", signs);
    rope r = {.cos = graph_unary(g, OP_COS, angle)};
    if (s->amplitude != 1) {
        r.cos = graph_binary(g, OP_MUL, r.cos, amplitudes(s));
    }
    r.sin = graph_binary(g, OP_MUL, graph_unary(g, OP_SIN, angle), sign);
    return r;
}

rope rope_interleaved(builder *b, const rope_spec *spec) {
    graph *g = b->g;
    rope_settings s = read_settings(b, spec);
    rope r = angles(&s, 1);
    node_id column = graph_iota(g, spec->head_dim);
    node_id two = graph_integer(g, 2);
    node_id even = graph_binary(g, OP_MUL, graph_binary(g, OP_QUOTIENT, column, two), two);
    node_id odd = graph_binary(g, OP_ADD, even, graph_integer(g, 1));
    r.partner = graph_binary(g, OP_SUB, odd, graph_binary(g, OP_REMAINDER, column, two));
    return r;
}

rope rope_halves(builder *b, const rope_spec *spec) {
    graph *g = b->g;
    rope_settings s = read_settings(b, spec);
    rope r = angles(&s, s.pairs);
    node_id column = graph_iota(g, spec->head_dim);
    node_id shifted = graph_binary(g, OP_ADD, column, graph_integer(g, s.pairs));
    r.partner = graph_binary(g, OP_REMAINDER, shifted, graph_integer(g, 2 * s.pairs));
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
