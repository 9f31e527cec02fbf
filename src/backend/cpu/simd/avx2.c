#include "backend/cpu/simd/simd.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define ROUTINES simd_avx2
#define ROUTINES_NAME "avx2"
enum { LANES = 8, ROW_BLOCK = 2, PANEL_VECTORS = 2, HAS_PAIRS = 0 };
typedef float vector __attribute__((vector_size(32)));

static inline vector load_bf16(const void *from) {
    return (vector)_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(from)), 16);
}

static inline vector load_f16(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

static inline float widen_half(unsigned bits) {
    return _cvtsh_ss((unsigned short)bits);
}

static inline vector multiply_add(vector a, vector b, vector c) {
    return _mm256_fmadd_ps(a, b, c);
}

/* Never called. */
static inline vector multiply_pairs(vector a, vector b, vector c) {
    return multiply_add(a, b, c);
}

static inline void store_f16(void *to, vector v) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

static inline vector max_each(vector a, vector b) {
    return _mm256_max_ps(a, b);
}

static inline float max_lanes(vector v) {
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(v), _mm256_extractf128_ps(v, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return two[0] > two[1] ? two[0] : two[1];
}

static inline float add_lanes(vector v) {
    __m128 four = _mm256_castps256_ps128(v) + _mm256_extractf128_ps(v, 1);
    __m128 two = four + _mm_movehl_ps(four, four);
    return two[0] + two[1];
}

static inline void transpose(vector *v) {
    vector pairs[LANES];
    vector fours[LANES];
    for (int i = 0; i < LANES; i += 2) {
        pairs[i] = _mm256_unpacklo_ps(v[i], v[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_ps(v[i], v[i + 1]);
    }
    for (int i = 0; i < LANES; i += 2) {
        int from = i / 4 * 4 + i / 2 % 2;
        fours[i] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0x44);
        fours[i + 1] = _mm256_shuffle_ps(pairs[from], pairs[from + 2], 0xee);
    }
    for (int i = 0; i < 4; i++) {
        v[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
        v[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
    }
}

#define HAS_LOOK_UP

/* Of 16 floats, those that the low four bits of each lane name. */
static inline vector look_up(const vector *table, vector codes) {
    return _mm256_blendv_ps(_mm256_permutevar8x32_ps(table[0], (__m256i)codes),
                            _mm256_permutevar8x32_ps(table[1], (__m256i)codes),
                            (__m256)_mm256_slli_epi32((__m256i)codes, 28));
}

#define HAS_PICK_TWICE

/* Word `at` of each of four runs of four words, twice. The shuffle takes only a literal. */
static inline vector pick_twice(const void *words, int at) {
    const vector low = _mm256_loadu_ps(words), high = _mm256_loadu_ps((const float *)words + 8);
    const vector even = _mm256_permute2f128_ps(low, high, 0x20);
    const vector odd = _mm256_permute2f128_ps(low, high, 0x31);
    return at == 0   ? _mm256_shuffle_ps(even, odd, 0x00)
           : at == 1 ? _mm256_shuffle_ps(even, odd, 0x55)
           : at == 2 ? _mm256_shuffle_ps(even, odd, 0xaa)
                     : _mm256_shuffle_ps(even, odd, 0xff);
}

#include "backend/cpu/simd/body.h"
#endif
