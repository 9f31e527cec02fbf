/* Seeded random numbers, as a function of their position, so any thread can make any of them. The
 * host and the device compile this same text, so it includes nothing. */
#ifndef FATA_BASE_RANDOM_H
#define FATA_BASE_RANDOM_H

#ifdef __CUDACC__
#define RANDOM_FUNCTION static __device__ __forceinline__
#else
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

/* A matrix of nearly normal values. They depend on neither the strides nor the device. */
typedef struct {
    unsigned long long seed;
    long long rows, columns, row_stride, column_stride;
    float mean, deviation;
    int type; /* A real dtype. */
} random_fill;

RANDOM_FUNCTION float random_fill_value(const random_fill *f, long long row, long long column) {
    unsigned long long at = (unsigned long long)row * (unsigned long long)f->columns;
    return f->mean + f->deviation * random_normal(f->seed, at + (unsigned long long)column);
}

#endif
