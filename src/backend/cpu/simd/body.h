/* The SIMD routines, written once. Each instruction set's file defines `vector` and a few
 * operations on it, and then includes this one. */
#include <math.h>

#include "base/util.h"

#define INLINE static inline __attribute__((always_inline))

typedef uint32_t lane_bits __attribute__((vector_size(sizeof(vector))));

enum { WEIGHT_BLOCK = 4, CACHE_LINE_BYTES = 64 };

INLINE int64_t bytes_of(dtype type) {
    return type == DTYPE_F32 ? 4 : 2;
}

INLINE vector load_whole(dtype type, const void *from) {
    vector v;
    if (type != DTYPE_F32) {
        return type == DTYPE_BF16 ? load_bf16(from) : load_f16(from);
    }
    memcpy(&v, from, sizeof v);
    return v;
}

/* Lanes past `count` are 0. */
INLINE vector load_part(dtype type, const void *from, int64_t count) {
    if (count >= LANES) {
        return load_whole(type, from);
    }
    char padded[sizeof(vector)] = {0};
    memcpy(padded, from, (size_t)(count * bytes_of(type)));
    return load_whole(type, padded);
}

INLINE void store_part(float *to, vector v, int64_t count) {
    if (count >= LANES) {
        memcpy(to, &v, sizeof v);
    } else {
        memcpy(to, &v, (size_t)count * sizeof(float));
    }
}

/* Runs the statement with the real type as the constant TYPE. */
#define WITH_CONSTANT_TYPE(type, ...)      \
    do {                                   \
        if ((type) == DTYPE_BF16) {        \
            const dtype TYPE = DTYPE_BF16; \
            __VA_ARGS__;                   \
        } else if ((type) == DTYPE_F16) {  \
            const dtype TYPE = DTYPE_F16;  \
            __VA_ARGS__;                   \
        } else {                           \
            const dtype TYPE = DTYPE_F32;  \
            __VA_ARGS__;                   \
        }                                  \
    } while (0)

/* As bf16_from_float, in the upper halves. */
INLINE lane_bits round_to_bf16(vector v) {
    lane_bits bits = (lane_bits)v;
    lane_bits unordered = (lane_bits)(v != v);
    lane_bits rounded = bits + 0x7fff + (bits >> 16 & 1);
    return ((rounded & ~unordered) | ((bits | 0x400000) & unordered)) & 0xffff0000U;
}

INLINE void store_bf16(void *to, vector v) {
    typedef uint16_t halves __attribute__((vector_size(2 * LANES)));
    halves h = __builtin_convertvector(round_to_bf16(v) >> 16, halves);
    memcpy(to, &h, sizeof h);
}

INLINE const char *element_at(const matrix *w, dtype type, int64_t row, int64_t column) {
    return w->bytes + (row * w->pitch + column) * bytes_of(type);
}

/* Prefetching never faults, so the address may lie past the matrix. */
INLINE void prefetch(const char *from, int64_t ahead_bytes) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    __builtin_prefetch((const void *)((uintptr_t)from + (uintptr_t)ahead_bytes), 0, 2);
}

typedef struct {
    vector at[ROW_BLOCK][WEIGHT_BLOCK];
} accumulators;

INLINE void dot_step(const char *const *weights, dtype type, float_rows x, int count, int64_t k,
                     int64_t left, accumulators *sums) {
    for (int j = 0; j < WEIGHT_BLOCK; j++) {
        vector weight = load_part(type, weights[j] + k * bytes_of(type), left);
        for (int r = 0; r < count; r++) {
            vector value = load_part(DTYPE_F32, x.at + r * x.pitch + k, left);
            sums->at[r][j] = multiply_add(weight, value, sums->at[r][j]);
        }
    }
}

/* The rows of a block lie far apart, so each is one stream for the hardware's prefetcher. `count`
 * and `type` are constants here, so the accumulators stay in registers. */
