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
    return s->type == SLICE_BF16 ? qblock_real(half << 16) : half_value(half);
}

QBLOCK_FUNCTION void put_bits(void *words, int word, unsigned mask, unsigned bits) {
    unsigned *to = (unsigned *)words + word;
    *to = (*to & ~mask) | (bits & mask);
}

QBLOCK_FUNCTION void put_part(int bits, int width, void *qblock, int row,
                              const unsigned char *codes) {
    if (!(bits & width)) {
        return;
    }
    const int pairs = 16 / width; /* Of a word. */
    QBLOCK_UNROLL
    for (int first = 0; first < QBLOCK_COLUMNS / 8; first += pairs) {
        unsigned words[4] = {0, 0, 0, 0};
        QBLOCK_UNROLL
        for (int pair = first; pair < first + pairs; pair++) {
            for (int t = 0; t < 4; t++) {
                const unsigned char *two = codes + 8 * pair + 2 * t;
                const unsigned both = two[0] | (unsigned)two[1] << 16;
                words[t] |= (both >> part_start(bits, width) & ((1U << width) - 1) * 0x10001)
                            << part_shift(width, 2 * pair);
            }
        }
        for (int t = 0; t < 4; t++) {
            ((unsigned *)qblock)[part_word(bits, width, 4 * row + t, 2 * first)] = words[t];
        }
    }
}

/* A row's codes, in the order of their columns. */
QBLOCK_FUNCTION void qblock_put_row(int bits, void *qblock, int row, const unsigned char *codes) {
    put_part(bits, 8, qblock, row, codes);
    put_part(bits, 4, qblock, row, codes);
    put_part(bits, 2, qblock, row, codes);
    put_part(bits, 1, qblock, row, codes);
}

QBLOCK_FUNCTION void put_field(weight_format f, void *qblock, int row, int bit, int bits,
                               unsigned field) {
    const trailer_place p = trailer_find(f, row, bit),
                        rest = trailer_find(f, row, bit / 32 * 32 + 32);
    const unsigned mask = (unsigned)((1ULL << bits) - 1);
    char *trailer = (char *)qblock + qblock_code_bytes(f.kind);
    put_bits(trailer, p.word, mask << p.shift, field << p.shift);
    if (bit % 32 + bits > 32) {
        const int done = (32 - bit % 32) % 32;
        put_bits(trailer, rest.word, mask >> done << rest.shift, field >> done << rest.shift);
    }
}

/* The inverse of qblock_scale. */
QBLOCK_FUNCTION void qblock_put_scale(weight_format f, int is_offset, void *qblock, int row,
                                      int group, stored_scale s) {
    const format_info *info = &format_table[f.kind];
    const scale_type type = is_offset ? info->offset : info->scale;
    const int first = is_offset ? scales_bits(info->scale, f.groups) : 0;
    if (type) {
        put_field(f, qblock, row, first + scales_bits(type, group), scale_bits(type), s.bits);
    }
    if (type >= SCALE_I8) {
        put_field(f, qblock, row, first, 16, s.factor);
    } else if (type == SCALE_E4M3) {
        put_bits((char *)qblock + qblock_code_bytes(f.kind), shared_factor_word(f, row), ~0U,
                 s.factor);
    }
}

/* The inverse of small_float. It rounds to nearest even, and saturates at `largest`. */
QBLOCK_FUNCTION unsigned small_float_code(int bits, int exponent_bits, float largest, float value) {
    const float clamped = fminf(fmaxf(value, -largest), largest), size = fabsf(clamped);
    const unsigned dropped = (unsigned)(24 - bits + exponent_bits), word = qblock_bits(size);
    const unsigned rebias = 128 - (1U << (exponent_bits - 1));
    return qblock_bits(clamped) >> 31 << (bits - 1) |
           (word >> 23 <= rebias
                ? (unsigned)rintf(size * qblock_real((276 - rebias - dropped) << 23))
                : (word - (rebias << 23) + (1U << (dropped - 1)) - 1 + (word >> dropped & 1)) >>
                      dropped);
}

QBLOCK_FUNCTION unsigned half_code(float value) {
    return value == value ? small_float_code(16, 5, 65504, value) : 0x7e00;
}

