/* The table of weight formats, and quantisation blocks, or qblocks: how a matrix lies in memory in
 * each. The host and the device compile this same text, so it includes nothing.
 *
 * A matrix [N, K] is cut into tiles of 8 rows, and each tile into qblocks of 128 columns. A qblock
 * is what one warp multiplies at a time, and holds all that is needed to decode it. Its codes are
 * dealt to the lanes as the tensor cores take their left operand: see qblock_place.
 *
 * A code is cut into parts of 8, 4, 2 or 1 bits, the widest and lowest first: 6 bits are 4 and 2.
 * Each part is a plane, in which a lane has a word for each bit. A part of 8 bits is two planes.
 *
 *     | plane 0 | plane 1 | ... | trailer |
 *     | lane 0 | lane 1 | ... | lane 31 |
 *
 * A quantised qblock's trailer has a string of bits for each row: its groups' scales, and then
 * their offsets. Word 0 of all rows comes first, then word 1; the last may be half a word.
 *
 * A packed qblock keeps bf16 exactly, in 12 bits. Each row has an offset, and a weight keeps its
 * sign, its mantissa, and four bits of its exponent less that offset. Up to three patches give the
 * exponents that lie outside this window. A qblock that needs more holds instead the address of a
 * plain copy, its spill. */
#ifndef FATA_QUANT_QBLOCK_H
#define FATA_QUANT_QBLOCK_H

#ifdef __CUDACC__
#define QBLOCK_FUNCTION static __device__ __forceinline__
#define QBLOCK_CONSTANT static __device__ constexpr
#define QBLOCK_CONSTEXPR QBLOCK_FUNCTION constexpr
#define QBLOCK_UNROLL _Pragma("unroll")
#else
#define QBLOCK_FUNCTION static inline __attribute__((always_inline))
#define QBLOCK_CONSTANT static const
#define QBLOCK_CONSTEXPR QBLOCK_FUNCTION
#define QBLOCK_UNROLL _Pragma("GCC unroll 16")
#endif

/* How a code becomes a level. A quantised weight is scale * level - offset. */
typedef enum { CODES_NONE, CODES_PACKED, CODES_AFFINE, CODES_FLOAT, CODES_TABLE } code_map;

/* The type of a scale or an offset, the widest first. */
typedef enum {
    SCALE_NONE,
    SCALE_F32,
    SCALE_F24, /* An f32 whose low byte holds the group's zero point. */
    SCALE_F16,
    SCALE_E8M0,
    /* The rest are multiples of a factor. This one's is an f32 that two neighbouring rows share: it
     * takes the last half word of each. */
    SCALE_E4M3,
    SCALE_I8, /* The factor of these two is an f16, which precedes the row's groups. */
    SCALE_U6,
} scale_type;

typedef struct {
    const char *name; /* As users give it. */
    int bits;         /* Of a code: at most 8, if it is quantised. */
    int groups;       /* Runs of a qblock's columns that have a scale each: 1, 2, 4 or 8. */
    scale_type scale, offset;
    code_map map;
    int zero;              /* CODES_AFFINE: the code of level 0, unless the scale holds it. */
    int exponent_bits;     /* CODES_FLOAT: a sign, these, and a mantissa. Every code is finite. */
    float largest;         /* CODES_FLOAT: the largest level that the encoder writes. */
    signed char table[16]; /* CODES_TABLE: 8 levels from -127 to 0, and then 8 from 0 on. */
} format_info;

// clang-format off
#define LOSSLESS(map) 0, SCALE_NONE, SCALE_NONE, map, 0, 0, 0, {0}
#define AFFINE_MAP(zero) CODES_AFFINE, zero, 0, 0, {0}
#define FLOAT_MAP(exponent_bits, largest) CODES_FLOAT, 0, exponent_bits, largest, {0}
#define TABLE_MAP(...) CODES_TABLE, 0, 0, 0, {__VA_ARGS__}
#define IQ4_MAP TABLE_MAP(-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

/* One row for each format. Sizes, the encoder and all decoders read only its fields.
 * The columns are those of format_info. */
