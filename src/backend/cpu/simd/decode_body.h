/* Decodes qblocks, as a part of body.h. Each result has the bits of qblock_value's. The eight
 * neighbours whose codes lie together are one vector, whatever the instruction set's width. */

typedef uint32_t octet __attribute__((vector_size(32)));
typedef int32_t signed_octet __attribute__((vector_size(32)));
typedef float real_octet __attribute__((vector_size(32)));

// NOLINTBEGIN(bugprone-macro-parentheses): `each` is a macro's name.
#define OCTET(each) \
    ((octet){each(0), each(1), each(2), each(3), each(4), each(5), each(6), each(7)})
// NOLINTEND(bugprone-macro-parentheses)
#define PART_WORD(e) words[(e)*width / 32]
#define PART_SHIFT(e) ((uint32_t)part_shift(width, at + (e)))
#define HIGHS_WORD(e) packed_highs(highs, (e) / 4)

/* Here and below the format is a constant, and so is each column once the loop is unrolled. */
INLINE void add_part(int bits, int width, const uint32_t *qblock, int row, int column,
                     octet *codes) {
    if (bits & width) {
        const int at = column / 32 * 8;
        const uint32_t *words =
            qblock + part_word(bits, width, row * 4, 0) + part_word(0, width, column / 8 % 4, at);
        *codes |= (OCTET(PART_WORD) >> OCTET(PART_SHIFT) & ((1U << width) - 1))
                  << part_start(bits, width);
    }
}

INLINE void decode_packed(const uint32_t *qblock, int row, float *to) {
    const packed_trailer *trailer = (const void *)(qblock + 3 * QBLOCK_PLANE_BYTES / 4);
    if (trailer->patches & 1) {
        const void *plain = packed_spill(trailer->patches) + (int64_t)row * QBLOCK_COLUMNS;
        widen_rows(&(matrix){DTYPE_BF16, plain, .rows = 1, .columns = QBLOCK_COLUMNS},
                   (float_rows){to, 0});
        return;
    }
    const uint32_t *third = qblock + part_word(12, 4, row * 4, 0),
                   offset = trailer->offsets[row] * 0x80U;
#pragma GCC unroll 16
    for (int column = 0; column < QBLOCK_COLUMNS; column += 8) {
        const int width = 8, at = 0;
        const uint32_t highs = third[qblock_place(0, column) / 8];
        octet bits = (OCTET(HIGHS_WORD) >> OCTET(PART_SHIFT) & 0xff) << 8;
        add_part(8, 8, qblock, row, column, &bits);
        bits = (bits + offset) << 16;
        memcpy(to + column, &bits, sizeof bits);
    }
    for (int i = 0; i < (int)(trailer->patches >> 1 & 3); i++) {
        const int place = (int)(packed_patch(trailer->patches, i) >> 8) - qblock_place(row, 0);
        if (place >= 0 && place < QBLOCK_COLUMNS) {
            /* Within a row, qblock_place is its own inverse. */
            const int column = qblock_place(0, place);
            to[column] = qblock_real(packed_bits(qblock, row, column) << 16);
        }
    }
}

INLINE void find_levels(const format_info *info, const octet *codes, int zero, real_octet *levels) {
    if (info->map == CODES_FLOAT) {
        const uint32_t sign = 1U << (info->bits - 1);
        *levels = (real_octet)((*codes & sign) << (32 - info->bits) |
                               (*codes & (sign - 1)) << (24 - info->bits + info->exponent_bits)) *
                  qblock_real((255 - (1U << (info->exponent_bits - 1))) << 23);
    } else if (info->map == CODES_AFFINE) {
        *levels = __builtin_convertvector((signed_octet)*codes - zero, real_octet);
    } else {
        for (int e = 0; e < 8; e++) {
            (*levels)[e] = info->table[(*codes)[e]];
        }
    }
}

INLINE void decode_row_as(weight_format f, const uint32_t *qblock, int row, float *to) {
    const format_info *info = &format_table[f.kind];
    if (info->map == CODES_PACKED) {
        decode_packed(qblock, row, to);
        return;
    }
    stored_scale scale = {0}, offset = {0};
#pragma GCC unroll 16
    for (int column = 0; column < QBLOCK_COLUMNS; column += 8) {
        /* With narrow registers, a scale that octets share would be spread through memory. */
        if (LANES < 8 || column % (QBLOCK_COLUMNS / MAX(info->groups, 4)) == 0) {
            scale = qblock_scale(f, 0, qblock, row, column * f.groups / QBLOCK_COLUMNS);
            offset = qblock_scale(f, 1, qblock, row, column * f.groups / QBLOCK_COLUMNS);
        }
        octet codes = {0};
        add_part(info->bits, 8, qblock, row, column, &codes);
        add_part(info->bits, 4, qblock, row, column, &codes);
        add_part(info->bits, 2, qblock, row, column, &codes);
        add_part(info->bits, 1, qblock, row, column, &codes);
        real_octet values = {0};
        find_levels(info, &codes, zero_point(info, scale), &values);
        values *= scale_value(info->scale, scale);
        values = info->offset ? values - scale_value(info->offset, offset) : values;
        memcpy(to + column, &values, sizeof values);
    }
}

static void decode_row(weight_format f, const void *qblock, int row, float *to) {
    WITH_CONSTANT_KIND(f.kind, decode_row_as((weight_format){KIND, f.groups}, qblock, row, to))
}

static void decode(const coded_matrix *w, int64_t offset, int64_t count, float *to) {
    const int64_t bytes = qblock_bytes(w->format);
    const int64_t tile_bytes = w->pitch / QBLOCK_COLUMNS * bytes;
    int64_t line = offset / w->pitch;
    int64_t column = offset % w->pitch;
    while (count > 0) {
        const char *qblock = w->qblocks + qblock_index(w->pitch, line, column) * bytes;
        const int row = (int)(line % QBLOCK_ROWS);
        const int64_t part = MIN(count, QBLOCK_COLUMNS - column % QBLOCK_COLUMNS);
        /* Each row asks for its share of the qblock below. */
        for (int64_t at = 0; at < bytes / QBLOCK_ROWS; at += CACHE_LINE_BYTES) {
            prefetch(qblock + row * bytes / QBLOCK_ROWS + at, tile_bytes);
        }
        float whole[QBLOCK_COLUMNS];
        decode_row(w->format, qblock, row, part == QBLOCK_COLUMNS ? to : whole);
        if (part < QBLOCK_COLUMNS) {
            memcpy(to, whole + column % QBLOCK_COLUMNS, sizeof(float) * (size_t)part);
        }
        to += part;
        count -= part;
        column += part;
        if (column == w->pitch) {
            column = 0;
            line++;
        }
    }
}
