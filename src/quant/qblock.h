/* Quantisation blocks, or qblocks: how a quantised or packed matrix lies in memory. The host and
 * the device compile this same text, so it includes nothing.
 *
 * A matrix [N, K] is cut into tiles of 8 rows, and each tile into qblocks of 128 columns. A qblock
 * is what one warp multiplies at a time, and holds all that is needed to decode it:
 *
 *     | plane 0: 512 bytes | plane 1 | ... | trailer |    int4 has one plane, int8 and fp8 two,
 *     | lane 0 | lane 1 | ... | lane 31 |                 and packed three
 *       16 bytes each
 *
 * Lane 4 * row + t has the codes of the columns 32 * j + 8 * t + e, for j < 4 and e < 8.
 *
 * A quantised qblock's trailer has one word for each group and row: the scale as an f32, whose low
 * byte holds an integer format's zero point. A weight is (code - zero point) * scale.
 *
 * A packed qblock keeps bf16 exactly, in 12 bits. Each row has an offset, and a weight keeps its
 * sign, its mantissa, and four bits of its exponent less that offset. Up to three patches give the
 * exponents that lie outside this window. A qblock that needs more holds instead the address of a
 * plain copy, its spill. */
#ifndef FATA_QUANT_QBLOCK_H
#define FATA_QUANT_QBLOCK_H

#ifdef __CUDACC__
#define QBLOCK_FUNCTION static __device__ __forceinline__
#else
#define QBLOCK_FUNCTION static inline
#endif

typedef enum {
    FORMAT_PLAIN,
    FORMAT_PACKED,
    FORMAT_FP8,
    FORMAT_INT8,
    FORMAT_INT4,
    FORMAT_COUNT
} format_kind;

typedef struct {
    format_kind kind;
    int groups; /* Of a quantised qblock: 1, 2 or 4 runs of columns, each with its own scales. */
} weight_format;

enum {
    QBLOCK_ROWS = 8,
    QBLOCK_COLUMNS = 128,
    QBLOCK_PLANE_BYTES = 512,

    PACKED_BYTES = 3 * QBLOCK_PLANE_BYTES + 16,
    PACKED_WINDOW = 16,
    MOST_PATCHES = 3,
    PATCH_BITS = 18,
    SPILL_BYTES = QBLOCK_ROWS * QBLOCK_COLUMNS * 2, /* Row-major bf16. */
};

typedef struct {
    unsigned char offsets[QBLOCK_ROWS];
    /* With bit 0 set, a spill's address plus 1. Else bits 1 and 2 count the patches, which follow
     * from bit 3 on: each is an exponent, and above it the weight's qblock_place. */
    unsigned long long patches;
} packed_trailer;

/* Follows a packed matrix's qblocks. The memory for its spills comes after it. */
typedef struct {
    /* Needed by the matrix. If they exceed the capacity, it cannot be packed. */
    unsigned long long spills;
    unsigned long long exceptions;
} packed_counts;

typedef union {
    float real;
    unsigned bits;
} qblock_word;

QBLOCK_FUNCTION float qblock_real(unsigned bits) {
    qblock_word word;
    word.bits = bits;
    return word.real;
}

QBLOCK_FUNCTION unsigned qblock_bits(float real) {
    qblock_word word;
    word.real = real;
    return word.bits;
}

QBLOCK_FUNCTION int qblock_code_bytes(format_kind kind) {
    return QBLOCK_PLANE_BYTES * (kind == FORMAT_INT4 ? 1 : kind == FORMAT_PACKED ? 3 : 2);
}

QBLOCK_FUNCTION int qblock_bytes(weight_format f) {
    return f.kind == FORMAT_PACKED ? PACKED_BYTES
                                   : qblock_code_bytes(f.kind) + f.groups * QBLOCK_ROWS * 4;
}

/* A weight's position among the codes of its qblock: 32 * lane + 8 * j + e. */
QBLOCK_FUNCTION int qblock_place(int row, int column) {
    return (row * 4 + column / 8 % 4) * 32 + column / 32 * 8 + column % 8;
}

/* Neighbouring columns lie 16 bits apart in a word, as in the pair of bf16 that they become. */
QBLOCK_FUNCTION int qblock_byte_at(int place) {
    return place / 16 % 2 * QBLOCK_PLANE_BYTES + place / 32 * 16 + place % 16 / 4 * 4 +
           place % 2 * 2 + place / 2 % 2;
}

QBLOCK_FUNCTION int qblock_nibble_shift(int place) {
    return place % 8 / 2 * 4 + place % 2 * 16;
}

QBLOCK_FUNCTION unsigned qblock_code(format_kind kind, const void *qblock, int place) {
    return kind == FORMAT_INT4
               ? ((const unsigned *)qblock)[place / 8] >> qblock_nibble_shift(place) & 15
               : ((const unsigned char *)qblock)[qblock_byte_at(place)];
}