#define FORMAT_LIST(X, a) OWN_FORMATS(X, a) FILE_FORMATS(X, a) TEST_FORMATS(X, a)
#define OWN_FORMATS(X, a)                                                    \
    X(a, PACKED, "packed", 12, LOSSLESS(CODES_PACKED))                       \
    X(a, FP8,    "fp8",     8, 1, SCALE_F32, SCALE_NONE, FLOAT_MAP(4, 448))  \
    X(a, INT8,   "int8",    8, 1, SCALE_F24, SCALE_NONE, AFFINE_MAP(0))      \
    X(a, INT4,   "int4",    4, 1, SCALE_F24, SCALE_NONE, AFFINE_MAP(0))
/* The types of GGUF and of FP4 checkpoints, which import.h reads. */
#define FILE_FORMATS(X, a)                                                   \
    X(a, Q8_0,   "q8_0",    8, 4, SCALE_F16,  SCALE_NONE, AFFINE_MAP(128))   \
    X(a, Q4_0,   "q4_0",    4, 4, SCALE_F16,  SCALE_NONE, AFFINE_MAP(8))     \
    X(a, Q5_0,   "q5_0",    5, 4, SCALE_F16,  SCALE_NONE, AFFINE_MAP(16))    \
    X(a, Q4_K,   "q4_k",    4, 4, SCALE_U6,   SCALE_U6,   AFFINE_MAP(0))     \
    X(a, Q5_K,   "q5_k",    5, 4, SCALE_U6,   SCALE_U6,   AFFINE_MAP(0))     \
    X(a, Q6_K,   "q6_k",    6, 8, SCALE_I8,   SCALE_NONE, AFFINE_MAP(32))    \
    X(a, IQ4_NL, "iq4_nl",  4, 4, SCALE_F16,  SCALE_NONE, IQ4_MAP)           \
    X(a, IQ4_XS, "iq4_xs",  4, 4, SCALE_I8,   SCALE_NONE, IQ4_MAP)           \
    X(a, MXFP4,  "mxfp4",   4, 4, SCALE_E8M0, SCALE_NONE, FLOAT_MAP(2, 6))   \
    X(a, NVFP4,  "nvfp4",   4, 8, SCALE_E4M3, SCALE_NONE, FLOAT_MAP(2, 6))
// clang-format on
#ifndef TEST_FORMATS /* A test may add rows. */
#define TEST_FORMATS(X, a)
#endif

#define FORMAT_ENUM(a, id, ...) FORMAT_##id,
typedef enum { FORMAT_PLAIN, FORMAT_LIST(FORMAT_ENUM, ) FORMAT_COUNT } format_kind;

#define FORMAT_ROW(a, id, ...) {__VA_ARGS__},
QBLOCK_CONSTANT format_info format_table[FORMAT_COUNT] = {{"stored", 16, LOSSLESS(CODES_NONE)},
                                                          FORMAT_LIST(FORMAT_ROW, )};

/* Runs a statement in which KIND is `kind` as a constant, so that it is compiled for each row. */
#define WITH_CONSTANT_KIND(kind, statement) WITH_KIND_AMONG(FORMAT_LIST, kind, statement)
#define WITH_KIND_AMONG(list, kind, statement) \
    switch ((int)(kind)) { list(FORMAT_CASE, statement) }
#define FORMAT_CASE(statement, id, ...)       \
    case FORMAT_##id: {                       \
        const format_kind KIND = FORMAT_##id; \
        statement;                            \
    } break;

typedef struct {
    format_kind kind;
    int groups; /* The row's, or from a checkpoint 2 or 4 if that is more. */
} weight_format;

enum {
    QBLOCK_ROWS = 8,
    QBLOCK_COLUMNS = 128,
    QBLOCK_PLANE_BYTES = 512,

