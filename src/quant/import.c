#include "quant/import.h"

#include <assert.h>
#include <string.h>

#include "base/util.h"
#include "quant/encode.h"

#define INLINE static inline __attribute__((always_inline))

enum { MOST_GROUPS = 8, SMALL_BLOCK = 32, SUPER_BLOCK = 256 };

static const file_block file_blocks[FORMAT_COUNT] = {
    [FORMAT_Q8_0] = {SMALL_BLOCK, 34},   [FORMAT_Q4_0] = {SMALL_BLOCK, 18},
    [FORMAT_Q5_0] = {SMALL_BLOCK, 22},   [FORMAT_Q4_K] = {SUPER_BLOCK, 144},
    [FORMAT_Q5_K] = {SUPER_BLOCK, 176},  [FORMAT_Q6_K] = {SUPER_BLOCK, 210},
    [FORMAT_IQ4_NL] = {SMALL_BLOCK, 18}, [FORMAT_IQ4_XS] = {SUPER_BLOCK, 136},
    [FORMAT_MXFP4] = {SMALL_BLOCK, 17},  [FORMAT_NVFP4] = {64, 36},
};

file_block import_block(format_kind kind) {
    assert(file_blocks[kind].columns);
    return file_blocks[kind];
}

/* A group's weights, and where their codes go. */
typedef struct {
    stored_scale scale, offset;
    unsigned char *restrict codes;
} weight_group;

INLINE unsigned half_at(const unsigned char *bytes) {
    return bytes[0] | (unsigned)bytes[1] << 8;
}

/* The low nibbles are the first half of `count` codes, and the high ones the second. */
INLINE void split_nibbles(const unsigned char *restrict bytes, int count,
                          unsigned char *restrict codes) {
    for (int i = 0; i < count / 2; i++) {
        codes[i] = bytes[i] & 15;
        codes[i + count / 2] = bytes[i] >> 4;
    }
}

/* Q4_K and Q5_K: | factor | offsets' factor | 12 bytes of 6-bit fields | fifth bits | nibbles | */
INLINE void read_k_group(format_kind kind, const unsigned char *restrict block, int g,
                         weight_group *out) {
    const unsigned char *fields = block + 4 + g % 4, *fifths = block + 16;
    const unsigned char *nibbles = fifths + (kind == FORMAT_Q5_K ? 32 : 0) + g / 2 * 32;
    out->scale.factor = half_at(block);
    out->offset.factor = half_at(block + 2);
    out->scale.bits = g < 4 ? fields[0] & 63U : (fields[8] & 15U) | (fields[0] >> 2 & 48U);
    out->offset.bits = g < 4 ? fields[4] & 63U : (fields[8] >> 4 & 15U) | (fields[4] >> 2 & 48U);
    for (int i = 0; i < 32; i++) {
        const int fifth = kind == FORMAT_Q5_K ? fifths[i] >> g & 1 : 0;
        out->codes[i] = (unsigned char)((nibbles[i] >> g % 2 * 4 & 15) | fifth << 4);
    }
}

/* | 128 bytes of nibbles | 64 of the upper two bits | 16 scales | factor |. A half of the block has
 * a half of each. */
INLINE void read_q6_k_group(const unsigned char *restrict block, int g, weight_group *out) {
    const unsigned char *nibbles = block + g / 8 * 64 + g % 4 * 16;
    const unsigned char *uppers = block + 128 + g / 8 * 32 + g % 2 * 16;
    out->scale = (stored_scale){block[192 + g], half_at(block + 208)};
    for (int i = 0; i < 16; i++) {
        out->codes[i] = (unsigned char)((nibbles[i] >> g / 4 % 2 * 4 & 15) |
                                        (uppers[i] >> g / 2 % 4 * 2 & 3) << 4);
    }
}

