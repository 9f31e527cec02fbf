#include "backend/cpu/simd/simd.h"

#include <stddef.h>

static bool wanted(const char *name, const tile_routines *routines) {
    return !name || strcmp(name, routines->name) == 0;
}

const tile_routines *tiles_find(const char *name) {
#if defined(__x86_64__)
    /* Every processor with both of these also converts fp16. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        wanted(name, &tiles_avx512)) {
        return &tiles_avx512;
    }
    if (avx2 && wanted(name, &tiles_avx2)) {
        return &tiles_avx2;
    }
#endif
    return wanted(name, &tiles_portable) ? &tiles_portable : NULL;
}