INLINE void dot_block(const matrix *w, dtype type, int64_t row, float_rows x, int count,
                      float_rows out) {
    accumulators sums = {0};
    const char *weights[WEIGHT_BLOCK];
    int64_t rows[WEIGHT_BLOCK];
    for (int j = 0; j < WEIGHT_BLOCK; j++) {
        rows[j] = MIN(row + j * ceil_div(w->rows, WEIGHT_BLOCK), w->rows - 1);
        weights[j] = element_at(w, type, rows[j], 0);
    }
    int64_t k = 0;
    for (; k + LANES <= w->columns; k += LANES) {
        for (int j = 0; j < WEIGHT_BLOCK; j++) {
            prefetch(weights[j] + k * bytes_of(type), w->ahead_bytes);
        }
        dot_step(weights, type, x, count, k, LANES, &sums);
    }
    if (k < w->columns) {
        dot_step(weights, type, x, count, k, w->columns - k, &sums);
    }
    for (int r = 0; r < count; r++) {
        for (int j = 0; j < WEIGHT_BLOCK; j++) {
            out.at[r * out.pitch + rows[j]] = add_lanes(sums.at[r][j]);
        }
    }
}

INLINE void add_block(const matrix *w, dtype type, int64_t column, int64_t left, float_rows x,
                      int count, float_rows out) {
    accumulators sums = {0};
    for (int64_t row = 0; row < w->rows; row++) {
        for (int64_t j = 0; j < WEIGHT_BLOCK && j * LANES < left; j++) {
            const char *from = element_at(w, type, row, column + j * LANES);
            vector weight = load_part(type, from, left - j * LANES);
            prefetch(from, w->ahead_bytes);
            for (int r = 0; r < count; r++) {
                vector factor = x.at[r * x.pitch + row] - (vector){0};
                sums.at[r][j] = multiply_add(weight, factor, sums.at[r][j]);
            }
        }
    }
    for (int r = 0; r < count; r++) {
        for (int64_t j = 0; j < WEIGHT_BLOCK && j * LANES < left; j++) {
            float *to = out.at + r * out.pitch + column + j * LANES;
            vector before = load_part(DTYPE_F32, to, left - j * LANES);
            store_part(to, before + sums.at[r][j], left - j * LANES);
        }
    }
}

INLINE float_rows from_row(float_rows rows, int row) {
    return (float_rows){rows.at + row * rows.pitch, rows.pitch};
}

INLINE void dot_rows_of(const matrix *w, dtype type, float_rows x, int count, float_rows out) {
    for (int64_t row = 0; row < ceil_div(w->rows, WEIGHT_BLOCK); row++) {
        int r = 0;
        for (; r + ROW_BLOCK <= count; r += ROW_BLOCK) {
            dot_block(w, type, row, from_row(x, r), ROW_BLOCK, from_row(out, r));
        }
        for (; r < count; r++) {
            dot_block(w, type, row, from_row(x, r), 1, from_row(out, r));
        }
    }
}

INLINE void add_rows_of(const matrix *w, dtype type, float_rows x, int count, float_rows out) {
    const int64_t width = (int64_t)WEIGHT_BLOCK * LANES;
    for (int64_t column = 0; column < w->columns; column += width) {
        int64_t left = w->columns - column;
        int r = 0;
        for (; left >= width && r + ROW_BLOCK <= count; r += ROW_BLOCK) {
            add_block(w, type, column, width, from_row(x, r), ROW_BLOCK, from_row(out, r));
        }
        for (; left >= width && r < count; r++) {
            add_block(w, type, column, width, from_row(x, r), 1, from_row(out, r));
        }
        for (; r < count; r++) {
            add_block(w, type, column, left, from_row(x, r), 1, from_row(out, r));
        }
    }
}

static void dot_rows(const matrix *w, float_rows x, int count, float_rows out) {
    WITH_CONSTANT_TYPE(w->type, dot_rows_of(w, TYPE, x, count, out));
}

static void add_rows(const matrix *w, float_rows x, int count, float_rows out) {
    WITH_CONSTANT_TYPE(w->type, add_rows_of(w, TYPE, x, count, out));
}

// clang-format off
#include "backend/cpu/simd/math_body.h"
#include "backend/cpu/simd/strip_body.h"
#include "backend/cpu/simd/decode_body.h"
#include "backend/cpu/simd/gemm_body.h"
// clang-format on

const simd_routines ROUTINES = {
    ROUTINES_NAME, map_reals, map_integers, widen_rows,  turn,     gather,
    narrow,        decode,    sum_rows,     sum_columns, max,      max_columns,
    weigh,         dot_rows,  add_rows,     pack,        multiply, scrub,
};
