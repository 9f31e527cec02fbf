#include "checkpoint/quantized/repack.h"

#include <math.h>

#include "base/util.h"
#include "gguf/model.h"
#include "quant/encode.h"
#include "quant/import.h"

#define INLINE static inline __attribute__((always_inline))

enum {
    MOST_GROUPS = 4,
    ROWS_AT_ONCE = 16 * QBLOCK_ROWS,
    /* A 32-bit word for each row, and padding so that columns fall in different cache sets. */
    STAGED_BYTES = 4 * ROWS_AT_ONCE + 64,
};

static int64_t bit_on(const field_grid *grid, const field_axis *axis, int64_t index) {
    if (axis->run == 1) {
        return index * axis->stride_bits;
    }
    int64_t within = index % axis->run;
    within = axis->interleaved ? within / 2 + within % 2 * axis->run / 2 : within;
    return index / axis->run * axis->stride_bits + within * grid->bits;
}

/* Whether consecutive rows are adjacent in memory, as in AWQ and GPTQ. Such a tensor always
 * consists of 32-bit words. */
static bool runs_along_rows(const field_grid *codes) {
    return codes->rows.stride_bits < codes->columns.stride_bits;
}

/* These checkpoints have nibbles or bytes. */
static int code_bits(format_kind kind) {
    return format_table[kind].bits == 4 ? 4 : 8;
}

/* The bit offsets that one row contributes to its fields. */
typedef struct {
    int64_t code, scale, zero;
} row_bits;

/* The offsets that the columns of one qblock contribute. Columns past the matrix's edge repeat its
 * last column. */
typedef struct {
    int count;
    /* Codes can be copied by words: no column is missing, and each 32-bit word holds consecutive
     * columns. */
    bool in_words;
    const unsigned char *codes;
    int64_t bytes[QBLOCK_COLUMNS];
    unsigned char shifts[QBLOCK_COLUMNS];
    int64_t scale_bits[MOST_GROUPS], zero_bits[MOST_GROUPS];
} qblock_columns;

static void find_columns(const quantized_matrix *m, int64_t first, qblock_columns *out) {
    out->count = (int)MIN(m->inputs - first, QBLOCK_COLUMNS);
    out->in_words = out->count == QBLOCK_COLUMNS && !m->order &&
                    (m->codes.columns.run > 1 || m->codes.columns.stride_bits == m->codes.bits) &&
                    m->codes.bits == code_bits(m->format.kind);
    out->codes = m->codes.bytes;
    for (int i = 0; i < QBLOCK_COLUMNS; i++) {
        int64_t column = first + MIN(i, out->count - 1);
        int64_t bit = bit_on(&m->codes, &m->codes.columns, m->order ? m->order[column] : column);
        out->bytes[i] = bit / 8;
        out->shifts[i] = (unsigned char)(bit % 8);
    }
    for (int group = 0; group < m->format.groups; group++) {
        int64_t block = (first + group * QBLOCK_COLUMNS / m->format.groups) / m->block_columns;
        out->scale_bits[group] = bit_on(&m->scales, &m->scales.columns, block);
        out->zero_bits[group] = m->zeros.bytes ? bit_on(&m->zeros, &m->zeros.columns, block) : 0;
    }
}

static row_bits find_row(const quantized_matrix *m, int64_t row) {
    int64_t block = row / m->block_rows;
    return (row_bits){bit_on(&m->codes, &m->codes.rows, row),
                      bit_on(&m->scales, &m->scales.rows, block),
                      m->zeros.bytes ? bit_on(&m->zeros, &m->zeros.rows, block) : 0};
}

static float read_scale(const quantized_matrix *m, int64_t bit) {
    const unsigned char *at = m->scales.bytes + bit / 8;
    if (m->scales.bits == 8) {
        return *at == 0xff ? NAN : ldexpf(1, *at - 127);
    }
    return (float)dtype_load(m->scale_type, at, 0);
}

