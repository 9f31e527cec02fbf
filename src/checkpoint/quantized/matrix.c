#include "checkpoint/quantized/matrix.h"

#include <inttypes.h>
#include <math.h>

#include "base/util.h"
#include "gguf/model.h"

static const struct {
    const char *codes, *scales, *zeros, *groups;
} names[] = {
    [STORAGE_FP8] = {"weight", "weight_scale", NULL, NULL},
    [STORAGE_AWQ] = {"qweight", "scales", "qzeros", NULL},
    [STORAGE_GPTQ] = {"qweight", "scales", "qzeros", "g_idx"},
    [STORAGE_BYTES] = {"weight", "weight_scale", "weight_zero_point", "weight_g_idx"},
    [STORAGE_WORDS] = {"weight_packed", "weight_scale", "weight_zero_point", "weight_g_idx"},
    [STORAGE_FP4] = {"weight_packed", "weight_scale", NULL, NULL},
    [STORAGE_MODELOPT_FP4] = {"weight", "weight_scale", NULL, NULL},
};

typedef struct {
    const checkpoint *checkpoint;
    const quantized_scheme *scheme;
    const char *module;
    arena *arena;
} search;

/* The expected layout of a 2-D tensor that holds a field_grid. */
typedef struct {
    const char *const *types; /* Ends in NULL. */
    int64_t rows, columns;
    bool transposed; /* The tensor's first axis is the grid's columns. */
    enum { IN_ELEMENTS, WORDS_OF_ROWS, WORDS_OF_COLUMNS } packing;
    bool interleaved;
} grid_form;

static const char *const words[] = {"I32", NULL};
static const char *const signed_bytes[] = {"I8", NULL};
static const char *const e4m3[] = {"F8_E4M3", NULL};

static const char *name_of(const search *s, const char *tensor) {
    return arena_printf(s->arena, "%s.%s", s->module, tensor);
}

static const safetensors_entry *peek(const search *s, const char *tensor) {
    return checkpoint_entry(s->checkpoint, name_of(s, tensor));
}

static bool has_type(const safetensors_entry *entry, const char *type) {
    return entry && strcmp(entry->type_name, type) == 0;
}

bool quantized_is_stored(const checkpoint *c, const quantized_scheme *s, const char *module,
                         arena *a) {
    const safetensors_entry *codes = peek(&(search){c, s, module, a}, names[s->storage].codes);
    return codes && !has_type(codes, "BF16") && !has_type(codes, "F16") && !has_type(codes, "F32");
}

/* The rank to expect. A tensor may omit the axis of a single column, and a single field may be a
 * scalar. */
static int rank_of(const safetensors_entry *entry, const int64_t *dims) {
    int least = dims[1] > 1 ? 2 : dims[0] > 1;
    return entry && entry->rank >= least ? MIN(entry->rank, 2) : 2;
}

/* Checks a tensor against `form` and describes it. `*type` gets its type's index in form.types. */
static fata_status find_grid(const search *s, const char *tensor, grid_form form, field_grid *out,
                             int *type, fata_error *err) {
    int bits = s->scheme->kind == FORMAT_INT4 ? 4 : 8;
    field_axis rows = {.run = form.packing == WORDS_OF_ROWS ? 32 / bits : 1,
                       .interleaved = form.interleaved};
    field_axis columns = {.run = form.packing == WORDS_OF_COLUMNS ? 32 / bits : 1};
    int64_t dims[2];
    dims[form.transposed] = ceil_div(form.rows, rows.run);
    dims[!form.transposed] = ceil_div(form.columns, columns.run);
    const safetensors_entry *entry = peek(s, tensor);
    /* ModelOpt keeps the two axes within a block in the shape of its scales. */
    bool has_block_axes = entry && entry->rank == 4;
    TRY(checkpoint_check(s->checkpoint, name_of(s, tensor), form.types,
                         has_block_axes ? 4 : rank_of(entry, dims),
                         has_block_axes ? (int64_t[]){dims[0], 1, dims[1], 1} : dims, type, err));
    entry = peek(s, tensor);
    int64_t element_bits = (int64_t)entry->size * 8 / (dims[0] * dims[1]);
    rows.stride_bits = element_bits * (form.transposed ? 1 : dims[1]);
    columns.stride_bits = element_bits * (form.transposed ? dims[1] : 1);
    *out = (field_grid){(const unsigned char *)entry->bytes,
                        form.packing == IN_ELEMENTS ? (int)element_bits : bits,
                        has_type(entry, signed_bytes[0]),
                        rows,
                        columns,
                        checkpoint_image(s->checkpoint, name_of(s, tensor)),
                        entry->size};
    return FATA_OK;
}

static bool is_transposed(quantized_storage storage) {
    return storage == STORAGE_AWQ || storage == STORAGE_GPTQ;
}

