/* Decodes qblocks, as a part of body.h. Each result has the bits of qblock_value's. The codes of
 * eight neighbours lie together, so a vector here is a run of 8 or 16, whatever the lanes. */

// NOLINTBEGIN(bugprone-macro-parentheses): `each` is a macro's name.
#define EIGHT(each, e)                                                                     \
    each(e), each(e + 1), each(e + 2), each(e + 3), each(e + 4), each(e + 5), each(e + 6), \
        each(e + 7)
#ifdef HAS_PERMUTE
enum { RUN = 16 };
#define RUN_OF(each) ((code_run){EIGHT(each, 0), EIGHT(each, 8)})
#else
enum { RUN = 8 };
#define RUN_OF(each) ((code_run){EIGHT(each, 0)})
#endif
// NOLINTEND(bugprone-macro-parentheses)

typedef uint32_t code_run __attribute__((vector_size(4 * RUN)));
typedef int32_t signed_run __attribute__((vector_size(4 * RUN)));
typedef float real_run __attribute__((vector_size(4 * RUN)));

#define PART_PLACE(e) \
    ((uint32_t)(part_word(0, width, (column + (e)) / 8 % 4, at + (e) % 8) - plane))
#define PART_WORD(e) words[PART_PLACE(e)]
#define PART_SHIFT(e) ((uint32_t)part_shift(width, at + (e) % 8))
#define HIGHS_PLACE(e) ((uint32_t)qblock_place(0, column + (e)) / 8)
#define HIGHS_WORD(e) words[HIGHS_PLACE(e)]
/* To the right. It undoes the rotation that packed_highs describes. */
#define HIGHS_TURN(e) ((uint32_t)(part_shift(8, (e) % 8) - (e) % 8 / 4 * 4) % 32)

/* The run of those of `count` words that a macro names. */
#ifdef HAS_PERMUTE
#define PICK(name, count) \
    ((code_run)permute(load_part(DTYPE_F32, words, count), (vector)RUN_OF(name##_PLACE)))
#else
#define PICK(name, count) RUN_OF(name##_WORD)
#endif

/* Here and below the format is a constant, and so is each column once the loop is unrolled. */
INLINE void add_part(int bits, int width, const uint32_t *qblock, int row, int column,
                     code_run *codes) {
    if (bits & width) {
        const int at = column / 32 * 8;
        const int plane = part_word(0, width, 0, at) / 32 * 32;
        const uint32_t *words = qblock + part_word(bits, width, row * 4, 0) + plane;
        code_run own = PICK(PART, 4 * (int64_t)MIN(width, 4));
        *codes |= (own >> RUN_OF(PART_SHIFT) & ((1U << width) - 1)) << part_start(bits, width);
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
    const uint32_t *words = qblock + part_word(12, 4, row * 4, 0),
                   offset = trailer->offsets[row] * 0x80U;
#pragma GCC unroll 16
    for (int column = 0; column < QBLOCK_COLUMNS; column += RUN) {
        const code_run highs = PICK(HIGHS, QBLOCK_COLUMNS / 8);
        const code_run turn = RUN_OF(HIGHS_TURN);
        code_run bits = ((highs >> turn | highs << (-turn & 31)) & packed_highs(0xff, 0)) << 8;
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

INLINE void find_levels(const format_info *info, const code_run *codes, int zero,
                        real_run *levels) {
    if (info->map == CODES_FLOAT) {
        const uint32_t sign = 1U << (info->bits - 1);
        *levels = (real_run)((*codes & sign) << (32 - info->bits) |
                             (*codes & (sign - 1)) << (24 - info->bits + info->exponent_bits)) *
                  qblock_real((255 - (1U << (info->exponent_bits - 1))) << 23);
    } else if (info->map == CODES_AFFINE) {
        *levels = __builtin_convertvector((signed_run)*codes - zero, real_run);
    } else {
        for (int e = 0; e < RUN; e++) {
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
    for (int column = 0; column < QBLOCK_COLUMNS; column += RUN) {
        /* With narrow registers, a scale that runs share would be spread through memory. */
        if (LANES < 8 || column % (QBLOCK_COLUMNS / MAX(info->groups, 4)) == 0) {
            scale = qblock_scale(f, 0, qblock, row, column * f.groups / QBLOCK_COLUMNS);
            offset = qblock_scale(f, 1, qblock, row, column * f.groups / QBLOCK_COLUMNS);
        }
        code_run codes = {0};
        add_part(info->bits, 8, qblock, row, column, &codes);
        add_part(info->bits, 4, qblock, row, column, &codes);
        add_part(info->bits, 2, qblock, row, column, &codes);
        add_part(info->bits, 1, qblock, row, column, &codes);
        real_run values = {0};
        find_levels(info, &codes, zero_point(info, scale), &values);
        values *= scale_value(info->scale, scale);
        values = info->offset ? values - scale_value(info->offset, offset) : values;
        memcpy(to + column, &values, sizeof values);
    }
}

/* One row of neighbouring qblocks. It asks for its share of those that lie `below` further on. */
INLINE void decode_along(weight_format f, const char *qblock, int row, int64_t count, int64_t below,
                         float *to) {
    const int64_t bytes = qblock_bytes(f);
    for (; count > 0; count--, qblock += bytes, to += QBLOCK_COLUMNS) {
        for (int64_t at = 0; at < bytes / QBLOCK_ROWS; at += CACHE_LINE_BYTES) {
            prefetch(qblock + row * (bytes / QBLOCK_ROWS) + at, below);
        }
        decode_row_as(f, (const uint32_t *)qblock, row, to);
    }
}

/* With the table's own groups, each scale's place is a constant too. */
INLINE void decode_kind(format_kind kind, int groups, const char *qblock, int row, int64_t count,
                        int64_t below, float *to) {
    if (groups == format_table[kind].groups) {
        decode_along((weight_format){kind, format_table[kind].groups}, qblock, row, count, below,
                     to);
    } else {
        decode_along((weight_format){kind, groups}, qblock, row, count, below, to);
    }
}

static void decode(const coded_matrix *w, int64_t offset, int64_t count, float *to) {
    const int64_t bytes = qblock_bytes(w->format);
    const int64_t tile_bytes = w->pitch / QBLOCK_COLUMNS * bytes;
    int64_t line = offset / w->pitch;
    int64_t column = offset % w->pitch;
    while (count > 0) {
        const char *qblock = w->qblocks + qblock_index(w->pitch, line, column) * bytes;
        const int64_t skipped = column % QBLOCK_COLUMNS;
        const int64_t wholes = skipped ? 0 : MIN(count, w->pitch - column) / QBLOCK_COLUMNS;
        const int64_t part =
            wholes ? wholes * QBLOCK_COLUMNS : MIN(count, QBLOCK_COLUMNS - skipped);
        float spare[QBLOCK_COLUMNS];
        WITH_CONSTANT_KIND(w->format.kind,
                           decode_kind(KIND, w->format.groups, qblock, (int)(line % QBLOCK_ROWS),
                                       MAX(wholes, 1), tile_bytes, wholes ? to : spare))
        if (!wholes) {
            memcpy(to, spare + skipped, sizeof(float) * (size_t)part);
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
