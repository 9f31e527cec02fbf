#include "engine/state/weight_loader.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/util.h"
#include "checkpoint/quantized/repack.h"
#include "gguf/model.h"
#include "passes/shard/shard.h"

enum { TRANSPOSE_TILE = 64, TILES_A_READ = 16, MOST_READERS = 16, THREADED_BYTES = 1 << 20 };

/* One matrix of a weight. A line is a row of the device's layout, contiguous there; a vector is one
 * line. */
typedef struct {
    const weight_source *source;
    weight_part part; /* Its bytes are in host memory. */
    uint64_t seed;
    dtype type;
    int64_t lines, length;
    bool transposed; /* The lines are the source's columns. */
    /* The width of the whole source, and where this matrix begins in it if it is one rank's
     * shard. */
    int64_t columns, first_row, first_column;
} matrix;

/* A range of a matrix's lines. */
typedef struct {
    int64_t first, count;
} line_range;

void weight_loader_close(weight_loader *l) {
    free(l->stored.memory);
    free(l->host.memory);
    l->backend->calls->release(l->backend, l->plain.memory);
    l->backend->calls->release(l->backend, l->qblocks.memory);
    if (l->readers) {
        pool_free(l->readers);
    }
}

uint64_t weight_seed(const mu_tensor *tensor) {
    return hash_bytes(tensor->name, strcspn(tensor->name, SHARD_MARK), 0);
}

static fata_status reserve_host(staging_buffer *s, int64_t bytes, fata_error *err) {
    if (s->bytes < bytes) {
        free(s->memory);
        s->memory = malloc((size_t)bytes);
        s->bytes = s->memory ? bytes : 0;
    }
    return s->memory ? FATA_OK
                     : FAIL(err, FATA_NO_MEMORY, "no host memory for %" PRId64 " bytes", bytes);
}

static fata_status reserve_device(backend *b, staging_buffer *s, int64_t bytes, fata_error *err) {
    if (s->bytes < bytes) {
        b->calls->release(b, s->memory);
        *s = (staging_buffer){0};
        TRY(b->calls->allocate(b, bytes, &s->memory, err));
        s->bytes = bytes;
    }
    return FATA_OK;
}

static fata_status start_readers(weight_loader *l, fata_error *err) {
    int cores = l->readers ? 0 : pool_core_count();
    return cores ? pool_new(MIN(cores, MOST_READERS), &l->readers, err) : FATA_OK;
}

/* The index in the source of the range's first element. */
static int64_t source_offset(const matrix *m, line_range r) {
    return m->first_row * m->columns + m->first_column + r.first * (m->transposed ? 1 : m->columns);
}

/* Copies lines into the device's layout on the host: transposed if need be, and padded with
 * zeros. */
static void lay_out_lines(const matrix *m, line_range r, int64_t pitch, char *to) {
    int64_t size = dtype_table[m->type].bytes;
    const char *from = (const char *)m->part.bytes + source_offset(m, r) * size;
    for (int64_t line = 0; line < r.count; line++) {
        char *own = to + line * pitch * size;
        memset(own + m->length * size, 0, (size_t)((pitch - m->length) * size));
        if (!m->transposed) {
            memcpy(own, from + line * m->columns * size, (size_t)(m->length * size));
        }
    }
    for (int64_t tile = 0; m->transposed && tile < r.count; tile += TRANSPOSE_TILE) {
        for (int64_t at = 0; at < m->length; at++) {
            for (int64_t line = tile; line < MIN(tile + TRANSPOSE_TILE, r.count); line++) {
                memcpy(to + (line * pitch + at) * size, from + (at * m->columns + line) * size,
                       (size_t)size);
            }
        }
    }
}

static random_fill random_lines(const matrix *m, line_range r, int64_t pitch) {
    random_fill fill = {.seed = m->seed,
                        .rows = m->transposed ? m->length : r.count,
                        .columns = m->transposed ? r.count : m->length,
                        .row_stride = m->transposed ? 1 : pitch,
                        .column_stride = m->transposed ? pitch : 1,
                        .mean = m->source->mean,
                        .deviation = m->source->deviation,
                        .type = (int)m->type,
                        .heavy = m->source->kind >= WEIGHT_LINEAR};
    fill.first = source_offset(m, r);
    fill.other_columns = m->columns - fill.columns;
    return fill;
}

