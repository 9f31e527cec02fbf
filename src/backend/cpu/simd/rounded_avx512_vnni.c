/* The operations are those of rounded_256.h. */
#include "backend/cpu/simd/rounded.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define INLINE static inline __attribute__((always_inline))

enum { LANES = 16, HELD_VECTORS = 2 };
typedef uint32_t words __attribute__((vector_size(64)));
typedef float reals __attribute__((vector_size(64)));
#define WORD_NUMBERS ((words){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

INLINE words load_quad(const void *from) {
    return (words)_mm512_broadcast_i32x4(_mm_loadu_si128(from));
}

INLINE __m512i load_two_rows(const char *from) {
    return _mm512_inserti64x4(_mm512_castsi256_si512(_mm256_loadu_si256((const void *)from)),
                              _mm256_loadu_si256((const void *)(from + 64)), 1);
}

INLINE void load_lanes(const char *rows, words *lanes) {
    for (int64_t t = 0; t < 4; t += 2) {
        const __m512i upper = load_two_rows(rows + 16 * t),
                      lower = load_two_rows(rows + 128 + 16 * t);
        lanes[t] = (words)_mm512_shuffle_i32x4(upper, lower, 0x88);
        lanes[t + 1] = (words)_mm512_shuffle_i32x4(upper, lower, 0xdd);
    }
}

INLINE words pick(const char *from, int count, words places) {
    if (count > LANES) {
        return (words)_mm512_permutex2var_epi32(_mm512_loadu_si512(from), (__m512i)places,
                                                _mm512_loadu_si512(from + 64));
    }
    const __m512i all =
        count == LANES ? _mm512_loadu_si512(from)
                       : _mm512_castsi128_si512(count == 4 ? _mm_loadu_si128((const void *)from)
                                                           : _mm_loadu_si64(from));
    return (words)_mm512_permutexvar_epi32((__m512i)places, all);
}

INLINE words every_other(words a, words b, int odd) {
    return (words)(odd ? _mm512_shuffle_ps((__m512)a, (__m512)b, 0xdd)
                       : _mm512_shuffle_ps((__m512)a, (__m512)b, 0x88));
}

INLINE words look_up(__m128i table, words bytes) {
    return (words)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), (__m512i)bytes);
}

INLINE reals widen_halves(words halves) {
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)halves));
}

INLINE reals multiply_add(reals a, reals b, reals c) {
    return _mm512_fmadd_ps(a, b, c);
}

INLINE words multiply_bytes(words sums, words codes, words terms) {
    return (words)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)terms);
}

#define ROUTINE multiply_rounded_avx512_vnni
#define HAS_VNNI 1
#include "backend/cpu/simd/rounded_body.h"
#endif
