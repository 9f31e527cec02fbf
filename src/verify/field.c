#include "verify/field.h"

#include <math.h>

enum { SIGNIFICAND_BITS = 53, SCRAMBLE_ROUNDS = 3, SCRAMBLE_SHIFT = 31 };

static const uint64_t LOW_BITS = (UINT64_C(1) << 61) - 1;
/* Their product is 1 modulo 2^64. */
static const uint64_t MULTIPLIER = 0xbf58476d1ce4e5b9ULL;
static const uint64_t MULTIPLIER_INVERSE = 0x96de1b173f119089ULL;

static uint64_t field_power(field f, uint64_t base, uint64_t exponent) {
    uint64_t result = 1;
    for (; exponent; exponent >>= 1) {
        result = exponent & 1 ? field_multiply(f, result, base) : result;
        base = field_multiply(f, base, base);
    }
    return result;
}

uint64_t field_inverse(field f, uint64_t a) {
    return field_power(f, a, field_order(f) - 2);
}

uint64_t field_from_real(field f, double value) {
    int exponent;
    int64_t significand = (int64_t)ldexp(frexp(value, &exponent), SIGNIFICAND_BITS);
    exponent -= SIGNIFICAND_BITS;
    uint64_t half = (field_order(f) + 1) / 2;
    uint64_t scale = exponent < 0 ? field_power(f, half, (uint64_t)-exponent)
                                  : field_power(f, 2, (uint64_t)exponent);
    return field_multiply(f, field_from_integer(f, significand), scale);
}

/* Both permute 61-bit numbers, and repeat until the result is below p (cycle walking). */
uint64_t field_scramble(uint64_t key, uint64_t x) {
    do {
        for (int round = 0; round < SCRAMBLE_ROUNDS; round++) {
            x = (x + key) * MULTIPLIER & LOW_BITS;
            x ^= x >> SCRAMBLE_SHIFT;
        }
    } while (x >= field_order(FIELD_P));
    return x;
}

uint64_t field_unscramble(uint64_t key, uint64_t x) {
    do {
        for (int round = 0; round < SCRAMBLE_ROUNDS; round++) {
            x ^= x >> SCRAMBLE_SHIFT;
            x = (x * MULTIPLIER_INVERSE - key) & LOW_BITS;
        }
    } while (x >= field_order(FIELD_P));
    return x;
}