    PACKED_BYTES = 3 * QBLOCK_PLANE_BYTES + 16,
    PACKED_WINDOW = 16,
    MOST_PATCHES = 3,
    PATCH_BITS = 18,
    SPILL_BYTES = QBLOCK_ROWS * QBLOCK_COLUMNS * 2, /* bf16, by spill_place. */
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

QBLOCK_CONSTEXPR int format_is_lossy(format_kind kind) {
    return format_table[kind].scale != SCALE_NONE;
}

QBLOCK_CONSTEXPR int format_is_own(format_kind kind) {
    return kind <= FORMAT_INT4;
}

/* Of a lossy format: the columns whose products the GPU adds before it applies a scale. It folds
 * offsets, and the scales of short groups, into the weights. */
QBLOCK_CONSTEXPR int format_chain(weight_format f) {
    const int folds = format_table[f.kind].offset || format_table[f.kind].groups >= 4;
    return QBLOCK_COLUMNS / (folds ? 1 : f.groups);
}

QBLOCK_CONSTEXPR int qblock_code_bytes(format_kind kind) {
    return format_table[kind].bits * QBLOCK_ROWS * QBLOCK_COLUMNS / 8;
}

QBLOCK_CONSTEXPR int scale_bits(scale_type type) {
    return !type ? 0 : type <= SCALE_F24 ? 32 : type == SCALE_F16 ? 16 : type == SCALE_U6 ? 6 : 8;
}

/* Of a row's first `groups` scales, with a factor that precedes them. */
QBLOCK_CONSTEXPR int scales_bits(scale_type type, int groups) {
    return (type >= SCALE_I8 ? 16 : 0) + groups * scale_bits(type);
}

QBLOCK_CONSTEXPR int trailer_row_bits(weight_format f) {
    return scales_bits(format_table[f.kind].scale, f.groups) +
           scales_bits(format_table[f.kind].offset, f.groups) +
           (format_table[f.kind].scale == SCALE_E4M3 ? 16 : 0);
}

QBLOCK_CONSTEXPR int qblock_bytes(weight_format f) {
    return format_table[f.kind].map == CODES_PACKED
               ? PACKED_BYTES
               : qblock_code_bytes(f.kind) + (trailer_row_bits(f) + 15) / 16 * 2 * QBLOCK_ROWS;
}

/* A weight's position among the codes of its qblock: 32 * lane + code. Four lanes share a row, and
 * each has one pair of neighbours in every eight columns. */
QBLOCK_FUNCTION int qblock_place(int row, int column) {
    const int lane = row * 4 + column / 2 % 4, code = column / 8 * 2 + column % 2;
    return 32 * lane + code;
}

/* The inverse of qblock_place. A row has QBLOCK_COLUMNS consecutive places. */
QBLOCK_FUNCTION int qblock_column(int place) {
    return place % 32 / 2 * 8 + place / 32 % 4 * 2 + place % 2;
}

/* The bits of a code below its part of this width. */
QBLOCK_CONSTEXPR int part_start(int bits, int width) {
    return bits & -2 * width;
}

/* The word of the qblock that has a part of a lane's code `at`. */
QBLOCK_FUNCTION int part_word(int bits, int width, int lane, int at) {
    const int word = at * width / 32;
    return (part_start(bits, width) + word / 4 * 4) * 32 + lane * (width < 4 ? width : 4) +
           word % 4;
}

/* Neighbouring columns lie 16 bits apart in a word, as in the pair of bf16 that they become, and
 * neighbouring pairs 8 bits apart. So one mask leaves four bytes from the same 16 columns. */
QBLOCK_CONSTEXPR int part_shift(int width, int at) {
    return at / 4 * width % 8 + at / 2 % 2 * 8 + at % 2 * 16;
}

QBLOCK_FUNCTION unsigned code_part(int bits, int width, const void *qblock, unsigned place) {
    if (!(bits & width)) {
        return 0;
    }
    const unsigned word =
        ((const unsigned *)qblock)[part_word(bits, width, (int)(place / 32), (int)(place % 32))];
    return (word >> part_shift(width, (int)(place % 32)) & ((1U << width) - 1))
           << part_start(bits, width);
}

QBLOCK_FUNCTION unsigned qblock_code(int bits, const void *qblock, int row, int column) {
    const unsigned place = (unsigned)qblock_place(row, column);
    return code_part(bits, 8, qblock, place) | code_part(bits, 4, qblock, place) |
           code_part(bits, 2, qblock, place) | code_part(bits, 1, qblock, place);
}

/* A float of a sign, an exponent and a mantissa. Its NaNs are read as numbers: whoever writes one
 * as a code makes the scale a NaN. */
QBLOCK_FUNCTION float small_float(int bits, int exponent_bits, unsigned code) {
    const int mantissa = bits - 1 - exponent_bits;
    const unsigned rest = code & ((1U << (bits - 1)) - 1),
                   rebias = 128 - (1U << (exponent_bits - 1));
    const float size = rest >> mantissa
                           ? qblock_real((rest << (23 - mantissa)) + (rebias << 23))
                           : (float)rest * qblock_real((rebias + 1 - (unsigned)mantissa) << 23);
    return code >> (bits - 1) ? -size : size;
}

QBLOCK_FUNCTION float half_value(unsigned half) {
#ifdef __CUDACC__
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)half));
    return value;
