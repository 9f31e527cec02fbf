/* Elementary functions that the compiler can vectorise, as a part of body.h. Each is within a few
 * ulp of libm's. */

/* The least exponents with a result. Subnormal weights would slow attention's products. */
#define LEAST_EXPONENT (-104.0F)
#define LEAST_WEIGHT_EXPONENT (-86.6F)

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE float real_of(uint32_t bits) {
    float x;
    memcpy(&x, &bits, sizeof x);
    return x;
}

INLINE float power_of_two(int32_t exponent) {
    return real_of((uint32_t)(exponent + 127) << 23);
}

/* a x b + c, with one rounding where that is fast. */
INLINE float fused(float a, float b, float c) {
#ifdef FP_FAST_FMAF
    return fmaf(a, b, c);
#else
    return a * b + c;
#endif
}

/* The coefficients go from the constant one up. */
INLINE float horner(float x, const float *coefficients, int count) {
    float value = coefficients[count - 1];
#pragma GCC unroll 16
    for (int i = count - 2; i >= 0; i--) {
        value = fused(value, x, coefficients[i]);
    }
    return value;
}
#define POLYNOMIAL(x, ...) \
    horner(x, (const float[]){__VA_ARGS__}, COUNT_OF(((const float[]){__VA_ARGS__})))

/* It is 0 below `least`. */
INLINE float exp_inline(float x, float least) {
    const float rounder = 0x1.8p23F;
    float clamped = x < least ? 0 : x > 88.8F ? 88.8F : x;
    float shifted = fused(clamped, 1.44269504F, rounder);
    float whole = shifted - rounder;
    float r = fused(whole, 2.12194440e-4F, fused(whole, -0.693359375F, clamped));
    float series =
        POLYNOMIAL(r, 1, 1, 0.5F, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040);
    /* The power is applied in two halves, since it may lie outside the normal floats. */
    int32_t exponent = (int32_t)(bits_of(shifted) - bits_of(rounder));
    float result = series * power_of_two(exponent >> 1) * power_of_two(exponent - (exponent >> 1));
    return x < least ? 0 : result;
}

/* A positive x is the result times 2^exponent, and the result lies within a root of 2 from 1. */
INLINE float split_binary(float x, int32_t *exponent) {
    bool subnormal = x < 0x1p-126F;
    uint32_t bits = bits_of(subnormal ? x * 0x1p24F : x);
    uint32_t above = (bits - bits_of(0.70710678F)) & 0xff800000U;
    *exponent = ((int32_t)above >> 23) - (subnormal ? 24 : 0);
    return real_of(bits - above);
}

/* log(m) is 2 atanh((m - 1) / (m + 1)). */
INLINE float log_inline(float x) {
    int32_t exponent;
    float f = split_binary(x, &exponent) - 1;
    float s = f / (f + 2);
    float rest = s * s * POLYNOMIAL(s * s, 2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9);
    float near = fused((float)exponent, -2.12194440e-4F, fused(s, rest - f, f));
    float result = fused((float)exponent, 0.693359375F, near);
    return x < 0 ? NAN : x == 0 ? -INFINITY : x < INFINITY ? result : x;
}

INLINE float tanh_inline(float x) {
    float near = x * POLYNOMIAL(x * x, 1, -1.0F / 3, 2.0F / 15, -17.0F / 315, 62.0F / 2835,
                                -8.86323553e-3F, 3.59212804e-3F, -1.45583439e-3F, 5.90027441e-4F);
    float far = 1 - 2 / (exp_inline(2 * fabsf(x), LEAST_EXPONENT) + 1);
    return fabsf(x) < 0.55F ? near : copysignf(far, x);
}

