#include "backend/cpu/simd/simd.h"

#define ROUTINES simd_portable
#define ROUTINES_NAME "portable"
enum { LANES = 4, ROW_BLOCK = 2, PANEL_VECTORS = 2, HAS_PAIRS = 0 };
typedef float vector __attribute__((vector_size(16)));

static inline vector load_bf16(const void *from) {
    typedef uint32_t wide __attribute__((vector_size(16)));
    uint16_t h[LANES];
    memcpy(h, from, sizeof h);
    return (vector)((wide){h[0], h[1], h[2], h[3]} << 16);
}

static inline vector load_f16(const void *from) {
    uint16_t h[LANES];
    memcpy(h, from, sizeof h);
    return (vector){f16_to_float(h[0]), f16_to_float(h[1]), f16_to_float(h[2]), f16_to_float(h[3])};
}

static inline float widen_half(unsigned bits) {
    return half_value(bits);
}

static inline vector multiply_add(vector a, vector b, vector c) {
    return a * b + c;
}

/* Never called. */
static inline vector multiply_pairs(vector a, vector b, vector c) {
    return multiply_add(a, b, c);
}

static inline void store_f16(void *to, vector v) {
    const uint16_t h[LANES] = {f16_from_float(v[0]), f16_from_float(v[1]), f16_from_float(v[2]),
                               f16_from_float(v[3])};
    memcpy(to, h, sizeof h);
}

static inline vector max_each(vector a, vector b) {
    for (int i = 0; i < LANES; i++) {
        a[i] = a[i] > b[i] ? a[i] : b[i];
    }
    return a;
}

static inline float max_lanes(vector v) {
    vector two = max_each(v, (vector){v[2], v[3], v[0], v[1]});
    return two[0] > two[1] ? two[0] : two[1];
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
