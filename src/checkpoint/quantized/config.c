#include "checkpoint/quantized/config.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/regex.h"
#include "base/util.h"

enum { NVFP4_GROUP = 16, MX_GROUP = 32 };

typedef struct {
    quantization result;
    arena *arena;
} reader;

/* Makes a config of a nested object. `leave` copies its error to the outer config, with `key` put
 * before the message. */
static config enter(config *c, const char *key, const json *object) {
    if (json_kind_of(object) != JSON_OBJECT) {
        config_fail(c, FATA_INVALID, "%s is not an object", key);
    }
    return (config){.root = (json *)object};
}

static void leave(config *c, const char *key, const config *inner) {
    if (inner->status != FATA_OK) {
        config_fail(c, inner->status, "%s.%s", key, inner->error.message);
    }
}

/* Returns the index of the key's value in `names`, which ends in NULL. The first is the default. */
static int read_choice(config *c, const char *key, const char *const *names) {
    const char *value = config_string(c, key, names[0]);
    strbuf known = {0};
    int found = 0;
    for (; names[found] && strcasecmp(value, names[found]) != 0; found++) {
        strbuf_printf(&known, "%s%s", found ? ", " : "", names[found]);
    }
    if (!names[found]) {
        config_fail(c, FATA_UNSUPPORTED, "%s is \"%s\"; Fata supports %s", key, value, known.text);
        found = 0;
    }
    strbuf_free(&known);
    return found;
}

#define READ_CHOICE(c, key, ...) read_choice(c, key, (const char *const[]){__VA_ARGS__, NULL})

/* Like config_refuse, but accepts {}, which quantisation tools write for an unused feature. */
static void refuse(config *c, const char *key, const char *what) {
    const json *value = config_find(c, key);
    if (json_kind_of(value) != JSON_OBJECT || json_next(value, &(json_member){0})) {
        config_refuse(c, key, what);
    }
}

static format_kind read_bits(config *c, const char *key, int64_t otherwise) {
    int64_t bits = config_size(c, key, otherwise);
    if (bits != 4 && bits != 8) {
        config_fail(c, FATA_UNSUPPORTED, "%s is %" PRId64 "; Fata supports 4 and 8", key, bits);
    }
    return bits == 4 ? FORMAT_INT4 : FORMAT_INT8;
}

static int64_t check_columns(config *c, const char *key, int64_t columns) {
    if (columns == 32 || columns == 64 || (columns > 0 && columns % QBLOCK_COLUMNS == 0)) {
        return columns;
    }
    config_fail(c, FATA_UNSUPPORTED,
                "%s has %" PRId64 " columns share a scale; Fata supports 32, 64, multiples of 128 "
                "and whole rows",
                key, columns);
    return BLOCK_WHOLE;
}

static int64_t read_group(config *c, int64_t otherwise) {
    int64_t size = config_int(c, "group_size", otherwise, -1, BLOCK_WHOLE);
    return size == -1 ? BLOCK_WHOLE : check_columns(c, "group_size", size);
}

static void read_block(config *c, const char *key, quantized_scheme *s) {
    const json *block = config_find(c, key);
    s->block_rows = json_int(json_at(block, 0), 0);
    s->block_columns = json_int(json_at(block, 1), 0);
    if (json_count(block) != 2 || s->block_rows < 1 ||
        MAX(s->block_rows, s->block_columns) > CONFIG_MAX_SIZE) {
        config_fail(c, FATA_INVALID, "%s is not a list of two sizes", key);
    }
    s->block_columns = check_columns(c, key, s->block_columns);
}

static const quantized_scheme *keep(reader *r, quantized_scheme s) {
    return arena_copy(r->arena, &s, sizeof s);
}

static void add_rule(reader *r, config *c, const char *key, quantized_rule rule) {
    if (rule.match == MATCH_REGEX && !regex_is_valid(rule.text)) {
        config_fail(c, FATA_INVALID, "%s has \"%s\", which is no regular expression", key,
                    rule.text);
    }
    LIST_PUSH(r->arena, r->result.rules, rule);
}