/* Writes lines of an unquantised or random matrix to the device, `pitch` elements apart. */
static fata_status send_lines(weight_loader *l, const matrix *m, line_range r, int64_t pitch,
                              void *to, fata_error *err) {
    backend *b = l->backend;
    int64_t line_bytes = pitch * dtype_table[m->type].bytes;
    if (!m->part.bytes) {
        random_fill fill = random_lines(m, r, pitch);
        return b->calls->randomize(b, to, &fill, err);
    }
    const void *from =
        (const char *)m->part.bytes + source_offset(m, r) * dtype_table[m->type].bytes;
    if (m->transposed || pitch != m->length || pitch != m->columns) {
        TRY(reserve_host(&l->host, r.count * line_bytes, err));
        lay_out_lines(m, r, pitch, l->host.memory);
        from = l->host.memory;
    }
    return b->calls->upload(b, to, from, r.count * line_bytes, err);
}

typedef struct {
    const weight_part *part;
    int64_t first, count, tile_bytes;
    char *qblocks;
} tile_reading;

static void read_some_tiles(void *user, int item) {
    const tile_reading *r = user;
    int64_t done = (int64_t)item * TILES_A_READ;
    r->part->read_tiles(r->part->context, r->first + done, MIN(TILES_A_READ, r->count - done),
                        r->qblocks + done * r->tile_bytes);
}

static int64_t tile_bytes(const matrix *m, weight_format format) {
    return ceil_div(m->length, QBLOCK_COLUMNS) * qblock_bytes(format);
}

/* Uploads lines of a quantised checkpoint's matrix, as qblocks of the format that it is stored
 * in. */
static fata_status send_qblocks(weight_loader *l, const matrix *m, line_range r, void *to,
                                fata_error *err) {
    weight_format format = m->source->stored_format;
    if (m->first_row % QBLOCK_ROWS || m->first_column % QBLOCK_COLUMNS) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "a rank's part begins at [%" PRId64 ", %" PRId64
                    "], but a quantised matrix can "
                    "be cut only every %d rows and %d columns; try fewer ranks",
                    m->first_row, m->first_column, QBLOCK_ROWS, QBLOCK_COLUMNS);
    }
    tile_reading reading = {&m->part, (m->first_row + r.first) / QBLOCK_ROWS,
                            ceil_div(r.count, QBLOCK_ROWS),
                            ceil_div(m->columns, QBLOCK_COLUMNS) * qblock_bytes(format), NULL};
    int64_t bytes = reading.count * reading.tile_bytes;
    TRY(reserve_host(&l->host, bytes, err));
    TRY(start_readers(l, err));
    reading.qblocks = l->host.memory;
    pool_each(l->readers, (int)ceil_div(reading.count, TILES_A_READ), read_some_tiles, &reading);
    int64_t own_bytes = tile_bytes(m, format);
    const char *own = reading.qblocks + m->first_column / QBLOCK_COLUMNS * qblock_bytes(format);
    for (int64_t tile = 0; tile < reading.count && own_bytes < reading.tile_bytes; tile++) {
        memmove(reading.qblocks + tile * own_bytes, own + tile * reading.tile_bytes,
                (size_t)own_bytes);
    }
    return l->backend->calls->upload(l->backend, to, reading.qblocks, reading.count * own_bytes,
                                     err);
}

/* Converts lines to the format of `slice`, which also gives the destination and the counts. They
 * pass through a plain staging buffer on the device, unless they are stored in that format. */
static fata_status encode_lines(weight_loader *l, const matrix *m, line_range r, matrix_slice slice,
                                fata_error *err) {
    backend *b = l->backend;
    /* Random values are generated plain, even if the config describes a quantised checkpoint. */
    weight_format stored = m->part.read_tiles ? m->source->stored_format : format_of(FORMAT_PLAIN);
    if (format_equal(stored, slice.format)) {
        return send_qblocks(l, m, r, slice.qblocks, err);
    }
    slice.rows = r.count;
    slice.pitch = stored.kind ? round_up(m->length, QBLOCK_COLUMNS) : m->length;
    TRY(reserve_device(b, &l->plain, r.count * slice.pitch * dtype_table[m->type].bytes, err));
    slice.plain = l->plain.memory;
    if (stored.kind) {
        TRY(reserve_device(b, &l->qblocks, ceil_div(r.count, QBLOCK_ROWS) * tile_bytes(m, stored),
                           err));
        TRY(send_qblocks(l, m, r, l->qblocks.memory, err));
        matrix_slice published = slice;
        published.format = stored;
        published.qblocks = l->qblocks.memory;
        TRY(b->calls->expand(b, &published, err));
    } else {
        TRY(send_lines(l, m, r, slice.pitch, slice.plain, err));
    }
    return b->calls->encode(b, &slice, err);
}

