/* Turns plain rows into qblocks, one qblock a call. The host and the device compile this same text,
 * and get the same codes. */
#ifndef FATA_QUANT_ENCODE_H
#define FATA_QUANT_ENCODE_H

#ifndef __CUDACC__
#include <math.h>

#include "quant/qblock.h"
#endif

enum { SLICE_F32, SLICE_BF16, SLICE_F16 }; /* As in dtype. */

/* Some rows of a matrix, both plain and as quantisation blocks. All addresses are on one device. */
typedef struct {
    weight_format format;
    void *qblocks; /* Of the first row's tile. */
    void *plain;
    long long rows, columns;
    long long pitch;          /* Of `plain`, in elements. */
    int type;                 /* Of `plain`: a real dtype, and bf16 for packing. */
    packed_counts *counts;    /* Of the whole matrix. */
    long long spill_capacity; /* The spills that the whole matrix has memory for. */
} matrix_slice;

QBLOCK_FUNCTION long long slice_qblocks_a_tile(const matrix_slice *s) {
    return (s->columns + QBLOCK_COLUMNS - 1) / QBLOCK_COLUMNS;
}

QBLOCK_FUNCTION long long slice_qblocks(const matrix_slice *s) {
    return (s->rows + QBLOCK_ROWS - 1) / QBLOCK_ROWS * slice_qblocks_a_tile(s);
}

/* The device's division of floats is approximate. */
QBLOCK_FUNCTION float qblock_divide(float a, float b) {
    return (float)((double)a / b);
}

/* Returns the count before. */
// NOLINTNEXTLINE(readability-non-const-parameter): the check does not see the atomic write.
QBLOCK_FUNCTION unsigned long long qblock_count(unsigned long long *counter,
                                                unsigned long long more) {
#ifdef __CUDACC__
    return atomicAdd(counter, more);
#else
    return __atomic_fetch_add(counter, more, __ATOMIC_RELAXED);
#endif
}

/* One row's weights in one qblock. */
typedef struct {
    const char *first;
    int count;
} qblock_row;

QBLOCK_FUNCTION qblock_row slice_row(const matrix_slice *s, long long qblock, int row) {
    const long long line = qblock / slice_qblocks_a_tile(s) * QBLOCK_ROWS + row;
    const long long column = qblock % slice_qblocks_a_tile(s) * QBLOCK_COLUMNS;
    const long long left = line < s->rows ? s->columns - column : 0;
    qblock_row r;
    r.first = (const char *)s->plain +
              (left ? line * s->pitch + column : 0) * (s->type == SLICE_F32 ? 4 : 2);
    r.count = (int)(left < QBLOCK_COLUMNS ? left : QBLOCK_COLUMNS);
    return r;
}

QBLOCK_FUNCTION unsigned row_half(qblock_row r, int column) {
    return column < r.count ? ((const unsigned short *)r.first)[column] : 0;
}

QBLOCK_FUNCTION float row_value(const matrix_slice *s, qblock_row r, int column) {
    if (s->type == SLICE_F32) {
        return column < r.count ? ((const float *)r.first)[column] : 0;
    }
    const unsigned half = row_half(r, column);
    if (s->type == SLICE_BF16) {
        return qblock_real(half << 16);
    }
    const unsigned rest = half & 0x7fff;
    const float size = rest < 0x400
                           ? (float)rest * 0x1p-24F
                           : qblock_real((rest + ((rest < 0x7c00 ? 112U : 224U) << 10)) << 13);
    return half & 0x8000 ? -size : size;
}

/* Rounds to nearest even. The magnitude is at most 448. */
QBLOCK_FUNCTION unsigned fp8_code(float value) {
    const unsigned sign = qblock_bits(value) >> 24 & 0x80, bits = qblock_bits(fabsf(value));
    return sign |
           (fabsf(value) < 0x1p-6F ? (unsigned)rintf(fabsf(value) * 0x1p9F)
                                   : ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3));
}

/* Rounds each weight to the nearest of the levels that span its row. A weight that is not finite
 * makes the scale a NaN. */
QBLOCK_FUNCTION void quantize_row(const matrix_slice *s, qblock_row r, void *qblock, int row) {
    const format_kind kind = s->format.kind;
    const float top = kind == FORMAT_FP8 ? 448.0F : kind == FORMAT_INT8 ? 255.0F : 15.0F;
    float low = 0, high = 0, poison = 0;
    for (int column = 0; column < r.count; column++) {
        const float value = row_value(s, r, column);
        low = fminf(low, value);
        high = fmaxf(high, value);
        poison += value - value; // NOLINT(misc-redundant-expression)
    }
    const float step = kind == FORMAT_FP8 ? qblock_divide(fmaxf(high, -low), top)
                                          : qblock_divide(high, top) - qblock_divide(low, top);
    const float scale =
        qblock_scale(kind, qblock_scale_word(kind, fmaxf(step, 0x1p-100F) + poison, 0));
    const float zero = kind == FORMAT_FP8 ? 0 : fminf(rintf(qblock_divide(-low, scale)), top);
    for (int group = 0; group < s->format.groups; group++) {
        ((unsigned *)qblock)[qblock_scale_at(kind, group, row)] =
            qblock_scale_word(kind, scale, (unsigned)zero);
    }
    for (int column = 0; column < QBLOCK_COLUMNS; column += 8) {
        unsigned char codes[8];
        for (int e = 0; e < 8; e++) {
            const float level = qblock_divide(row_value(s, r, column + e), scale);
            codes[e] = (unsigned char)(kind == FORMAT_FP8
                                           ? fp8_code(fminf(fmaxf(level, -top), top))
                                           : (unsigned)fminf(fmaxf(rintf(level) + zero, 0), top));
        }
        qblock_put_codes(kind, qblock, row, column, codes);
    }
}