/* With MATCH_NAME, an entry is as in compressed-tensors: a name, a class, or "re:" and a regex. */
static void add_rules(reader *r, config *c, const char *key, const json *list, module_match match,
                      const quantized_scheme *scheme) {
    if (list && json_kind_of(list) != JSON_ARRAY) {
        config_fail(c, FATA_INVALID, "%s is not a list of names", key);
    }
    for (size_t i = 0; i < json_count(list); i++) {
        const char *text = json_string(json_at(list, i), NULL);
        if (!text) {
            config_fail(c, FATA_INVALID, "%s is not a list of names", key);
        } else if (match == MATCH_NAME && strncmp(text, "re:", 3) == 0) {
            add_rule(r, c, key, (quantized_rule){MATCH_REGEX, text + 3, scheme});
        } else {
            bool is_class = match == MATCH_NAME && text[0] >= 'A' && text[0] <= 'Z';
            add_rule(r, c, key, (quantized_rule){is_class ? MATCH_CLASS : match, text, scheme});
        }
    }
}

static void add_plain_rule(reader *r, module_match match, const char *text,
                           const quantized_scheme *scheme) {
    LIST_PUSH(r->arena, r->result.rules, (quantized_rule){match, text, scheme});
}

/* Applies the scheme to all linear layers, except the head and those that the config excludes. */
static void apply_to_most(reader *r, config *c, quantized_scheme s) {
    static const char *const keys[] = {"modules_to_not_convert", "ignored_layers"};
    for (int i = 0; i < COUNT_OF(keys); i++) {
        add_rules(r, c, keys[i], config_find(c, keys[i]), MATCH_PART, NULL);
    }
    r->result.only = keep(r, s);
    add_plain_rule(r, MATCH_PART, "lm_head", NULL);
    add_plain_rule(r, MATCH_CLASS, "Linear", r->result.only);
}

static void read_fp8(reader *r, config *c) {
    quantized_scheme s = {STORAGE_FP8, FORMAT_FP8, .block_rows = 128, .block_columns = 128};
    READ_CHOICE(c, "fmt", "e4m3");
    refuse(c, "weight_scale_semantics", "GPTQModel's FP8, whose scales divide");
    if (config_find(c, "weight_block_size")) {
        read_block(c, "weight_block_size", &s);
    }
    apply_to_most(r, c, s);
}

static void read_awq(reader *r, config *c) {
    quantized_scheme s = {STORAGE_AWQ, FORMAT_INT4, 1, read_group(c, 128), .has_zeros = true};
    int64_t bits = config_size(c, "bits", 4);
    if (bits != 4) {
        config_fail(c, FATA_UNSUPPORTED, "bits is %" PRId64 "; Fata supports 4 in AWQ", bits);
    }
    READ_CHOICE(c, "version", "gemm");
    READ_CHOICE(c, "format", "gemm");
    READ_CHOICE(c, "checkpoint_format", "gemm");
    if (strcmp(config_string(c, "backend", ""), "llm-awq") == 0) {
        config_fail(c, FATA_UNSUPPORTED, "backend is \"llm-awq\"; Fata supports AutoAWQ's layout");
    }
    if (!config_flag(c, "zero_point", true)) {
        config_fail(c, FATA_UNSUPPORTED, "zero_point is false; Fata supports AWQ with zero points");
    }
    apply_to_most(r, c, s);
}

/* Keys that are absent keep their value in `s`. */
static quantized_scheme read_gptq_scheme(config *c, quantized_scheme s) {
    s.kind = read_bits(c, "bits", s.kind == FORMAT_INT4 ? 4 : 8);
    s.block_columns = read_group(c, s.block_columns);
    s.reorders = config_flag(c, "desc_act", s.reorders) && !config_flag(c, "static_groups", false);
    refuse(c, "adapter", "adapters that correct a quantised model");
    return s;
}

/* Reads GPTQModel's "dynamic" overrides. Each key is a regex of modules. With the prefix "-:" they
 * are not quantised; otherwise the value has their own settings. */
static void read_gptq_exceptions(reader *r, config *c) {
    for (json_member m = {0}; json_next(config_find(c, "dynamic"), &m);) {
        bool skips = strncmp(m.key, "-:", 2) == 0;
        quantized_rule rule = {MATCH_REGEX,
                               skips || strncmp(m.key, "+:", 2) == 0 ? m.key + 2 : m.key, NULL};
        if (!skips) {
            config own = enter(c, "dynamic", m.value);
            rule.scheme = keep(r, read_gptq_scheme(&own, *r->result.only));
            leave(c, "dynamic", &own);
        }
        add_rule(r, c, "dynamic", rule);
    }
}

