#include "backend/cpu/simd/rounded.h"

#if defined(__x86_64__)
#include "backend/cpu/simd/rounded_256.h"

INLINE words multiply_bytes(words sums, words codes, words terms) {
    return (words)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)terms);
}

#define ROUTINE multiply_rounded_avx_vnni
#define HAS_VNNI 1
#include "backend/cpu/simd/rounded_body.h"
#endif
