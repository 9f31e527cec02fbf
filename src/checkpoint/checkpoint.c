#include "checkpoint/checkpoint.h"

#include <dirent.h>
#include <errno.h>
#include <fnmatch.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/file_image.h"
#include "base/util.h"
#include "gguf/model.h"
#include "hub/hub.h"
#include "hub/shard_index.h"

enum { MAX_EXTERNAL_TENSORS = 1 << 20, MAX_EXTERNAL_RANK = 64 };

/* As safetensors spells the types that a weight may have. */
static const char *const type_names[] = {
    [DTYPE_F32] = "F32", [DTYPE_BF16] = "BF16", [DTYPE_F16] = "F16", NULL};

typedef struct {
    const char *name;
    const char *path;
    const safetensors_entry *entry;
    const file_image *file; /* NULL for an external weight, or one that GGUF's reader has read. */
    const gguf_weight *gguf;
    bool is_used, is_kept;
} named_tensor;

struct checkpoint {
    arena memory;
    const char *source; /* The single file, the index, or a caller's label. */
    bool external, has_adapter;
    gguf_model gguf; /* Zeroed unless the tensors come from GGUF. */
    LIST(file_image *) files;
    LIST(named_tensor) tensors; /* Sorted by name once open. */
};

static int compare_names(const void *a, const void *b) {
    return strcmp(((const named_tensor *)a)->name, ((const named_tensor *)b)->name);
}

static named_tensor *find(const checkpoint *c, const char *name) {
    if (c->tensors.count == 0) {
        return NULL;
    }
    named_tensor key = {.name = name};
    return bsearch(&key, c->tensors.at, (size_t)c->tensors.count, sizeof key, compare_names);
}

static fata_status read_header(checkpoint *c, const file_image *m, safetensors_entry **entries,
                               int *count, fata_error *err) {
    size_t size = m->file.size;
    size_t data_start;
    TRY(file_image_fill(m, m->bytes, MIN(size, FILE_MAGIC_BYTES), NULL, err));
    fata_status status = safetensors_find_data(m->bytes, size, &data_start, err);
    if (status == FATA_OK) {
        TRY(file_image_fill(m, m->bytes, data_start, NULL, err));
        status = safetensors_parse(&c->memory, m->bytes, size, entries, count, err);
    }
    if (status != FATA_OK) {
        error_prefix(err, "%s", m->file.path);
    }
    return status;
}

/* Where two shards hold a tensor, `weight_map` (which may be NULL) picks one. */
static fata_status add_file(checkpoint *c, const char *folder, const char *name,
                            const json *weight_map, fata_error *err) {
    const char *path = arena_printf(&c->memory, "%s/%s", folder, name);
    if (weight_map && !file_exists(path)) {
        return FAIL(err, FATA_IO, "shard %s is missing; %s lists it", path, CHECKPOINT_INDEX_FILE);
    }
    file_image *file = ARENA_NEW(&c->memory, file_image, 1);
    TRY(file_image_open(path, file, err));
    LIST_PUSH(&c->memory, c->files, file);

    safetensors_entry *entries = NULL;
    int count = 0;
    TRY(read_header(c, file, &entries, &count, err));
    for (int i = 0; i < count; i++) {
        const char *shard = json_string(json_get(weight_map, entries[i].name), NULL);
        if (!shard || strcmp(shard, name) == 0) {
            LIST_PUSH(&c->memory, c->tensors,
                      (named_tensor){entries[i].name, path, &entries[i], .file = file});
        }
    }
    return FATA_OK;
}

static fata_status sort_tensors(checkpoint *c, fata_error *err) {
    named_tensor *tensors = c->tensors.at;
    if (c->tensors.count) {
        qsort(tensors, (size_t)c->tensors.count, sizeof *tensors, compare_names);
    }
    for (int i = 1; i < c->tensors.count; i++) {
        if (compare_names(&tensors[i - 1], &tensors[i]) != 0) {
            continue;
        }
        if (c->external) {
            return FAIL(err, FATA_INVALID, "%s: tensor %s is given twice", c->source,
                        tensors[i].name);
        }
        return FAIL(err, FATA_INVALID, "tensor %s is in both %s and %s", tensors[i].entry->name,
                    tensors[i - 1].path, tensors[i].path);
    }
    return FATA_OK;
}

