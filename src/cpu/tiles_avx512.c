#include "cpu/tiles.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define ROUTINES tiles_avx512
#define ROUTINES_NAME "avx512"
enum { LANES = 16, ROW_BLOCK = 4 };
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

#include "cpu/tiles_body.h"
#endif
