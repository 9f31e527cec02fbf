/* The products of rounded.h, written once. Each instruction set's file defines the vectors `words`
 * and `reals` and a few operations on them, and then includes this one.
 *
 * A vector has four words for each of a few matrix rows, one for each group:
 *
 *     | row 0: group 0, 1, 2, 3 | row 1: group 0, 1, 2, 3 | ...
 *
 * Eight such vectors of bytes hold those rows of a qblock. They stay in registers while all rows of
 * the operand pass by, so the matrix is never packed, and one scaling serves eight products. */
#include "base/util.h"

enum {
    VECTOR_ROWS = LANES / ROUNDED_GROUPS,
    TILE_VECTORS = QBLOCK_ROWS / VECTOR_ROWS,
    GROUP_COLUMNS = QBLOCK_COLUMNS / ROUNDED_GROUPS,
    LINE_BYTES = 64,
    AHEAD_BYTES = 4096,
};

typedef int32_t integers __attribute__((vector_size(sizeof(words))));

/* Each word's row and group. */
INLINE words word_rows(void) {
    return WORD_NUMBERS / ROUNDED_GROUPS;
}

INLINE words word_groups(void) {
    return WORD_NUMBERS % ROUNDED_GROUPS;
}

/* ---- Formats. Here and below, the kind is a constant. */

INLINE weight_format own_format(format_kind kind) {
    return (weight_format){kind, format_table[kind].groups};
}

INLINE int halves_of(format_kind kind) {
    return format_table[kind].groups / ROUNDED_GROUPS;
}

/* The levels of a table, or twice those of FP4, are integers. */
INLINE int table_level(format_kind kind, unsigned code) {
    const format_info *info = &format_table[kind];
    return (int)(code_level(info, code, 0) * (info->map == CODES_FLOAT ? 2.0F : 1.0F));
}

/* A byte is its level plus this. */
INLINE int byte_zero(format_kind kind) {
    const format_info *info = &format_table[kind];
    return info->map == CODES_AFFINE ? info->zero
                                     : -table_level(kind, info->map == CODES_FLOAT ? 15 : 0);
}

/* Without VNNI, products are first added in 16 bits: those of this many vectors. If none fit, bytes
 * are signed levels, and the operand takes their signs. */
INLINE int narrow_run(format_kind kind) {
    const format_info *info = &format_table[kind];
    const int top = info->map == CODES_AFFINE ? (1 << info->bits) - 1 : 2 * byte_zero(kind);
    return top <= 16 ? 8 : top <= 32 ? 4 : top <= 64 ? 2 : 0;
}

INLINE bool has_signs(format_kind kind) {
    return !HAS_VNNI && !narrow_run(kind);
}

/* ---- The operand */

/* Returns the group's codes as words of quads: those of lanes 0 and 1, then of lanes 2 and 3. A
 * term that is not finite makes the scale so. */
INLINE __m256i round_group(const float *x, float *scale) {
    __m256 terms[4];
    __m256i top = _mm256_castps_si256(_mm256_set1_ps(0x1p-100F));
    for (int i = 0; i < 4; i++) {
        terms[i] = _mm256_loadu_ps(x + 8 * i);
        top = _mm256_max_epi32(top, (__m256i)terms[i] & _mm256_set1_epi32(INT32_MAX));
    }
    top = _mm256_max_epi32(top, _mm256_permute2x128_si256(top, top, 1));
    top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0x4e));
    top = _mm256_max_epi32(top, _mm256_shuffle_epi32(top, 0xb1));
    *scale = ((__m256)top)[0] * (1.0F / 127);
    const __m256 inverse = 127 / (__m256)top;
    __m256i codes[4];
    for (int i = 0; i < 4; i++) {
        codes[i] = _mm256_cvtps_epi32(terms[i] * inverse);
    }
    return (_mm256_packs_epi32(codes[0], codes[2]) & _mm256_set1_epi16(0xff)) |
           _mm256_slli_epi16(_mm256_packs_epi32(codes[1], codes[3]), 8);
}

INLINE __m128i add_bytes(__m256i a, __m256i b) {
    const __m256i ones = _mm256_set1_epi8(1);
    const __m256i sums = _mm256_madd_epi16(
        _mm256_add_epi16(_mm256_maddubs_epi16(ones, a), _mm256_maddubs_epi16(ones, b)),
        _mm256_set1_epi16(1));
    return _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
}

