/* How a coded matrix lies in memory. The host and the device compile this same text, so it includes
 * nothing.
 *
 * A matrix [N, K] is tiles of 8 rows, and a tile is cells of 128 columns. A cell is what one warp
 * multiplies at a time, and holds all that its decoding needs. Its codes lie in the order of the
 * lanes that take them: lane 4 x row + t has the columns 32 j + 8 t + e, for j < 4 and e < 8, as 16
 * bytes of each 512-byte plane. Its trailer follows the planes.
 *
 * Quantised cells end in one word for each group and row: the scale as an f32, whose low byte holds
 * the zero point of an integer format. A value is (code - zero point) x scale.
 *
 * Packed cells keep bf16 exactly. Each row has an offset, and a weight keeps its sign, its mantissa
 * and four bits of its exponent less that offset. Up to three patches give the exponents that lie
 * outside the window. A cell that needs more has instead the address of a plain copy, a spill. */
#ifndef FATA_QUANT_QBLOCK_H
#define FATA_QUANT_QBLOCK_H

#ifdef __CUDACC__
#define CELL_FUNCTION static __device__ __forceinline__
#else
#define CELL_FUNCTION static inline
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
    int groups; /* Of a quantised cell: 1, 2 or 4 runs of columns, each with its own scales. */
} weight_format;

enum {
    CELL_ROWS = 8,
    CELL_COLUMNS = 128,
    CELL_PLANE_BYTES = 512,

    PACKED_BYTES = 3 * CELL_PLANE_BYTES + 16,
    PACKED_WINDOW = 16,
    MOST_PATCHES = 3,
    PATCH_BITS = 18,
    SPILL_BYTES = CELL_ROWS * CELL_COLUMNS * 2, /* Row-major bf16. */
};

typedef struct {
    unsigned char offsets[CELL_ROWS];
    /* With bit 0 set, a spill's address plus 1. Else bits 1 and 2 count the patches, which follow
     * from bit 3 on: each is an exponent, and above it the weight's cell_place. */
    unsigned long long patches;
} packed_trailer;

/* Follows a packed matrix's cells, and is followed by the room for its spills. */
typedef struct {
    unsigned long long spills; /* That were needed. The matrix is void if there is less room. */
    unsigned long long exceptions;
} packed_counts;

typedef union {
    float real;
    unsigned bits;
} cell_word;

CELL_FUNCTION float cell_real(unsigned bits) {
    cell_word word;
    word.bits = bits;
    return word.real;
}

CELL_FUNCTION unsigned cell_bits(float real) {
    cell_word word;
    word.real = real;
    return word.bits;
}

CELL_FUNCTION int cell_code_bytes(format_kind kind) {
    return CELL_PLANE_BYTES * (kind == FORMAT_INT4 ? 1 : kind == FORMAT_PACKED ? 3 : 2);
}

CELL_FUNCTION int cell_bytes(weight_format f) {
    return f.kind == FORMAT_PACKED ? PACKED_BYTES
                                   : cell_code_bytes(f.kind) + f.groups * CELL_ROWS * 4;
}

/* 32 x lane + 8 j + e. */
CELL_FUNCTION int cell_place(int row, int column) {
    return (row * 4 + column / 8 % 4) * 32 + column / 32 * 8 + column % 8;
}

/* Neighbours lie 16 bits apart in a word, as in the pair of bf16 that they become. */
CELL_FUNCTION int cell_byte_at(int place) {
    return place / 16 % 2 * CELL_PLANE_BYTES + place / 32 * 16 + place % 16 / 4 * 4 +
           place % 2 * 2 + place / 2 % 2;
}

CELL_FUNCTION int cell_nibble_shift(int place) {
    return place % 8 / 2 * 4 + place % 2 * 16;
}

CELL_FUNCTION unsigned cell_code(format_kind kind, const void *cell, int place) {
    return kind == FORMAT_INT4
               ? ((const unsigned *)cell)[place / 8] >> cell_nibble_shift(place) & 15
               : ((const unsigned char *)cell)[cell_byte_at(place)];
}

/* The codes of the eight columns from `column`, a multiple of 8, of a quantised cell. */
CELL_FUNCTION void cell_put_codes(format_kind kind, void *cell, int row, int column,
                                  const unsigned char *codes) {
    const int place = cell_place(row, column);
    unsigned words[2] = {0, 0};
    for (int e = 0; e < 8; e++) {
        const int shift = kind == FORMAT_INT4 ? cell_nibble_shift(e) : cell_byte_at(e) % 4 * 8;
        words[kind == FORMAT_INT4 ? 0 : e / 4] |= (unsigned)codes[e] << shift;
    }
    unsigned *to = (unsigned *)cell + (kind == FORMAT_INT4 ? place / 8 : cell_byte_at(place) / 4);
    to[0] = words[0];
    if (kind != FORMAT_INT4) {
        to[1] = words[1];
    }
}