/* Group `g` of a GGUF block. `kind` is a constant here and below. */
INLINE void read_group(format_kind kind, const unsigned char *restrict block, int g,
                       weight_group *out) {
    switch (kind) {
    case FORMAT_Q8_0:
        out->scale.bits = half_at(block);
        for (int i = 0; i < 32; i++) {
            out->codes[i] = block[2 + i] ^ 0x80;
        }
        break;
    case FORMAT_Q5_0:
        out->scale.bits = half_at(block);
        split_nibbles(block + 6, 32, out->codes);
        for (int i = 0; i < 32; i++) {
            out->codes[i] |= (unsigned char)((block[2 + i / 8] >> i % 8 & 1) << 4);
        }
        break;
    case FORMAT_Q4_K:
    case FORMAT_Q5_K:
        read_k_group(kind, block, g, out);
        break;
    case FORMAT_Q6_K:
        read_q6_k_group(block, g, out);
        break;
    case FORMAT_IQ4_XS: /* | factor | scales' upper two bits | their nibbles | codes | */
        out->scale.factor = half_at(block);
        out->scale.bits =
            ((block[4 + g / 2] >> g % 2 * 4 & 15) | (half_at(block + 2) >> 2 * g & 3) << 4) - 32;
        split_nibbles(block + 8 + 16 * g, 32, out->codes);
        break;
    case FORMAT_MXFP4:
        out->scale.bits = block[0];
        split_nibbles(block + 1, 32, out->codes);
        break;
    case FORMAT_NVFP4: /* In GGUF its scales have no sign, and the NaN means 0. */
        out->scale.bits = block[g] == 0x7f ? 0 : block[g] & 0x7fU;
        split_nibbles(block + 4 + 8 * g, 16, out->codes);
        break;
    default: /* Q4_0 and IQ4_NL. */
        out->scale.bits = half_at(block);
        split_nibbles(block + 2, 32, out->codes);
    }
}

INLINE void import_row(format_kind kind, const file_matrix *m, int64_t line, int64_t first,
                       void *qblock, int row) {
    const weight_format f = {kind, format_table[kind].groups};
    const file_block block = file_blocks[kind];
    const int width = QBLOCK_COLUMNS / f.groups;
    const unsigned char *blocks = m->blocks + line * m->pitch_bytes;
    unsigned char codes[QBLOCK_COLUMNS] = {0};
#pragma GCC unroll MOST_GROUPS
    for (int g = 0; g < f.groups; g++) {
        const int64_t column = first + g * width;
        if (column >= m->columns) {
            break;
        }
        weight_group group = {{0, qblock_bits(m->factor)}, .codes = codes + g * width};
        if (format_table[kind].map == CODES_FLOAT && m->scales) {
            group.scale.bits = m->scales[line * m->scales_pitch_bytes + column / width];
            for (int i = 0; i < width / 2; i++) {
                group.codes[2 * i] = blocks[column / 2 + i] & 15;
                group.codes[2 * i + 1] = blocks[column / 2 + i] >> 4;
            }
        } else {
            read_group(kind, blocks + column / block.columns * block.bytes,
                       (int)(column % block.columns) / width, &group);
        }
        qblock_put_scale(f, 0, qblock, row, g, group.scale);
        qblock_put_scale(f, 1, qblock, row, g, group.offset);
    }
    qblock_put_row(format_table[kind].bits, qblock, row, codes);
}

INLINE void import_tile(format_kind kind, const file_matrix *m, int64_t first_row, char *qblock) {
    const int bytes = qblock_bytes((weight_format){kind, format_table[kind].groups});
    for (int64_t column = 0; column < m->columns; column += QBLOCK_COLUMNS, qblock += bytes) {
        /* With bits of 0, the rows and groups past the matrix's edge have weights of 0. */
        memset(qblock, 0, (size_t)bytes);
        for (int row = 0; row < MIN(QBLOCK_ROWS, m->rows - first_row); row++) {
            const int64_t line = first_row + row;
            import_row(kind, m, m->row_order ? m->row_order[line] : line, column, qblock, row);
        }
    }
}

void import_tiles(const void *matrix, int64_t first, int64_t count, void *qblocks) {
    const file_matrix *m = matrix;
    const int64_t tile_bytes = ceil_div(m->columns, QBLOCK_COLUMNS) *
                               qblock_bytes((weight_format){m->kind, format_table[m->kind].groups});
    for (int64_t tile = 0; tile < count; tile++) {
        char *to = (char *)qblocks + tile * tile_bytes;
        WITH_KIND_AMONG(FILE_FORMATS, m->kind,
                        import_tile(KIND, m, (first + tile) * QBLOCK_ROWS, to))
    }
}
