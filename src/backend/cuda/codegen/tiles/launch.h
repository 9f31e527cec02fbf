/* A tile program as a CUDA kernel of its own. Its edges are plain memory, and the end of the launch
 * hands them over. */
#ifndef FATA_CUDA_CODEGEN_TILES_LAUNCH_H
#define FATA_CUDA_CODEGEN_TILES_LAUNCH_H

#include "backend/cuda/codegen/emitter.h"
#include "tile/tile.h"

int64_t launch_blocks(const tile_program *p);

/* The kernel tiles_NAME. */
void emit_launch(emitter *e, const tile_program *p, const char *name);

#endif
