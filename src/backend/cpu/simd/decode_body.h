/* Decodes qblocks, as a part of body.h. Each result has the bits of qblock_value's. Eight
 * neighbours take a pair from each of their row's four lanes, so a vector here is a run of 8 or 16
 * columns, whatever the CPU's width. */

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

#define LANE(e) (qblock_place(0, column + (e)) / 32)
#define CODE(e) (qblock_place(0, column + (e)) % 32)
#define PART_PLACE(e) ((uint32_t)(part_word(0, width, LANE(e), CODE(e)) - plane))
#define PART_WORD(e) words[PART_PLACE(e)]
#define PART_SHIFT(e) ((uint32_t)part_shift(width, CODE(e)))
#define HIGHS_PLACE(e) ((uint32_t)qblock_place(0, column + (e)) / 8)
#define HIGHS_WORD(e) words[HIGHS_PLACE(e)]
#define HIGHS_SHIFT(e) ((uint32_t)part_shift(8, CODE(e)))

/* The run of those of `count` words that a macro names. */
#ifdef HAS_PERMUTE
#define PICK(name, count) \
    ((code_run)permute(load_part(DTYPE_F32, words, count), (vector)RUN_OF(name##_PLACE)))
#elif defined(HAS_PICK_TWICE)
#define PICK(name, count) \
    ((count) == 16 ? (code_run)pick_twice(words, (int)name##_PLACE(0)) : RUN_OF(name##_WORD))
#else
#define PICK(name, count) RUN_OF(name##_WORD)
#endif

/* A row's four lanes of each plane. From a copy, which no store can change, the compiler picks once
 * the words that several runs share. */
typedef union {
    uint32_t words[4 * 12];
    vector vectors[4 * 12 / LANES];
} row_planes;

/* Here and below the format is a constant, and so is each column once the loop is unrolled. */
INLINE void copy_part(int bits, int width, const uint32_t *qblock, int row, row_planes *planes) {
#pragma GCC unroll 2
    for (int done = 0; done < (bits & width); done += 4) {
        const int first = 4 * (part_start(bits, width) + done);
        const uint32_t *from = qblock + part_word(bits, width, row * 4, done * 32 / width);
        if (width < 4) {
            memcpy(planes->words + first, from, 4 * sizeof *from * (size_t)width);
            continue;
        }
#pragma GCC unroll 4
        for (int at = 0; at < 16; at += LANES) {
            planes->vectors[(first + at) / LANES] = load_part(DTYPE_F32, from + at, LANES);
        }
    }
}

INLINE void copy_planes(int bits, const uint32_t *qblock, int row, row_planes *planes) {
    copy_part(bits, 8, qblock, row, planes);
    copy_part(bits, 4, qblock, row, planes);
    copy_part(bits, 2, qblock, row, planes);
    copy_part(bits, 1, qblock, row, planes);
}

INLINE void add_part(int bits, int width, const row_planes *planes, int column, code_run *codes) {
    if (bits & width) {
        const int plane = part_word(0, width, 0, CODE(0)) / 32 * 32;
        const uint32_t *words = planes->words + 4 * (part_start(bits, width) + plane / 32);
        code_run own = PICK(PART, 4 * (int64_t)MIN(width, 4));
        *codes |= (own >> RUN_OF(PART_SHIFT) & ((1U << width) - 1)) << part_start(bits, width);
    }
}

INLINE void decode_packed(const uint32_t *qblock, int row, float *to) {
    const packed_trailer *trailer = (const void *)(qblock + 3 * QBLOCK_PLANE_BYTES / 4);
    if (trailer->patches & 1) {
        const unsigned short *spill = packed_spill(trailer->patches) + qblock_place(row, 0);
        uint16_t plain[QBLOCK_COLUMNS];
#pragma GCC unroll 64
        for (int column = 0; column < QBLOCK_COLUMNS; column += 2) {
            memcpy(plain + column, spill + spill_place(qblock_place(0, column)), 2 * sizeof *plain);
        }
        widen_rows(&(matrix){DTYPE_BF16, (const char *)plain, .rows = 1, .columns = QBLOCK_COLUMNS},
                   (float_rows){to, 0});
        return;
    }
    row_planes planes;
    copy_planes(12, qblock, row, &planes);
    const uint32_t *words = planes.words + 4 * part_start(12, 4),
                   offset = trailer->offsets[row] * 0x80U;
#pragma GCC unroll 16
    for (int column = 0; column < QBLOCK_COLUMNS; column += RUN) {
        const code_run word = PICK(HIGHS, QBLOCK_COLUMNS / 8);
        const code_run highs = CODE(0) / 4 % 2 ? word << 4 | word >> 28 : word; /* packed_highs. */
        code_run bits = (highs >> RUN_OF(HIGHS_SHIFT) & packed_highs(0xff, 0)) << 8;
        add_part(8, 8, &planes, column, &bits);
        bits = (bits + offset) << 16;
        memcpy(to + column, &bits, sizeof bits);
    }
    for (int i = 0; i < (int)(trailer->patches >> 1 & 3); i++) {
        const int place = (int)(packed_patch(trailer->patches, i) >> 8) - qblock_place(row, 0);
        if (place >= 0 && place < QBLOCK_COLUMNS) {
            const int column = qblock_column(place);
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
    row_planes planes;
    copy_planes(info->bits, qblock, row, &planes);
    stored_scale scale = {0}, offset = {0};
#pragma GCC unroll 16
    for (int column = 0; column < QBLOCK_COLUMNS; column += RUN) {
        /* With narrow registers, a scale that runs share would be spread through memory. */
        if (LANES < 8 || column % (QBLOCK_COLUMNS / MAX(info->groups, 4)) == 0) {
            scale = qblock_scale(f, 0, qblock, row, column * f.groups / QBLOCK_COLUMNS);
            offset = qblock_scale(f, 1, qblock, row, column * f.groups / QBLOCK_COLUMNS);
        }
        code_run codes = {0};
        add_part(info->bits, 8, &planes, column, &codes);
        add_part(info->bits, 4, &planes, column, &codes);
        add_part(info->bits, 2, &planes, column, &codes);
        add_part(info->bits, 1, &planes, column, &codes);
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
    if (groups == format_table[kind].groups || format_table[kind].groups >= 4) {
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
