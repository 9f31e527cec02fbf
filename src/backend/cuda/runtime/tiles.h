/* The tile programs of a plan whose kernels are launches of their own, loaded on one GPU. */
#ifndef FATA_CUDA_RUNTIME_TILES_H
#define FATA_CUDA_RUNTIME_TILES_H

#include "backend/cuda/codegen/launches.h"
#include "backend/cuda/codegen/tiles/maps.h"
#include "backend/cuda/device/abi.h"
#include "backend/cuda/runtime/kernel.h"

typedef struct {
    arena arena;
    launch_tiling tiling;
    void *(*functions)[GROUPING_PASSES]; /* By code. */
    void *table;                         /* Of groups. */
    tiles_head head;
} cuda_tiles;

/* Also loads the kernel's module. A zeroed struct may be unloaded. */
fata_status tiles_load(cuda_tiles *t, cuda_kernel *k, fata_error *err);
void tiles_unload(cuda_tiles *t, cuda_kernel *k);

/* Queues a kernel of the plan, after the one before it on that GPU, and returns the driver's
 * result. `tensors` has the address of each parameter, and room for one more. */
int tiles_queue(const cuda_tiles *t, const cuda_kernel *k, int kernel, void **tensors,
                void *stream);

/* Writes the map of the tensor at `address`, and returns the driver's result. */
int encode_map(const driver *cu, const tensor_map_shape *s, void *address, void *map);

#endif
