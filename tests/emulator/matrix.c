/* The tensor cores' instructions, with PTX's fragment layouts. Lane 4g + t is thread t of group g,
 * and the element of lower index is in a word's low half. */
#include <math.h>
#include <string.h>

#include "gpu.h"

enum { NAN_16 = 0x7fff };

static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

float emu_from_f16(unsigned short bits) {
    uint32_t exponent = bits >> 10 & 31U;
    uint32_t fraction = bits & 1023U;
    float size = exponent == 0
                     ? (float)fraction * 0x1p-24F
                     : float_of((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
    return bits >> 15 ? -size : size;
}

static uint32_t drop_to_even(uint32_t bits, int count) {
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

unsigned short emu_to_f16(float value) {
    float size = fabsf(value);
    if (isnan(value)) {
        return NAN_16;
    }
    uint32_t bits = size >= 65520     ? 0x7c00
                    : size < 0x1p-14F ? (uint32_t)rintf(size * 0x1p24F)
                                      : drop_to_even(bits_of(size) - (112U << 23), 13);
    return (unsigned short)(bits | (bits_of(value) >> 16 & 0x8000));
}

unsigned short emu_to_bf16(float value) {
    return isnan(value) ? NAN_16 : (unsigned short)drop_to_even(bits_of(value), 16);
}

static void require_whole_warp(void *const *lanes, const char *instruction) {
    for (int i = 0; i < EMU_LANES; i++) {
        if (!lanes[i]) {
            emu_fault("%s needs the whole warp, and lane %d has exited", instruction, i);
        }
    }
}

typedef struct {
    float *d;
    const unsigned *a, *b;
    const float *c;
} fragments;

static float half_of(unsigned word, int half, bool is_f16) {
    return from_16_bits((uint16_t)(word >> 16 * half), is_f16);
}

static inline void accumulate(void *const *lanes, float a[16][16], float b[16][8], int depth) {
    float products[16][8] = {0};
    for (int row = 0; row < 16; row++) {
        for (int k = 0; k < depth; k++) {
#pragma GCC unroll 1 /* Leaves this loop to the vectoriser. */
            for (int column = 0; column < 8; column++) {
                products[row][column] += a[row][k] * b[k][column];
            }
        }
    }
    for (int lane = 0; lane < EMU_LANES; lane++) {
        const fragments *f = lanes[lane];
        for (int i = 0; i < 4; i++) {
            f->d[i] = f->c[i] + products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
        }
    }
}

static inline void multiply(void *const *lanes, bool is_f16) {
    float a[16][16];
    float b[16][8];
    require_whole_warp(lanes, "mma");
    for (int lane = 0; lane < EMU_LANES; lane++) {
        const fragments *f = lanes[lane];
        int group = lane / 4;
        int k = lane % 4 * 2;
        for (int i = 0; i < 8; i++) {
            a[group + i / 2 % 2 * 8][k + i / 4 * 8 + i % 2] = half_of(f->a[i / 2], i % 2, is_f16);
        }
        for (int i = 0; i < 4; i++) {
            b[k + i / 2 * 8 + i % 2][group] = half_of(f->b[i / 2], i % 2, is_f16);
        }
    }
    accumulate(lanes, a, b, 16);
}

static void multiply_bf16(void *const *lanes) {
    multiply(lanes, false);
}

static void multiply_f16(void *const *lanes) {
    multiply(lanes, true);
}

void emu_mma(float *d, const unsigned *a, const unsigned *b, const float *c, int is_f16) {
    emu_meet(~0U, is_f16 ? multiply_f16 : multiply_bf16, &(fragments){d, a, b, c});
}

static float from_tf32(unsigned bits) {
    return float_of(bits & ~0x1fffU);
}

static void multiply_tf32(void *const *lanes) {
    float a[16][16];
    float b[16][8];
    require_whole_warp(lanes, "mma");
    for (int lane = 0; lane < EMU_LANES; lane++) {
        const fragments *f = lanes[lane];
        for (int i = 0; i < 4; i++) {
            a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = from_tf32(f->a[i]);
        }
        for (int i = 0; i < 2; i++) {
            b[lane % 4 + i * 4][lane / 4] = from_tf32(f->b[i]);
        }
    }
    accumulate(lanes, a, b, 8);
}

void emu_mma_tf32(float *d, const unsigned *a, const unsigned *b, const float *c) {
    emu_meet(~0U, multiply_tf32, &(fragments){d, a, b, c});
}

typedef struct {
    unsigned *registers;
    uint16_t *row;
    int count;
    bool transposed;
} matrix_move;

/* Lane 8m + r gives row r of matrix m. */
static inline void move_matrices(void *const *lanes, bool stores) {
    const matrix_move *const *moves = (const matrix_move *const *)lanes;
    const char *instruction = stores ? "stmatrix" : "ldmatrix";
    require_whole_warp(lanes, instruction);
    for (int lane = 0; lane < EMU_LANES; lane++) {
        const matrix_move *own = moves[lane];
        if (own->count != moves[0]->count || own->transposed != moves[0]->transposed) {
            emu_fault("lanes 0 and %d are at different forms of %s", lane, instruction);
        }
    }
    for (int lane = 0; lane < EMU_LANES; lane++) {
        const matrix_move *own = moves[lane];
        for (int m = 0; m < own->count; m++) {
            uint16_t *halves[2];
            for (int i = 0; i < 2; i++) {
                int pair = lane % 4 * 2 + i;
                halves[i] = own->transposed ? &moves[8 * m + pair]->row[lane / 4]
                                            : &moves[8 * m + lane / 4]->row[pair];
            }
            if (stores) {
                *halves[0] = (uint16_t)own->registers[m];
                *halves[1] = (uint16_t)(own->registers[m] >> 16);
            } else {
                own->registers[m] = *halves[0] | (unsigned)*halves[1] << 16;
            }
        }
    }
}

static void load_matrices(void *const *lanes) {
    move_matrices(lanes, false);
}

static void store_matrices(void *const *lanes) {
    move_matrices(lanes, true);
}

static uint16_t *own_row(unsigned address, int count) {
    return (int)emu_self->lane < 8 * count ? emu_shared_at(address, 16, 16) : NULL;
}

void emu_load_matrices(unsigned *to, int count, unsigned address, int transposed) {
    emu_meet(~0U, load_matrices, &(matrix_move){to, own_row(address, count), count, transposed});
}

void emu_store_matrices(unsigned address, unsigned *from, int count, int transposed) {
    emu_meet(~0U, store_matrices, &(matrix_move){from, own_row(address, count), count, transposed});
}
