/* Arithmetic modulo two primes: q, and p = 2q + 1, which is just under 2^61. Each is a power of two
 * less a small gap, so a product is reduced by multiplying its high bits by the gap. */
#ifndef FATA_VERIFY_FIELD_H
#define FATA_VERIFY_FIELD_H

#include <stdint.h>

__extension__ typedef unsigned __int128 wide;

typedef struct {
    int bits;
    uint64_t gap;
} field;

#define FIELD_P ((field){61, 2373})
#define FIELD_Q ((field){60, 1187})

static inline uint64_t field_order(field f) {
    return (UINT64_C(1) << f.bits) - f.gap;
}

static inline uint64_t field_reduce(field f, wide x) {
    const uint64_t low = (UINT64_C(1) << f.bits) - 1;
    x = (x >> f.bits) * f.gap + ((uint64_t)x & low);
    uint64_t folded = (uint64_t)(x >> f.bits) * f.gap + ((uint64_t)x & low);
    return folded >= field_order(f) ? folded - field_order(f) : folded;
}

static inline uint64_t field_add(field f, uint64_t a, uint64_t b) {
    return a + b >= field_order(f) ? a + b - field_order(f) : a + b;
}

static inline uint64_t field_negate(field f, uint64_t a) {
    return a ? field_order(f) - a : 0;
}

static inline uint64_t field_multiply(field f, uint64_t a, uint64_t b) {
    return field_reduce(f, (wide)a * b);
}

static inline uint64_t field_from_integer(field f, int64_t value) {
    uint64_t magnitude = field_reduce(f, value < 0 ? -(uint64_t)value : (uint64_t)value);
    return value < 0 ? field_negate(f, magnitude) : magnitude;
}

/* Of 0 it is 0. */
uint64_t field_inverse(field f, uint64_t a);
/* A finite double is a rational, so it has an exact residue. */
uint64_t field_from_real(field f, double value);

/* A keyed permutation of the residues of p that obeys no algebra, and its inverse. */
uint64_t field_scramble(uint64_t key, uint64_t x);
uint64_t field_unscramble(uint64_t key, uint64_t x);

#endif
