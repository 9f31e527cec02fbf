#include "model/excerpt.h"

#include "base/util.h"
#include "checkpoint/quantized/repack.h"
#include "quant/import.h"

enum { MXFP4_GROUP = 32, ROWS_AT_ONCE = 64 };

/* What the matrices of one stack have in common. */
typedef struct {
    weight_excerpt excerpt;
    int64_t outputs, inputs;
    dtype type;
    weight_part whole;  /* The tensor, or the codes of MXFP4. */
    weight_part scales; /* Of MXFP4. */
    lora_pair lora;     /* In f32. */
    bool is_filled;     /* The tensors of a quantised matrix are in their files' images. */
} stack;

typedef struct {
    stack *stack;
    int64_t index;
} member;

static fata_status copy_from(const weight_part *tensor, int64_t index, int64_t bytes, void *to,
                             fata_error *err) {
    return file_image_copy(tensor->file, (const char *)tensor->bytes + index * bytes, (size_t)bytes,
                           to, NULL, err);
}

static int64_t plain_bytes(const stack *s) {
    return s->outputs * s->inputs * dtype_table[s->type].bytes;
}

/* Every band needs the whole tensors, so they are read once and kept. */
static fata_status fill_quantized(stack *s, fata_error *err) {
    const quantized_matrix *m = s->whole.context;
    const field_grid *const grids[] = {&m->codes, &m->scales, &m->zeros};
    for (int i = 0; i < COUNT_OF(grids) && grids[i]->bytes && !s->is_filled; i++) {
        TRY(file_image_fill(grids[i]->file, grids[i]->bytes, grids[i]->size, NULL, err));
    }
    s->is_filled = true;
    return FATA_OK;
}

/* Reads a row of the whole matrix. `scratch` holds a plain row, or the row's tile of qblocks; that
 * is kept from the row before, unless this is the `first`. */
static fata_status read_row(stack *s, int64_t row, bool first, void *scratch, float *values,
                            fata_error *err) {
    const quantized_matrix *m = s->whole.context;
    if (!s->whole.read_tiles) {
        TRY(copy_from(&s->whole, row, s->inputs * dtype_table[s->type].bytes, scratch, err));
        for (int64_t i = 0; i < s->inputs; i++) {
            values[i] = (float)dtype_load(s->type, scratch, i);
        }
        return FATA_OK;
    }
    if (first || row % QBLOCK_ROWS == 0) {
        TRY(fill_quantized(s, err));
        s->whole.read_tiles(m, row / QBLOCK_ROWS, 1, scratch);
    }
    int64_t pitch = round_up(s->inputs, QBLOCK_COLUMNS);
    for (int64_t i = 0; i < s->inputs; i++) {
        values[m->order ? m->order[i] : i] =
            qblocks_value(m->format, scratch, pitch, row % QBLOCK_ROWS * pitch + i);
    }
    return FATA_OK;
}

static void merge_adapter(const stack *s, int64_t row, float *values) {
    for (int64_t r = 0; r < s->lora.rank; r++) {
        double factor = s->lora.scale * dtype_load(DTYPE_F32, s->lora.b, row * s->lora.rank + r);
        for (int64_t i = 0; i < s->inputs; i++) {
            values[i] += (float)(factor * dtype_load(DTYPE_F32, s->lora.a, r * s->inputs + i));
        }
    }
}

/* The memory holds a row of floats, the scratch of read_row, and the band. */
static int64_t band_offset(const stack *s) {
    return round_up(s->inputs, QBLOCK_COLUMNS) * (1 + QBLOCK_ROWS) * (int64_t)sizeof(float);
}

static fata_status stage_band(weight_part *part, void *memory, fata_error *err) {
    const member *own = part->context;
    stack *s = own->stack;
    float *values = memory;
    char *band = (char *)memory + band_offset(s);
    for (int64_t i = 0; i < s->outputs; i++) {
        int64_t row = own->index * s->excerpt.step + s->excerpt.first + i;
        TRY(read_row(s, row, i == 0, values + round_up(s->inputs, QBLOCK_COLUMNS), values, err));
        merge_adapter(s, row, values);
        dtype_narrow(s->type, values, band + i * s->inputs * dtype_table[s->type].bytes,
                     (int)s->inputs);
    }
    part->bytes = band;
    return FATA_OK;
}

/* The memory holds the matrix, and then the stored one that it comes from. */
static fata_status stage_columns(weight_part *part, void *memory, fata_error *err) {
    const member *own = part->context;
    const stack *s = own->stack;
    int64_t size = dtype_table[s->type].bytes;
    char *stored = (char *)memory + plain_bytes(s);
    TRY(copy_from(&s->whole, own->index, plain_bytes(s) * s->excerpt.step, stored, err));
    for (int64_t first = 0; first < s->outputs; first += ROWS_AT_ONCE) {
        for (int64_t i = 0; i < s->inputs; i++) {
            for (int64_t row = first; row < MIN(first + ROWS_AT_ONCE, s->outputs); row++) {
                int64_t at = (i * s->outputs + row) * s->excerpt.step + s->excerpt.first;
                memcpy((char *)memory + (row * s->inputs + i) * size, stored + at * size,
                       (size_t)size);
            }
        }
    }
    part->bytes = memory;
    return FATA_OK;
}

