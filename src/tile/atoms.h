/* Atoms: the matrix instructions that an `mma` operator is made of. Each is one row of a table. */
#ifndef FATA_TILE_ATOMS_H
#define FATA_TILE_ATOMS_H

#include "base/dtype.h"

/* All atoms give a warp 16 rows, and lay a result out as they lay out their left operand. So one
 * product can feed the next from registers. A lane holds two neighbours of each 8 x 8 square:
 *
 *               columns 0 1   2 3   4 5   6 7 | 8 9  ...
 *     rows 0 and 8     lane 0     1     2     3 |   0
 *     rows 1 and 9          4     5     6     7 |   4
 *     ...
 */
enum { QUAD_LANES = 4, QUAD = QUAD_LANES - 1 }; /* The lanes of a row, and their bits. */
enum { ATOM_ROWS = 16, ATOM_COLUMNS = 16, WARP_LANES = 32, WARPGROUP_WARPS = 4 };
/* A CPU's atoms are SIMD routines, with layouts of their own. Some CPUs multiply pairs of bf16. */
enum { ARCH_CPU = 1, ARCH_CPU_BF16 };

typedef struct {
    const char *name;
    const char *ptx;   /* The opcode. A %d stands for the number of columns. */
    dtype type;        /* Of both operands. */
    int warps;         /* That issue it together, each with its own rows. */
    int depth;         /* The terms of one instruction. */
    int most_columns;  /* Of a warp's result. */
    bool asynchronous; /* It reads shared memory by itself, and is awaited later. */
    int first_arch, last_arch;
    double terms_a_cycle; /* The multiply-adds of one SM. */
} tile_atom;

/* Ends with a row that has no name. */
extern const tile_atom tile_atoms[];

/* The fastest atom of that type which at most `warps` warps issue, or NULL. */
const tile_atom *atom_find(dtype type, int arch, int warps);

#endif
