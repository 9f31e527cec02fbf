#include "model/lora.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/regex.h"
#include "base/util.h"
#include "model/checkpoint.h"
#include "model/config.h"

#define CONFIG_FILE "adapter_config.json"
#define WEIGHT_FILE "adapter_model.safetensors"
#define PEFT_PREFIX "base_model.model."
#define A_SUFFIX ".lora_A.weight"
#define B_SUFFIX ".lora_B.weight"

enum { MAX_LORA_RANK = 1 << 12 };

typedef struct {
    const char *name;   /* As peft knows it. */
    const char *module; /* The same, without the model's prefix. */
    lora_pair pair;     /* Has matrices once it is placed. */
} lora_module;

struct lora {
    arena arena;
    config config;
    checkpoint *tensors; /* NULL when they are random. */
    int64_t random_rank;
    LIST(lora_module) modules;
    LIST(void *) copies; /* Of matrices in another type. */
};

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

static bool is_among(const char *word, const char *const *words, int count) {
    for (int i = 0; i < count; i++) {
        if (strcmp(word, words[i]) == 0) {
            return true;
        }
    }
    return false;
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

/* peft keeps gaining variants, each behind a key. So a key that is set must be known. */
static void refuse_variants(config *c) {
    // clang-format off
    static const char *const known[] = {
        /* Read here. */
        "peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern",
        "init_lora_weights",
        /* The tensors show what these did. */
        "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern",
        "fan_in_fan_out", "ensure_weight_tying",
        /* These change no answer. */
        "task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision",
        "inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config",
        "runtime_config",
    };
    // clang-format on
    /* With the others, peft changes the base weights as it loads the adapter. */
    static const char *const plain_starts[] = {"gaussian", "eva", "orthogonal"};
    const char *type = config_string(c, "peft_type", "LORA");
    if (strcmp(type, "LORA") != 0) {
        config_fail(c, FATA_UNSUPPORTED, "peft_type is \"%s\"; Fata supports LORA", type);
    }
    const char *start = json_string(config_find(c, "init_lora_weights"), NULL);
    if (start && !is_among(start, plain_starts, COUNT_OF(plain_starts))) {
        config_fail(c, FATA_UNSUPPORTED,
                    "init_lora_weights is \"%s\", which may need other base weights; have peft "
                    "save it as plain LoRA",
                    start);
    }
    for (json_member m = {0}; json_next(c->root, &m);) {
        if (is_set(m.value) && !is_among(m.key, known, COUNT_OF(known))) {
            config_fail(c, FATA_UNSUPPORTED, "%s is set, but Fata supports only plain LoRA", m.key);
        }
    }
}

/* The number under the first pattern of `key` that matches the name's last parts, as in peft. */
static double by_pattern(lora *l, const char *key, const char *name, double otherwise) {
    config *c = &l->config;
    const json *patterns = config_find(c, key);
    if (patterns && json_kind_of(patterns) != JSON_OBJECT) {
        config_fail(c, FATA_INVALID, "%s is not an object", key);
    }
    for (json_member m = {0}; json_next(patterns, &m);) {
        const char *regex = arena_printf(&l->arena, "(.*\\.)?(%s)$", m.key);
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

static lora_pair read_pair(lora *l, const char *name) {
    config *c = &l->config;
    double rank = by_pattern(l, "rank_pattern", name, (double)config_size(c, "r", 8));
    double alpha = by_pattern(l, "alpha_pattern", name, config_real(c, "lora_alpha", 8));
    if (rank < 1 || rank > MAX_LORA_RANK || rank != floor(rank)) {
        config_fail(c, FATA_INVALID, "the rank of %s is %g, expected 1 to %d", name, rank,
                    MAX_LORA_RANK);
        rank = 1;
    }
    return (lora_pair){.rank = (int64_t)rank,
                       .scale = alpha / (config_flag(c, "use_rslora", false) ? sqrt(rank) : rank)};
}

/* What leads to the layers depends on the class that the adapter was trained on. */
static const char *without_prefix(const char *name) {
    static const char *const wrappers[] = {"model.", "transformer.", "language_model."};
    for (int i = 0; i < COUNT_OF(wrappers);) {
        bool wraps = starts_with(name, wrappers[i]);
        name += wraps ? strlen(wrappers[i]) : 0;
        i = wraps ? 0 : i + 1;
    }
    return name;
}

static fata_status no_place(const lora *l, const char *tensor, fata_error *err) {
    return FAIL(err, FATA_UNSUPPORTED,
                "%s: tensor %s has no place; Fata adapts only the linear layers of attention "
                "and dense MLPs, with lora_A and lora_B",
                l->config.source, tensor);
}

static const char *tensor_name(lora *l, const char *name, const char *suffix) {
    return arena_printf(&l->arena, PEFT_PREFIX "%s%s", name, suffix);
}

/* A module is added for its A, or for a B that lacks one, which lora_get then reports. */
static fata_status add_module(lora *l, const char *tensor, fata_error *err) {
    size_t frame = strlen(PEFT_PREFIX A_SUFFIX);
    size_t length = strlen(tensor);
    const char *suffix = length > frame ? tensor + length - strlen(A_SUFFIX) : "";
    bool is_a = strcmp(suffix, A_SUFFIX) == 0;
    if (!starts_with(tensor, PEFT_PREFIX) || (!is_a && strcmp(suffix, B_SUFFIX) != 0)) {
        return no_place(l, tensor, err);
    }
    const char *name = arena_strndup(&l->arena, tensor + strlen(PEFT_PREFIX), length - frame);
    if (is_a || !checkpoint_has(l->tensors, tensor_name(l, name, A_SUFFIX))) {
        lora_module m = {name, without_prefix(name), read_pair(l, name)};
        LIST_PUSH(&l->arena, l->modules, m);
    }
    return config_check(&l->config, err);
}

static fata_status open_folder(lora *l, const char *folder, fata_error *err) {
    config *c = &l->config;
    if (!folder_exists(folder)) {
        return FAIL(err, FATA_IO, "lora is \"%s\", expected an adapter's folder or random:RANK",
                    folder);
    }
    c->source = arena_printf(&l->arena, "%s/" CONFIG_FILE, folder);
    TRY(json_read_file(c->source, &c->root, err));
    refuse_variants(c);
    TRY(config_check(c, err));
    if (!file_exists(arena_printf(&l->arena, "%s/" WEIGHT_FILE, folder))) {
        return FAIL(err, FATA_IO, "%s has no " WEIGHT_FILE "; a pickled .bin is not read", folder);
    }
    TRY(checkpoint_open_file(folder, WEIGHT_FILE, &l->tensors, err));
    for (int i = 0; checkpoint_name(l->tensors, i); i++) {
        TRY(add_module(l, checkpoint_name(l->tensors, i), err));
    }
    return l->modules.count ? FATA_OK
                            : FAIL(err, FATA_INVALID, "%s/" WEIGHT_FILE " has no tensors", folder);
}

static fata_status open_random(lora *l, const char *rank, fata_error *err) {
    char *end;
    l->random_rank = strtol(rank, &end, 10);
    if (*end || l->random_rank < 1 || l->random_rank > MAX_LORA_RANK) {
        return FAIL(err, FATA_INVALID, "the adapter's rank is \"%s\", expected 1 to %d", rank,
                    MAX_LORA_RANK);
    }
    return FATA_OK;
}

fata_status lora_open(const char *name, lora **out, fata_error *err) {
    static const char random_prefix[] = "random:";
    *out = xcalloc(1, sizeof **out);
    fata_status status = starts_with(name, random_prefix)
                             ? open_random(*out, name + strlen(random_prefix), err)
                             : open_folder(*out, name, err);
    if (status != FATA_OK) {
        lora_close(*out);
        *out = NULL;
    }
    return status;
}

void lora_close(lora *l) {
    if (!l) {
        return;
    }
    for (int i = 0; i < l->copies.count; i++) {
        free(l->copies.at[i]);
    }
    checkpoint_close(l->tensors);
    json_free(l->config.root);
    arena_free(&l->arena);
    free(l);
}

static fata_status read_matrix(lora *l, const char *name, const int64_t dims[2], dtype type,
                               const void **out, fata_error *err) {
    stored_tensor stored;
    TRY(checkpoint_get(l->tensors, name, 2, dims, &stored, err));
    if (stored.type == type) {
        *out = stored.bytes;
        return FATA_OK;
    }
    int64_t count = dims[0] * dims[1];
    void *copy = malloc((size_t)(count * dtype_table[type].bytes));
    if (!copy) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for the %" PRId64 " values of %s", count, name);
    }
    LIST_PUSH(&l->arena, l->copies, copy);
    for (int64_t i = 0; i < count; i++) {
        dtype_store(type, copy, i, dtype_load(stored.type, stored.bytes, i));
    }
    *out = copy;
    return FATA_OK;
}

fata_status lora_get(lora *l, const char *module, int64_t outputs, int64_t inputs, dtype type,
                     lora_pair *out, fata_error *err) {
    /* An alpha of twice the rank is the usual choice. */
    *out = (lora_pair){.rank = l->random_rank, .scale = 2};
    for (int i = 0; i < l->modules.count && !out->rank; i++) {
        lora_module *m = &l->modules.at[i];
        lora_pair *pair = &m->pair;
        if (strcmp(m->module, module) != 0) {
            continue;
        }
        if (!pair->b) {
            TRY(read_matrix(l, tensor_name(l, m->name, A_SUFFIX), (int64_t[]){pair->rank, inputs},
                            type, &pair->a, err));
            TRY(read_matrix(l, tensor_name(l, m->name, B_SUFFIX), (int64_t[]){outputs, pair->rank},
                            type, &pair->b, err));
        }
        *out = *pair;
    }
    return FATA_OK;
}

fata_status lora_check_placed(lora *l, fata_error *err) {
    for (int i = 0; i < l->modules.count; i++) {
        if (!l->modules.at[i].pair.b) {
            return no_place(l, tensor_name(l, l->modules.at[i].name, A_SUFFIX), err);
        }
    }
    return FATA_OK;
}