static fata_status open_shards(checkpoint *c, const char *folder, fata_error *err) {
    checkpoint_index index;
    fata_status status = FATA_OK;
    TRY(checkpoint_index_open(c->source, &index, err));
    for (int i = 0; i < index.shard_count; i++) {
        TRY_OR_DONE(add_file(c, folder, index.shards[i], index.weight_map, err));
    }
    TRY_OR_DONE(sort_tensors(c, err));
    for (json_member m = {0}; json_next(index.weight_map, &m);) {
        if (!find(c, m.key)) {
            status = FAIL(err, FATA_INVALID, "%s/%s has no tensor %s, though %s says so", folder,
                          json_string(m.value, NULL), m.key, CHECKPOINT_INDEX_FILE);
            goto done;
        }
    }
done:
    checkpoint_index_close(&index);
    return status;
}

/* Says what the folder holds in place of a checkpoint that we can read. */
static fata_status explain_absence(const char *folder, fata_error *err) {
    static const char pickle[] = "is a pickle file, which can run code when loaded; convert it to "
                                 "safetensors with transformers' save_pretrained";
    static const struct {
        const char *pattern;
        fata_status status;
        const char *cause;
    } suspects[] = {
        {CHECKPOINT_SINGLE_FILE, FATA_IO, "is a broken link or not a regular file"},
        {CHECKPOINT_INDEX_FILE, FATA_IO, "is a broken link or not a regular file"},
        {"*-of-*.safetensors", FATA_IO, "is a shard, but " CHECKPOINT_INDEX_FILE " is missing"},
        {"*.safetensors", FATA_INVALID, "is not read; expected the name " CHECKPOINT_SINGLE_FILE},
        {"pytorch_model*.bin", FATA_UNSUPPORTED, pickle},
        {"*.pth", FATA_UNSUPPORTED, pickle},
        {"*.pt", FATA_UNSUPPORTED, pickle},
        {"*.ckpt", FATA_UNSUPPORTED, pickle},
    };
    DIR *listing = opendir(folder);
    if (!listing) {
        return FAIL(err, FATA_IO, "cannot open %s: %s", folder, strerror(errno));
    }
    fata_status status = FAIL(err, FATA_IO, "%s has no weights: expected %s or %s", folder,
                              CHECKPOINT_SINGLE_FILE, CHECKPOINT_INDEX_FILE);
    int best = COUNT_OF(suspects);
    for (const struct dirent *file = readdir(listing); file; file = readdir(listing)) {
        for (int i = 0; i < best; i++) {
            if (fnmatch(suspects[i].pattern, file->d_name, 0) == 0) {
                best = i;
                status = FAIL(err, suspects[i].status, "%s/%s %s", folder, file->d_name,
                              suspects[i].cause);
            }
        }
    }
    closedir(listing);
    return status;
}

static fata_status open_single(checkpoint *c, const char *folder, const char *name,
                               fata_error *err) {
    c->source = arena_printf(&c->memory, "%s/%s", folder, name);
    TRY(add_file(c, folder, name, NULL, err));
    return sort_tensors(c, err);
}

/* The single file wins over an index, as in transformers. */
static fata_status open_files(checkpoint *c, const char *folder, fata_error *err) {
    c->has_adapter = path_is_taken(arena_printf(&c->memory, "%s/" LORA_CONFIG_FILE, folder));
    if (file_exists(arena_printf(&c->memory, "%s/%s", folder, CHECKPOINT_SINGLE_FILE))) {
        return open_single(c, folder, CHECKPOINT_SINGLE_FILE, err);
    }
    c->source = arena_printf(&c->memory, "%s/%s", folder, CHECKPOINT_INDEX_FILE);
    return file_exists(c->source) ? open_shards(c, folder, err) : explain_absence(folder, err);
}

fata_status checkpoint_open(const char *folder, checkpoint **out, fata_error *err) {
    return checkpoint_open_file(folder, NULL, out, err);
}

fata_status checkpoint_open_file(const char *folder, const char *name, checkpoint **out,
                                 fata_error *err) {
    *out = xcalloc(1, sizeof **out);
    fata_status status =
        name ? open_single(*out, folder, name, err) : open_files(*out, folder, err);
    if (status != FATA_OK) {
        checkpoint_close(*out);
        *out = NULL;
    }
    return status;
}

fata_status checkpoint_open_gguf(const char *path, checkpoint **out, json **config_root,
                                 fata_error *err) {
    checkpoint *c = *out = xcalloc(1, sizeof *c);
    const gguf_model *model = &c->gguf;
    TRY(gguf_model_open(path, &c->gguf, err));
    *config_root = json_keep(model->config);
    c->source = model->file->path;
    safetensors_entry *entries = ARENA_NEW(&c->memory, safetensors_entry, model->weights.count);
    for (int i = 0; i < model->weights.count; i++) {
        const gguf_weight *w = &model->weights.at[i];
        const gguf_tensor *t = &w->tensor;
        const char *bytes = w->image->bytes + t->offset_bytes;
        entries[i] = (safetensors_entry){t->name, t->type->name, t->shape, t->rank, bytes, t->size};
        LIST_PUSH(&c->memory, c->tensors,
                  (named_tensor){w->name, w->image->file.path, &entries[i],
                                 w->is_read ? NULL : w->image, .gguf = w});
    }
    return sort_tensors(c, err);
}

