#include "model/adapter.h"

typedef struct {
    const weight_store *store;
    found_weight *weight;
    const char *path;   /* The module's whole name. */
    const char *module; /* Its name for the adapter. */
    int64_t outputs, inputs;
    arena *arena;
} adapted_layer;

/* Replaces a weight by the copy that the adapter saved, if there is one, as peft does. Replacing a
 * tied head also replaces the embedding. */
static fata_status take_saved_weight(const adapted_layer *l, fata_error *err) {
    found_weight *w = l->weight->same ? l->weight->same : l->weight;
    if (!l->store->adapter || w->source.stored_format.kind) {
        return FATA_OK;
    }
    weight_part *part = ARENA_NEW(l->arena, weight_part, 1);
    TRY(lora_get_weight(l->store->adapter, l->module, w->node->shape.dims, w->type, &part->bytes,
                        err));
    w->source.parts = part->bytes ? part : w->source.parts;
    return FATA_OK;
}

static fata_status find_external_pair(const adapted_layer *l, fata_error *err) {
    const checkpoint *c = l->store->checkpoint;
    if (!c || checkpoint_file(c)) {
        return FATA_OK;
    }
    const char *path = l->weight->binding->kind == WEIGHT_HEAD ? l->module : l->path;
    found_lora pair = {.scale = 1,
                       .names = {arena_printf(l->arena, "%s.lora_A.weight", path),
                                 arena_printf(l->arena, "%s.lora_B.weight", path)}};
    const safetensors_entry *a = checkpoint_entry(c, pair.names[0]);
    if (!a) {
        return FATA_OK;
    }
    pair.rank = a->rank == 2 ? a->shape[0] : 1;
    shape shapes[] = {SHAPE(pair.rank, l->inputs), SHAPE(l->outputs, pair.rank)};
    for (int i = 0; i < 2; i++) {
        dtype type = l->weight->type;
        TRY(stored_find_plain(c, pair.names[i], &shapes[i], &type, &pair.parts[i], err));
        if (type != l->weight->type) {
            return FAIL(err, FATA_INVALID,
                        "%s: %s and %s must have the type of their layer's weight",
                        l->store->config->source, pair.names[0], pair.names[1]);
        }
    }
    l->weight->lora = pair;
    return FATA_OK;
}

static fata_status find_pair(const adapted_layer *l, const char *prefix, fata_error *err) {
    found_weight *w = l->weight;
    TRY(find_external_pair(l, err));
    if (w->lora.names[0] || !l->store->adapter) {
        return FATA_OK;
    }
    lora_pair pair;
    TRY(lora_get(l->store->adapter, l->module, l->outputs, l->inputs, w->type, &pair, err));
    const char *path = w->binding->kind == WEIGHT_HEAD
                           ? arena_printf(l->arena, "%s%s", prefix, l->module)
                           : l->path;
    if (pair.rank) {
        w->lora = (found_lora){
            pair.rank,
            pair.scale,
            {arena_printf(l->arena, "%s.lora_A", path), arena_printf(l->arena, "%s.lora_B", path)},
            {{.bytes = pair.a}, {.bytes = pair.b}}};
    }
    return FATA_OK;
}

fata_status adapter_find(const weight_store *store, const char *prefix, found_weight *w, arena *a,
                         fata_error *err) {
    weight_kind kind = w->binding->kind;
    const shape *s = &w->node->shape;
    if ((kind < WEIGHT_LINEAR && kind != WEIGHT_EMBEDDING) || s->rank != 2) {
        return FATA_OK;
    }
    bool transposed = w->binding->transposed;
    const char *path = stored_module_name(w->node->name, a);
    adapted_layer l = {
        store, w, path, lora_module_name(path), s->dims[transposed], s->dims[!transposed], a};
    TRY(kind == WEIGHT_LINEAR ? FATA_OK : take_saved_weight(&l, err));
    return kind == WEIGHT_EMBEDDING ? FATA_OK : find_pair(&l, prefix, err);
}
