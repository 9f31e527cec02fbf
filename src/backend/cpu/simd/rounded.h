/* Products of qblocks with an operand that is rounded to 8 bits, with a scale for each 32 terms.
 * Codes are multiplied as integers, so a row's bits depend neither on the rows beside it nor on
 * which of these routines runs. */
#ifndef FATA_CPU_SIMD_ROUNDED_H
#define FATA_CPU_SIMD_ROUNDED_H

#include "backend/cpu/simd/simd.h"

enum { ROUNDED_GROUPS = 4, MOST_ROUNDED_ROWS = 64 };

/* A qblock's columns of one row. Word j of a quad belongs to group j, as a lane's word j does. Quad
 * 4 h + n has what lane n % 2 * 2 + n / 2 holds of the half h of each group. */
typedef struct {
    int32_t quads[8][ROUNDED_GROUPS];
    /* What the sums of a group or of its halves start from, to take out the codes' zero point. */
    int32_t starts[2][ROUNDED_GROUPS];
    float scales[ROUNDED_GROUPS], totals[ROUNDED_GROUPS];
} rounded_block;

/* For each row, out[j] = x . w[j]. */
typedef struct {
    coded_matrix w; /* Of FILE_FORMATS. */
    int64_t offset; /* Of its first weight, as in qblocks_value; at a qblock's first column. */
    int64_t outputs, depth;
    const product_row *rows;
    int count;             /* At most MOST_ROUNDED_ROWS. */
    bool adds;             /* To what `out` holds. */
    rounded_block *blocks; /* Scratch, for each row and each qblock of the depth. */
} rounded_job;

void multiply_rounded_avx2(const rounded_job *job);
void multiply_rounded_avx_vnni(const rounded_job *job);
void multiply_rounded_avx512_vnni(const rounded_job *job);

typedef void (*rounded_routine)(const rounded_job *job);

/* The fastest that goes with these routines on this CPU. The portable ones have none. */
rounded_routine simd_find_rounded(const simd_routines *simd);

#endif
