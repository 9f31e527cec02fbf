/* What rounded_body.h needs, on vectors of 256 bits. */
#include <immintrin.h>

#define INLINE static inline __attribute__((always_inline))

enum { LANES = 8, HELD_VECTORS = 1 };
typedef uint32_t words __attribute__((vector_size(32)));
typedef float reals __attribute__((vector_size(32)));
#define WORD_NUMBERS ((words){0, 1, 2, 3, 4, 5, 6, 7})

/* Four words, for each row. */
INLINE words load_quad(const void *from) {
    return (words)_mm256_broadcastsi128_si256(_mm_loadu_si128(from));
}

/* Of neighbouring rows of a plane, the words of each of their four lanes. */
INLINE void load_lanes(const char *rows, words *lanes) {
    for (int64_t t = 0; t < 4; t++) {
        lanes[t] = (words)_mm256_loadu2_m128i((const void *)(rows + 64 + 16 * t),
                                              (const void *)(rows + 16 * t));
    }
}

/* Some of `count` words. It reads no others. */
INLINE words pick(const char *from, int count, words places) {
    if (count > LANES) {
        return (words)_mm256_blend_epi32(
            _mm256_permutevar8x32_epi32(_mm256_loadu_si256((const void *)from), (__m256i)places),
            _mm256_permutevar8x32_epi32(_mm256_loadu_si256((const void *)(from + 32)),
                                        (__m256i)places),
            0xf0);
    }
    const __m256i all = count == LANES ? _mm256_loadu_si256((const void *)from)
                                       : _mm256_castsi128_si256(count == 2 ? _mm_loadu_si64(from)
                                                                           : _mm_loadu_si32(from));
    return (words)_mm256_permutevar8x32_epi32(all, (__m256i)places);
}

/* For each row, the even or the odd words of `a` and then those of `b`. */
INLINE words every_other(words a, words b, int odd) {
    return (words)(odd ? _mm256_shuffle_ps((__m256)a, (__m256)b, 0xdd)
                       : _mm256_shuffle_ps((__m256)a, (__m256)b, 0x88));
}

INLINE words look_up(__m128i table, words bytes) {
    return (words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table), (__m256i)bytes);
}

/* The f16 in the low half of each word. */
INLINE reals widen_halves(words halves) {
    const __m256i low = (__m256i)(halves & 0xffff);
    return _mm256_cvtph_ps(
        _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}

INLINE reals multiply_add(reals a, reals b, reals c) {
    return _mm256_fmadd_ps(a, b, c);
}