/* Of a type without a factor: its nearest, or of SCALE_E8M0 the next above. SCALE_F24 keeps 16 bits
 * of it, so a scale of 16-bit type is exact, and only it keeps `zero`. */
QBLOCK_FUNCTION stored_scale scale_encode(scale_type type, float value, unsigned zero) {
    const unsigned bits = value == value ? qblock_bits(value) : 0x7fc00000U;
    const stored_scale s = {type == SCALE_F32    ? bits
                            : type == SCALE_F24  ? ((bits + 0x80) & ~0xffU) | zero
                            : type == SCALE_F16  ? half_code(value)
                            : type == SCALE_E8M0 ? (value == value ? (bits + 0x7fffff) >> 23 : 0xff)
                                                 : 0,
                            0};
    return s;
}

/* Of any type. `most` is the largest value among those that share the factor. */
QBLOCK_FUNCTION stored_scale scale_encode_below(scale_type type, float value, float most,
                                                unsigned zero) {
    stored_scale s = scale_encode(type, value, zero);
    if (type == SCALE_E4M3) {
        s.factor = qblock_bits(qblock_divide(most, 448));
        s.bits = value == value
                     ? small_float_code(8, 4, 448, qblock_divide(value, qblock_real(s.factor)))
                     : 0x7f;
    } else if (type >= SCALE_I8) {
        const float top = type == SCALE_I8 ? 127 : 63, factor = qblock_divide(most, top);
        s.factor = half_code(factor);
        s.factor += half_value(s.factor) < factor && s.factor < 0x7bff;
        const float multiple = ceilf(qblock_divide(value, half_value(s.factor)) - 0.25F);
        s.bits = (unsigned)fminf(fmaxf(multiple, 0), top);
    }
    return s;
}

QBLOCK_FUNCTION unsigned nearest_code(const format_info *info, float level, float zero) {
    if (info->map == CODES_FLOAT) {
        return small_float_code(info->bits, info->exponent_bits, info->largest, level);
    }
    if (info->map == CODES_AFFINE) {
        return (unsigned)fminf(fmaxf(rintf(level) + zero, 0), (float)((1 << info->bits) - 1));
    }
    unsigned best = 0;
    for (unsigned code = 1; code < 16; code++) {
        const float error = fabsf(level - code_level(info, code, 0));
        best = error < fabsf(level - code_level(info, best, 0)) ? code : best;
    }
    return best;
}

/* What a run of a row's weights needs of its levels. */
typedef struct {
    float step;  /* A NaN if a weight is not finite. */
    float depth; /* How far the least weight lies below 0. */
} level_span;

QBLOCK_FUNCTION level_span span_of(const format_info *info, const matrix_slice *s, qblock_row r,
                                   int first, int count) {
    const float least = code_level(info, nearest_code(info, -0x1p16F, 0), info->zero);
    const float top = code_level(info, nearest_code(info, 0x1p16F, 0), info->zero);
    float low = 0, high = 0, poison = 0;
    for (int column = first; column < first + count; column++) {
        const float value = row_value(s, r, column);
        low = fminf(low, value);
        high = fmaxf(high, value);
        poison += value - value; // NOLINT(misc-redundant-expression)
    }
    /* With a zero point or an offset of their own, the levels begin at the least weight. */
    const float step = info->scale == SCALE_F24 || info->offset
                           ? qblock_divide(high, top) - qblock_divide(low, top)
                           : fmaxf(qblock_divide(high, top), qblock_divide(low, least));
    const level_span own = {fmaxf(step, 0x1p-100F) + poison, fabsf(low)};
    return own;
}

/* The span that sets a row's factors. */
QBLOCK_FUNCTION level_span factors_span(const format_info *info, const matrix_slice *s,
                                        long long index, int row) {
    level_span most = span_of(info, s, slice_row(s, index, row), 0, QBLOCK_COLUMNS);
    if (info->scale == SCALE_E4M3) {
        const level_span other = span_of(info, s, slice_row(s, index, row ^ 1), 0, QBLOCK_COLUMNS);
        most.step = fmaxf(most.step, other.step);
    }
    return most;
}

/* Rounds each weight to the nearest of the levels that span its group in the table. A weight that
 * is not finite makes the scale a NaN. */
