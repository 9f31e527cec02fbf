#include "backend/cpu/simd/simd.h"

#include <stddef.h>
#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "backend/cpu/simd/rounded.h"

static bool wanted(const char *name, const simd_routines *routines) {
    return !name || strcmp(name, routines->name) == 0;
}

const simd_routines *simd_find(const char *name) {
#if defined(__x86_64__)
    /* Every processor with both of these also converts fp16. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        wanted(name, &simd_avx512)) {
        return &simd_avx512;
    }
    if (avx2 && wanted(name, &simd_avx2)) {
        return &simd_avx2;
    }
#endif
    return wanted(name, &simd_portable) ? &simd_portable : NULL;
}

bool simd_has_pairs(const simd_routines *simd) {
#if defined(__x86_64__)
    return simd == &simd_avx512 && __builtin_cpu_supports("avx512bf16");
#else
    (void)simd;
    return false;
#endif
}

rounded_routine simd_find_rounded(const simd_routines *simd) {
#if defined(__x86_64__)
    if (simd == &simd_avx512 && __builtin_cpu_supports("avx512vnni")) {
        return multiply_rounded_avx512_vnni;
    }
    if (simd != &simd_portable) {
        /* Older compilers have no name for this feature. */
        unsigned features, b, c, d;
        bool has_vnni = __get_cpuid_count(7, 1, &features, &b, &c, &d) && features & bit_AVXVNNI;
        return has_vnni ? multiply_rounded_avx_vnni : multiply_rounded_avx2;
    }
#endif
    (void)simd;
    return NULL;
}
