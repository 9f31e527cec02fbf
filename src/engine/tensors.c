#include "engine/tensors.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/util.h"

enum { STAGING_BYTES = 16 << 20, TRANSPOSE_TILE = 64 };

/* More than any device has, and low enough that sums never overflow. */
static const double MEMORY_LIMIT_BYTES = 0x1p56;

static uint64_t seed_of(const mu_tensor *tensor) {
    return hash_bytes(tensor->name, strlen(tensor->name), 0);
}

/* Copies `count` lines of a row-major matrix, from `first` on. A line runs along `inner`. */
static void stage_lines(const tensor_layout *layout, int inner, const char *from, int64_t first,
                        int64_t count, char *to) {
    int64_t size = dtype_table[layout->type].bytes;
    int64_t pitch = layout->strides[!inner] * size;
    int64_t row_bytes = layout->shape.dims[1] * size;
    if (inner == 1) {
        for (int64_t line = 0; line < count; line++) {
            memcpy(to + line * pitch, from + (first + line) * row_bytes, (size_t)row_bytes);
        }
        return;
    }
    for (int64_t tile = 0; tile < count; tile += TRANSPOSE_TILE) {
        for (int64_t row = 0; row < layout->shape.dims[0]; row++) {
            for (int64_t line = tile; line < MIN(tile + TRANSPOSE_TILE, count); line++) {
                memcpy(to + line * pitch + row * size,
                       from + row * row_bytes + (first + line) * size, (size_t)size);
            }
        }
    }
}

static fata_status upload_strided(backend *b, char *to, const tensor_layout *layout,
                                  const char *from, fata_error *err) {
    int inner = layout->strides[1] == 1;
    assert(layout->shape.rank == 2 && layout->strides[inner] == 1);
    int64_t lines = layout->shape.dims[!inner];
    int64_t pitch = layout->strides[!inner] * dtype_table[layout->type].bytes;
    int64_t chunk = MIN(lines, ceil_div(STAGING_BYTES, pitch));
    char *staging = calloc((size_t)chunk, (size_t)pitch);
    if (!staging) {
        return FAIL(err, FATA_NO_MEMORY, "no host memory for %" PRId64 " bytes", chunk * pitch);
    }
    fata_status status = FATA_OK;
    for (int64_t first = 0; first < lines && status == FATA_OK; first += chunk) {
        int64_t count = MIN(chunk, lines - first);
        stage_lines(layout, inner, from, first, count, staging);
        status = b->calls->upload(b, to + first * pitch, staging, count * pitch, err);
    }
    free(staging);
    return status;
}

static fata_status randomize_weight(backend *b, void *to, const mu_tensor *tensor,
                                    const weight_source *source, fata_error *err) {
    const tensor_layout *layout = &tensor->layout;
    int64_t last = layout->shape.rank - 1;
    random_fill fill = {.seed = seed_of(tensor),
                        .rows = shape_elements(&layout->shape) / layout->shape.dims[last],
                        .columns = layout->shape.dims[last],
                        .row_stride = last ? layout->strides[last - 1] : 0,
                        .column_stride = layout->strides[last],
                        .mean = source->mean,
                        .deviation = source->deviation,
                        .type = (int)layout->type};
    return b->calls->randomize(b, to, &fill, err);
}

static bool is_row_major(const tensor_layout *layout) {
    tensor_layout plain = layout_row_major(layout->role, layout->type, layout->shape);
    return memcmp(plain.strides, layout->strides, sizeof plain.strides) == 0;
}

static int64_t row_major_bytes(const tensor_layout *layout) {
    return shape_elements(&layout->shape) * dtype_table[layout->type].bytes;
}

static fata_status upload_weight(backend *b, void *to, const tensor_layout *layout,
                                 const void *from, fata_error *err) {
    return is_row_major(layout) ? b->calls->upload(b, to, from, layout_bytes(layout), err)
                                : upload_strided(b, to, layout, from, err);
}

/* Through the host, which does the turning and padding for a checkpoint too. */
static fata_status copy_lent(backend *b, void *to, const tensor_layout *layout, const void *from,
                             fata_error *err) {
    int64_t bytes = row_major_bytes(layout);
    void *copy = malloc((size_t)bytes);
    if (!copy) {
        return FAIL(err, FATA_NO_MEMORY, "no host memory for %" PRId64 " bytes", bytes);
    }
    fata_status status;
    TRY_OR_DONE(b->calls->download(b, copy, from, bytes, err));
    status = upload_weight(b, to, layout, copy, err);
done:
    free(copy);
    return status;
}

/* A copy from an address that is not the GPU's just fails, where a kernel's fault would spoil the
 * context that the caller shares. */
static fata_status probe_lent(backend *b, const tensor_layout *layout, const char *from,
                              fata_error *err) {
    char last;
    return b->calls->download(b, &last, from + row_major_bytes(layout) - 1, 1, err);
}

/* The CPU reads any weight where it lies, at any address. */
static bool serves_in_place(const backend *b, const tensor_layout *layout,
                            const weight_source *source) {
    if (!b->target.fuse.copies_weights) {
        return source->bytes != NULL;
    }
    return source->lent && is_row_major(layout) && (uintptr_t)source->bytes % CALL_ALIGNMENT == 0;
}

