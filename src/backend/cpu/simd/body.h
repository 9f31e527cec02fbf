/* The SIMD routines, written once. Each instruction set's file defines `vector` and a few
 * operations on it, and then includes this one. */
#include <math.h>

#include "base/util.h"

#define INLINE static inline __attribute__((always_inline))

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

/* The least exponents with a result. Subnormal weights would slow attention's products. */
#define LEAST_EXPONENT (-104.0F)
#define LEAST_WEIGHT_EXPONENT (-86.6F)

INLINE float power_of_two(int32_t exponent) {
    uint32_t bits = (uint32_t)(exponent + 127) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return power;
}

/* Within 2 ulp of expf, and the compiler can vectorise it. It is 0 below `least`. */
INLINE float exp_inline(float x, float least) {
    const float rounder = 0x1.8p23F;
    float clamped = x < least ? 0 : x > 88.8F ? 88.8F : x;
    float shifted = clamped * 1.44269504F + rounder;
    float whole = shifted - rounder;
    float r = clamped - whole * 0.693359375F + whole * 2.12194440e-4F;
    float series = 1.0F / 120 + r * (1.0F / 720 + r * (1.0F / 5040));
    series = 1 + r * (1 + r * (0.5F + r * (1.0F / 6 + r * (1.0F / 24 + r * series))));
    uint32_t bits;
    memcpy(&bits, &shifted, sizeof bits);
    /* The power is applied in two halves, since it may lie outside the normal floats. */
    int32_t exponent = (int16_t)bits;
    float result = series * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
    return x < least ? 0 : result;
}

#define POW(x, y) powf(x, y)
#define ABS(x) fabsf(x)
#define SQRT(x) sqrtf(x)
#define EXP(x) exp_inline(x, LEAST_EXPONENT)
#define LOG(x) logf(x)
#define TANH(x) tanhf(x)
#define SIN(x) sinf(x)
#define COS(x) cosf(x)
#define ERF(x) erff(x)
#define ROUND_BF16(x) bf16_to_float(bf16_from_float(x))
#define ROUND_F16(x) f16_to_float(f16_from_float(x))
#define APPLY_EACH(id, name, arity, cost, formula) \
    case OP_##id:                                  \
        for (int i = 0; i < count; i++) {          \
            T a = first[i];                        \
            T b = (arity) > 1 ? second[i] : 0;     \
            T c = (arity) > 2 ? third[i] : 0;      \
            (void)b, (void)c;                      \
            out[i] = formula;                      \
        }                                          \
        break;

static void apply_real(op_kind op, float *restrict out, const float *const *args, int count) {
    typedef float T;
    const T *first = args[0];
    const T *second = args[1];
    const T *third = args[2];
    switch (op) {
        ANY_TYPE_OPS(APPLY_EACH)
        REAL_OPS(APPLY_EACH)
        ROUNDING_OPS(APPLY_EACH)
    default:
        break;
    }
}

static void apply_integer(op_kind op, int64_t *restrict out, const int64_t *const *args,
                          int count) {
    typedef int64_t T;
    const T *first = args[0];
    const T *second = args[1];
    const T *third = args[2];
    switch (op) {
        ANY_TYPE_OPS(APPLY_EACH)
        INTEGER_OPS(APPLY_EACH)
        WRAPPING_OPS(APPLY_EACH)
    default:
        break;
    }
}

static void widen(dtype type, const char *from, float *to, int count) {
    if (type == DTYPE_F32) {
        memcpy(to, from, sizeof(float) * (size_t)count);
        return;
    }
    int i = 0;
    for (; i + LANES <= count; i += LANES) {
        store_part(to + i, load_whole(type, from + i * bytes_of(type)), LANES);
    }
    if (i < count) {
        store_part(to + i, load_part(type, from + i * bytes_of(type), count - i), count - i);
    }
}

static float sum(const float *x, int count) {
    vector total = {0};
    for (int i = 0; i < count; i += LANES) {
        total += load_part(DTYPE_F32, x + i, count - i);
    }
    return add_lanes(total);
}

static inline float larger(float x, float top) {
    return op_tops(x, top) ? x : top;
}

static float max(const float *x, int count) {
    float tops[LANES];
    float top = -INFINITY;
    int i = 0;
    for (int lane = 0; lane < LANES; lane++) {
        tops[lane] = top;
    }
    for (; i + LANES <= count; i += LANES) {
#pragma GCC unroll 1
        for (int lane = 0; lane < LANES; lane++) {
            tops[lane] = larger(x[i + lane], tops[lane]);
        }
    }
    for (int lane = 0; lane < LANES; lane++) {
        top = larger(tops[lane], top);
    }
    for (; i < count; i++) {
        top = larger(x[i], top);
    }
    return top;
}

static void exp_shifted(float *x, float shift, int count) {
    for (int i = 0; i < count; i++) {
        x[i] = exp_inline(x[i] - shift, LEAST_WEIGHT_EXPONENT);
    }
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

#define FOR_EACH_REAL_TYPE(name)                                                 \
    static void name(const matrix *w, float_rows x, int count, float_rows out) { \
        if (w->type == DTYPE_BF16) {                                             \
            name##_of(w, DTYPE_BF16, x, count, out);                             \
        } else if (w->type == DTYPE_F16) {                                       \
            name##_of(w, DTYPE_F16, x, count, out);                              \
        } else {                                                                 \
            name##_of(w, DTYPE_F32, x, count, out);                              \
        }                                                                        \
    }
FOR_EACH_REAL_TYPE(dot_rows)
FOR_EACH_REAL_TYPE(add_rows)

#include "backend/cpu/simd/decode_body.h"
#include "backend/cpu/simd/gemm_body.h"

const simd_routines ROUTINES = {
    ROUTINES_NAME, apply_real,  apply_integer, widen,    decode, sum,
    max,           exp_shifted, dot_rows,      add_rows, gemm,
};