static fata_status find_codes(const search *s, quantized_matrix *m, fata_error *err) {
    quantized_storage storage = s->scheme->storage;
    grid_form form = {words,
                      m->outputs,
                      m->inputs,
                      is_transposed(storage),
                      storage == STORAGE_AWQ ? WORDS_OF_ROWS : WORDS_OF_COLUMNS,
                      storage == STORAGE_AWQ};
    if (storage == STORAGE_FP8 || storage == STORAGE_BYTES) {
        form.types = s->scheme->kind == FORMAT_FP8 ? e4m3 : signed_bytes;
        form.packing = IN_ELEMENTS;
    }
    return find_grid(s, names[storage].codes, form, &m->codes, &(int){0}, err);
}

/* Returns the name of an FP8 matrix's scales. Tools call them weight_scale or weight_scale_inv,
 * though both are multiplied in. Configs do not tell per-tensor and per-row scales from block
 * scales, so the tensor's shape decides. */
static const char *find_fp8_blocks(const search *s, quantized_matrix *m) {
    const char *name = peek(s, "weight_scale") ? "weight_scale" : "weight_scale_inv";
    const safetensors_entry *entry = peek(s, name);
    if (entry && (entry->rank < 2 || (entry->rank == 2 && entry->shape[1] == 1))) {
        int64_t rows = entry->rank ? entry->shape[0] : 1;
        if (rows == 1 || rows == m->outputs) {
            m->block_rows = rows == 1 ? BLOCK_WHOLE : 1;
            m->block_columns = BLOCK_WHOLE;
        }
    }
    return name;
}

static grid_form block_form(const search *s, const quantized_matrix *m, const char *const *types) {
    return (grid_form){types, ceil_div(m->outputs, m->block_rows),
                       ceil_div(m->inputs, m->block_columns),
                       .transposed = is_transposed(s->scheme->storage)};
}

static fata_status find_scales(const search *s, quantized_matrix *m, fata_error *err) {
    static const char *const types[] = {
        [DTYPE_F32] = "F32", [DTYPE_BF16] = "BF16", [DTYPE_F16] = "F16", "F8_E8M0", "U8", NULL};
    quantized_storage storage = s->scheme->storage;
    const char *name = storage == STORAGE_FP8 ? find_fp8_blocks(s, m) : names[storage].scales;
    int type;
    TRY(find_grid(s, name, block_form(s, m, types), &m->scales, &type, err));
    m->scale_type = (dtype)type;
    return FATA_OK;
}

static fata_status find_zeros(const search *s, quantized_matrix *m, fata_error *err) {
    quantized_storage storage = s->scheme->storage;
    const char *name = names[storage].zeros;
    /* compressed-tensors packs zero points only if the codes are packed, and even then not
     * always. */
    bool packed = is_transposed(storage) ||
                  (storage == STORAGE_WORDS && !has_type(peek(s, name), signed_bytes[0]));
    grid_form form = block_form(s, m, packed ? words : signed_bytes);
    form.packing = packed ? WORDS_OF_ROWS : IN_ELEMENTS;
    form.interleaved = storage == STORAGE_AWQ;
    /* GPTQModel subtracts 0x11111111 from the whole word, so a zero point of 0 takes 1 from the
     * next field. Adding it back to the whole word undoes that. */
    if (s->scheme->zeros_less_one) {
        m->zeros_added = s->scheme->kind == FORMAT_INT4 ? 0x11111111 : 0x01010101;
    }
    return find_grid(s, name, form, &m->zeros, &(int){0}, err);
}

static int32_t group_at(const char *groups, int64_t column) {
    int32_t group;
    memcpy(&group, groups + column * (int64_t)sizeof group, sizeof group);
    return group;
}

/* Sorts the columns by their group index (g_idx), which makes each group contiguous. Every group
 * must have as many columns as it would without reordering. */
static fata_status sort_columns(const search *s, const char *name, const char *groups,
                                quantized_matrix *m, fata_error *err) {
    int64_t count = ceil_div(m->inputs, m->block_columns);
    int32_t *order = ARENA_NEW(s->arena, int32_t, m->inputs);
    int32_t *filled = ARENA_NEW(s->arena, int32_t, count);
    for (int32_t column = 0; column < m->inputs; column++) {
        int32_t group = group_at(groups, column);
        if (group < 0 || group >= count) {
            return FAIL(err, FATA_INVALID,
                        "tensor %s puts column %d in group %d, expected 0 to %" PRId64, name,
                        column, group, count - 1);
        }
        int64_t first = group * m->block_columns;
        int64_t size = MIN(m->block_columns, m->inputs - first);
        if (filled[group] == size) {
            return FAIL(err, FATA_INVALID,
                        "tensor %s puts more than %" PRId64 " columns in group %d", name, size,
                        group);
        }
        order[first + filled[group]++] = column;
    }
    m->order = order;
    return FATA_OK;
}