static void read_gptq(reader *r, config *c) {
    quantized_scheme s = {STORAGE_GPTQ, FORMAT_INT4, 1, 128, .has_zeros = true};
    const char *version = config_find(c, "checkpoint_format") ? "checkpoint_format" : "format";
    s.zeros_less_one = READ_CHOICE(c, version, "gptq", "gptq_v2") == 0;
    READ_CHOICE(c, "pack_dtype", "int32");
    refuse(c, "is_marlin_format", "Marlin's layout");
    refuse(c, "rotation", "rotations of activations");
    r->result.only = keep(r, read_gptq_scheme(c, s));
    if (!config_flag(c, "lm_head", false)) {
        add_plain_rule(r, MATCH_PART, "lm_head", NULL);
    }
    read_gptq_exceptions(r, c);
    static const char key[] = "modules_in_block_to_quantize";
    const json *lists = config_find(c, key);
    for (size_t i = 0; i < json_count(lists); i++) {
        add_rules(r, c, key, json_at(lists, i), MATCH_PART, r->result.only);
    }
    if (!lists) {
        add_plain_rule(r, MATCH_CLASS, "Linear", r->result.only);
    }
}

static quantized_storage read_compressed_storage(config *c) {
    int format =
        READ_CHOICE(c, "format", "pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized",
                    "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized");
    return format == 0 ? STORAGE_WORDS : format <= 2 ? STORAGE_FP4 : STORAGE_BYTES;
}

/* The size of its groups tells the two formats apart. */
static quantized_scheme read_compressed_fp4(config *c) {
    int64_t group = config_size(c, "group_size", NVFP4_GROUP);
    READ_CHOICE(c, "strategy", "tensor_group", "group");
    if (config_size(c, "num_bits", 4) != 4 || !READ_CHOICE(c, "type", "int", "float") ||
        !config_flag(c, "symmetric", true) || (group != NVFP4_GROUP && group != MX_GROUP)) {
        config_fail(c, FATA_UNSUPPORTED,
                    "type is not that of NVFP4 or MXFP4: symmetric floats of 4 bits, with a "
                    "group_size of %d or %d",
                    NVFP4_GROUP, MX_GROUP);
    }
    return (quantized_scheme){STORAGE_FP4, group == MX_GROUP ? FORMAT_MXFP4 : FORMAT_NVFP4, 1,
                              .block_columns = group};
}

static quantized_scheme read_compressed_weights(config *c, quantized_storage storage) {
    enum { TENSOR, CHANNEL, GROUP, BLOCK };
    quantized_scheme s = {storage, read_bits(c, "num_bits", 8), 1, BLOCK_WHOLE,
                          .has_zeros = !config_flag(c, "symmetric", true)};
    if (READ_CHOICE(c, "type", "int", "float")) {
        if (s.kind != FORMAT_INT8 || s.has_zeros || storage != STORAGE_BYTES) {
            config_fail(c, FATA_UNSUPPORTED,
                        "type is \"float\", which in this format must be symmetric, unpacked e4m3");
        }
        s.kind = FORMAT_FP8;
    }
    int strategy = READ_CHOICE(c, "strategy", "tensor", "channel", "group", "block");
    if (strategy == BLOCK) {
        read_block(c, "block_structure", &s);
    } else if (strategy == GROUP || (strategy == TENSOR && config_find(c, "group_size"))) {
        s.block_columns = read_group(c, 0);
    } else if (strategy == TENSOR) {
        s.block_rows = BLOCK_WHOLE;
    }
    const json *order = config_find(c, "actorder");
    s.reorders = json_kind_of(order) == JSON_BOOL
                     ? json_flag(order, false)
                     : READ_CHOICE(c, "actorder", "weight", "static", "group", "dynamic") >= 2;
    return s;
}

static void read_compressed_group(reader *r, config *c, config *outer) {
    const quantized_scheme *scheme = NULL;
    if (config_find(c, "weights")) {
        quantized_storage storage = read_compressed_storage(config_find(c, "format") ? c : outer);
        config weights = enter(c, "weights", config_find(c, "weights"));
        scheme = keep(r, storage == STORAGE_FP4 ? read_compressed_fp4(&weights)
                                                : read_compressed_weights(&weights, storage));
        leave(c, "weights", &weights);
    }
    add_rules(r, c, "targets", config_find(c, "targets"), MATCH_NAME, scheme);
}

static int compare_rules(const void *left, const void *right) {
    const quantized_rule *a = left;
    const quantized_rule *b = right;
    return a->match != b->match ? (int)a->match - (int)b->match : strcmp(a->text, b->text);
}