static bool is_row_major(const tensor_layout *layout) {
    tensor_layout plain = layout_row_major(layout->role, layout->type, layout->shape);
    return !layout->format.kind &&
           memcmp(plain.strides, layout->strides, sizeof plain.strides) == 0;
}

/* The memory of a whole weight. */
typedef struct {
    const tensor_layout *layout;
    char *memory;
} destination;

static int64_t pitch_of(destination d, const matrix *m) {
    return is_row_major(d.layout) ? m->length : layout_pitch(d.layout);
}

static char *lines_at(destination d, const matrix *m, int64_t part, int64_t line) {
    int64_t pitch = pitch_of(d, m);
    int64_t offset = part * d.layout->strides[0] + line * pitch;
    return d.memory + (d.layout->format.kind
                           ? offset / pitch / QBLOCK_ROWS * tile_bytes(m, d.layout->format)
                           : offset * dtype_table[m->type].bytes);
}

static packed_counts *counts_of(destination d) {
    return (packed_counts *)(d.memory + layout_qblocks(d.layout) * PACKED_BYTES);
}

static fata_status fill_matrix(weight_loader *l, const matrix *m, int64_t part, destination to,
                               fata_error *err) {
    int64_t most =
        round_up(ceil_div(SLICE_BYTES, m->length * dtype_table[m->type].bytes), QBLOCK_ROWS);
    for (line_range r = {0}; r.first < m->lines; r.first += most) {
        r.count = MIN(most, m->lines - r.first);
        char *lines = lines_at(to, m, part, r.first);
        matrix_slice slice = {to.layout->format, .qblocks = lines, .columns = m->length,
                              .type = (int)m->type};
        if (slice.format.kind == FORMAT_PACKED) {
            slice.counts = counts_of(to);
            slice.spill_capacity = format_spill_capacity(layout_qblocks(to.layout));
        }
        TRY(slice.format.kind ? encode_lines(l, m, r, slice, err)
                              : send_lines(l, m, r, pitch_of(to, m), lines, err));
    }
    return FATA_OK;
}

static int64_t matrix_bytes(const matrix *m) {
    return m->lines * m->length * dtype_table[m->type].bytes;
}

/* Reads a matrix from its file into a staging buffer, which the next matrix overwrites. */
static fata_status read_stored(weight_loader *l, matrix *m, quantized_matrix *quantized,
                               fata_error *err) {
    if (m->part.read_tiles) {
        *quantized = *(const quantized_matrix *)m->part.context;
        m->part.context = quantized;
        TRY(reserve_host(&l->stored, (int64_t)quantized_bytes(quantized), err));
        TRY(start_readers(l, err));
        return quantized_load(quantized, l->stored.memory, l->readers, err);
    }
    int64_t row_bytes = m->columns * dtype_table[m->type].bytes;
    /* Rows change places within a head, so a rank reads whole ones. */
    int64_t head_rows = MAX(m->part.head_rows, 1);
    int64_t before = m->first_row % head_rows;
    int64_t bytes =
        round_up(before + (m->transposed ? m->length : m->lines), head_rows) * row_bytes;
    const char *from = (const char *)m->part.bytes + (m->first_row - before) * row_bytes;
    TRY(reserve_host(&l->stored, bytes, err));
    TRY(bytes >= THREADED_BYTES ? start_readers(l, err) : FATA_OK);
    m->part.bytes = l->stored.memory;
    m->first_row = before;
    TRY(file_image_copy(m->part.file, from, (size_t)bytes, l->stored.memory, l->readers, err));
    return gguf_restore_heads(l->stored.memory, bytes / row_bytes, row_bytes, m->part.head_rows,
                              err);
}

/* Of a rank's slice. Other tensors of three axes are one matrix, with a row for each pair of the
 * first two. */
static bool is_stack(const weight_source *source) {
    return source->whole.rank == 3 && source->kind == WEIGHT_LINEAR;
}

/* An external weight is downloaded first, so that the host transposes and pads it with the same
 * code as a checkpoint's. */
