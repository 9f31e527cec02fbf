#include "checkpoint/quantized/config.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/regex.h"
#include "base/util.h"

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
    return READ_CHOICE(c, "format", "pack-quantized", "int-quantized", "float-quantized",
                       "naive-quantized")
               ? STORAGE_BYTES
               : STORAGE_WORDS;
}

static quantized_scheme read_compressed_weights(config *c, quantized_storage storage) {
    enum { TENSOR, CHANNEL, GROUP, BLOCK };
    quantized_scheme s = {storage, read_bits(c, "num_bits", 8), 1, BLOCK_WHOLE,
                          .has_zeros = !config_flag(c, "symmetric", true)};
    if (READ_CHOICE(c, "type", "int", "float")) {
        if (s.kind != FORMAT_INT8 || s.has_zeros || storage != STORAGE_BYTES) {
            config_fail(c, FATA_UNSUPPORTED,
                        "type is \"float\", which Fata supports only as symmetric, unpacked e4m3");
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
        scheme = keep(r, read_compressed_weights(&weights, storage));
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
    refuse(c, "kv_cache_scheme", "a quantised KV cache");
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

quantization quantization_read(config *c, arena *a) {
    static const char key[] = "quantization_config";
    static const char *const methods[] = {
        "fp8", "fbgemm_fp8", "awq", "gptq", "compressed-tensors", "mxfp4", NULL};
    static void (*const readers[])(reader *, config *) = {read_fp8,  read_fp8,        read_awq,
                                                          read_gptq, read_compressed, read_mxfp4};
    reader r = {.arena = a};
    config_refuse(c, "quantization", "MLX's quantised checkpoints");
    if (!config_find(c, key)) {
        config_refuse(c, "compression_config", "this early form of compressed-tensors");
        return r.result;
    }
    config own = enter(c, key, config_find(c, key));
    if (!config_find(&own, "quant_method")) {
        config_fail(&own, FATA_UNSUPPORTED, "quant_method is missing");
    }
    int method = read_choice(&own, "quant_method", methods);
    r.result.method = methods[method];
    readers[method](&r, &own);
    leave(c, key, &own);
    return r.result;
}

static bool rule_matches(const quantized_rule *rule, const char *module, const char *class_name) {
    switch (rule->match) {
    case MATCH_REGEX:
        return regex_matches(rule->text, module);
    case MATCH_PART:
        return strstr(module, rule->text) != NULL;
    default:
        return strcmp(rule->text, rule->match == MATCH_CLASS ? class_name : module) == 0;
    }
}

const quantized_scheme *quantization_find(const quantization *q, const char *module,
                                          const char *class_name) {
    /* Only compressed-tensors, which has no single scheme, can target other layers than Linear. */
    if (q->only && strcmp(class_name, "Linear") != 0) {
        return NULL;
    }
    for (int i = 0; i < q->rules.count; i++) {
        if (rule_matches(&q->rules.at[i], module, class_name)) {
            return q->rules.at[i].scheme;
        }
    }
    return NULL;
}

weight_format quantized_format(const quantized_scheme *s) {
    return (weight_format){s->kind, (int)ceil_div(QBLOCK_COLUMNS, s->block_columns)};
}
