#include "gguf/model.h"

#include <stdlib.h>

#include "base/util.h"

enum { MAX_WEIGHTS = 1 << 20 }; /* With each expert's matrix as one. */

fata_status gguf_restore_heads(void *rows, int64_t count, int64_t row_bytes, int64_t head_rows,
                               fata_error *err) {
    if (!head_rows) {
        return FATA_OK;
    }
    size_t head_bytes = (size_t)(head_rows * row_bytes);
    char *stored = malloc(head_bytes);
    if (!stored) {
        return FAIL(err, FATA_NO_MEMORY, "no host memory for %zu bytes", head_bytes);
    }
    for (int64_t first = 0; first + head_rows <= count; first += head_rows) {
        char *head = (char *)rows + first * row_bytes;
        memcpy(stored, head, head_bytes);
        for (int64_t row = 0; row < head_rows; row++) {
            memcpy(head + (row % 2 * head_rows / 2 + row / 2) * row_bytes, stored + row * row_bytes,
                   (size_t)row_bytes);
        }
    }
    free(stored);
    return FATA_OK;
}

static char *bytes_of(const gguf_weight *w) {
    return (char *)w->image->bytes + w->tensor.offset_bytes;
}

/* Makes a weight of each matrix of a stack. */
static fata_status add_experts(gguf_model *m, gguf_weight stack, fata_error *err) {
    const gguf_tensor *t = &stack.tensor;
    int halves = stack.role == TENSOR_GATES_AND_UPS ? 2 : 1;
    if (t->rank != 3 || t->shape[1] % halves ||
        t->shape[0] * halves > MAX_WEIGHTS - m->weights.count) {
        return FAIL(err, FATA_INVALID, "%s: tensor %s is no stack of matrices, or makes over %d",
                    stack.image->file.path, t->name, MAX_WEIGHTS);
    }
    int before = (int)strcspn(stack.name, "*");
    gguf_weight w = stack;
    w.tensor = (gguf_tensor){t->name,
                             t->type,
                             2,
                             {t->shape[1] / halves, t->shape[2]},
                             t->offset_bytes,
                             t->size / (size_t)(t->shape[0] * halves)};
    for (int i = 0; i < t->shape[0] * halves; i++, w.tensor.offset_bytes += w.tensor.size) {
        w.name = arena_printf(&m->file->arena, "%.*s%d%s", before, stack.name, i / halves,
                              i % halves ? ".up_proj.weight" : stack.name + before + 1);
        LIST_PUSH(&m->file->arena, m->weights, w);
    }
    return FATA_OK;
}

/* RoPE's factors are in the config, and nothing uses the layers for multi-token prediction. */
static bool is_no_weight(const char *name) {
    return strcmp(name, GGUF_ROPE_FACTORS) == 0 || strcmp(name, GGUF_ROPE_SHORT_FACTORS) == 0 ||
           strcmp(name, GGUF_ROPE_LONG_FACTORS) == 0 || strstr(name, ".nextn.");
}

static fata_status add_weight(gguf_model *m, const file_image *image, const gguf_tensor *t,
                              int64_t head_size, fata_error *err) {
    if (is_no_weight(t->name)) {
        return FATA_OK;
    }
    gguf_weight w = {.tensor = *t, .image = image};
    w.name = gguf_name_in_model(m->architecture, t->name, &w.role, &m->file->arena);
    if (!w.name) {
        return FAIL(err, FATA_UNSUPPORTED, "%s: tensor %s has no place in the architecture %s",
                    image->file.path, t->name, m->architecture->name);
    }
    if (w.role == TENSOR_TAPS && t->rank == 2) {
        w.tensor.rank = 3;
        w.tensor.shape[1] = 1;
        w.tensor.shape[2] = t->shape[1];
    }
    if (w.role == TENSOR_EXPERTS || w.role == TENSOR_GATES_AND_UPS) {
        return add_experts(m, w, err);
    }
    /* Binding refuses a tensor that is not whole heads, and RoPE an odd head. */
    bool has_heads = (w.role == TENSOR_QUERY || w.role == TENSOR_KEY) && head_size > 0 &&
                     head_size % 2 == 0 && t->shape[0] % head_size == 0;
    w.head_rows = has_heads && m->architecture->interleaves_heads ? head_size : 0;
    LIST_PUSH(&m->file->arena, m->weights, w);
    return FATA_OK;
}

/* The converter widens these to F32, whatever the model's type. */
typedef enum { WIDENED_NOT, WIDENED_VECTOR, WIDENED_TABLE } widened_kind;

static widened_kind widened_kind_of(const gguf_weight *w) {
    if (!gguf_type_is_plain(w->tensor.type, &(dtype){0})) {
        return WIDENED_NOT;
    }
    bool is_table = w->role == TENSOR_ROUTER || w->role == TENSOR_TABLE || w->role == TENSOR_TAPS;
    return w->tensor.rank == 1 ? WIDENED_VECTOR : is_table ? WIDENED_TABLE : WIDENED_NOT;
}