/* The codes of the eight columns from `column`, a multiple of 8, of a quantised qblock. */
QBLOCK_FUNCTION void qblock_put_codes(format_kind kind, void *qblock, int row, int column,
                                      const unsigned char *codes) {
    const int place = qblock_place(row, column);
    unsigned words[2] = {0, 0};
    for (int e = 0; e < 8; e++) {
        const int shift = kind == FORMAT_INT4 ? qblock_nibble_shift(e) : qblock_byte_at(e) % 4 * 8;
        words[kind == FORMAT_INT4 ? 0 : e / 4] |= (unsigned)codes[e] << shift;
    }
    unsigned *to =
        (unsigned *)qblock + (kind == FORMAT_INT4 ? place / 8 : qblock_byte_at(place) / 4);
    to[0] = words[0];
    if (kind != FORMAT_INT4) {
        to[1] = words[1];
    }
}

/* The zero point of int4 is below 128. The scale keeps 16 bits, so one of 16-bit type is exact. */
QBLOCK_FUNCTION unsigned qblock_scale_word(format_kind kind, float scale, unsigned zero) {
    const unsigned bits = scale == scale ? qblock_bits(scale) : 0x7fc00000U;
    return kind == FORMAT_FP8 ? bits : ((bits + 0x80) & ~0xffU) | zero;
}

QBLOCK_FUNCTION float qblock_scale(format_kind kind, unsigned word) {
    return qblock_real(kind == FORMAT_FP8 ? word : word & ~0xffU);
}

/* In words from the qblock's start. */
QBLOCK_FUNCTION int qblock_scale_at(format_kind kind, int group, int row) {
    return qblock_code_bytes(kind) / 4 + group * QBLOCK_ROWS + row;
}

/* e4m3, except that its NaN is read as 480: whoever writes one makes the scale a NaN. */
QBLOCK_FUNCTION float fp8_value(unsigned code) {
    const unsigned rest = code & 0x7f;
    const float size = rest < 8 ? (float)rest * 0x1p-9F : qblock_real((rest + (120 << 3)) << 20);
    return code & 0x80 ? -size : size;
}

/* A word of a packed qblock's third plane holds the sign and three exponent bits of eight weights.
 * The first four have them where their own high bytes would, and the other four are rotated right
 * by four bits. */
QBLOCK_FUNCTION unsigned packed_highs(unsigned word, int half) {
    return (half ? word << 4 | word >> 28 : word) & 0x87878787U;
}

QBLOCK_FUNCTION unsigned packed_patch(unsigned long long patches, int which) {
    return (unsigned)(patches >> (3 + which * PATCH_BITS)) & ((1U << PATCH_BITS) - 1);
}

QBLOCK_FUNCTION const unsigned short *packed_spill(unsigned long long patches) {
    return (const unsigned short *)(patches - 1); // NOLINT(performance-no-int-to-ptr)
}

QBLOCK_FUNCTION unsigned packed_bits(const void *qblock, int row, int column) {
    const char *planes = (const char *)qblock;
    const packed_trailer *trailer =
        (const packed_trailer *)(planes + qblock_code_bytes(FORMAT_PACKED));
    if (trailer->patches & 1) {
        return packed_spill(trailer->patches)[row * QBLOCK_COLUMNS + column];
    }
    const int place = qblock_place(row, column);
    const unsigned highs = packed_highs(
        ((const unsigned *)qblock)[2 * QBLOCK_PLANE_BYTES / 4 + place / 8], place / 4 % 2);
    unsigned bits = (highs >> qblock_byte_at(place) % 4 * 8 & 0xff) << 8;
    bits += qblock_code(FORMAT_PACKED, qblock, place) + trailer->offsets[row] * 0x80U;
    for (int i = 0; i < (int)(trailer->patches >> 1 & 3); i++) {
        const unsigned patch = packed_patch(trailer->patches, i);
        bits = (int)(patch >> 8) == place ? (bits & 0x807f) | (patch & 0xff) << 7 : bits;
    }
    return bits;
}

QBLOCK_FUNCTION float qblock_value(weight_format f, const void *qblock, int row, int column) {
    if (f.kind == FORMAT_PACKED) {
        return qblock_real(packed_bits(qblock, row, column) << 16);
    }
    const unsigned code = qblock_code(f.kind, qblock, qblock_place(row, column));
    const int group = column * f.groups / QBLOCK_COLUMNS;
    const unsigned word = ((const unsigned *)qblock)[qblock_scale_at(f.kind, group, row)];
    return qblock_scale(f.kind, word) *
           (f.kind == FORMAT_FP8 ? fp8_value(code) : (float)((int)code - (int)(word & 0xff)));
}

/* The qblock of a row and a column, in a matrix whose rows are padded to `pitch` columns. */
QBLOCK_FUNCTION long long qblock_index(long long pitch, long long row, long long column) {
    return row / QBLOCK_ROWS * (pitch / QBLOCK_COLUMNS) + column / QBLOCK_COLUMNS;
}

/* `offset` is row x pitch + column. */
QBLOCK_FUNCTION float qblocks_value(weight_format f, const void *qblocks, long long pitch,
                                    long long offset) {
    const long long row = offset / pitch, column = offset % pitch;
    return qblock_value(f,
                        (const char *)qblocks + qblock_index(pitch, row, column) * qblock_bytes(f),
                        (int)(row % QBLOCK_ROWS), (int)(column % QBLOCK_COLUMNS));
}

#endif
