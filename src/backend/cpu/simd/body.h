/* The SIMD routines, written once. Each instruction set's file defines `vector` and a few
 * operations on it, and then includes this one. */
#include <math.h>

#include "base/util.h"

#define INLINE static inline __attribute__((always_inline))

typedef uint32_t lane_bits __attribute__((vector_size(sizeof(vector))));

enum { CACHE_LINE_BYTES = 64 };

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

#ifndef HAS_MASKS
/* These three move fewer bytes than a vector has. */
INLINE vector load_bytes(const void *from, int64_t bytes) {
    vector v = {0};
    memcpy(&v, from, (size_t)bytes);
    return v;
}

INLINE void store_bytes(void *to, vector v, int64_t bytes) {
    memcpy(to, &v, (size_t)bytes);
}

INLINE vector load_first(dtype type, const void *from, int64_t count) {
    char padded[sizeof(vector)] = {0};
    memcpy(padded, from, (size_t)(count * bytes_of(type)));
    return load_whole(type, padded);
}
#endif

/* Lanes past `count` are 0. */
INLINE vector load_part(dtype type, const void *from, int64_t count) {
    return count >= LANES ? load_whole(type, from) : load_first(type, from, count);
}

INLINE void store_part(float *to, vector v, int64_t count) {
    if (count >= LANES) {
        memcpy(to, &v, sizeof v);
    } else {
        store_bytes(to, v, count * (int64_t)sizeof(float));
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

INLINE lane_bits find_nans(vector v) {
    return (lane_bits)(v != v); // NOLINT(misc-redundant-expression)
}

/* As bf16_from_float, in the upper halves. */
INLINE lane_bits round_to_bf16(vector v) {
    lane_bits bits = (lane_bits)v;
    lane_bits unordered = find_nans(v);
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

// clang-format off
#include "backend/cpu/simd/math_body.h"
#include "backend/cpu/simd/strip_body.h"
#include "backend/cpu/simd/decode_body.h"
#include "backend/cpu/simd/dot_body.h"
#include "backend/cpu/simd/gemm_body.h"
// clang-format on

const simd_routines ROUTINES = {
    ROUTINES_NAME, map_reals, map_integers, widen_rows,  widen_apart,    turn,     gather,
    narrow,        decode,    sum_rows,     sum_columns, sum_short_rows, max,      max_columns,
    weigh,         dot_rows,  dot_coded,    add_rows,    pack,           multiply, scrub,
};
