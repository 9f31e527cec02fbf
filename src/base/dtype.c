#include "base/dtype.h"

#include <math.h>

const dtype_info dtype_table[DTYPE_COUNT] = {
    [DTYPE_F32] = {"f32", 4},
    [DTYPE_BF16] = {"bf16", 2},
    [DTYPE_F16] = {"f16", 2},
    [DTYPE_I32] = {"i32", 4},
};

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

uint16_t bf16_from_float(float value) {
    uint32_t bits = bits_of(value);
    if (isnan(value)) {
        return (uint16_t)(bits >> 16 | 0x40);
    }
    return (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

float f16_to_float(uint16_t half) {
    /* Shifted into place, the exponent is 112 too small; the product also scales subnormals. */
    uint32_t bits = (uint32_t)(half & 0x7fff) << 13;
    float magnitude;
    memcpy(&magnitude, &bits, sizeof magnitude);
    magnitude *= 0x1p112F;
    if ((half & 0x7c00) == 0x7c00) {
        magnitude = half & 0x3ff ? NAN : INFINITY;
    }
    return half & 0x8000 ? -magnitude : magnitude;
}

uint16_t f16_from_float(float value) {
    uint32_t sign = bits_of(value) >> 16 & 0x8000;
    float magnitude = fabsf(value);
    if (isnan(value)) {
        return (uint16_t)(sign | 0x7e00);
    }
    if (magnitude >= 65520.0F) {
        return (uint16_t)(sign | 0x7c00);
    }
    if (magnitude < 0x1p-14F) {
        return (uint16_t)(sign | (uint32_t)rintf(magnitude * 0x1p24F));
    }
    uint32_t bits = bits_of(magnitude) - (112U << 23);
    return (uint16_t)(sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13);
}

typedef union {
    float real;
    int32_t integer;
} word;

/* Each copy has a constant size, and so is one move and no call. */
double dtype_load(dtype type, const void *array, int64_t index) {
    if (type == DTYPE_BF16 || type == DTYPE_F16) {
        uint16_t half;
        memcpy(&half, (const char *)array + index * (int64_t)sizeof half, sizeof half);
        return type == DTYPE_BF16 ? bf16_to_float(half) : f16_to_float(half);
    }
    word w;
    memcpy(&w, (const char *)array + index * (int64_t)sizeof w, sizeof w);
    return type == DTYPE_I32 ? (double)w.integer : (double)w.real;
}

static inline void store_half(dtype type, void *array, int64_t index, float value) {
    uint16_t half = type == DTYPE_BF16 ? bf16_from_float(value) : f16_from_float(value);
    memcpy((char *)array + index * (int64_t)sizeof half, &half, sizeof half);
}

void dtype_store(dtype type, void *array, int64_t index, double value) {
    if (type == DTYPE_BF16 || type == DTYPE_F16) {
        store_half(type, array, index, (float)value);
        return;
    }
    word w = type == DTYPE_I32 ? (word){.integer = (int32_t)value} : (word){.real = (float)value};
    memcpy((char *)array + index * (int64_t)sizeof w, &w, sizeof w);
}

void dtype_narrow(dtype type, const float *from, void *array, int count) {
    if (type == DTYPE_F32) {
        memcpy(array, from, sizeof *from * (size_t)count);
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        store_half(type, array, i, from[i]);
    }
}
