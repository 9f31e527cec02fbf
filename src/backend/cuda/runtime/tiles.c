#include "backend/cuda/runtime/tiles.h"

#include "backend/cuda/codegen/tiles/launch.h"

_Static_assert((int)TILE_MAP_BYTES == TENSOR_MAP_BYTES &&
                   TILE_ARGUMENT_BYTES + sizeof(tiles_head) <= MOST_ARGUMENT_BYTES,
               "a tile program's arguments must fit a launch");

static fata_status find_functions(cuda_tiles *t, const cuda_kernel *k, fata_error *err) {
    const driver *cu = k->gpu->cu;
    t->functions = arena_alloc(&t->arena, (size_t)t->tiling.codes.count, sizeof *t->functions);
    for (int i = 0; i < t->tiling.codes.count; i++) {
        const launch_code *code = &t->tiling.codes.at[i];
        for (int pass = 0; pass < code->pass_count; pass++) {
            void **function = &t->functions[i][pass];
            const char *name = arena_printf(&t->arena, "tiles_b%d_%d", i, pass);
            TRY(driver_check(cu->function_get(function, k->module, name), "find a kernel", err));
            TRY(driver_check(cu->function_set(*function, CU_FUNCTION_SHARED_BYTES,
                                              code->passes[pass]->shared_bytes),
                             "reserve shared memory", err));
        }
    }
    return FATA_OK;
}

fata_status tiles_load(cuda_tiles *t, cuda_kernel *k, fata_error *err) {
    backend *b = &k->gpu->base;
    TRY(tile_launches(&k->gpu->device, k->plan->mugraph, &t->arena, &t->tiling, err));
    strbuf source = {0};
    emit_launches(&k->gpu->device, &t->tiling, &source);
    fata_status status = cuda_load_module(k->gpu, source.text, &k->module, err);
    strbuf_free(&source);
    TRY(status);
    TRY(find_functions(t, k, err));
    TRY(t->tiling.table_bytes ? b->calls->allocate(b, t->tiling.table_bytes, &t->table, err)
                              : FATA_OK);
    return cuda_fault_open(k->gpu, &t->head.fault, &t->head.patience_cycles, err);
}

void tiles_unload(cuda_tiles *t, cuda_kernel *k) {
    cuda_kernel_unload(k);
    k->gpu->base.calls->release(&k->gpu->base, t->table);
    cuda_fault_close(k->gpu, t->head.fault);
    arena_free(&t->arena);
}

int encode_map(const driver *cu, const tensor_map_shape *s, void *address, void *map) {
    int type = s->element_bytes == 2   ? CU_MAP_OF_16_BITS
               : s->element_bytes == 4 ? CU_MAP_OF_32_BITS
                                       : CU_MAP_OF_64_BITS;
    return cu->tensor_map_encode(map, type, s->axes, address, s->extents, s->strides_bytes, s->box,
                                 (const unsigned[]){1, 1, 1, 1}, 0,
                                 s->swizzles ? CU_MAP_SWIZZLE_128 : 0, CU_MAP_PROMOTE_128, 0);
}

static int queue_pass(const cuda_backend *gpu, const tile_program *p, void *function,
                      tiles_head head, void *const *tensors, void *stream) {
    _Alignas(TENSOR_MAP_BYTES) char args[MOST_ARGUMENT_BYTES];
    char *next = args;
    tensor_map_shape own;
    for (int map = 0; tile_map(p, map, &own); map++) {
        int result = encode_map(gpu->cu, &own, tensors[own.param], next);
        if (result) {
            return result;
        }
        next += TENSOR_MAP_BYTES;
    }
    memcpy(next, &head, sizeof head);
    memcpy(next + sizeof head, tensors, sizeof *tensors * (size_t)p->block->params.count);
    launch_config config = {{(unsigned)launch_blocks(p), 1, 1},
                            {(unsigned)(p->schedule.threads + p->loaders), 1, 1},
                            (unsigned)p->shared_bytes,
                            stream,
                            &(launch_attribute){CU_LAUNCH_EARLY, .value = {1}},
                            gpu->device.arch >= FIRST_EARLY_LAUNCH_ARCH};
    return gpu->cu->launch_with(&config, function, (void *[]){args}, NULL);
}

int tiles_queue(const cuda_tiles *t, const cuda_kernel *k, int kernel, void **tensors,
                void *stream) {
    int number = k->plan->mugraph->kernels.at[kernel].code;
    const launch_code *code = &t->tiling.codes.at[number];
    tiles_head head = {t->head.fault, t->head.patience_cycles, kernel,
                       k->plan->mugraph->kernels.count == 1 && code->pass_count == 1};
    tensors[code->block->params.count] = t->table;
    int result = 0;
    for (int pass = 0; pass < code->pass_count && !result; pass++) {
        result = queue_pass(k->gpu, code->passes[pass], t->functions[number][pass], head, tensors,
                            stream);
    }
    return result;
}