static void read_compressed(reader *r, config *c) {
    READ_CHOICE(c, "sparsity_config.format", "dense");
    refuse(c, "moe_sparsity_config", "pruned experts");
    refuse(c, "transform_config", "transforms of weights and activations");
    if (!config_find(c, "config_groups") && strstr(config_string(c, "format", ""), "quantized")) {
        config_fail(c, FATA_INVALID, "config_groups is missing");
    }
    add_rules(r, c, "ignore", config_find(c, "ignore"), MATCH_NAME, NULL);
    int ignored = r->result.rules.count;
    for (json_member m = {0}; json_next(config_find(c, "config_groups"), &m);) {
        const char *key = arena_printf(r->arena, "config_groups.%s", m.key);
        config group = enter(c, key, m.value);
        read_compressed_group(r, &group, c);
        leave(c, key, &group);
    }
    /* The most specific target wins. */
    if (r->result.rules.count > ignored) {
        qsort(r->result.rules.at + ignored, (size_t)(r->result.rules.count - ignored),
              sizeof(quantized_rule), compare_rules);
    }
}

static void read_mxfp4(reader *r, config *c) {
    (void)c;
    r->result.has_mxfp4_stacks = true;
}

/* ModelOpt's quant_algo. Those that smooth activations or add a low rank are not among them. */
static const struct {
    const char *names[3];
    quantized_scheme scheme;
} algorithms[] = {
    {{"NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"},
     {STORAGE_MODELOPT_FP4, FORMAT_NVFP4, 1, .block_columns = NVFP4_GROUP}},
    {{"MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"},
     {STORAGE_MODELOPT_FP4, FORMAT_MXFP4, 1, .block_columns = MX_GROUP}},
    {{"FP8", "FP8_PER_CHANNEL_PER_TOKEN"},
     {STORAGE_FP8, FORMAT_FP8, 1, .block_columns = BLOCK_WHOLE}},
    {{"FP8_PB_WO"}, {STORAGE_FP8, FORMAT_FP8, 128, .block_columns = 128}},
    {{"MXFP8"}, {STORAGE_FP8, FORMAT_FP8, 1, .block_columns = MX_GROUP}},
};

static const quantized_scheme *find_algorithm(const char *name) {
    for (int i = 0; i < COUNT_OF(algorithms) && name; i++) {
        for (int n = 0; n < COUNT_OF(algorithms[i].names) && algorithms[i].names[n]; n++) {
            if (strcasecmp(name, algorithms[i].names[n]) == 0) {
                return &algorithms[i].scheme;
            }
        }
    }
    return NULL;
}

static const quantized_scheme *read_algorithm(config *c) {
    const char *name = config_string(c, "quant_algo", "");
    const quantized_scheme *s = find_algorithm(name);
    int64_t group = config_int(c, "group_size", 0, 0, CONFIG_MAX_SIZE);
    if (!s) {
        config_fail(c, FATA_UNSUPPORTED,
                    "quant_algo is \"%s\"; Fata supports NVFP4, MXFP4, FP8 and MXFP8, without AWQ "
                    "or SVD",
                    name);
    } else if (group && s->block_columns != BLOCK_WHOLE && group != s->block_columns) {
        config_fail(c, FATA_UNSUPPORTED,
                    "group_size is %" PRId64 "; Fata supports %" PRId64 " in %s", group,
                    s->block_columns, name);
    }
    return s;
}

static void read_mixed_precision(reader *r, config *c) {
    static const char key[] = "quantized_layers";
    r->result.layers = config_find(c, key);
    if (!json_next(r->result.layers, &(json_member){0})) {
        config_fail(c, FATA_INVALID, "%s is missing or empty", key);
    }
    for (json_member m = {0}; json_next(r->result.layers, &m) && c->status == FATA_OK;) {
        config layer = enter(c, key, m.value);
        read_algorithm(&layer);
        if (layer.status != FATA_OK) {
            leave(c, arena_printf(r->arena, "%s.%s", key, m.key), &layer);
        }
    }
}