static fata_status find_order(const search *s, quantized_matrix *m, fata_error *err) {
    const char *tensor = names[s->scheme->storage].groups;
    const safetensors_entry *entry = tensor ? peek(s, tensor) : NULL;
    if (!entry && (!s->scheme->reorders || m->inputs <= m->block_columns)) {
        return FATA_OK;
    }
    const char *name = name_of(s, tensor);
    TRY(checkpoint_check(s->checkpoint, name, words, 1, &m->inputs, &(int){0}, err));
    TRY(checkpoint_keep(s->checkpoint, name, err));
    entry = peek(s, tensor);
    bool sorted = true;
    bool unset = s->scheme->storage != STORAGE_GPTQ;
    for (int64_t column = 0; column < m->inputs && (sorted || unset); column++) {
        int32_t group = group_at(entry->bytes, column);
        sorted &= (uint64_t)(column - group * m->block_columns) < (uint64_t)m->block_columns;
        unset &= group == -1;
    }
    return sorted || unset ? FATA_OK : sort_columns(s, name, entry->bytes, m, err);
}

/* The scale of NVFP4's whole tensor. ModelOpt's multiplies, and compressed-tensors' divides. */
static fata_status find_factor(const search *s, quantized_matrix *m, fata_error *err) {
    bool divides = s->scheme->storage == STORAGE_FP4;
    const char *name = name_of(s, divides ? "weight_global_scale" : "weight_scale_2");
    const safetensors_entry *entry = checkpoint_entry(s->checkpoint, name);
    stored_tensor stored;
    TRY(checkpoint_get(s->checkpoint, name, entry && entry->rank, (int64_t[]){1}, &stored, err));
    TRY(checkpoint_keep(s->checkpoint, name, err));
    double value = dtype_load(stored.type, stored.bytes, 0);
    m->factor = (float)(divides ? 1 / value : value);
    return isfinite(m->factor)
               ? FATA_OK
               : FAIL(err, FATA_INVALID, "tensor %s is %g, which is no scale", name, value);
}

static fata_status find_fp4(const search *s, quantized_matrix *m, fata_error *err) {
    static const char *const bytes[] = {"U8", NULL};
    static const char *const exponents[] = {"U8", "F8_E8M0", NULL};
    if (m->inputs % m->block_columns) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "%s has %" PRId64 " inputs, but FP4 needs whole groups of %" PRId64, s->module,
                    m->inputs, m->block_columns);
    }
    bool has_factor = m->format.kind == FORMAT_NVFP4;
    grid_form pairs = {bytes, m->outputs, .columns = m->inputs / 2};
    TRY(find_grid(s, names[s->scheme->storage].codes, pairs, &m->codes, &(int){0}, err));
    TRY(find_grid(s, names[s->scheme->storage].scales,
                  block_form(s, m, has_factor ? e4m3 : exponents), &m->scales, &(int){0}, err));
    return has_factor ? find_factor(s, m, err) : FATA_OK;
}

fata_status quantized_find(const checkpoint *c, const quantized_scheme *s, const char *module,
                           arena *a, quantized_matrix *m, fata_error *err) {
    search own = {c, s, module, a};
    m->format = quantized_format(s);
    m->block_rows = s->block_rows;
    m->block_columns = s->block_columns;
    if (!format_is_own(s->kind)) {
        return find_fp4(&own, m, err);
    }
    TRY(find_codes(&own, m, err));
    TRY(find_scales(&own, m, err));
    if (s->has_zeros) {
        TRY(find_zeros(&own, m, err));
    }
    return find_order(&own, m, err);
}

format_kind quantized_blocks_format(const checkpoint *c, const char *name) {
    const gguf_weight *w = c ? checkpoint_gguf_weight(c, name) : NULL;
    return w ? gguf_type_format(w->tensor.type) : FORMAT_PLAIN;
}

fata_status quantized_find_blocks(const checkpoint *c, const char *name, quantized_matrix *m,
                                  fata_error *err) {
    const safetensors_entry *entry = checkpoint_entry(c, name);
    TRY(checkpoint_check(c, name, (const char *const[]){entry->type_name, NULL}, 2,
                         (int64_t[]){m->outputs, m->inputs}, &(int){0}, err));
    m->format = format_of(quantized_blocks_format(c, name));
    m->codes = (field_grid){(const unsigned char *)entry->bytes, .file = checkpoint_image(c, name),
                            .size = entry->size};
    m->factor = 1;
    m->head_rows = checkpoint_gguf_weight(c, name)->head_rows;
    return FATA_OK;
}
