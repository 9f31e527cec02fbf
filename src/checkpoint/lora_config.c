#include "checkpoint/lora_config.h"

#include <fnmatch.h>
#include <inttypes.h>
#include <math.h>
#include <string.h>
#include <strings.h>

#include "base/regex.h"
#include "base/util.h"

/* The last version of peft whose keys are all listed here. */
#define KNOWN_PEFT "0.22.999"

// clang-format off
static const char *const harmless_keys[] = {
    /* Read here. */
    "peft_type", "peft_version", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern",
    "init_lora_weights", "target_modules", "exclude_modules", "layers_to_transform",
    "layers_pattern",
    /* The effect of these is already in the saved tensors. */
    "fan_in_fan_out", "ensure_weight_tying",
    /* These matter only in training, or with an initialisation or a variant that is refused. */
    "task_type", "auto_mapping", "base_model_name_or_path", "revision", "inference_mode",
    "lora_dropout", "merge_weights", "megatron_core", "qalora_group_size", "runtime_config",
    "eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config",
    /* Metadata that training tools add. */
    "unsloth*", "lorap*", "lora_dtype", "_*",
    NULL,
};

static const char *const variant_keys[] = {
    "use_*", "*_config", "bias", "modules_to_save", "trainable_token_indices",
    "alora_invocation_tokens", "layer_replication", "target_parameters", "enable_lora",
    NULL,
};
// clang-format on

static bool is_among(const char *word, const char *const *patterns) {
    while (*patterns && fnmatch(*patterns, word, 0) != 0) {
        patterns++;
    }
    return *patterns != NULL;
}

static bool is_set(const json *value) {
    switch (json_kind_of(value)) {
    case JSON_ARRAY:
        return json_count(value) > 0;
    case JSON_OBJECT:
        return json_next(value, &(json_member){0});
    case JSON_STRING:
        return strcmp(json_string(value, NULL), "none") != 0;
    default:
        return value && json_flag(value, true);
    }
}

/* Unknown keys are ignored, as in peft. But peft keeps gaining variants, so an unknown key is
 * refused if it looks like a switch, or if a newer peft than KNOWN_PEFT wrote the file. */
static bool may_change_answers(config *c, json_member m) {
    return is_set(m.value) && !is_among(m.key, harmless_keys) &&
           (is_among(m.key, variant_keys) || json_kind_of(m.value) == JSON_BOOL ||
            strverscmp(config_string(c, "peft_version", "0"), KNOWN_PEFT) > 0);
}

void lora_config_check(config *c) {
    /* With most other initialisations, peft changes the base weights as it loads the adapter. */
    static const char *const plain_starts[] = {"[Gg]aussian", "eva", "orthogonal", NULL};
    const char *type = config_string(c, "peft_type", "LORA");
    if (strcmp(type, "LORA") != 0) {
        config_fail(c, FATA_UNSUPPORTED, "peft_type is \"%s\"; Fata supports LORA", type);
    }
    const char *start = json_string(config_find(c, "init_lora_weights"), NULL);
    if (start && !is_among(start, plain_starts)) {
        config_fail(c, FATA_UNSUPPORTED,
                    "init_lora_weights is \"%s\", which may need other base weights; have peft "
                    "save it as plain LoRA",
                    start);
    }
    for (json_member m = {0}; json_next(c->root, &m);) {
        if (may_change_answers(c, m)) {
            config_fail(c, FATA_UNSUPPORTED, "%s is set, but Fata supports only plain LoRA", m.key);
        }
    }
}

/* Several keys take one value or a list of them. */
static size_t count_values(const json *value) {
    return json_kind_of(value) == JSON_ARRAY ? json_count(value) : value != NULL;
}

static const json *value_at(const json *value, size_t index) {
    return json_kind_of(value) == JSON_ARRAY ? json_at(value, index) : value;
}

static const char *string_at(config *c, const char *key, size_t index) {
    const char *text = json_string(value_at(config_find(c, key), index), NULL);
    if (!text) {
        config_fail(c, FATA_INVALID, "%s is not a string or a list of strings", key);
    }
    return text ? text : "";
}

