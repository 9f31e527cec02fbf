/* Launches the kernel of a tile program. */
#ifndef FATA_CUDA_RUNTIME_TILES_H
#define FATA_CUDA_RUNTIME_TILES_H

#include "backend/cuda/device/abi.h"
#include "backend/cuda/runtime/context.h"
#include "tile/tile.h"

typedef struct {
    const tile_program *tiles; /* NULL for a hand-written kernel, which has no tensor map. */
    void *function;
    int threads, shared_bytes;
} tiles_kernel;

/* Finds tiles_bN in the module, for code N. The other fields are set. */
fata_status tiles_find(const cuda_backend *gpu, void *module, int code, tiles_kernel *k,
                       fata_error *err);
/* The same for a tile program. */
fata_status tiles_open(const cuda_backend *gpu, void *module, int code, const tile_program *tiles,
                       tiles_kernel *out, fata_error *err);

/* Queues kernel number head.kernel of the plan, and returns the driver's result. `tensors` has
 * the address of each parameter. */
int tiles_queue(const cuda_backend *gpu, const plan *p, const tiles_kernel *k, int64_t blocks,
                tiles_head head, void *const *tensors, void *stream);

/* The address of a tensor, given those of the inputs and outputs, and the workspace of its rank. */
void *tensor_address(const plan *p, int tensor, void *const *addresses, char *workspace);

#endif
