#include "base/dtype.h"

#include <math.h>

const dtype_info dtype_table[DTYPE_COUNT] = {
    [DTYPE_F32] = {"f32", 4}, [DTYPE_BF16] = {"bf16", 2}, [DTYPE_F16] = {"f16", 2},
    [DTYPE_I32] = {"i32", 4}, [DTYPE_I64] = {"i64", 8},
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

/* Each memcpy has a constant size, so it compiles to a single move. */
int64_t dtype_load_integer(dtype type, const void *array, int64_t index) {
    if (type == DTYPE_I32) {
        int32_t narrow;
        memcpy(&narrow, (const char *)array + index * (int64_t)sizeof narrow, sizeof narrow);
        return narrow;
    }
    int64_t wide;
    memcpy(&wide, (const char *)array + index * (int64_t)sizeof wide, sizeof wide);
    return wide;
}

void dtype_store_integer(dtype type, void *array, int64_t index, int64_t value) {
    if (type == DTYPE_I32) {
        int32_t narrow = (int32_t)value;
        memcpy((char *)array + index * (int64_t)sizeof narrow, &narrow, sizeof narrow);
    } else {
        memcpy((char *)array + index * (int64_t)sizeof value, &value, sizeof value);
    }
}

double dtype_load(dtype type, const void *array, int64_t index) {
    if (dtype_is_integer(type)) {
        return (double)dtype_load_integer(type, array, index);
    }
    if (dtype_is_half(type)) {
        uint16_t half;
        memcpy(&half, (const char *)array + index * (int64_t)sizeof half, sizeof half);
        return type == DTYPE_BF16 ? bf16_to_float(half) : f16_to_float(half);
    }
    float real;
    memcpy(&real, (const char *)array + index * (int64_t)sizeof real, sizeof real);
    return real;
}

static inline void store_half(dtype type, void *array, int64_t index, float value) {
    uint16_t half = type == DTYPE_BF16 ? bf16_from_float(value) : f16_from_float(value);
    memcpy((char *)array + index * (int64_t)sizeof half, &half, sizeof half);
}

void dtype_store(dtype type, void *array, int64_t index, double value) {
    float real = (float)value;
    if (dtype_is_integer(type)) {
        dtype_store_integer(type, array, index, (int64_t)value);
    } else if (dtype_is_half(type)) {
        store_half(type, array, index, real);
    } else {
        memcpy((char *)array + index * (int64_t)sizeof real, &real, sizeof real);
    }
}

double dtype_round(dtype type, double value) {
    char stored[sizeof(int64_t)] = {0};
    dtype_store(type, stored, 0, value);
    return dtype_load(type, stored, 0);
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
