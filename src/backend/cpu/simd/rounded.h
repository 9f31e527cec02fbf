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

/* The matrix has one of FILE_FORMATS, and there are at most MOST_ROUNDED_ROWS. `blocks` is scratch:
 * one for each row and each qblock of the depth. */
typedef void (*rounded_routine)(const coded_job *job, rounded_block *blocks);

void multiply_rounded_avx2(const coded_job *job, rounded_block *blocks);
void multiply_rounded_avx_vnni(const coded_job *job, rounded_block *blocks);
void multiply_rounded_avx512_vnni(const coded_job *job, rounded_block *blocks);

/* The fastest that goes with these routines on this CPU. The portable ones have none. */
rounded_routine simd_find_rounded(const simd_routines *simd);

#endif