static unsigned read_zero(const quantized_matrix *m, int64_t bit) {
    const unsigned middle = 1U << (code_bits(m->format.kind) - 1);
    if (!m->zeros.bytes) {
        return format_table[m->format.kind].map == CODES_FLOAT ? 0 : middle;
    }
    if (m->zeros.is_signed) {
        return (m->zeros.bytes[bit / 8] + middle) & (2 * middle - 1);
    }
    uint32_t word;
    memcpy(&word, m->zeros.bytes + bit / 32 * 4, sizeof word);
    return (word + m->zeros_added) >> bit % 32 & (2 * middle - 1);
}

/* `kind` is a compile-time constant here and below, so inlining specialises each format. */
INLINE void gather_words(format_kind kind, const qblock_columns *columns, int64_t bit,
                         unsigned char *codes) {
    const int64_t run = 32 / code_bits(kind);
    unsigned char pairs[QBLOCK_COLUMNS / 2];
    for (int64_t word = 0; word < QBLOCK_COLUMNS / run; word++) {
        memcpy((code_bits(kind) == 4 ? pairs : codes) + 4 * word,
               columns->codes + (bit / 8 + columns->bytes[word * run]), 4);
    }
    for (int64_t i = 0; i < QBLOCK_COLUMNS / 2 && code_bits(kind) == 4; i++) {
        codes[2 * i] = pairs[i] & 15;
        codes[2 * i + 1] = pairs[i] >> 4;
    }
}

INLINE void gather_fields(format_kind kind, const qblock_columns *columns, int64_t bit,
                          unsigned char *codes) {
#pragma GCC unroll 8
    for (int i = 0; i < QBLOCK_COLUMNS; i++) {
        codes[i] = columns->codes[bit / 8 + columns->bytes[i]];
    }
    const unsigned char row_shift = (unsigned char)(bit % 8);
    for (int i = 0; i < QBLOCK_COLUMNS && code_bits(kind) == 4; i++) {
        codes[i] = (unsigned char)(row_shift | columns->shifts[i] ? codes[i] >> 4 : codes[i] & 15);
    }
}

INLINE void read_row(const quantized_matrix *m, format_kind kind, const qblock_columns *columns,
                     row_bits at, unsigned *qblock, int row) {
    if (!format_is_lossy(kind)) {
        return;
    }
    unsigned char codes[QBLOCK_COLUMNS];
    if (columns->in_words) {
        gather_words(kind, columns, at.code, codes);
    } else {
        gather_fields(kind, columns, at.code, codes);
    }
    for (int i = 0; i < QBLOCK_COLUMNS && m->codes.is_signed; i++) {
        codes[i] ^= (unsigned char)(1 << (code_bits(kind) - 1));
    }
    const int width = QBLOCK_COLUMNS / m->format.groups;
    for (int group = 0, first = 0; first < columns->count; group++, first += width) {
        unsigned char has_nan = 0;
        for (int i = first; i < first + width && format_table[kind].map == CODES_FLOAT; i++) {
            has_nan |= (codes[i] & 0x7f) == 0x7f;
        }
        float scale = has_nan ? NAN : read_scale(m, at.scale + columns->scale_bits[group]);
        unsigned zero = read_zero(m, at.zero + columns->zero_bits[group]);
        qblock_put_scale((weight_format){kind, m->format.groups}, 0, qblock, row, group,
                         scale_encode(format_table[kind].scale, scale, zero));
        if (columns->count < first + width) {
            memset(codes + columns->count, (int)zero, (size_t)(QBLOCK_COLUMNS - columns->count));
        }
    }
    qblock_put_row(code_bits(kind), qblock, row, codes);
}

/* Copies these rows of each column into a staging buffer. In a transposed tensor the columns lie a
 * large power of two apart, and would evict each other from the CPU's cache. */