static void round_block(const float *x, int zero, int halves, rounded_block *to) {
    __m256i groups[ROUNDED_GROUPS];
    for (int j = 0; j < ROUNDED_GROUPS; j++) {
        groups[j] = round_group(x + j * GROUP_COLUMNS, &to->scales[j]);
    }
    __m128i sums[2];
    for (int h = 0; h < 2; h++) {
        const __m256i a = h ? _mm256_unpackhi_epi32(groups[0], groups[1])
                            : _mm256_unpacklo_epi32(groups[0], groups[1]);
        const __m256i b = h ? _mm256_unpackhi_epi32(groups[2], groups[3])
                            : _mm256_unpacklo_epi32(groups[2], groups[3]);
        const __m256i quads[] = {_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b)};
        memcpy(to->quads[4 * h], quads, sizeof quads);
        sums[h] = add_bytes(quads[0], quads[1]);
    }
    const __m128i both = _mm_add_epi32(sums[0], sums[1]);
    for (int h = 0; h < halves; h++) {
        const __m128i start = _mm_mullo_epi32(halves > 1 ? sums[h] : both, _mm_set1_epi32(-zero));
        memcpy(to->starts[h], &start, sizeof start);
    }
    _mm_storeu_ps(to->totals, _mm_cvtepi32_ps(both) * -_mm_loadu_ps(to->scales));
}

/* The rows of one qblock's columns lie together. */
static void round_rows(const coded_job *job, int zero, int halves, rounded_block *blocks) {
    for (int r = 0; r < job->count; r++) {
        rounded_block *to = blocks + r;
        int64_t k = 0;
        for (; k + QBLOCK_COLUMNS <= job->depth; k += QBLOCK_COLUMNS, to += job->count) {
            round_block(job->rows[r].x + k, zero, halves, to);
        }
        if (k < job->depth) {
            float last[QBLOCK_COLUMNS] = {0};
            memcpy(last, job->rows[r].x + k, (size_t)(job->depth - k) * sizeof *last);
            round_block(last, zero, halves, to);
        }
    }
}

/* ---- The matrix */

typedef struct {
    words bytes[8]; /* As the quads. */
    reals scales[2], offsets;
} unpacked_rows;

/* A word of the trailer strings of the rows from `row` on. */
INLINE words string_word(format_kind kind, const char *qblock, int row, int bit) {
    const trailer_place p = trailer_find(own_format(kind), row, bit);
    const char *from = qblock + qblock_code_bytes(kind) + 4 * p.word;
    if (trailer_find(own_format(kind), row + 1, bit).word > p.word) {
        return pick(from, VECTOR_ROWS, word_rows());
    }
    return pick(from, VECTOR_ROWS / 2, word_rows() / 2) >> word_rows() % 2 * 16;
}

/* The `count` bits from `bit` on, with anything above them. */
INLINE words string_bits(format_kind kind, const char *qblock, int row, int bit, int count) {
    const words low = string_word(kind, qblock, row, bit / 32 * 32) >> bit % 32;
    return bit % 32 + count <= 32
               ? low
               : low | string_word(kind, qblock, row, bit / 32 * 32 + 32) << (32 - bit % 32) % 32;
}

/* As scale_value, for half `h` of each group. A scale of 2^-127 counts as 0. */
INLINE reals read_scales(format_kind kind, bool is_offset, const char *qblock, int row, int h) {
    const format_info *info = &format_table[kind];
    const scale_type type = is_offset ? info->offset : info->scale;
    const int first = is_offset ? scales_bits(info->scale, info->groups) : 0;
    const int bits = scale_bits(type), all = bits * info->groups, at = first + scales_bits(type, 0);
    const words place = (word_groups() * (unsigned)halves_of(kind) + (unsigned)h) * (unsigned)bits;
    words field = string_bits(kind, qblock, row, at, MIN(all, 32));
    if (all > 32) {
        const words upper = (words)(place >= 32);
        field = (field & ~upper) | (string_bits(kind, qblock, row, at + 32, all - 32) & upper);
    }
    const words top = field << (32 - (unsigned)bits - place % 32); /* With anything below it. */
    if (type == SCALE_F16) {
        return widen_halves(field >> place % 32);
    }
    if (type == SCALE_E8M0) {
        return (reals)(top >> 24 << 23);
    }
    if (type == SCALE_E4M3) {
        const words half = (words)((integers)top >> 17) & 0xbf80;
        const int word = shared_factor_word(own_format(kind), row);
        return widen_halves(half | (words)((half & 0x3f80) == 0x3f80)) * 256 *
               (reals)pick(qblock + qblock_code_bytes(kind) + 4 * word, VECTOR_ROWS / 2,
                           word_rows() / 2);
    }
    const integers multiple =
        type == SCALE_I8 ? (integers)top >> 24 : (integers)(top >> (32 - bits));
    return __builtin_convertvector(multiple, reals) *
           widen_halves(string_bits(kind, qblock, row, first, 16));
}

