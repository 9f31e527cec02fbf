/* How each block graph runs on a device: by which primitive, at which sizes, and how shared memory
 * is divided between their scratch and the ring. */
#ifndef FATA_CUDA_CODEGEN_TILING_H
#define FATA_CUDA_CODEGEN_TILING_H

#include "backend/cuda/codegen/primitives.h"
#include "tile/tile.h"

typedef struct {
    enum { TILED_PROGRAM, TILED_CONTRACTION, TILED_ATTENTION } kind;
    int64_t scratch_bytes;
    load loads; /* Of each task. */
    contraction_tiling contraction;
    attention_tiling attention;
    const tile_program *tiles;
} code_tiling;

typedef struct {
    code_tiling *codes;
    int scratch_bytes, slot_bytes, ring_slots, shared_bytes;
    int held_words; /* Of edges that stay within a cluster. */
    int in_flight, loaders;
    int deep_in_flight; /* The slots in flight for the long blocks of a lopsided contraction, or 0.
                         */
    int record_words;
} kernel_tiling;

/* Of a block. Only a model's kernel has a watchdog. */
int tiling_threads(const kernel_tiling *t, bool called);

/* Lives in `a`. */
fata_status tiling_choose(const cuda_device *device, const mugraph *m, arena *a, kernel_tiling *out,
                          fata_error *err);

/* The words of a task's record that a parameter takes. */
int param_words(const tensor_layout *layout, bool called);

void tile_code(const cuda_device *device, const block_graph *b, const launch_shape *launch,
               arena *a, code_tiling *out);
/* Whether a lane that folds this reducer alone unrolls it, and fetches its loads ahead. */
bool is_short_reducer(const block_graph *b, const expr *reducer);

#endif
