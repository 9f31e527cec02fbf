/* A tile program as a CUDA kernel of its own. Its edges are plain memory, and the end of the launch
 * hands them over. */
#ifndef FATA_CUDA_CODEGEN_TILES_LAUNCH_H
#define FATA_CUDA_CODEGEN_TILES_LAUNCH_H

#include "backend/cuda/codegen/emitter.h"
#include "backend/cuda/cuda.h"
#include "tile/tile.h"

/* What cuTensorMapEncodeTiled needs for a stream, beside the parameter's address. */
typedef struct {
    int param;
    dtype type;
    uint64_t extents[3], strides_bytes[2];
    unsigned box[3];
} tensor_map_shape;

/* Fails if a kernel has more tensors than its argument holds. */
fata_status launch_check(const mugraph *m, fata_error *err);
/* The block graph's program on this device, in `a`. */
const tile_program *launch_tiles(const cuda_device *device, const block_graph *b,
                                 const launch_shape *launch, arena *a);
/* Gives the shape of the program's tensor map of that number, if it has one. */
bool launch_map(const tile_program *p, int number, tensor_map_shape *out);
int64_t launch_blocks(const tile_program *p, int rows);

/* The device files and the operators that these block graphs need. */
void emit_launch_preamble(emitter *e, const cuda_device *device, const mugraph *m);
/* Starts the kernel tiles_bN, for code N, with these launch bounds, and defines its parameters. */
void open_launch(emitter *e, const block_graph *b, int code, const char *bounds, int maps);
/* All of it, for a tile program. `atoms` lists those that the source has so far. */
void emit_launch(emitter *e, const tile_program *p, int code, strbuf *atoms);

#endif
