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

/* A row's four lanes of each plane of 4 bits. From a copy, which no store can change, the compiler
 * picks once the words that several runs share. Narrower parts stay in the qblock. */
typedef struct {
    union {
        uint32_t words[4 * 12];
        vector vectors[4 * 12 / LANES];
    };
    const uint32_t *qblock;
    int row;
} row_planes;

/* Here and below the format is a constant, and so is each column once the loop is unrolled. */
INLINE void copy_planes(int bits, const uint32_t *qblock, int row, row_planes *planes) {
    planes->qblock = qblock;
    planes->row = row;
#pragma GCC unroll 12
    for (int at = 0; at < bits / 4 * 16; at += LANES) {
        const uint32_t *plane = qblock + at / 16 * QBLOCK_PLANE_BYTES / 4;
        planes->vectors[at / LANES] = load_part(DTYPE_F32, plane + 16 * row + at % 16, LANES);
    }
}

/* A code of 4 bits is left with its neighbours above it. */
INLINE void add_part(int bits, int width, const row_planes *planes, int column, code_run *codes) {
    if (bits & width) {
        const int plane = part_word(0, width, 0, CODE(0)) / 32 * 32;
        const uint32_t *words = width < 4
                                    ? planes->qblock + part_word(bits, width, 4 * planes->row, 0)
                                    : planes->words + 4 * (part_start(bits, width) + plane / 32);
        code_run own = PICK(PART, 4 * (int64_t)MIN(width, 4));
        own >>= RUN_OF(PART_SHIFT);
        *codes |= bits == 4 ? own : (own & ((1U << width) - 1)) << part_start(bits, width);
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

/* A scale or an offset. The processor converts an f16 faster than scale_value does. */
INLINE float read_scale(weight_format f, int is_offset, const uint32_t *qblock, int row,
                        int group) {
    const scale_type type = is_offset ? format_table[f.kind].offset : format_table[f.kind].scale;
    const stored_scale s = qblock_scale(f, is_offset, qblock, row, group);
    return type == SCALE_F16  ? widen_half(s.bits)
           : type >= SCALE_I8 ? widen_half(s.factor) * (float)(signed char)s.bits
           : type == SCALE_E4M3
               ? qblock_real(s.factor) *
                     (256 * widen_half((s.bits & 0x7f) == 0x7f ? 0x7e00
                                                               : (s.bits + (s.bits & 0x80)) << 7))
               : scale_value(type, s);
}

/* Of codes of 4 bits, RUN at a time. */
INLINE void list_levels(const format_info *info, int zero, real_run *levels) {
#pragma GCC unroll 16
    for (unsigned code = 0; code < 16; code++) {
        levels[code / RUN][code % RUN] = code_level(info, code, 0);
    }
    for (int i = 0; i < 16 / RUN && info->map == CODES_AFFINE; i++) {
        levels[i] -= (float)zero;
    }
}

INLINE void find_weights(const format_info *info, const code_run *codes, int zero, float scale,
                         float offset, real_run *weights) {
#ifdef HAS_LOOK_UP
    if (info->bits == 4 && (RUN == 16 || info->map != CODES_AFFINE)) {
        /* The compiler works out a group's weights once. */
        real_run table[16 / RUN];
        list_levels(info, zero, table);
        for (int i = 0; i < 16 / RUN; i++) {
            table[i] = info->offset ? table[i] * scale - offset : table[i] * scale;
        }
        *weights = look_up(table, (vector)*codes);
        return;
    }
#endif
    const code_run own = info->bits == 4 ? *codes & 15 : *codes;
    if (info->map == CODES_FLOAT) {
        const uint32_t sign = 1U << (info->bits - 1);
        *weights = (real_run)((own & sign) << (32 - info->bits) |
                              (own & (sign - 1)) << (24 - info->bits + info->exponent_bits)) *
                   qblock_real((255 - (1U << (info->exponent_bits - 1))) << 23);
    } else if (info->map == CODES_AFFINE) {
        *weights = __builtin_convertvector((signed_run)own - zero, real_run);
    } else {
        for (int e = 0; e < RUN; e++) {
            (*weights)[e] = info->table[own[e]];
        }
    }
    *weights = info->offset ? *weights * scale - offset : *weights * scale;
}

INLINE void decode_row_as(weight_format f, const uint32_t *qblock, int row, float *restrict to) {
    const format_info *info = &format_table[f.kind];
    if (info->map == CODES_PACKED) {
        decode_packed(qblock, row, to);
        return;
    }
    row_planes planes;
    copy_planes(info->bits, qblock, row, &planes);
    float scale = 0, offset = 0;
    int zero = 0;
#pragma GCC unroll 16
    for (int column = 0; column < QBLOCK_COLUMNS; column += RUN) {
        /* With narrow registers, a scale that runs share would be spread through memory. */
        if (LANES < 8 || column % (QBLOCK_COLUMNS / MAX(info->groups, 4)) == 0) {
            const int group = column * f.groups / QBLOCK_COLUMNS;
            scale = read_scale(f, 0, qblock, row, group);
            offset = read_scale(f, 1, qblock, row, group);
            zero = zero_point(info, qblock_scale(f, 0, qblock, row, group));
        }
        code_run codes = {0};
        add_part(info->bits, 8, &planes, column, &codes);
        add_part(info->bits, 4, &planes, column, &codes);
        add_part(info->bits, 2, &planes, column, &codes);
        add_part(info->bits, 1, &planes, column, &codes);
        real_run weights = {0};
        find_weights(info, &codes, zero, scale, offset, &weights);
        memcpy(to + column, &weights, sizeof weights);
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

/* Runs the statement with FORMAT as constant as it can be. With the table's own groups, each
 * scale's place is a constant too. */
#define WITH_CONSTANT_FORMAT(f, statement)                                                   \
    WITH_CONSTANT_KIND(                                                                      \
        (f).kind,                                                                            \
        if ((f).groups == format_table[KIND].groups || !format_takes_groups(KIND)) {         \
            const weight_format FORMAT = ((weight_format){KIND, format_table[KIND].groups}); \
            statement;                                                                       \
        } else {                                                                             \
            const weight_format FORMAT = ((weight_format){KIND, (f).groups});                \
            statement;                                                                       \
        })

INLINE bool format_takes_groups(format_kind kind) {
    return format_table[kind].groups == 1 || format_table[kind].groups == 2;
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
        WITH_CONSTANT_FORMAT(w->format,
                             decode_along(FORMAT, qblock, (int)(line % QBLOCK_ROWS), MAX(wholes, 1),
                                          tile_bytes, wholes ? to : spare))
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

#ifdef HAS_LOOK_UP
/* Each output has one vector of sums, as in dot_rows. */
INLINE void dot_qblock(weight_format f, const char *qblock, const float *x, vector *restrict sums) {
    const int64_t share = qblock_bytes(f) / QBLOCK_ROWS;
#pragma GCC unroll 1
    for (int row = 0; row < QBLOCK_ROWS; row++) {
        for (int64_t at = 0; at < share; at += CACHE_LINE_BYTES) {
            prefetch(qblock + row * share + at, 2 * (int64_t)STREAM_AHEAD_BYTES);
        }
        float weights[QBLOCK_COLUMNS];
        decode_row_as(f, (const uint32_t *)qblock, row, weights);
        vector sum = sums[row];
#pragma GCC unroll 32
        for (int k = 0; k < QBLOCK_COLUMNS; k += LANES) {
            sum = multiply_add(load_floats(weights + k), load_floats(x + k), sum);
        }
        sums[row] = sum;
    }
}

static void dot_coded(const coded_job *job) {
    const int64_t bytes = qblock_bytes(job->w.format), pitch = job->w.pitch;
    const int64_t line = job->offset / pitch, whole = job->depth / QBLOCK_COLUMNS * QBLOCK_COLUMNS;
    const char *tile = job->w.qblocks + qblock_index(pitch, line, job->offset % pitch) * bytes;
    const float *x = job->rows->x;
    float last[QBLOCK_COLUMNS] = {0};
    memcpy(last, x + whole, (size_t)(job->depth - whole) * sizeof *last);
    for (int64_t first = -(line % QBLOCK_ROWS); first < job->outputs; first += QBLOCK_ROWS) {
        vector sums[QBLOCK_ROWS] = {0};
        for (int64_t k = 0; k < job->depth; k += QBLOCK_COLUMNS) {
            const char *qblock = tile + k / QBLOCK_COLUMNS * bytes;
            WITH_CONSTANT_FORMAT(job->w.format,
                                 dot_qblock(FORMAT, qblock, k < whole ? x + k : last, sums))
        }
        for (int64_t j = MAX(first, 0); j < MIN(first + QBLOCK_ROWS, job->outputs); j++) {
            const float sum = add_lanes(sums[j - first]);
            job->rows->out[j] = job->adds ? job->rows->out[j] + sum : sum;
        }
        tile += pitch / QBLOCK_COLUMNS * bytes;
    }
}
#else
/* Narrow vectors would not hold a row's weights, so nothing is gained over `decode`. */
#define dot_coded NULL
#endif