static void stage_columns(const quantized_matrix *m, int64_t first, int count,
                          qblock_columns *columns, unsigned char *staged) {
    const field_axis *rows = &m->codes.rows;
    const int64_t begin = first / rows->run * rows->stride_bits / 8;
    const int64_t size = ceil_div(count, rows->run) * rows->stride_bits / 8;
    for (int64_t i = 0; i < QBLOCK_COLUMNS; i++) {
        const int64_t within = columns->bytes[i] % 4;
        memcpy(staged + i * STAGED_BYTES, columns->codes + begin + columns->bytes[i] - within,
               (size_t)size);
        columns->bytes[i] = i * STAGED_BYTES + within - begin;
    }
    columns->codes = staged;
}

/* Repacks up to ROWS_AT_ONCE rows. The outer loop is over columns, so that each cache line of a
 * transposed tensor is read once. */
static void read_rows(const quantized_matrix *m, int64_t first, int count, char *qblocks) {
    const int64_t pitch = round_up(m->inputs, QBLOCK_COLUMNS);
    row_bits rows[ROWS_AT_ONCE];
    for (int row = 0; row < count; row++) {
        rows[row] = find_row(m, first + row);
    }
    for (int64_t column = 0; column < pitch; column += QBLOCK_COLUMNS) {
        qblock_columns columns;
        unsigned char staged[QBLOCK_COLUMNS * STAGED_BYTES];
        find_columns(m, column, &columns);
        if (runs_along_rows(&m->codes) && !columns.in_words) {
            stage_columns(m, first, count, &columns, staged);
        }
        for (int row = 0; row < count; row++) {
            unsigned *qblock =
                (unsigned *)(qblocks + qblock_index(pitch, row, column) * qblock_bytes(m->format));
            if (row % QBLOCK_ROWS == 0) {
                /* Padding rows and groups keep a scale of 0. */
                memset(qblock, 0, (size_t)qblock_bytes(m->format));
            }
            WITH_KIND_AMONG(OWN_FORMATS, m->format.kind,
                            read_row(m, KIND, &columns, rows[row], qblock, row % QBLOCK_ROWS))
        }
    }
}

size_t quantized_bytes(const quantized_matrix *m) {
    return m->codes.size + m->scales.size + m->zeros.size;
}

fata_status quantized_load(quantized_matrix *m, void *memory, pool *readers, fata_error *err) {
    field_grid *const grids[] = {&m->codes, &m->scales, &m->zeros};
    unsigned char *next = memory;
    for (int i = 0; i < COUNT_OF(grids) && grids[i]->bytes; i++) {
        TRY(file_image_copy(grids[i]->file, grids[i]->bytes, grids[i]->size, next, readers, err));
        grids[i]->bytes = next;
        next += grids[i]->size;
    }
    return gguf_restore_heads(memory, m->outputs, (int64_t)m->codes.size / m->outputs, m->head_rows,
                              err);
}

void quantized_read_tiles(const void *matrix, int64_t first, int64_t count, void *qblocks) {
    const quantized_matrix *m = matrix;
    if (!format_is_own(m->format.kind)) {
        file_matrix stored = {.kind = m->format.kind,
                              .rows = m->outputs,
                              .columns = m->inputs,
                              .blocks = m->codes.bytes,
                              .scales = m->scales.bytes,
                              .pitch_bytes = (int64_t)m->codes.size / m->outputs,
                              .scales_pitch_bytes = (int64_t)m->scales.size / m->outputs,
                              .factor = m->factor};
        import_tiles(&stored, first, count, qblocks);
        return;
    }
    const int64_t pitch = round_up(m->inputs, QBLOCK_COLUMNS);
    const int64_t rows = MIN(count * QBLOCK_ROWS, m->outputs - first * QBLOCK_ROWS);
    for (int64_t row = 0; row < rows; row += ROWS_AT_ONCE) {
        read_rows(m, first * QBLOCK_ROWS + row, (int)MIN(rows - row, ROWS_AT_ONCE),
                  (char *)qblocks + qblock_index(pitch, row, 0) * qblock_bytes(m->format));
    }
}
