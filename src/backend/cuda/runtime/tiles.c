#include "backend/cuda/runtime/tiles.h"

#include <stdio.h>

#include "backend/cuda/codegen/tiles/launch.h"

fata_status tiles_find(const cuda_backend *gpu, void *module, int code, tiles_kernel *k,
                       fata_error *err) {
    char name[32];
    snprintf(name, sizeof name, "tiles_b%d", code);
    TRY(driver_check(gpu->cu->function_get(&k->function, module, name), "find a kernel", err));
    return driver_check(
        gpu->cu->function_set(k->function, CU_FUNCTION_SHARED_BYTES, k->shared_bytes),
        "reserve shared memory", err);
}

fata_status tiles_open(const cuda_backend *gpu, void *module, int code, const tile_program *tiles,
                       tiles_kernel *out, fata_error *err) {
    *out =
        (tiles_kernel){tiles, NULL, tiles->schedule.threads + tiles->loaders, tiles->shared_bytes};
    return tiles_find(gpu, module, code, out, err);
}

void *tensor_address(const plan *p, int tensor, void *const *addresses, char *workspace) {
    int held = p->buffer_of[tensor];
    return held == NO_BUFFER ? addresses[tensor] : workspace + p->buffers.at[held].offset_bytes;
}

static int encode_map(const driver *cu, const tensor_map_shape *s, void *address, void *map) {
    int type = s->type == DTYPE_F32 ? CU_MAP_OF_32_BITS : CU_MAP_OF_16_BITS;
    return cu->tensor_map_encode(map, type, 3, address, s->extents, s->strides_bytes, s->box,
                                 (const unsigned[]){1, 1, 1}, 0, CU_MAP_SWIZZLE_128,
                                 CU_MAP_PROMOTE_128, 0);
}

int tiles_queue(const cuda_backend *gpu, const plan *p, const tiles_kernel *k, int64_t blocks,
                tiles_head head, void *const *tensors, void *stream) {
    _Alignas(TENSOR_MAP_BYTES) char args[MOST_ARGUMENT_BYTES];
    char *next = args;
    tensor_map_shape own;
    for (int map = 0; k->tiles && launch_map(k->tiles, map, &own); map++) {
        int result = encode_map(gpu->cu, &own, tensors[own.param], next);
        if (result) {
            return result;
        }
        next += TENSOR_MAP_BYTES;
    }
    const block_graph *b = p->mugraph->codes.at[p->mugraph->kernels.at[head.kernel].code];
    memcpy(next, &head, sizeof head);
    memcpy(next + sizeof head, tensors, sizeof *tensors * (size_t)b->params.count);
    launch_config config = {{(unsigned)blocks, 1, 1},
                            {(unsigned)k->threads, 1, 1},
                            (unsigned)k->shared_bytes,
                            stream,
                            &(launch_attribute){CU_LAUNCH_EARLY, .value = {1}},
                            gpu->device.arch >= FIRST_EARLY_LAUNCH_ARCH};
    return gpu->cu->launch_with(&config, k->function, (void *[]){args}, NULL);
}