/* Taylor's series below 1. Above, a least-squares fit of log(erfc) up to 4, where erf is 1. */
INLINE float erf_inline(float x) {
    float size = fabsf(x);
    float rest = POLYNOMIAL(x * x, 0.128379167F, -0.376126389F, 0.112837917F, -2.68661706e-2F,
                            5.22397763e-3F, -8.54832702e-4F, 1.20553330e-4F, -1.49256504e-5F,
                            1.64621144e-6F, -1.63658447e-7F);
    float tail = POLYNOMIAL((size > 4 ? 4 : size) - 1, -1.84960556F, -2.63896289F, -0.843167108F,
                            -4.13023441e-2F, 9.56138899e-3F, -1.59760321e-3F, 1.3195371e-4F);
    return size < 1 ? fused(x, rest, x) : copysignf(1 - exp_inline(tail, LEAST_EXPONENT), x);
}

/* The sine of x plus so many right angles. It is NaN for a huge x, which libm must then take. */
INLINE float sine_inline(float x, uint32_t right_angles) {
    const float rounder = 0x1.8p23F;
    float shifted = (float)(x * 0.6366197723675814 + rounder);
    double whole = shifted - rounder;
    /* The first part of the right angle has 31 bits, so its multiple is exact. */
    float r = (float)(x - whole * 0x1.921fb544p0 - whole * 6.077100506506192e-11);
    float z = r * r;
    float sine = r * fused(z, POLYNOMIAL(z, -1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880), 1);
    float cosine = POLYNOMIAL(z, 1, -0.5F, 1.0F / 24, -1.0F / 720, 1.0F / 40320, -1.0F / 3628800);
    uint32_t quadrant = bits_of(shifted) + right_angles;
    float result = real_of(bits_of(quadrant & 1 ? cosine : sine) ^ (quadrant & 2) << 30);
    return fabsf(x) < 0x1p21F ? result : NAN;
}

/* In doubles, so that a power which a float can hold comes out exactly. It is NaN for the unusual
 * cases too, which libm must then take. */
INLINE float pow_inline(float x, float y) {
    const float rounder = 0x1.8p23F;
    int32_t exponent;
    double m = split_binary(fabsf(x), &exponent);
    double s = (m - 1) / (m + 1);
    double series = 1.0 / 15;
#pragma GCC unroll 16
    for (int n = 13; n > 0; n -= 2) {
        series = series * (s * s) + 1.0 / n;
    }
    double power = y * (exponent + 2.8853900817779268 * s * series);
    float shifted = (float)(power + rounder);
    double r = (power - (shifted - rounder)) * 0.6931471805599453;
    double scaled = 1;
#pragma GCC unroll 16
    for (int n = 9; n > 0; n--) {
        scaled = scaled * (r * (1.0 / n)) + 1;
    }
    bool usual = (fabsf((float)power) < 125) & (fabsf(x) < INFINITY) & (fabsf(y) < 0x1p21F);
    float size = (float)scaled * real_of((bits_of(shifted) + 127) << 23);
    size = x == 0 ? (y > 0 ? 0 : NAN) : usual ? size : NAN;
    float whole = y + rounder;
    float signed_size = real_of(bits_of(size) | (bits_of(x) & bits_of(whole) << 31));
    return whole - rounder == y ? signed_size : x < 0 ? NAN : size;
}

/* As bf16_from_float, in the upper half. */
INLINE uint32_t bf16_bits(float x) {
    uint32_t bits = bits_of(x);
    return (x != x ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000U;
}

/* Adding a power of two pushes out the bits that fp16 lacks. */
INLINE float round_f16(float x) {
    float size = fabsf(x);
    float unit = real_of(bits_of(size < 0x1p-14F ? 0x1p-14F : size) & 0x7f800000U) * 0x1p13F;
    return copysignf(size >= 65520.0F ? INFINITY : size + unit - unit, x);
}

#define POW(x, y) pow_inline(x, y)
#define ABS(x) fabsf(x)
#define SQRT(x) sqrtf(x)
#define EXP(x) exp_inline(x, LEAST_EXPONENT)
#define LOG(x) log_inline(x)
#define TANH(x) tanh_inline(x)
#define SIN(x) sine_inline(x, 0)
#define COS(x) sine_inline(x, 1)
#define ERF(x) erf_inline(x)
#define ROUND_BF16(x) real_of(bf16_bits(x))
#define ROUND_F16(x) round_f16(x)
#define ROUND_EDGE(x) op_round_edge(x)