/* Adds the bits of a narrow part to the two halves of a lane's groups. */
INLINE void add_part(int bits, int width, const char *qblock, int row, int lane, words *halves) {
    if (bits & width) {
        const unsigned start = (unsigned)part_start(bits, width), own = (unsigned)width;
        const words places = (word_rows() * 4 + (unsigned)lane) * own + word_groups() * own / 4;
        const words part = pick(qblock + 4 * part_word(bits, width, 4 * row, 0),
                                VECTOR_ROWS * 4 * width, places) >>
                           word_groups() * 2 * own % 8;
        for (unsigned h = 0; h < 2; h++) {
            halves[h] |= part << (start - h * own) & ((1U << own) - 1) * 0x1010101 << start;
        }
    }
}

INLINE words to_bytes(format_kind kind, words codes) {
    const int zero = has_signs(kind) ? 0 : byte_zero(kind);
    if (format_table[kind].map == CODES_AFFINE) {
        return has_signs(kind) ? codes ^ 0x80808080U : codes;
    }
    int32_t table[4] = {0};
#pragma GCC unroll 16
    for (unsigned code = 0; code < 16; code++) {
        table[code / 4] |=
            (int32_t)((uint32_t)(uint8_t)(table_level(kind, code) + zero) << code % 4 * 8);
    }
    return look_up(_mm_setr_epi32(table[0], table[1], table[2], table[3]), codes);
}

INLINE void unpack_rows(format_kind kind, const char *qblock, int row, unpacked_rows *w) {
    const int bits = format_table[kind].bits;
    words planes[2][4];
    for (int plane = 0; plane < bits / 4; plane++) {
        load_lanes(qblock + plane * QBLOCK_PLANE_BYTES + 64 * row, planes[plane]);
    }
#pragma GCC unroll 4
    for (int lane = 0; lane < 4; lane++) {
        words halves[2];
        for (int h = 0; h < 2; h++) {
            halves[h] = bits == 8 ? every_other(planes[0][lane], planes[1][lane], h)
                                  : planes[0][lane] >> 4 * h & 0x0f0f0f0f;
        }
        add_part(bits, 2, qblock, row, lane, halves);
        add_part(bits, 1, qblock, row, lane, halves);
        for (int h = 0; h < 2; h++) {
            w->bytes[4 * h + lane % 2 * 2 + lane / 2] = to_bytes(kind, halves[h]);
        }
    }
    for (int h = 0; h < halves_of(kind); h++) {
        w->scales[h] = read_scales(kind, false, qblock, row, h);
        w->scales[h] *= format_table[kind].map == CODES_FLOAT ? 0.5F : 1;
    }
    if (format_table[kind].offset) {
        w->offsets = read_scales(kind, true, qblock, row, 0);
    }
}

/* ---- The product */

/* The sums of the products of `count` vectors, from vector `first` on. */
INLINE words add_products(format_kind kind, const unpacked_rows *w, const rounded_block *x,
                          int first, int count, words sums) {
#if HAS_VNNI
    (void)kind;
#pragma GCC unroll 8
    for (int i = first; i < first + count; i++) {
        sums = multiply_bytes(sums, w->bytes[i], load_quad(x->quads[i]));
    }
#else
    const int run = MIN(MAX(narrow_run(kind), 1), count);
    __m256i narrow = {0};
#pragma GCC unroll 8
    for (int i = first; i < first + count; i++) {
        const __m256i codes = (__m256i)w->bytes[i], terms = (__m256i)load_quad(x->quads[i]);
        narrow = _mm256_add_epi16(narrow, has_signs(kind)
                                              ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes),
                                                                     _mm256_sign_epi8(terms, codes))
                                              : _mm256_maddubs_epi16(codes, terms));
        if ((i + 1) % run == 0) {
            sums += (words)_mm256_madd_epi16(narrow, _mm256_set1_epi16(1));
            narrow = _mm256_setzero_si256();
        }
    }
#endif
    return sums;
}

