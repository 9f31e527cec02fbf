#include "model/quantized_tiles.h"

#include <math.h>

#include "base/util.h"

#define INLINE static inline __attribute__((always_inline))

enum { MOST_GROUPS = 4, ROWS_AT_ONCE = 16 * CELL_ROWS };

static int64_t bit_on(const field_grid *grid, const field_axis *axis, int64_t index) {
    if (axis->run == 1) {
        return index * axis->stride_bits;
    }
    int64_t within = index % axis->run;
    within = axis->interleaved ? within / 2 + within % 2 * axis->run / 2 : within;
    return index / axis->run * axis->stride_bits + within * grid->bits;
}

static int code_bits(format_kind kind) {
    return kind == FORMAT_INT4 ? 4 : 8;
}

/* Where one row's fields begin. */
typedef struct {
    int64_t code, scale, zero;
} row_bits;

/* The columns of one cell. Those past the matrix repeat its last. */
typedef struct {
    int count;
    int64_t bytes[CELL_COLUMNS];
    unsigned char shifts[CELL_COLUMNS];
    int64_t scale_bits[MOST_GROUPS], zero_bits[MOST_GROUPS];
} cell_columns;

static void find_columns(const quantized_matrix *m, int64_t first, cell_columns *out) {
    out->count = (int)MIN(m->inputs - first, CELL_COLUMNS);
    for (int i = 0; i < CELL_COLUMNS; i++) {
        int64_t column = first + MIN(i, out->count - 1);
        int64_t bit = bit_on(&m->codes, &m->codes.columns, m->order ? m->order[column] : column);
        out->bytes[i] = bit / 8;
        out->shifts[i] = (unsigned char)(bit % 8);
    }
    for (int group = 0; group < m->format.groups; group++) {
        int64_t block = (first + group * CELL_COLUMNS / m->format.groups) / m->block_columns;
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
        return m->format.kind == FORMAT_FP8 ? 0 : middle;
    }
    if (m->zeros.is_signed) {
        return (m->zeros.bytes[bit / 8] + middle) & (2 * middle - 1);
    }
    uint32_t word;
    memcpy(&word, m->zeros.bytes + bit / 32 * 4, sizeof word);
    return (word + m->zeros_added) >> bit % 32 & (2 * middle - 1);
}

/* `kind` is a constant here. */
INLINE void read_row(const quantized_matrix *m, format_kind kind, const cell_columns *columns,
                     row_bits at, unsigned *cell, int row) {
    const unsigned mask = (1U << code_bits(kind)) - 1;
    const unsigned char *from = m->codes.bytes + at.code / 8;
    unsigned char codes[CELL_COLUMNS];
#pragma GCC unroll 8
    for (int i = 0; i < CELL_COLUMNS; i++) {
        codes[i] = from[columns->bytes[i]];
    }
    const unsigned char row_shift = (unsigned char)(at.code % 8);
    const unsigned added = m->codes.is_signed ? mask / 2 + 1 : 0;
    for (int i = 0; i < CELL_COLUMNS; i++) {
        bool high = kind == FORMAT_INT4 && (row_shift | columns->shifts[i]);
        codes[i] = (unsigned char)(((high ? codes[i] >> 4 : codes[i]) + added) & mask);
    }
    const int width = CELL_COLUMNS / m->format.groups;
    for (int group = 0, first = 0; first < columns->count; group++, first += width) {
        unsigned char has_nan = 0;
        for (int i = first; i < first + width && kind == FORMAT_FP8; i++) {
            has_nan |= (codes[i] & 0x7f) == 0x7f;
        }
        float scale = has_nan ? NAN : read_scale(m, at.scale + columns->scale_bits[group]);
        unsigned zero = read_zero(m, at.zero + columns->zero_bits[group]);
        cell[cell_scale_at(kind, group, row)] = cell_scale_word(kind, scale, zero);
        if (columns->count < first + width) {
            memset(codes + columns->count, (int)zero, (size_t)(CELL_COLUMNS - columns->count));
        }
    }
#pragma GCC unroll 16
    for (int column = 0; column < CELL_COLUMNS; column += 8) {
        /* Rows differ only by where their lanes begin. */
        cell_put_codes(kind, cell + cell_place(row, 0) / 8, 0, column, codes + column);
    }
}

/* Column by column, so that a layout which runs along the rows has each cache line read once. */
static void read_rows(const quantized_matrix *m, int64_t first, int count, char *cells) {
    const int64_t pitch = round_up(m->inputs, CELL_COLUMNS);
    row_bits rows[ROWS_AT_ONCE];
    for (int row = 0; row < count; row++) {
        rows[row] = find_row(m, first + row);
    }
    for (int64_t column = 0; column < pitch; column += CELL_COLUMNS) {
        cell_columns columns;
        find_columns(m, column, &columns);
        for (int row = 0; row < count; row++) {
            unsigned *cell =
                (unsigned *)(cells + cell_index(pitch, row, column) * cell_bytes(m->format));
            if (row % CELL_ROWS == 0) {
                /* What no row or group covers then has a scale of 0. */
                memset(cell, 0, (size_t)cell_bytes(m->format));
            }
            if (m->format.kind == FORMAT_INT4) {
                read_row(m, FORMAT_INT4, &columns, rows[row], cell, row % CELL_ROWS);
            } else if (m->format.kind == FORMAT_INT8) {
                read_row(m, FORMAT_INT8, &columns, rows[row], cell, row % CELL_ROWS);
            } else {
                read_row(m, FORMAT_FP8, &columns, rows[row], cell, row % CELL_ROWS);
            }
        }
    }
}

void quantized_read_tiles(const void *matrix, int64_t first, int64_t count, void *cells) {
    const quantized_matrix *m = matrix;
    const int64_t pitch = round_up(m->inputs, CELL_COLUMNS);
    const int64_t rows = MIN(count * CELL_ROWS, m->outputs - first * CELL_ROWS);
    for (int64_t row = 0; row < rows; row += ROWS_AT_ONCE) {
        read_rows(m, first * CELL_ROWS + row, (int)MIN(rows - row, ROWS_AT_ONCE),
                  (char *)cells + cell_index(pitch, row, 0) * cell_bytes(m->format));
    }
}
