/* How a µGraph runs when each kernel is a launch of its own, and edges are plain memory. Kernels
 * are tile programs. */
#ifndef FATA_CUDA_CODEGEN_LAUNCHES_H
#define FATA_CUDA_CODEGEN_LAUNCHES_H

#include "backend/cuda/cuda.h"
#include "tile/grouping.h"

typedef struct {
    const block_graph *block;
    const char *name;
    /* Its launches: more than one if its rows are first grouped. */
    const tile_program *passes[GROUPING_PASSES];
    int pass_count;
    double ns;
} launch_code;

typedef struct {
    LIST(launch_code) codes;
    int64_t table_bytes; /* Of the largest table of groups. */
} launch_tiling;

/* Fills in the passes and the time of the code's block graph, in `a`. */
void launch_compile(const cuda_device *device, arena *a, launch_code *code);
/* Lives in `a`. */
fata_status tile_launches(const cuda_device *device, const mugraph *m, arena *a, launch_tiling *out,
                          fata_error *err);
/* A kernel tiles_bN_P for each pass P of each code N. */
void emit_launches(const cuda_device *device, const launch_tiling *t, strbuf *source);

#endif
