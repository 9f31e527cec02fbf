#include "backend/cpu/simd/simd.h"

#define ROUTINES simd_portable
#define ROUTINES_NAME "portable"
enum { LANES = 4, ROW_BLOCK = 2, PANEL_VECTORS = 2 };
typedef float vector __attribute__((vector_size(16)));

static inline vector load_bf16(const void *from) {
    typedef uint32_t words __attribute__((vector_size(16)));
    uint16_t h[LANES];
    memcpy(h, from, sizeof h);
    return (vector)((words){h[0], h[1], h[2], h[3]} << 16);
}

static inline vector load_f16(const void *from) {
    uint16_t h[LANES];
    memcpy(h, from, sizeof h);
    return (vector){f16_to_float(h[0]), f16_to_float(h[1]), f16_to_float(h[2]), f16_to_float(h[3])};
}

static inline vector multiply_add(vector a, vector b, vector c) {
    return a * b + c;
}

static inline float add_lanes(vector v) {
    return (v[0] + v[2]) + (v[1] + v[3]);
}

static inline void transpose(vector *v) {
    const vector rows[LANES] = {v[0], v[1], v[2], v[3]};
    for (int i = 0; i < LANES; i++) {
        v[i] = (vector){rows[0][i], rows[1][i], rows[2][i], rows[3][i]};
    }
}

#include "backend/cpu/simd/body.h"