static fata_status read_and_restore(const gguf_model *m, gguf_weight *w, fata_error *err) {
    dtype type;
    gguf_type_is_plain(w->tensor.type, &type);
    char *bytes = bytes_of(w);
    int64_t rows = w->tensor.shape[0];
    TRY(file_image_fill(w->image, bytes, w->tensor.size, NULL, err));
    TRY(gguf_restore_heads(bytes, rows, (int64_t)w->tensor.size / rows, w->head_rows, err));
    w->is_read = true;
    w->head_rows = 0;
    for (int64_t i = 0; i < rows && w->role == TENSOR_NORM && m->architecture->shifts_gains; i++) {
        dtype_store(type, bytes, i, dtype_load(type, bytes, i) - 1);
    }
    return FATA_OK;
}

static int64_t count_widened(const gguf_weight *w, widened_kind kind) {
    bool is_f32 = w->tensor.type == gguf_type_named("F32");
    return is_f32 && widened_kind_of(w) == kind ? (int64_t)(w->tensor.size / sizeof(float)) : 0;
}

/* Gives all F32 tensors of a kind this type, if it holds every value. A model then has the kernels
 * that it has from safetensors; an F32 router, above all, would get no tensor cores. */
static bool narrow(gguf_model *m, widened_kind kind, dtype type) {
    for (int i = 0; i < m->weights.count; i++) {
        const gguf_weight *w = &m->weights.at[i];
        for (int64_t at = 0, count = count_widened(w, kind); at < count; at++) {
            double value = dtype_load(DTYPE_F32, bytes_of(w), at);
            if (dtype_round(type, value) != value) {
                return false;
            }
        }
    }
    for (int i = 0; i < m->weights.count; i++) {
        gguf_weight *w = &m->weights.at[i];
        int64_t count = count_widened(w, kind);
        for (int64_t at = 0; at < count; at++) {
            dtype_store(type, bytes_of(w), at, dtype_load(DTYPE_F32, bytes_of(w), at));
        }
        if (count) {
            w->tensor.type = gguf_type_named(type == DTYPE_F16 ? "F16" : "BF16");
            w->tensor.size /= 2;
        }
    }
    return true;
}

static fata_status read_small_weights(gguf_model *m, fata_error *err) {
    for (int i = 0; i < m->weights.count; i++) {
        gguf_weight *w = &m->weights.at[i];
        TRY(widened_kind_of(w) ? read_and_restore(m, w, err) : FATA_OK);
    }
    /* The model takes its embedding's type, or bf16 if that is quantised. */
    dtype own;
    if (!gguf_type_is_plain(gguf_tensor_named(m->file, GGUF_EMBEDDING, NULL)->type, &own)) {
        own = DTYPE_BF16;
    }
    for (widened_kind kind = WIDENED_VECTOR; kind <= WIDENED_TABLE && own != DTYPE_F32; kind++) {
        if (!narrow(m, kind, own)) {
            narrow(m, kind, own == DTYPE_F16 ? DTYPE_BF16 : DTYPE_F16);
        }
    }
    return FATA_OK;
}

static fata_status read_config(gguf_model *m, fata_error *err) {
    config_writer w = {m->file, .keys = &m->file->keys};
    strbuf_puts(&w.text, "{");
    m->architecture->write_config(&w);
    strbuf_puts(&w.text, "}");
    fata_status status = gguf_check_keys(m->file, err);
    status = status == FATA_OK
                 ? gguf_blame(m->file->path,
                              json_parse(w.text.text, w.text.length, &m->config, err), err)
                 : status;
    strbuf_free(&w.text);
    return status;
}

fata_status gguf_model_open(const char *path, gguf_model *out, fata_error *err) {
    *out = (gguf_model){0};
    TRY(gguf_open(path, &out->file, err));
    gguf_file *f = out->file;
    TRY(gguf_blame(f->path, gguf_find_architecture(f->keys.header, &out->architecture, err), err));
    TRY(read_config(out, err));
    int64_t head_size = gguf_head_size(&f->keys);
    for (int i = 0; i < f->shards.count; i++) {
        const gguf_shard *s = f->shards.at[i];
        TRY(gguf_blame(s->image.file.path, gguf_check_types(&s->header, err), err));
        for (int t = 0; t < s->header.tensors.count; t++) {
            TRY(add_weight(out, &s->image, &s->header.tensors.at[t], head_size, err));
        }
    }
    return read_small_weights(out, err);
}

void gguf_model_close(gguf_model *m) {
    json_free(m->config);
    gguf_close(m->file);
    *m = (gguf_model){0};
}
