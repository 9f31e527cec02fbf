/* A tile program as a CUDA kernel of its own. Its edges are plain memory, and the end of the launch
 * hands them over. */
#ifndef FATA_CUDA_CODEGEN_TILES_LAUNCH_H
#define FATA_CUDA_CODEGEN_TILES_LAUNCH_H

#include "backend/cuda/codegen/emitter.h"
#include "tile/tile.h"

/* What cuTensorMapEncodeTiled needs for a stream, beside the parameter's address. */
typedef struct {
    int param;
    dtype type;
    uint64_t extents[3], strides_bytes[2];
    unsigned box[3];
} tensor_map_shape;

/* Gives the shape of the program's tensor map of that number, if it has one. */
bool launch_map(const tile_program *p, int number, tensor_map_shape *out);
int64_t launch_blocks(const tile_program *p, int rows);

/* The kernel tiles_NAME. */
void emit_launch(emitter *e, const tile_program *p, const char *name);

#endif