/* The memory holds a file_matrix, and then the codes and scales of all the expert's outputs. */
static fata_status stage_mxfp4(weight_part *part, void *memory, fata_error *err) {
    const member *own = part->context;
    const stack *s = own->stack;
    int64_t step = s->excerpt.step;
    int64_t code_bytes = s->inputs / 2;
    int64_t scale_bytes = s->inputs / MXFP4_GROUP;
    file_matrix *m = memory;
    unsigned char *codes = (unsigned char *)(m + 1);
    unsigned char *scales = codes + s->outputs * step * code_bytes;
    *m = (file_matrix){FORMAT_MXFP4,
                       s->outputs,
                       s->inputs,
                       codes + s->excerpt.first * code_bytes,
                       scales + s->excerpt.first * scale_bytes,
                       step * code_bytes,
                       .scales_pitch_bytes = step * scale_bytes};
    part->context = m;
    TRY(copy_from(&s->whole, own->index, s->outputs * step * code_bytes, codes, err));
    return copy_from(&s->scales, own->index, s->outputs * step * scale_bytes, scales, err);
}

static stack *stack_new(const found_weight *w, arena *a) {
    stack *s = ARENA_NEW(a, stack, 1);
    const int64_t *dims = w->node->shape.dims;
    *s = (stack){w->binding->excerpt, dims[1], dims[2], .type = w->node->type};
    return s;
}

/* Gives each matrix of the stack a copy of `part`. Without a checkpoint they are random. */
static fata_status add_parts(const weight_store *store, stack *s, weight_part part, found_weight *w,
                             arena *a, fata_error *err) {
    if (s->whole.external) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "%s cannot be an external weight, since Fata rearranges it; open the model "
                    "from its folder",
                    s->excerpt.tensor);
    }
    int64_t count = w->node->shape.dims[0];
    weight_part *parts = ARENA_NEW(a, weight_part, count);
    for (int64_t i = 0; i < count && store->checkpoint; i++) {
        parts[i] = part;
        parts[i].context = arena_copy(a, &(member){s, i}, sizeof(member));
    }
    w->type = s->type;
    w->source.parts = parts;
    w->source.part_count = count;
    return FATA_OK;
}

fata_status excerpt_find_bands(const weight_store *store, const stored_matrix *whole,
                               found_weight *w, arena *a, fata_error *err) {
    stack *s = stack_new(w, a);
    s->whole = whole->part;
    s->type = whole->type;
    if (store->adapter) {
        const char *module = lora_module_name(stored_module_name(s->excerpt.tensor, a));
        TRY(lora_get(store->adapter, module, w->node->shape.dims[0] * s->excerpt.step, s->inputs,
                     DTYPE_F32, &s->lora, err));
        s->lora.rank = s->lora.a ? s->lora.rank : 0; /* A random one would only add noise. */
    }
    weight_part part = {.stage = stage_band, .staged_bytes = band_offset(s) + plain_bytes(s)};
    return add_parts(store, s, part, w, a, err);
}

static fata_status find_bytes(const checkpoint *c, const char *name, shape s, weight_part *out,
                              fata_error *err) {
    static const char *const types[] = {"U8", NULL};
    TRY(checkpoint_check(c, name, types, (int)s.rank, s.dims, &(int){0}, err));
    *out =
        (weight_part){.bytes = checkpoint_entry(c, name)->bytes, .file = checkpoint_image(c, name)};
    return FATA_OK;
}

/* In MXFP4 the stack is two tensors, which lie as [count, outputs x step, groups of inputs]. */
static fata_status find_mxfp4(const checkpoint *c, stack *s, int64_t count, arena *a,
                              fata_error *err) {
    const char *name = s->excerpt.tensor;
    if (s->inputs % MXFP4_GROUP) {
        return FAIL(err, FATA_INVALID, "%s is in MXFP4, so its inputs must be a multiple of %d",
                    name, MXFP4_GROUP);
    }
    int64_t rows = s->outputs * s->excerpt.step;
    int64_t groups = s->inputs / MXFP4_GROUP;
    TRY(find_bytes(c, arena_printf(a, "%s_blocks", name),
                   SHAPE(count, rows, groups, MXFP4_GROUP / 2), &s->whole, err));
    return find_bytes(c, arena_printf(a, "%s_scales", name), SHAPE(count, rows, groups), &s->scales,
                      err);
}

fata_status excerpt_find_columns(const weight_store *store, found_weight *w, arena *a,
                                 fata_error *err) {
    const checkpoint *c = store->checkpoint;
    stack *s = stack_new(w, a);
    int64_t count = w->node->shape.dims[0];
    int64_t step = s->excerpt.step;
    if (!store->quantization.has_mxfp4_stacks || (c && checkpoint_has(c, s->excerpt.tensor))) {
        TRY(stored_find_plain(c, s->excerpt.tensor, &SHAPE(count, s->inputs, s->outputs * step),
                              &s->type, &s->whole, err));
        weight_part part = {.stage = stage_columns, .staged_bytes = (1 + step) * plain_bytes(s)};
        return add_parts(store, s, part, w, a, err);
    }
    TRY(c ? find_mxfp4(c, s, count, a, err) : FATA_OK);
    s->type = DTYPE_BF16;
    w->source.stored_format = format_of(FORMAT_MXFP4);
    int64_t bytes = s->outputs * step * (s->inputs / 2 + s->inputs / MXFP4_GROUP);
    weight_part part = {.read_tiles = import_tiles,
                        .stage = stage_mxfp4,
                        .staged_bytes = (int64_t)sizeof(file_matrix) + bytes};
    return add_parts(store, s, part, w, a, err);
}