/* The zero point of int4 is below 128. The scale keeps 16 bits, so one of 16-bit type is exact. */
CELL_FUNCTION unsigned cell_scale_word(format_kind kind, float scale, unsigned zero) {
    const unsigned bits = scale == scale ? cell_bits(scale) : 0x7fc00000U;
    return kind == FORMAT_FP8 ? bits : ((bits + 0x80) & ~0xffU) | zero;
}

CELL_FUNCTION float cell_scale(format_kind kind, unsigned word) {
    return cell_real(kind == FORMAT_FP8 ? word : word & ~0xffU);
}

/* In words from the cell's start. */
CELL_FUNCTION int cell_scale_at(format_kind kind, int group, int row) {
    return cell_code_bytes(kind) / 4 + group * CELL_ROWS + row;
}

/* e4m3, except that its NaN is read as 480: whoever writes one makes the scale a NaN. */
CELL_FUNCTION float fp8_value(unsigned code) {
    const unsigned rest = code & 0x7f;
    const float size = rest < 8 ? (float)rest * 0x1p-9F : cell_real((rest + (120 << 3)) << 20);
    return code & 0x80 ? -size : size;
}

/* The word at plane 2 holds a sign and three bits of exponent for each of eight weights. Those of
 * the first four lie as in their own high bytes, and the rest are turned right by four bits. */
CELL_FUNCTION unsigned packed_highs(unsigned word, int half) {
    return (half ? word << 4 | word >> 28 : word) & 0x87878787U;
}

CELL_FUNCTION unsigned packed_patch(unsigned long long patches, int which) {
    return (unsigned)(patches >> (3 + which * PATCH_BITS)) & ((1U << PATCH_BITS) - 1);
}

CELL_FUNCTION const unsigned short *packed_spill(unsigned long long patches) {
    return (const unsigned short *)(patches - 1); // NOLINT(performance-no-int-to-ptr)
}

CELL_FUNCTION unsigned packed_bits(const void *cell, int row, int column) {
    const char *planes = (const char *)cell;
    const packed_trailer *trailer =
        (const packed_trailer *)(planes + cell_code_bytes(FORMAT_PACKED));
    if (trailer->patches & 1) {
        return packed_spill(trailer->patches)[row * CELL_COLUMNS + column];
    }
    const int place = cell_place(row, column);
    const unsigned highs =
        packed_highs(((const unsigned *)cell)[2 * CELL_PLANE_BYTES / 4 + place / 8], place / 4 % 2);
    unsigned bits = (highs >> cell_byte_at(place) % 4 * 8 & 0xff) << 8;
    bits += cell_code(FORMAT_PACKED, cell, place) + trailer->offsets[row] * 0x80U;
    for (int i = 0; i < (int)(trailer->patches >> 1 & 3); i++) {
        const unsigned patch = packed_patch(trailer->patches, i);
        bits = (int)(patch >> 8) == place ? (bits & 0x807f) | (patch & 0xff) << 7 : bits;
    }
    return bits;
}

CELL_FUNCTION float cell_value(weight_format f, const void *cell, int row, int column) {
    if (f.kind == FORMAT_PACKED) {
        return cell_real(packed_bits(cell, row, column) << 16);
    }
    const unsigned code = cell_code(f.kind, cell, cell_place(row, column));
    const int group = column * f.groups / CELL_COLUMNS;
    const unsigned word = ((const unsigned *)cell)[cell_scale_at(f.kind, group, row)];
    return cell_scale(f.kind, word) *
           (f.kind == FORMAT_FP8 ? fp8_value(code) : (float)((int)code - (int)(word & 0xff)));
}

/* The cell of a row and a column, in a matrix whose rows are padded to `pitch` columns. */
CELL_FUNCTION long long cell_index(long long pitch, long long row, long long column) {
    return row / CELL_ROWS * (pitch / CELL_COLUMNS) + column / CELL_COLUMNS;
}

/* `offset` is row x pitch + column. */
CELL_FUNCTION float cells_value(weight_format f, const void *cells, long long pitch,
                                long long offset) {
    const long long row = offset / pitch, column = offset % pitch;
    return cell_value(f, (const char *)cells + cell_index(pitch, row, column) * cell_bytes(f),
                      (int)(row % CELL_ROWS), (int)(column % CELL_COLUMNS));
}

#endif
