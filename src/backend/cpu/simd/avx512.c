#include "backend/cpu/simd/simd.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define ROUTINES simd_avx512
#define ROUTINES_NAME "avx512"
enum { LANES = 16, ROW_BLOCK = 4, PANEL_VECTORS = 4, HAS_PAIRS = 1 };
typedef float vector __attribute__((vector_size(64)));

static inline vector load_bf16(const void *from) {
    return (vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

static inline vector load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

static inline float widen_half(unsigned bits) {
    return _cvtsh_ss((unsigned short)bits);
}

static inline vector multiply_add(vector a, vector b, vector c) {
    return _mm512_fmadd_ps(a, b, c);
}

#define HAS_PERMUTE

/* `places` holds integers. */
static inline vector permute(vector v, vector places) {
    return _mm512_permutexvar_ps((__m512i)places, v);
}

#define HAS_LOOK_UP

static inline vector look_up(const vector *table, vector codes) {
    return permute(*table, codes);
}

#define HAS_MASKS

static inline vector load_bytes(const void *from, int64_t bytes) {
    return (vector)_mm512_maskz_loadu_epi8((UINT64_C(1) << bytes) - 1, from);
}

static inline void store_bytes(void *to, vector v, int64_t bytes) {
    _mm512_mask_storeu_epi8(to, (UINT64_C(1) << bytes) - 1, (__m512i)v);
}

static inline vector load_first(dtype type, const void *from, int64_t count) {
    if (type == DTYPE_F32) {
        return load_bytes(from, 4 * count);
    }
    __m256i halves = _mm256_maskz_loadu_epi16((__mmask16)((1U << count) - 1), from);
    if (type == DTYPE_F16) {
        return _mm512_cvtph_ps(halves);
    }
    return (vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16);
}

/* In assembly, so that the compiler uses this extension nowhere else. */
static inline vector multiply_pairs(vector a, vector b, vector c) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(c) : "v"(a), "v"(b));
    return c;
}

static inline void store_f16(void *to, vector v) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
}

static inline vector max_each(vector a, vector b) {
    return _mm512_max_ps(a, b);
}

static inline float max_lanes(vector v) {
    return _mm512_reduce_max_ps(v);
}

static inline float add_lanes(vector v) {
    return _mm512_reduce_add_ps(v);
}

/* Four perfect shuffles of the square. */
static inline void transpose(vector *v) {
    __m512i low = _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0);
    __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(LANES / 2));
    for (int round = 0; round < 4; round++) {
        vector mixed[LANES];
        for (int i = 0; i < LANES; i++) {
            mixed[i] = _mm512_permutex2var_ps(v[i / 2], i % 2 ? high : low, v[(i + LANES) / 2]);
        }
        for (int i = 0; i < LANES; i++) {
            v[i] = mixed[i];
        }
    }
}

#include "backend/cpu/simd/body.h"
#endif