#else
    return (half & 0x7c00) == 0x7c00 ? qblock_real(half >> 15 << 31 | 0x7f800000 | half << 13)
                                     : small_float(16, 5, half);
#endif
}

/* Where a bit of a row's string lies: a word of the trailer, and a shift. */
typedef struct {
    int word, shift;
} trailer_place;

QBLOCK_FUNCTION trailer_place trailer_find(weight_format f, int row, int bit) {
    const int bits = trailer_row_bits(f), halved = bits % 32 && bits - bit / 32 * 32 <= 16;
    const trailer_place p = {bit / 32 * QBLOCK_ROWS + (row >> halved),
                             bit % 32 + (row & halved) * 16};
    return p;
}

QBLOCK_FUNCTION unsigned trailer_field(weight_format f, const void *qblock, int row, int bit,
                                       int bits) {
    const trailer_place p = trailer_find(f, row, bit),
                        rest = trailer_find(f, row, bit / 32 * 32 + 32);
    const unsigned *trailer = (const unsigned *)((const char *)qblock + qblock_code_bytes(f.kind));
    unsigned field = trailer[p.word] >> p.shift;
    if (bit % 32 + bits > 32) {
        field |= trailer[rest.word] >> rest.shift << (32 - bit % 32) % 32;
    }
    return field & (unsigned)((1ULL << bits) - 1);
}

/* A scale or an offset, as it is stored. */
typedef struct {
    unsigned bits, factor;
} stored_scale;

/* The word of the trailer that has the factor of SCALE_E4M3. */
QBLOCK_FUNCTION int shared_factor_word(weight_format f, int row) {
    return trailer_find(f, row, trailer_row_bits(f) - 16).word;
}

QBLOCK_FUNCTION stored_scale qblock_scale(weight_format f, int is_offset, const void *qblock,
                                          int row, int group) {
    const format_info *info = &format_table[f.kind];
    const scale_type type = is_offset ? info->offset : info->scale;
    const int first = is_offset ? scales_bits(info->scale, f.groups) : 0;
    const unsigned *trailer = (const unsigned *)((const char *)qblock + qblock_code_bytes(f.kind));
    const stored_scale s = {
        type ? trailer_field(f, qblock, row, first + scales_bits(type, group), scale_bits(type))
             : 0,
        type >= SCALE_I8     ? trailer_field(f, qblock, row, first, 16)
        : type == SCALE_E4M3 ? trailer[shared_factor_word(f, row)]
                             : 0};
    return s;
}

QBLOCK_FUNCTION float scale_value(scale_type type, stored_scale s) {
    const float nan = qblock_real(0x7fc00000);
    switch (type) {
    case SCALE_F16:
        return half_value(s.bits);
    case SCALE_E4M3:
        return (s.bits & 0x7f) == 0x7f ? nan : qblock_real(s.factor) * small_float(8, 4, s.bits);
    case SCALE_E8M0:
        return s.bits == 0xff ? nan : qblock_real(s.bits ? s.bits << 23 : 1U << 22);
    case SCALE_I8:
    case SCALE_U6:
        return half_value(s.factor) * (float)(signed char)s.bits;
    default:
        return qblock_real(type == SCALE_F24 ? s.bits & ~0xffU : s.bits);
    }
}