static fata_status add_external(checkpoint *c, const fata_weight *w, fata_error *err) {
    if (!w->name) {
        return FAIL(err, FATA_INVALID, "%s: weight %d has no name", c->source, c->tensors.count);
    }
    if (w->rank < 0 || w->rank > MAX_EXTERNAL_RANK) {
        return FAIL(err, FATA_INVALID, "%s: tensor %s has rank %d, expected 0 to %d", c->source,
                    w->name, w->rank, MAX_EXTERNAL_RANK);
    }
    const char *absent = !w->type ? "type" : !w->address ? "address" : NULL;
    if (absent || (w->rank && !w->dims)) {
        return FAIL(err, FATA_INVALID, "%s: tensor %s has no %s", c->source, w->name,
                    absent ? absent : "dims");
    }
    int type = 0;
    while (type_names[type] && strcmp(w->type, dtype_table[type].name) != 0) {
        type++;
    }
    if (!type_names[type]) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "%s: tensor %s has type %.40s, expected bf16, f16 or f32", c->source, w->name,
                    w->type);
    }
    safetensors_entry *entry = ARENA_NEW(&c->memory, safetensors_entry, 1);
    *entry = (safetensors_entry){.name = arena_printf(&c->memory, "%s", w->name),
                                 .type_name = type_names[type],
                                 .rank = w->rank,
                                 .bytes = w->address};
    if (w->rank) {
        entry->shape = arena_copy(&c->memory, w->dims, (size_t)w->rank * sizeof *w->dims);
    }
    LIST_PUSH(&c->memory, c->tensors, (named_tensor){entry->name, c->source, .entry = entry});
    return FATA_OK;
}

static fata_status add_all_external(checkpoint *c, const fata_weight *weights, size_t count,
                                    fata_error *err) {
    if (count > MAX_EXTERNAL_TENSORS) {
        return FAIL(err, FATA_INVALID, "weight_count is %zu, expected at most %d", count,
                    MAX_EXTERNAL_TENSORS);
    }
    if (count && !weights) {
        return FAIL(err, FATA_INVALID, "weight_count is %zu, but weights is NULL", count);
    }
    for (size_t i = 0; i < count; i++) {
        TRY(add_external(c, &weights[i], err));
    }
    return sort_tensors(c, err);
}

fata_status checkpoint_open_external(const char *label, const fata_weight *weights, size_t count,
                                     checkpoint **out, fata_error *err) {
    checkpoint *c = xcalloc(1, sizeof *c);
    c->source = arena_printf(&c->memory, "%s", label);
    c->external = true;
    fata_status status = add_all_external(c, weights, count, err);
    if (status != FATA_OK) {
        checkpoint_close(c);
        c = NULL;
    }
    *out = c;
    return status;
}

void checkpoint_close(checkpoint *c) {
    if (!c) {
        return;
    }
    for (int i = 0; i < c->files.count; i++) {
        file_image_close(c->files.at[i]);
    }
    gguf_model_close(&c->gguf);
    arena_free(&c->memory);
    free(c);
}

const char *checkpoint_file(const checkpoint *c) {
    return c->external ? NULL : c->source;
}

bool checkpoint_has_adapter(const checkpoint *c) {
    return c->has_adapter;
}

bool checkpoint_has(const checkpoint *c, const char *name) {
    return find(c, name) != NULL;
}

const safetensors_entry *checkpoint_entry(const checkpoint *c, const char *name) {
    const named_tensor *t = find(c, name);
    return t ? t->entry : NULL;
}

const file_image *checkpoint_image(const checkpoint *c, const char *name) {
    return find(c, name)->file;
}

const gguf_weight *checkpoint_gguf_weight(const checkpoint *c, const char *name) {
    const named_tensor *t = find(c, name);
    return t ? t->gguf : NULL;
}

const char *checkpoint_name(const checkpoint *c, int index) {
    return index < c->tensors.count ? c->tensors.at[index].name : NULL;
}

static void write_shape(strbuf *out, int rank, const int64_t *shape) {
    strbuf_puts(out, "[");
    for (int i = 0; i < rank; i++) {
        strbuf_printf(out, "%s%" PRId64, i ? ", " : "", shape[i]);
    }
    strbuf_puts(out, "]");
}