static fata_status fill_part(weight_loader *l, matrix m, int64_t part, destination to,
                             fata_error *err) {
    staging_buffer copy = {0};
    quantized_matrix quantized;
    fata_status status;
    /* A rank may hold only some matrices of a stack. */
    int64_t index = part + (is_stack(m.source) ? m.source->begin[0] : 0);
    m.part = m.source->parts[index];
    m.seed = index ? random_bits(m.seed, (uint64_t)index) : m.seed;
    if (m.part.stage) {
        TRY_OR_DONE(reserve_host(&l->stored, m.part.staged_bytes, err));
        TRY_OR_DONE(m.part.stage(&m.part, l->stored.memory, err));
    } else if (m.part.external) {
        TRY_OR_DONE(reserve_host(&copy, matrix_bytes(&m), err));
        TRY_OR_DONE(
            l->backend->calls->download(l->backend, copy.memory, m.part.bytes, copy.bytes, err));
        m.part.bytes = copy.memory;
    } else if (m.part.file || m.part.read_tiles) {
        TRY_OR_DONE(read_stored(l, &m, &quantized, err));
    }
    status = fill_matrix(l, &m, part, to, err);
done:
    free(copy.memory);
    return status;
}

/* Whether the matrices of a stack of experts lie one after the other in the source. */
static bool parts_adjoin(const tensor_layout *layout, const weight_source *source) {
    uintptr_t part_bytes = (uintptr_t)(layout->strides[0] * dtype_table[layout->type].bytes);
    for (const weight_part *p = source->parts + 1; p < source->parts + source->part_count; p++) {
        if ((uintptr_t)p->bytes != (uintptr_t)p[-1].bytes + part_bytes) {
            return false;
        }
    }
    return true;
}

/* The CPU back end reads any row-major weight in place. A GPU does so only for an aligned external
 * one. */
bool weight_serves_in_place(const backend *b, const tensor_layout *layout,
                            const weight_source *source) {
    const weight_part *part = source->parts;
    bool is_part = source->whole.rank && !shape_equal(&source->whole, &layout->shape);
    if (!part->bytes || is_part || !is_row_major(layout) || !parts_adjoin(layout, source)) {
        return false;
    }
    return !b->target.fuse.copies_weights ||
           (part->external && (uintptr_t)part->bytes % CALL_ALIGNMENT == 0);
}

fata_status weight_fill(weight_loader *l, const mu_tensor *tensor, const weight_source *source,
                        void *to, packed_counts *counts, fata_error *err) {
    backend *b = l->backend;
    const tensor_layout *layout = &tensor->layout;
    int last = (int)layout->shape.rank - 1;
    int inner = is_row_major(layout) ? last : layout_inner_axis(layout);
    matrix m = {.source = source,
                .seed = weight_seed(tensor),
                .type = graph_node(l->graph, tensor->node)->type,
                .length = layout->shape.dims[inner],
                .transposed = inner != last};
    m.lines = shape_elements(&layout->shape) / m.length / source->part_count;
    const shape *whole = source->whole.rank ? &source->whole : &layout->shape;
    m.columns = whole->dims[last];
    m.first_row = last ? source->begin[last - 1] : 0;
    m.first_row += last == 2 && !is_stack(source) ? source->begin[0] * whole->dims[1] : 0;
    m.first_column = source->begin[last];
    if (to == source->parts->bytes && source->parts->file) {
        int64_t bytes = source->part_count * matrix_bytes(&m);
        TRY(bytes >= THREADED_BYTES ? start_readers(l, err) : FATA_OK);
        TRY(file_image_fill(source->parts->file, to, (size_t)bytes, l->readers, err));
        return gguf_restore_heads(to, m.lines, bytes / m.lines, source->parts->head_rows, err);
    }
    if (to == source->parts->bytes) {
        /* Reading the last byte checks that the address is the GPU's. A bad copy just fails,
         * whereas a fault in a kernel would ruin the CUDA context that the caller shares. */
        char *end = (char *)to + source->part_count * matrix_bytes(&m);
        return source->parts->external ? b->calls->download(b, &(char){0}, end - 1, 1, err)
                                       : FATA_OK;
    }
    destination whole_weight = {layout, to};
    for (int64_t part = 0; part < source->part_count; part++) {
        TRY(fill_part(l, m, part, whole_weight, err));
    }
    return layout->format.kind == FORMAT_PACKED
               ? b->calls->download(b, counts, counts_of(whole_weight), sizeof *counts, err)
               : FATA_OK;
}
