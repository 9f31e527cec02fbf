/* A GPU as a back end: opening it, its memory, and the table of its calls. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/codegen/target.h"
#include "backend/cuda/runtime/call.h"
#include "backend/cuda/runtime/libraries/nvrtc.h"
#include "backend/cuda/runtime/link.h"
#include "backend/cuda/runtime/program.h"
#include "backend/cuda/runtime/tools.h"
#include "backend/cuda/runtime/upload.h"
#include "base/host.h"
#include "base/util.h"

static void close_backend(backend *b) {
    cuda_backend *gpu = (cuda_backend *)b;
    for (int rank = 1; rank < b->rank_count && !b->processes.count; rank++) {
        b->ranks[rank]->calls->close(b->ranks[rank]);
    }
    if (gpu->context) {
        cuda_enter(gpu, NULL);
        cuda_upload_close(gpu);
        link_close(gpu);
        if (gpu->tools) {
            gpu->cu->module_unload(gpu->tools);
        }
        if (gpu->patcher) {
            gpu->cu->module_unload(gpu->patcher);
        }
        if (gpu->stream) {
            gpu->cu->stream_free(gpu->stream);
        }
        gpu->cu->context_release(gpu->handle);
    }
    free(gpu);
}

static int64_t driver_free_bytes(const cuda_backend *gpu) {
    size_t available = 0;
    size_t total = 0;
    cuda_enter(gpu, NULL);
    gpu->cu->memory_info(&available, &total);
    return (int64_t)available;
}

/* On an integrated GPU, which uses the host's memory, the driver's figure is wrong: it counts the
 * page cache as taken, and ignores a container's limit. */
static int64_t free_bytes(backend *b) {
    const cuda_backend *gpu = (cuda_backend *)b;
    return gpu->integrated ? host_memory_bytes() : driver_free_bytes(gpu);
}

static void release(backend *b, void *memory) {
    const cuda_backend *gpu = (cuda_backend *)b;
    if (memory) {
        cuda_enter(gpu, NULL);
        gpu->cu->release(memory);
    }
}

static fata_status allocate(backend *b, int64_t bytes, void **out, fata_error *err) {
    const cuda_backend *gpu = (cuda_backend *)b;
    size_t size = (size_t)MAX(bytes, 1);
    void *memory = NULL;
    TRY(cuda_enter(gpu, err));
    int result = gpu->cu->allocate(&memory, size);
    if (result == CU_OUT_OF_MEMORY) {
        return FAIL(err, FATA_NO_MEMORY,
                    "%" PRId64 " MB are needed, and the GPU has %" PRId64 " MB free",
                    ceil_div((int64_t)size, 1 << 20), driver_free_bytes(gpu) >> 20);
    }
    TRY(driver_check(result, "allocate GPU memory", err));
    fata_status status =
        cuda_finish(gpu, gpu->cu->fill(memory, 0, size, gpu->stream), "clear GPU memory", err);
    if (status != FATA_OK) {
        release(b, memory);
        return status;
    }
    *out = memory;
    return FATA_OK;
}

static fata_status allocate_mapped(backend *b, int64_t bytes, void **out, fata_error *err) {
    const cuda_backend *gpu = (cuda_backend *)b;
    TRY(cuda_enter(gpu, err));
    TRY(driver_check(gpu->cu->host_allocate(out, (size_t)bytes, CU_HOST_MAPPED | CU_HOST_PORTABLE),
                     "pin host memory", err));
    memset(*out, 0, (size_t)bytes);
    return FATA_OK;
}

static void release_mapped(backend *b, void *memory) {
    const cuda_backend *gpu = (cuda_backend *)b;
    if (memory) {
        cuda_enter(gpu, NULL);
        gpu->cu->host_release(memory);
    }
}

static fata_status download(backend *b, void *to, const void *from, int64_t bytes,
                            fata_error *err) {
    const cuda_backend *gpu = (cuda_backend *)b;
    TRY(cuda_enter(gpu, err));
    return cuda_finish(gpu, gpu->cu->download(to, from, (size_t)bytes, gpu->stream),
                       "copy from the GPU", err);
}

static fata_status load_program(backend *b, const plan *p, void *const *addresses,
                                const program_options *options, program **out, fata_error *err) {
    return p->mugraph->launch.called ? cuda_call_load(b, p, out, err)
                                     : cuda_program_load(b, p, addresses, options, out, err);
}

static void unload_program(program *p) {
    const launch_shape *launch = &((cuda_kernel *)p)->plan->mugraph->launch;
    (launch->called ? cuda_call_unload : cuda_program_unload)(p);
}

static const backend_calls calls = {
    .close = close_backend,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .upload = cuda_upload,
    .download = download,
    .patch = cuda_patch,
    .allocate_mapped = allocate_mapped,
    .release_mapped = release_mapped,
    .randomize = cuda_randomize,
    .encode = cuda_encode,
    .expand = cuda_expand,
    .read_bandwidth = cuda_read_bandwidth,
    .load = load_program,
    .prepare = cuda_kernel_prepare,
    .unload = unload_program,
    .run = cuda_program_run,
    .task_times = cuda_program_task_times,
    .call = cuda_call,
    .wait = cuda_call_wait,
    .time_calls = cuda_call_time,
};

fata_status cuda_open(int ordinal, backend **out, fata_error *err) {
    static const char doing[] = "open the GPU";
    gpu_facts facts;
    TRY(driver_describe(ordinal, &facts, err));
    cuda_backend *gpu = xcalloc(1, sizeof *gpu);
    gpu->handle = facts.handle;
    gpu->integrated = facts.integrated != 0;
    fata_status status;
    TRY_OR_DONE(target_settle(facts.arch, facts.sms, facts.shared_bytes, &gpu->device, err));
    TRY_OR_DONE(nvrtc_find(facts.arch, &(nvrtc){0}, err));
    TRY_OR_DONE(driver_get(&gpu->cu, err));
    TRY_OR_DONE(driver_check(gpu->cu->context_retain(&gpu->context, gpu->handle), doing, err));
    TRY_OR_DONE(cuda_enter(gpu, err));
    TRY_OR_DONE(
        driver_check(gpu->cu->stream_new(&gpu->stream, CU_STREAM_NON_BLOCKING), doing, err));
    gpu->base = (backend){.calls = &calls,
                          .target = cuda_target(&gpu->device),
                          .ranks = {&gpu->base},
                          .rank_count = 1,
                          .sharers = 1};
    snprintf(gpu->base.description, sizeof gpu->base.description, "%s, sm_%d, %d SMs", facts.name,
             facts.arch, gpu->device.workers);
    *out = &gpu->base;
done:
    if (status != FATA_OK) {
        close_backend(&gpu->base);
    }
    return status;
}
