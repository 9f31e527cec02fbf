/* What the CPU makes of a block graph: one tile program, or a few that run in turn. */
#ifndef FATA_CPU_CODE_H
#define FATA_CPU_CODE_H

#include "backend/cpu/tiles/run.h"
#include "ir/mugraph.h"

typedef struct {
    const cpu_kernel *kernel;
    tile_grid grid; /* For the rows of the last run. */
} cpu_pass;

typedef struct {
    LIST(cpu_pass) passes;
    /* Unless 0, the passes have one more parameter, of this size, that they hand on. */
    int64_t table_bytes;
    int64_t memory_bytes; /* Of each thread. */
    double estimate_ns;
} cpu_code;

/* What the code may count on. */
typedef struct {
    int threads;
    bool has_pairs;   /* Products of bf16. */
    bool has_rounded; /* Those of rounded.h. */
    bool may_round;   /* As `rounds` in program_options. */
} cpu_traits;

/* The result lives in `a`. Its grids are not yet divided. */
cpu_code code_compile(const block_graph *b, const launch_shape *launch, cpu_traits cpu, arena *a);
/* The same, for each block graph of a µGraph. Those of a wide step or a prefill step compute only
 * the rows in use, where they can. */
cpu_code *code_compile_all(const mugraph *m, cpu_traits cpu, arena *a);

#endif