QBLOCK_FUNCTION int row_exponent(qblock_row r, int column) {
    return (int)(row_half(r, column) >> 7 & 0xff);
}

/* Chooses a packed row's window of exponents. It ends at the largest exponent, or at the second
 * largest if one outlier would push more weights out of it. */
QBLOCK_FUNCTION int packed_offset(qblock_row r) {
    int tops[2] = {PACKED_WINDOW - 1, PACKED_WINDOW - 1}, outside[2] = {0, 0};
    for (int column = 0; column < r.count; column++) {
        const int exponent = row_exponent(r, column);
        tops[1] = exponent > tops[0] ? tops[0] : exponent > tops[1] ? exponent : tops[1];
        tops[0] = exponent > tops[0] ? exponent : tops[0];
    }
    for (int column = 0; column < r.count; column++) {
        const int exponent = row_exponent(r, column);
        outside[0] += (unsigned)(tops[0] - exponent) >= PACKED_WINDOW;
        outside[1] += (unsigned)(tops[1] - exponent) >= PACKED_WINDOW;
    }
    return (outside[1] < outside[0] ? tops[1] : tops[0]) - (PACKED_WINDOW - 1);
}

/* Adds the row's exceptions to `*count`, and the first few to `*patches`. */
QBLOCK_FUNCTION void pack_row(qblock_row r, int offset, void *qblock, int row, int *count,
                              unsigned long long *patches) {
    for (int column = 0; column < QBLOCK_COLUMNS; column += 8) {
        const int place = qblock_place(row, column);
        unsigned char lows[8];
        unsigned highs[2] = {0, 0};
        for (int e = 0; e < 8; e++) {
            const int exponent = column + e < r.count ? row_exponent(r, column + e) : offset;
            const int fits = (unsigned)(exponent - offset) < PACKED_WINDOW;
            const unsigned bits = (row_half(r, column + e) & 0x807f) |
                                  (fits ? (unsigned)(exponent - offset) << 7 : 0);
            if (!fits && ++*count <= MOST_PATCHES) {
                *patches = *patches << PATCH_BITS | (unsigned)((place + e) << 8 | exponent);
            }
            lows[e] = (unsigned char)bits;
            highs[e / 4] |= bits >> 8 << qblock_byte_at(e) % 4 * 8;
        }
        qblock_put_codes(FORMAT_PACKED, qblock, row, column, lows);
        ((unsigned *)qblock)[2 * QBLOCK_PLANE_BYTES / 4 + place / 8] =
            highs[0] | highs[1] >> 4 | highs[1] << 28;
    }
}

QBLOCK_FUNCTION void pack_qblock(const matrix_slice *s, long long index, char *qblock) {
    packed_trailer *trailer = (packed_trailer *)(qblock + qblock_code_bytes(FORMAT_PACKED));
    unsigned long long patches = 0;
    int count = 0;
    for (int row = 0; row < QBLOCK_ROWS; row++) {
        const qblock_row r = slice_row(s, index, row);
        const int offset = packed_offset(r);
        trailer->offsets[row] = (unsigned char)offset;
        pack_row(r, offset, qblock, row, &count, &patches);
    }
    trailer->patches = count <= MOST_PATCHES ? patches << 3 | (unsigned)count << 1 : 0;
    if (count) {
        qblock_count(&s->counts->exceptions, (unsigned)count);
    }
    const long long spill =
        count > MOST_PATCHES ? (long long)qblock_count(&s->counts->spills, 1) : s->spill_capacity;
    if (spill < s->spill_capacity) {
        unsigned short *copy = (unsigned short *)((char *)(s->counts + 1) + spill * SPILL_BYTES);
        for (int row = 0; row < QBLOCK_ROWS; row++) {
            const qblock_row r = slice_row(s, index, row);
            for (int column = 0; column < QBLOCK_COLUMNS; column++) {
                copy[row * QBLOCK_COLUMNS + column] = (unsigned short)row_half(r, column);
            }
        }
        trailer->patches = (unsigned long long)copy + 1;
    }
}

/* `index` is below slice_qblocks. A quantised qblock's groups all get one scale. */
QBLOCK_FUNCTION void qblock_encode(const matrix_slice *s, long long index) {
    char *qblock = (char *)s->qblocks + index * qblock_bytes(s->format);
    if (s->format.kind == FORMAT_PACKED) {
        pack_qblock(s, index, qblock);
        return;
    }
    for (int row = 0; row < QBLOCK_ROWS; row++) {
        quantize_row(s, slice_row(s, index, row), qblock, row);
    }
}

#endif
