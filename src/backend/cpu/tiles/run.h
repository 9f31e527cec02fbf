/* Runs a kernel's tiles. No result depends on how they are cut or on which thread takes them. */
#ifndef FATA_CPU_TILES_RUN_H
#define FATA_CPU_TILES_RUN_H

#include "backend/cpu/tiles/kernel.h"

/* The grid of one run, whose tiles may be smaller than the schedule's. */
typedef struct {
    int sizes[MAX_INDICES];
    int64_t steps[MAX_INDICES];
    int rows;
    int64_t tiles; /* Of one block. */
    int shares;    /* Runs of the tiles of all blocks. They do not depend on each other. */
} tile_grid;

/* `rows` counts only if the machine's are dynamic. */
void grid_divide(const cpu_kernel *k, int rows, int threads, tile_grid *out);

typedef struct {
    const simd_routines *simd;
    rounded_routine multiply_rounded;
    char *const *params;
    /* The thread's own. It starts at a cache line, and has kernel_memory_bytes. */
    char *memory;
} tile_context;

int64_t kernel_memory_bytes(const cpu_kernel *k);
void kernel_run_share(const cpu_kernel *k, const tile_grid *grid, int share, const tile_context *c);
void kernel_run_block(const cpu_kernel *k, const tile_grid *grid, int block, const tile_context *c);

#endif