/* hf_quant_config.json has the settings under a key. A config.json has them bare, or likewise. */
static void read_modelopt(reader *r, config *c) {
    static const char key[] = "quantization";
    if (config_find(c, key)) {
        config inner = enter(c, key, config_find(c, key));
        read_modelopt(r, &inner);
        leave(c, key, &inner);
        return;
    }
    /* Only the KV cache is quantised. */
    if (config_is_null(c, "quant_algo") ||
        (!config_find(c, "quant_algo") && !config_find(c, "config_groups") &&
         (config_find(c, "kv_cache_scheme") || config_find(c, "kv_cache_quant_algo")))) {
        return;
    }
    r->result.method = "modelopt";
    if (strcasecmp(config_string(c, "quant_algo", ""), "MIXED_PRECISION") == 0) {
        read_mixed_precision(r, c);
        return;
    }
    r->result.only = read_algorithm(c);
    const char *excluded = config_find(c, "ignore") ? "ignore" : "exclude_modules";
    add_rules(r, c, excluded, config_find(c, excluded), MATCH_GLOB, NULL);
    /* Early versions had no list, and left the head alone. */
    if (!config_find(c, excluded)) {
        add_plain_rule(r, MATCH_PART, "lm_head", NULL);
    }
    add_plain_rule(r, MATCH_CLASS, "Linear", r->result.only);
}

/* Early versions name no quant_method, and some files add the format to it. */
static bool is_modelopt(config *c) {
    const char *method = config_string(c, "quant_method", NULL);
    return method ? strncasecmp(method, "modelopt", strlen("modelopt")) == 0
                  : config_find(c, "quant_algo") || config_find(c, "quantization.quant_algo");
}

static void read_method(reader *r, config *c) {
    static const char *const methods[] = {
        "fp8", "fbgemm_fp8", "awq", "gptq", "compressed-tensors", "mxfp4", "modelopt", NULL};
    static void (*const readers[])(reader *, config *) = {
        read_fp8, read_fp8, read_awq, read_gptq, read_compressed, read_mxfp4, read_modelopt};
    if (is_modelopt(c)) {
        read_modelopt(r, c);
        return;
    }
    if (!config_find(c, "quant_method")) {
        config_fail(c, FATA_UNSUPPORTED, "quant_method is missing");
    }
    int method = read_choice(c, "quant_method", methods);
    r->result.method = methods[method];
    readers[method](r, c);
}

quantization quantization_read(config *c, config *modelopt, arena *a) {
    static const char *const keys[] = {"quantization_config", "text_config.quantization_config"};
    reader r = {.arena = a};
    config_refuse(c, "quantization", "MLX's quantised checkpoints");
    const char *key = keys[!config_find(c, keys[0])];
    if (config_find(c, key)) {
        config own = enter(c, key, config_find(c, key));
        read_method(&r, &own);
        leave(c, key, &own);
        return r.result;
    }
    config_refuse(c, "compression_config", "this early form of compressed-tensors");
    if (modelopt->root) {
        read_modelopt(&r, modelopt);
    }
    return r.result;
}

static bool rule_matches(const quantized_rule *rule, const char *module, const char *class_name) {
    switch (rule->match) {
    case MATCH_REGEX:
        return regex_matches(rule->text, module);
    case MATCH_PART:
        return strstr(module, rule->text) != NULL;
    case MATCH_GLOB:
        return fnmatch(rule->text, module, 0) == 0;
    default:
        return strcmp(rule->text, rule->match == MATCH_CLASS ? class_name : module) == 0;
    }
}

/* An entry may name a module's parent, as all the experts of a layer. */
static const quantized_scheme *find_layer(const json *layers, const char *module) {
    char *name = xstrdup(module);
    const json *layer;
    while (!(layer = json_get(layers, name)) && strrchr(name, '.')) {
        *strrchr(name, '.') = '\0';
    }
    free(name);
    return find_algorithm(json_string(json_get(layer, "quant_algo"), NULL));
}

const quantized_scheme *quantization_find(const quantization *q, const char *module,
                                          const char *class_name) {
    /* Only a method with no single scheme can target other layers than Linear. */
    if (q->only && strcmp(class_name, "Linear") != 0) {
        return NULL;
    }
    for (int i = 0; i < q->rules.count; i++) {
        if (rule_matches(&q->rules.at[i], module, class_name)) {
            return q->rules.at[i].scheme;
        }
    }
    return q->layers ? find_layer(q->layers, module) : NULL;
}

weight_format quantized_format(const quantized_scheme *s) {
    return !format_is_own(s->kind)
               ? format_of(s->kind)
               : (weight_format){s->kind, (int)ceil_div(QBLOCK_COLUMNS, s->block_columns)};
}
