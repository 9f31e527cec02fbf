#include "checkpoint/lora.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/util.h"
#include "checkpoint/checkpoint.h"
#include "hub/hub.h"

#define WEIGHT_FILE "adapter_model.safetensors"
#define PEFT_PREFIX "base_model.model."
#define A_SUFFIX ".lora_A.weight"
#define B_SUFFIX ".lora_B.weight"

typedef struct {
    const char *name;   /* The module's name in peft. */
    const char *module; /* The same name without the model's prefix. */
    lora_pair pair;     /* Its matrices are NULL until lora_get asks for them. */
} lora_module;

/* A whole weight in the adapter's file. When the head is adapted, peft also saves the head's own
 * weight, and loads it over the model's. */
typedef struct {
    const char *tensor;
    const char *module; /* Without the model's prefix. */
    const void *values; /* NULL until lora_get_weight asks for it. */
} saved_weight;

struct lora {
    arena arena;
    config config;
    checkpoint *tensors; /* NULL when they are random. */
    int64_t random_rank;
    LIST(lora_module) modules;
    LIST(saved_weight) weights;
    LIST(void *) copies; /* Matrices that were converted to another type. */
};

static bool starts_with(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

const char *lora_module_name(const char *name) {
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
                "%s: tensor %s has no place; Fata adapts only the head and the linear layers of "
                "attention and dense MLPs, with lora_A and lora_B",
                l->config.source, tensor);
}

static const char *tensor_name(lora *l, const char *name, const char *suffix) {
    return arena_printf(&l->arena, PEFT_PREFIX "%s%s", name, suffix);
}

/* The module that a tensor with this suffix belongs to, or NULL. */
static const char *module_of(lora *l, const char *tensor, const char *suffix) {
    size_t frame = strlen(PEFT_PREFIX) + strlen(suffix);
    size_t length = strlen(tensor);
    return length > frame && starts_with(tensor, PEFT_PREFIX) &&
                   strcmp(tensor + length - strlen(suffix), suffix) == 0
               ? arena_strndup(&l->arena, tensor + strlen(PEFT_PREFIX), length - frame)
               : NULL;
}

static fata_status add_weight(lora *l, const char *tensor, fata_error *err) {
    const char *name = module_of(l, tensor, ".base_layer.weight");
    name = name ? name : module_of(l, tensor, ".weight");
    if (!name) {
        return no_place(l, tensor, err);
    }
    LIST_PUSH(&l->arena, l->weights, (saved_weight){tensor, .module = lora_module_name(name)});
    return FATA_OK;
}

/* Registers a module when its A matrix is seen. A B matrix with no A registers it too, so that
 * lora_get reports the missing tensor. */
static fata_status add_tensor(lora *l, const char *tensor, fata_error *err) {
    const char *of_a = module_of(l, tensor, A_SUFFIX);
    const char *name = of_a ? of_a : module_of(l, tensor, B_SUFFIX);
    if (!name) {
        return add_weight(l, tensor, err);
    }
    if ((of_a || !checkpoint_has(l->tensors, tensor_name(l, name, A_SUFFIX))) &&
        lora_config_targets(&l->config, &l->arena, name)) {
        lora_module m = {name, lora_module_name(name),
                         lora_config_pair(&l->config, &l->arena, name)};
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
    c->source = arena_printf(&l->arena, "%s/" LORA_CONFIG_FILE, folder);
    TRY(json_read_file(c->source, &c->root, err));
    lora_config_check(c);
    TRY(config_check(c, err));
    if (!file_exists(arena_printf(&l->arena, "%s/" WEIGHT_FILE, folder))) {
        return FAIL(err, FATA_IO, "%s has no " WEIGHT_FILE "; a pickled .bin is not read", folder);
    }
    TRY(checkpoint_open_file(folder, WEIGHT_FILE, &l->tensors, err));
    for (int i = 0; checkpoint_name(l->tensors, i); i++) {
        TRY(add_tensor(l, checkpoint_name(l->tensors, i), err));
    }
    return checkpoint_name(l->tensors, 0)
               ? FATA_OK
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
    TRY(checkpoint_keep(l->tensors, name, err));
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
    *out = (lora_pair){.rank = strcmp(module, LORA_HEAD) == 0 ? 0 : l->random_rank, .scale = 2};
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

fata_status lora_get_weight(lora *l, const char *module, const int64_t dims[2], dtype type,
                            const void **values, fata_error *err) {
    for (int i = 0; i < l->weights.count; i++) {
        saved_weight *w = &l->weights.at[i];
        if (strcmp(w->module, module) == 0) {
            TRY(w->values ? FATA_OK : read_matrix(l, w->tensor, dims, type, &w->values, err));
            *values = w->values;
            break;
        }
    }
    return FATA_OK;
}

fata_status lora_check_placed(lora *l, fata_error *err) {
    for (int i = 0; i < l->weights.count; i++) {
        if (!l->weights.at[i].values) {
            return no_place(l, l->weights.at[i].tensor, err);
        }
    }
    for (int i = 0; i < l->modules.count; i++) {
        if (!l->modules.at[i].pair.b) {
            return no_place(l, tensor_name(l, l->modules.at[i].name, A_SUFFIX), err);
        }
    }
    return FATA_OK;
}