static bool matches(config *c, const char *key, const char *regex, const char *name) {
    if (!regex_is_valid(regex)) {
        config_fail(c, FATA_INVALID, "%s has a pattern that is not a regex", key);
    }
    return regex_matches(regex, name);
}

typedef enum { UNNAMED, NAMED_BY_END, NAMED_WHOLE } naming;

/* Matches a module's name against a key such as target_modules. The key holds a regex for the whole
 * name, or a list of whole names and dotted suffixes. */
static naming find_name(config *c, arena *a, const char *key, const char *name) {
    const json *value = config_find(c, key);
    if (value && json_kind_of(value) != JSON_ARRAY) {
        const char *regex = string_at(c, key, 0);
        regex = strcasecmp(regex, "all-linear") == 0 ? "(?!.*lm_head$).*" : regex;
        return matches(c, key, arena_printf(a, "(?:%s)$", regex), name) ? NAMED_WHOLE : UNNAMED;
    }
    naming found = UNNAMED;
    for (size_t i = 0; i < json_count(value) && found != NAMED_WHOLE; i++) {
        const char *listed = string_at(c, key, i);
        const char *end = name + strlen(name) - MIN(strlen(listed), strlen(name));
        if (strcmp(end, listed) == 0 && (end == name || end[-1] == '.')) {
            found = end == name ? NAMED_WHOLE : NAMED_BY_END;
        }
    }
    return found;
}

static bool is_in_chosen_layer(config *c, arena *a, const char *name) {
    static const char key[] = "layers_pattern";
    const json *layers = config_find(c, "layers_to_transform");
    size_t patterns = count_values(config_find(c, key));
    bool chosen = count_values(layers) == 0;
    for (size_t i = 0; i < count_values(layers); i++) {
        int64_t layer = json_int(value_at(layers, i), -1);
        for (size_t j = 0; j < MAX(patterns, 1); j++) {
            const char *list = patterns ? string_at(c, key, j) : "";
            const char *regex =
                arena_printf(a, "(.*\\.)?(%s)\\.%" PRId64 "\\.", *list ? list : "[^.]*", layer);
            chosen |= matches(c, key, regex, name);
        }
    }
    return chosen;
}

bool lora_config_targets(config *c, arena *a, const char *name) {
    static const char key[] = "target_modules";
    naming target = config_find(c, key) ? find_name(c, a, key, name) : NAMED_BY_END;
    return target != UNNAMED && find_name(c, a, "exclude_modules", name) == UNNAMED &&
           (target == NAMED_WHOLE || is_in_chosen_layer(c, a, name));
}

/* The number under the first pattern of `key` that matches the name's last parts, as in peft. */
static double by_pattern(config *c, arena *a, const char *key, const char *name, double otherwise) {
    const json *patterns = config_find(c, key);
    if (patterns && json_kind_of(patterns) != JSON_OBJECT) {
        config_fail(c, FATA_INVALID, "%s is not an object", key);
    }
    for (json_member m = {0}; json_next(patterns, &m);) {
        const char *regex = arena_printf(a, "(.*\\.)?(%s)$", m.key);
        if (!regex_is_valid(regex)) {
            config_fail(c, FATA_INVALID, "%s has %s, which is not a regex", key, m.key);
        } else if (!isfinite(json_real(m.value, NAN))) {
            config_fail(c, FATA_INVALID, "%s has no number for %s", key, m.key);
        } else if (regex_matches(regex, name)) {
            return json_real(m.value, 0);
        }
    }
    return otherwise;
}

lora_pair lora_config_pair(config *c, arena *a, const char *name) {
    double rank = by_pattern(c, a, "rank_pattern", name, (double)config_size(c, "r", 8));
    double alpha = by_pattern(c, a, "alpha_pattern", name, config_real(c, "lora_alpha", 8));
    if (rank < 1 || rank > MAX_LORA_RANK || rank != floor(rank)) {
        config_fail(c, FATA_INVALID, "the rank of %s is %g, expected 1 to %d", name, rank,
                    MAX_LORA_RANK);
        rank = 1;
    }
    return (lora_pair){.rank = (int64_t)rank,
                       .scale = alpha / (config_flag(c, "use_rslora", false) ? sqrt(rank) : rank)};
}
