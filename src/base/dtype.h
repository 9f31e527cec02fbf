/* Element types in memory, and conversions that round to nearest even. */
#ifndef FATA_BASE_DTYPE_H
#define FATA_BASE_DTYPE_H

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

typedef enum { DTYPE_F32, DTYPE_BF16, DTYPE_F16, DTYPE_I32, DTYPE_I64, DTYPE_COUNT } dtype;

typedef struct {
    const char *name; /* Also the type's name in device code. */
    int bytes;
} dtype_info;

extern const dtype_info dtype_table[DTYPE_COUNT];

static inline bool dtype_is_integer(dtype type) {
    return type == DTYPE_I32 || type == DTYPE_I64;
}

static inline bool dtype_is_half(dtype type) {
    return type == DTYPE_BF16 || type == DTYPE_F16;
}

static inline float bf16_to_float(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

uint16_t bf16_from_float(float value);
float f16_to_float(uint16_t half);
uint16_t f16_from_float(float value);

/* Element `index` of an array that need not be aligned. */
double dtype_load(dtype type, const void *array, int64_t index);
void dtype_store(dtype type, void *array, int64_t index, double value);
/* The same for integers, which a double cannot all hold. An i32 keeps the low 32 bits. */
int64_t dtype_load_integer(dtype type, const void *array, int64_t index);
void dtype_store_integer(dtype type, void *array, int64_t index, int64_t value);
/* Rounds to the nearest value of a floating-point type. */
double dtype_round(dtype type, double value);
/* Converts floats into an array of a floating-point type, which need not be aligned. */
void dtype_narrow(dtype type, const float *from, void *array, int count);

#endif