QBLOCK_FUNCTION void quantize_row(format_kind kind, const matrix_slice *s, long long index,
                                  void *qblock, int row) {
    const weight_format f = {kind, s->format.groups};
    const format_info *info = &format_table[kind];
    const qblock_row r = slice_row(s, index, row);
    const int width = QBLOCK_COLUMNS / info->groups, copies = f.groups / info->groups;
    const level_span most = factors_span(info, s, index, row);
    unsigned char codes[QBLOCK_COLUMNS];
    for (int first = 0; first < QBLOCK_COLUMNS; first += width) {
        const level_span own = info->groups > 1 ? span_of(info, s, r, first, width) : most;
        const float scale =
            scale_value(info->scale, scale_encode_below(info->scale, own.step, most.step, 0));
        const float zero = info->scale == SCALE_F24 ? fminf(rintf(qblock_divide(own.depth, scale)),
                                                            (float)((1 << info->bits) - 1))
                                                    : (float)info->zero;
        const stored_scale offset = scale_encode_below(info->offset, own.depth, most.depth, 0);
        for (int group = first / width * copies; group < (first / width + 1) * copies; group++) {
            qblock_put_scale(f, 0, qblock, row, group,
                             scale_encode_below(info->scale, own.step, most.step, (unsigned)zero));
            qblock_put_scale(f, 1, qblock, row, group, offset);
        }
        for (int column = first; column < first + width; column++) {
            const float value = row_value(s, r, column);
            const float moved = info->offset ? value + scale_value(info->offset, offset) : value;
            codes[column] = (unsigned char)nearest_code(info, qblock_divide(moved, scale), zero);
        }
    }
    qblock_put_row(info->bits, qblock, row, codes);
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
    for (int at = 0; at < QBLOCK_COLUMNS; at += 8) {
        const int place = qblock_place(row, 0) + at;
        unsigned lows[2] = {0, 0}, highs[2] = {0, 0};
        for (int e = 0; e < 8; e++) {
            const int column = qblock_column(at) + qblock_column(e);
            const int exponent = column < r.count ? row_exponent(r, column) : offset;
            const int fits = (unsigned)(exponent - offset) < PACKED_WINDOW;
            const unsigned bits =
                (row_half(r, column) & 0x807f) | (fits ? (unsigned)(exponent - offset) << 7 : 0);
            if (!fits && ++*count <= MOST_PATCHES) {
                *patches = *patches << PATCH_BITS | (unsigned)((place + e) << 8 | exponent);
            }
            lows[e / 4] |= (bits & 0xff) << part_shift(8, e);
            highs[e / 4] |= bits >> 8 << part_shift(8, e);
        }
        unsigned *words = (unsigned *)qblock + part_word(8, 8, place / 32, place % 32);
        words[0] = lows[0];
        words[1] = lows[1];
        ((unsigned *)qblock)[2 * QBLOCK_PLANE_BYTES / 4 + place / 8] =
            highs[0] | highs[1] >> 4 | highs[1] << 28;
    }
}

QBLOCK_FUNCTION void pack_qblock(const matrix_slice *s, long long index, char *qblock) {
    packed_trailer *trailer = (packed_trailer *)(qblock + 3 * QBLOCK_PLANE_BYTES);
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
                copy[spill_place(qblock_place(row, column))] = (unsigned short)row_half(r, column);
            }
        }
        trailer->patches = (unsigned long long)copy + 1;
    }
}

QBLOCK_FUNCTION void encode_as(format_kind kind, const matrix_slice *s, long long index) {
    char *qblock = (char *)s->qblocks + index * qblock_bytes(s->format);
    if (kind == FORMAT_PACKED) {
        pack_qblock(s, index, qblock);
        return;
    }
    for (int row = 0; row < QBLOCK_ROWS; row++) {
        quantize_row(kind, s, index, qblock, row);
    }
}

/* `index` is below slice_qblocks. Files come in their formats already, so those share one copy of
 * the encoder, which is slower but quick to compile. */
QBLOCK_FUNCTION void qblock_encode(const matrix_slice *s, long long index) {
    WITH_KIND_AMONG(OWN_FORMATS, s->format.kind, encode_as(KIND, s, index); return )
    encode_as(s->format.kind, s, index);
}

#endif