INLINE reals add_row(format_kind kind, const unpacked_rows *w, const rounded_block *x, reals sums) {
    const int each = 8 / halves_of(kind);
#pragma GCC unroll 2
    for (int h = 0; h < halves_of(kind); h++) {
        const words start =
            byte_zero(kind) && !has_signs(kind) ? load_quad(x->starts[h]) : (words){0};
        const integers dots = (integers)add_products(kind, w, x, h * each, each, start);
        sums = multiply_add(__builtin_convertvector(dots, reals),
                            w->scales[h] * (reals)load_quad(x->scales), sums);
    }
    return format_table[kind].offset ? multiply_add(w->offsets, (reals)load_quad(x->totals), sums)
                                     : sums;
}

/* `sums` has TILE_VECTORS for each of `count` rows. */
INLINE void multiply_tile(format_kind kind, const char *qblock, int64_t qblocks,
                          const rounded_block *x, int count, reals *restrict sums) {
    const int bytes = qblock_bytes(own_format(kind));
    for (int i = 0; i < count * TILE_VECTORS; i++) {
        sums[i] = (reals){0};
    }
    for (; qblocks > 0; qblocks--, qblock += bytes, x += count) {
#pragma GCC unroll 32
        for (int at = 0; at < bytes; at += LINE_BYTES) {
            /* Prefetching never faults, so the address may lie past the matrix. */
            // NOLINTNEXTLINE(performance-no-int-to-ptr)
            __builtin_prefetch((const void *)((uintptr_t)qblock + AHEAD_BYTES + (unsigned)at), 0,
                               2);
        }
#pragma GCC unroll 4
        for (int first = 0; first < TILE_VECTORS; first += HELD_VECTORS) {
            unpacked_rows w[HELD_VECTORS];
#pragma GCC unroll 2
            for (int i = 0; i < HELD_VECTORS; i++) {
                unpack_rows(kind, qblock, (first + i) * VECTOR_ROWS, &w[i]);
            }
            for (int64_t r = 0; r < count; r++) {
                reals *own = sums + r * TILE_VECTORS + first;
#pragma GCC unroll 2
                for (int i = 0; i < HELD_VECTORS; i++) {
                    own[i] = add_row(kind, &w[i], x + r, own[i]);
                }
            }
        }
    }
}

/* The tile's first row is output `first`, which may lie before the job's. */
static void store_tile(const coded_job *job, const reals *sums, int64_t first) {
    const bool whole = first >= 0 && first + QBLOCK_ROWS <= job->outputs;
    for (int64_t r = 0; r < job->count; r++) {
        __m256 pairs[QBLOCK_ROWS / 2];
        memcpy(pairs, sums + r * TILE_VECTORS, sizeof pairs);
        const __m256 totals = _mm256_permutevar8x32_ps(
            _mm256_hadd_ps(_mm256_hadd_ps(pairs[0], pairs[1]), _mm256_hadd_ps(pairs[2], pairs[3])),
            _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        float *out = job->rows[r].out;
        if (whole) {
            _mm256_storeu_ps(out + first,
                             (job->adds ? _mm256_loadu_ps(out + first) : _mm256_setzero_ps()) +
                                 totals);
            continue;
        }
        for (int64_t j = MAX(first, 0); j < MIN(first + QBLOCK_ROWS, job->outputs); j++) {
            out[j] = (job->adds ? out[j] : 0) + totals[j - first];
        }
    }
}

INLINE void multiply_as(format_kind kind, const coded_job *job, rounded_block *blocks) {
    const int64_t bytes = qblock_bytes(own_format(kind)), pitch = job->w.pitch;
    const int64_t line = job->offset / pitch, qblocks = ceil_div(job->depth, QBLOCK_COLUMNS);
    const char *tile = job->w.qblocks + qblock_index(pitch, line, job->offset % pitch) * bytes;
    reals sums[MOST_ROUNDED_ROWS * TILE_VECTORS];
    round_rows(job, byte_zero(kind), halves_of(kind), blocks);
    for (int64_t first = -(line % QBLOCK_ROWS); first < job->outputs; first += QBLOCK_ROWS) {
        if (job->count == 1) {
            multiply_tile(kind, tile, qblocks, blocks, 1, sums);
        } else {
            multiply_tile(kind, tile, qblocks, blocks, job->count, sums);
        }
        store_tile(job, sums, first);
        tile += pitch / QBLOCK_COLUMNS * bytes;
    }
}

void ROUTINE(const coded_job *job, rounded_block *blocks) {
    WITH_KIND_AMONG(FILE_FORMATS, job->w.format.kind, multiply_as(KIND, job, blocks))
}