/* `to` is the source's own address for a weight that serves in place. */
static fata_status prepare_weight(backend *b, void *to, const mu_tensor *tensor,
                                  const weight_source *source, fata_error *err) {
    const tensor_layout *layout = &tensor->layout;
    bool in_place = to == source->bytes;
    if (!source->bytes) {
        return randomize_weight(b, to, tensor, source, err);
    }
    if (!source->lent) {
        return in_place ? FATA_OK : upload_weight(b, to, layout, source->bytes, err);
    }
    fata_status status = in_place ? probe_lent(b, layout, source->bytes, err)
                                  : copy_lent(b, to, layout, source->bytes, err);
    if (status != FATA_OK) {
        error_prefix(err, "tensor %s", tensor->name);
    }
    return status;
}

typedef struct {
    const weight_source *source; /* Of a weight. */
    int64_t offset_bytes;
    bool allocated;
} placement;

/* How many times a tensor takes the size of its layout. */
static int64_t copies(const model_tensors *t, const step_graph *step, const tensor_layout *layout) {
    switch (layout->role) {
    case ROLE_WEIGHT:
    case ROLE_INPUT:
        return 1;
    case ROLE_STATE:
        return layout->page_length ? t->pages : 1;
    case ROLE_OUTPUT:
        return STEP_ROWS / step->rows;
    default:
        return 0;
    }
}

static fata_status place(model_tensors *t, const step_graph *step, placement *places,
                         int64_t *total_bytes, fata_error *err) {
    const weight_source *next_weight = step->weights.at;
    for (int i = 0; i < t->mugraph->tensors.count; i++) {
        const mu_tensor *tensor = &t->mugraph->tensors.at[i];
        int64_t count = copies(t, step, &tensor->layout);
        int64_t bytes = layout_bytes(&tensor->layout);
        if ((double)*total_bytes + (double)count * (double)bytes > MEMORY_LIMIT_BYTES) {
            return FAIL(err, FATA_NO_MEMORY, "the model needs more than 2^56 bytes");
        }
        bytes *= count;
        placement *p = &places[i];
        *p = (placement){.offset_bytes = *total_bytes, .allocated = count > 0};
        if (tensor->layout.role == ROLE_WEIGHT) {
            assert(next_weight->node == tensor->node);
            p->source = next_weight++;
            p->allocated = !serves_in_place(t->backend, &tensor->layout, p->source);
            t->weight_bytes += bytes;
        }
        t->caches += tensor->layout.role == ROLE_STATE;
        t->kv_bytes += tensor->layout.role == ROLE_STATE ? bytes : 0;
        *total_bytes += p->allocated ? round_up(bytes, BUFFER_ALIGNMENT) : 0;
    }
    return FATA_OK;
}

static fata_status allocate(model_tensors *t, int64_t bytes, fata_error *err) {
    fata_status status = t->backend->calls->allocate(t->backend, bytes, &t->memory, err);
    if (status == FATA_NO_MEMORY) {
        error_prefix(err, "the model needs %.2f GB for weights and %.2f GB for its KV pool on %s",
                     (double)t->weight_bytes / 1e9, (double)t->kv_bytes / 1e9,
                     t->backend->description);
    }
    return status;
}

fata_status tensors_open(backend *b, const step_graph *step, const mugraph *m, int64_t pages,
                         model_tensors *out, fata_error *err) {
    *out = (model_tensors){.backend = b, .mugraph = m, .pages = pages};
    out->addresses = xcalloc((size_t)m->tensors.count, sizeof *out->addresses);
    placement *places = xcalloc((size_t)m->tensors.count, sizeof *places);
    int64_t total_bytes = 0;
    fata_status status;
    TRY_OR_DONE(place(out, step, places, &total_bytes, err));
    TRY_OR_DONE(allocate(out, total_bytes, err));
    for (int i = 0; i < m->tensors.count; i++) {
        const placement *p = &places[i];
        if (p->allocated) {
            out->addresses[i] = (char *)out->memory + p->offset_bytes;
        } else if (p->source) {
            out->addresses[i] = (void *)p->source->bytes;
        }
        if (p->source) {
            TRY_OR_DONE(prepare_weight(b, out->addresses[i], &m->tensors.at[i], p->source, err));
        } else if (m->tensors.at[i].node == step->page_table) {
            out->page_table = out->addresses[i];
        }
    }
done:
    free(places);
    return status;
}

void tensors_close(model_tensors *t) {
    if (t->memory) {
        t->backend->calls->release(t->backend, t->memory);
    }
    free(t->addresses);
}

fata_status tensors_randomize_kv(const model_tensors *t, fata_error *err) {
    for (int i = 0; i < t->mugraph->tensors.count; i++) {
        const mu_tensor *tensor = &t->mugraph->tensors.at[i];
        const tensor_layout *layout = &tensor->layout;
        if (!layout->page_length) {
            continue;
        }
        /* The pool is a matrix with one row for each head's position. */
        random_fill fill = {.seed = seed_of(tensor),
                            .rows = t->pages * layout_elements(layout) / layout->strides[1],
                            .columns = layout->shape.dims[layout->shape.rank - 1],
                            .row_stride = layout->strides[1],
                            .column_stride = 1,
                            .deviation = 1,
                            .type = (int)layout->type};
        TRY(t->backend->calls->randomize(t->backend, t->addresses[i], &fill, err));
    }
    return FATA_OK;
}
