/* Counter-based random numbers: each is a function of a seed and an index, so any thread can
 * compute any of them. This file is compiled for both the host and the device. */
#ifndef FATA_BASE_RANDOM_H
#define FATA_BASE_RANDOM_H

#ifdef __CUDACC__
#define RANDOM_FUNCTION static __device__ __forceinline__
#else
#include <math.h>
#define RANDOM_FUNCTION static inline
#endif

RANDOM_FUNCTION unsigned long long random_bits(unsigned long long seed, unsigned long long at) {
    unsigned long long x = seed + (at + 1) * 0x9e3779b97f4a7c15ULL;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ x >> 27) * 0x94d049bb133111ebULL;
    return x ^ x >> 31;
}

/* Nearly normal, with mean 0 and deviation 1: the sum of four uniform numbers. */
RANDOM_FUNCTION float random_normal(unsigned long long seed, unsigned long long at) {
    unsigned long long x = random_bits(seed, at);
    int sum = (int)((x & 0xffff) + (x >> 16 & 0xffff) + (x >> 32 & 0xffff) + (x >> 48));
    return (float)(sum - 2 * 0xffff) * (1.0F / 37837.0F);
}

/* Student's t with five degrees of freedom and deviation 1, whose tails resemble those of trained
 * weights. x is drawn by rejection from the density (1 - x^2)^1.5, and the result is a multiple of
 * x / sqrt(1 - x^2). One value in 10,000 is zero instead. */
RANDOM_FUNCTION float random_heavy(unsigned long long seed, unsigned long long at) {
    unsigned long long bits = random_bits(seed, at);
    if ((bits >> 44) < (1 << 20) / 10000 + 1) {
        return 0;
    }
    for (;; bits = random_bits(bits, 0)) {
        long long x = (long long)(bits & 0xffffff) * 2 - 0xffffff;
        float rest = (float)((1LL << 48) - x * x) * 0x1p-48F;
        float u = (float)(int)(bits >> 24 & 0xfffff) * 0x1p-20F;
        if (u * u < rest * rest * rest) {
            return (float)((double)x * 0x1p-24 * sqrt(3 / (double)rest));
        }
    }
}

/* A matrix of random values. They depend on neither the strides nor the device. */
typedef struct {
    unsigned long long seed;
    long long rows, columns, row_stride, column_stride;
    float mean, deviation;
    int type;  /* A floating-point dtype. */
    int heavy; /* Whether to use random_heavy rather than random_normal. */
    /* For a slice of a larger matrix: the index of the slice's first element in that matrix, and
     * how many of that matrix's columns lie outside the slice. */
    long long first, other_columns;
} random_fill;

RANDOM_FUNCTION float random_fill_value(const random_fill *f, long long row, long long column) {
    unsigned long long at =
        (unsigned long long)(f->first + row * (f->columns + f->other_columns) + column);
    return f->mean +
           f->deviation * (f->heavy ? random_heavy(f->seed, at) : random_normal(f->seed, at));
}

#endif
