#include "backend/cuda/runtime/kernel.h"

#include <inttypes.h>

#include "backend/cuda/codegen/tiling.h"

/* No GPU's clock is faster, so no wait ends before its time. */
enum { CYCLES_A_MS = 3000000 };

static fata_status emit_narrow(cuda_kernel *k, bool profile, strbuf *source, fata_error *err) {
    if (k->plan->workspace_bytes > UINT32_MAX) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "the activations take %" PRId64 " bytes; the limit is 4 GB",
                    k->plan->workspace_bytes);
    }
    kernel_tiling tiling;
    TRY(tiling_choose(&k->gpu->device, k->plan->mugraph, &k->arena, &tiling, err));
    k->threads = (unsigned)tiling_threads(&tiling, k->plan->mugraph->launch.called);
    k->shared_bytes = tiling.shared_bytes;
    k->record_words = tiling.record_words;
    k->workspace_bytes = k->plan->workspace_bytes;
    arena_free(&k->arena);
    return cuda_emit(&k->gpu->device, k->plan, profile, source, err);
}

static fata_status emit_wide(cuda_kernel *k, bool profile, strbuf *source, fata_error *err) {
    wide_step *step = ARENA_NEW(&k->arena, wide_step, 1);
    TRY(wide_step_choose(&k->gpu->device, k->plan, &k->arena, step, err));
    k->wide = step;
    k->threads = CONSUMERS + WARPGROUP_WARPS * WARP_LANES;
    k->shared_bytes = step->shared_bytes;
    k->record_words = step->record_words;
    k->workspace_bytes = step->workspace_bytes;
    emit_wide_step(&k->gpu->device, k->plan, step, profile, source);
    return FATA_OK;
}

fata_status cuda_kernel_load(cuda_kernel *k, bool profile, fata_error *err) {
    const driver *cu = k->gpu->cu;
    strbuf source = {0};
    fata_status status;
    TRY_OR_DONE(cuda_enter(k->gpu, err));
    TRY_OR_DONE(
        (k->plan->mugraph->launch.wide_rows ? emit_wide : emit_narrow)(k, profile, &source, err));
    TRY_OR_DONE(cuda_load_module(k->gpu, source.text, &k->module, err));
    TRY_OR_DONE(driver_check(cu->function_get(&k->function, k->module, "fata_kernel"),
                             "find the kernel", err));
    status = driver_check(cu->function_set(k->function, CU_FUNCTION_SHARED_BYTES, k->shared_bytes),
                          "reserve shared memory", err);
done:
    strbuf_free(&source);
    return status;
}

void cuda_kernel_unload(cuda_kernel *k) {
    cuda_enter(k->gpu, NULL);
    if (k->module) {
        k->gpu->cu->module_unload(k->module);
    }
    arena_free(&k->arena);
}

/* A failure shows again when the plan is loaded. */
void cuda_kernel_prepare(const backend *b, const plan *p) {
    const cuda_device *device = &((const cuda_backend *)b)->device;
    strbuf source = {0};
    strbuf cubin = {0};
    if (cuda_emit(device, p, false, &source, NULL) == FATA_OK) {
        cuda_compile(device, source.text, &cubin, NULL, NULL);
    }
    strbuf_free(&source);
    strbuf_free(&cubin);
}

fata_status cuda_fault_open(const cuda_backend *gpu, int **fault, long long *patience_cycles,
                            fata_error *err) {
    TRY(driver_check(gpu->cu->host_allocate((void **)fault, sizeof(int), CU_HOST_MAPPED),
                     "pin host memory", err));
    **fault = 0;
    *patience_cycles = (long long)gpu->device.timeout_ms * CYCLES_A_MS;
    return FATA_OK;
}

void cuda_fault_close(const cuda_backend *gpu, int *fault) {
    if (fault) {
        gpu->cu->host_release(fault);
    }
}

/* A call that timed out has still advanced its counters and written every tag, so the next call can
 * run. */
fata_status cuda_fault_take(const cuda_kernel *k, volatile int *fault, fata_error *err) {
    int kernel = *fault - 1;
    if (kernel < 0) {
        return FATA_OK;
    }
    *fault = 0;
    return FAIL(err, FATA_DEVICE, "kernel %s made no progress for %d ms, so a launch gave garbage",
                k->plan->mugraph->kernels.at[kernel].name, k->gpu->device.timeout_ms);
}