static fata_status check_shape(const named_tensor *t, int rank, const int64_t *shape,
                               fata_error *err) {
    if (rank == t->entry->rank &&
        (rank == 0 || memcmp(shape, t->entry->shape, (size_t)rank * sizeof *shape) == 0)) {
        return FATA_OK;
    }
    strbuf shapes = {0};
    write_shape(&shapes, t->entry->rank, t->entry->shape);
    strbuf_puts(&shapes, ", expected ");
    write_shape(&shapes, rank, shape);
    error_set(err, "%s: tensor %s has shape %s", t->path, t->entry->name, shapes.text);
    strbuf_free(&shapes);
    return FATA_INVALID;
}

/* A model is bound on one thread, so is_kept and is_used need no lock. */
fata_status checkpoint_keep(const checkpoint *c, const char *name, fata_error *err) {
    named_tensor *t = find(c, name);
    if (t->file && !t->is_kept) {
        TRY(file_image_fill(t->file, t->entry->bytes, t->entry->size, NULL, err));
        t->is_kept = true;
    }
    return FATA_OK;
}

fata_status checkpoint_check(const checkpoint *c, const char *name, const char *const *types,
                             int rank, const int64_t *shape, int *type, fata_error *err) {
    named_tensor *t = find(c, name);
    if (!t) {
        arena scratch = {0};
        error_set(err, "%s has no tensor %s", c->source,
                  c->gguf.file ? gguf_name_in_file(c->gguf.architecture, name, &scratch) : name);
        arena_free(&scratch);
        return FATA_INVALID;
    }
    t->is_used = true;
    for (*type = 0; types[*type]; ++*type) {
        if (strcmp(types[*type], t->entry->type_name) == 0) {
            return check_shape(t, rank, shape, err);
        }
    }
    strbuf known = {0};
    for (int i = 0; types[i]; i++) {
        strbuf_printf(&known, "%s%s", i == 0 ? "" : types[i + 1] ? ", " : " or ", types[i]);
    }
    error_set(err, "%s: tensor %s has dtype %.40s, expected %s", t->path, t->entry->name,
              t->entry->type_name, known.text);
    strbuf_free(&known);
    return FATA_UNSUPPORTED;
}

fata_status checkpoint_get(const checkpoint *c, const char *name, int rank, const int64_t *shape,
                           stored_tensor *out, fata_error *err) {
    int type;
    TRY(checkpoint_check(c, name, type_names, rank, shape, &type, err));
    const named_tensor *t = find(c, name);
    *out = (stored_tensor){t->entry->bytes, (dtype)type, c->external, t->file,
                           t->gguf ? t->gguf->head_rows : 0};
    return FATA_OK;
}

void checkpoint_pass_over(const checkpoint *c, const char *prefix) {
    for (named_tensor *t = c->tensors.at; t < c->tensors.at + c->tensors.count; t++) {
        t->is_used |= strncmp(t->name, prefix, strlen(prefix)) == 0;
    }
}

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, 0) == 0;
}

static bool is_zero(const safetensors_entry *entry) {
    for (size_t i = 0; i < entry->size; i++) {
        if (entry->bytes[i]) {
            return false;
        }
    }
    return true;
}

/* Whether ignoring this tensor would change the model's answers. Many are harmless: other heads,
 * vision towers, buffers such as RoPE's frequencies and GPT-2's mask, the scales of activations,
 * and the all-zero biases that AutoGPTQ gives every layer. */
static fata_status changes_answers(const checkpoint *c, const named_tensor *t, const char *prefix,
                                   bool *changes, fata_error *err) {
    const safetensors_entry *entry = t->entry;
    const char *name = t->name;
    bool is_own = strncmp(name, prefix, strlen(prefix)) == 0 || matches("lm_head.*", name) ||
                  matches("language_model.lm_head.*", name);
    *changes = is_own && (matches("*.weight", name) || matches("*.pre_quant_scale", name) ||
                          matches("*.svdquant_lora_?", name));
    if (is_own && matches("*.bias", name) && entry->rank == 1) {
        TRY(checkpoint_keep(c, name, err));
        *changes = !is_zero(entry);
    }
    return FATA_OK;
}

fata_status checkpoint_check_unused(const checkpoint *c, const char *prefix, const char *family,
                                    fata_error *err) {
    for (int i = 0; i < c->tensors.count; i++) {
        const named_tensor *t = &c->tensors.at[i];
        if (t->is_used) {
            continue;
        }
        /* External weights are all parameters, so each of them must be used. */
        bool changes = c->external;
        TRY(c->external ? FATA_OK : changes_answers(c, t, prefix, &changes, err));
        if (changes) {
            return FAIL(err, FATA_UNSUPPORTED,
                        "%s: tensor %s has no place in this %s model, as its config describes it",
                        t->path, t->entry->name, family);
        }
    }
    return FATA_OK;
}