QBLOCK_FUNCTION int zero_point(const format_info *info, stored_scale s) {
    return info->scale == SCALE_F24 ? (int)(s.bits & 0xff) : info->zero;
}

QBLOCK_FUNCTION float code_level(const format_info *info, unsigned code, int zero) {
    return info->map == CODES_FLOAT
               ? small_float(info->bits, info->exponent_bits, code)
               : (float)(info->map == CODES_TABLE ? info->table[code] : (int)code - zero);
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

/* A lane's weights lie together in a spill, with the pairs of its two halves in turn. Each vector
 * is then one step of the GPU's contraction. */
QBLOCK_FUNCTION int spill_place(int place) {
    return place / 32 * 32 + place % 16 / 2 * 4 + place / 16 % 2 * 2 + place % 2;
}

/* The byte of a weight's mantissa: part_word and part_shift, for a part of 8 bits. */
QBLOCK_FUNCTION int packed_byte_at(int place) {
    return place / 16 % 2 * QBLOCK_PLANE_BYTES + place / 32 * 16 + place % 16 / 4 * 4 +
           place % 2 * 2 + place / 2 % 2;
}

QBLOCK_FUNCTION unsigned packed_bits(const void *qblock, int row, int column) {
    const char *planes = (const char *)qblock;
    const packed_trailer *trailer = (const packed_trailer *)(planes + 3 * QBLOCK_PLANE_BYTES);
    const int place = qblock_place(row, column);
    if (trailer->patches & 1) {
        return packed_spill(trailer->patches)[spill_place(place)];
    }
    const unsigned highs = packed_highs(
        ((const unsigned *)qblock)[2 * QBLOCK_PLANE_BYTES / 4 + place / 8], place / 4 % 2);
    unsigned bits = (highs >> packed_byte_at(place) % 4 * 8 & 0xff) << 8;
    bits += ((const unsigned char *)qblock)[packed_byte_at(place)] + trailer->offsets[row] * 0x80U;
    for (int i = 0; i < (int)(trailer->patches >> 1 & 3); i++) {
        const unsigned patch = packed_patch(trailer->patches, i);
        bits = (int)(patch >> 8) == place ? (bits & 0x807f) | (patch & 0xff) << 7 : bits;
    }
    return bits;
}

QBLOCK_FUNCTION float qblock_value(weight_format f, const void *qblock, int row, int column) {
    const format_info *info = &format_table[f.kind];
    if (info->map == CODES_PACKED) {
        return qblock_real(packed_bits(qblock, row, column) << 16);
    }
    const unsigned code = qblock_code(info->bits, qblock, row, column);
    const int group = column * f.groups / QBLOCK_COLUMNS;
    const stored_scale scale = qblock_scale(f, 0, qblock, row, group);
    const float value =
        scale_value(info->scale, scale) * code_level(info, code, zero_point(info, scale));
    return info->offset ? value - scale_value(info->offset, qblock_scale(f, 1, qblock, row, group))
                        : value;
}

/* The qblock of a row and a column, in a matrix whose rows are padded to `pitch` columns. */
QBLOCK_FUNCTION long long qblock_index(long long pitch, long long row, long long column) {
    return row / QBLOCK_ROWS * (pitch / QBLOCK_COLUMNS) + column / QBLOCK_COLUMNS;
}

QBLOCK_FUNCTION float qblocks_value_as(weight_format f, const void *qblocks, long long pitch,
                                       long long offset) {
    const long long row = offset / pitch, column = offset % pitch;
    return qblock_value(f,
                        (const char *)qblocks + qblock_index(pitch, row, column) * qblock_bytes(f),
                        (int)(row % QBLOCK_ROWS), (int)(column % QBLOCK_COLUMNS));
}

/* `offset` is row x pitch + column. */
QBLOCK_FUNCTION float qblocks_value(weight_format f, const void *qblocks, long long pitch,
                                    long long offset) {
    WITH_CONSTANT_KIND(f.kind, f.kind = KIND; return qblocks_value_as(f, qblocks, pitch, offset))
    return 0;
}

#endif
