#include "backend/cpu/simd/simd.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define ROUTINES simd_avx512
#define ROUTINES_NAME "avx512"
enum { LANES = 16, ROW_BLOCK = 4, PANEL_VECTORS = 4 };
typedef __m512 vector;

static inline vector load_bf16(const void *from) {
    return (vector)_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_si256(from)), 16);
}

static inline vector load_f16(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

static inline vector multiply_add(vector a, vector b, vector c) {
    return _mm512_fmadd_ps(a, b, c);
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
