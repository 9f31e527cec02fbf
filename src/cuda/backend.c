/* A GPU as a back end: its context, its memory, and the kernels that belong to no plan. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/util.h"
#include "cuda/call.h"
#include "cuda/chunk.h"
#include "cuda/emit.h"
#include "cuda/nvrtc.h"
#include "cuda/program.h"
#include "cuda/target.h"
#include "cuda/upload.h"

enum {
    TOOL_THREADS = 512,
    FILL_BLOCKS_A_WORKER = 16,
    READ_BYTES_A_BLOCK = TOOL_THREADS * 64,
    READ_RUNS = 7,
};

/* Large enough that neither L2 nor the launch shows in the time. */
static const int64_t MOST_READ_BYTES = INT64_C(8) << 30;

static void close_backend(backend *b) {
    cuda_backend *gpu = (cuda_backend *)b;
    if (gpu->context) {
        cuda_enter(gpu, NULL);
        cuda_upload_close(gpu);
        if (gpu->tools) {
            gpu->cu->module_unload(gpu->tools);
        }
        if (gpu->stream) {
            gpu->cu->stream_free(gpu->stream);
        }
        gpu->cu->context_release(gpu->handle);
    }
    free(gpu);
}

/* Checks a call that queued work, and then waits for that work. */
static fata_status finish(const cuda_backend *gpu, int result, const char *doing, fata_error *err) {
    return driver_check(result ? result : gpu->cu->stream_wait(gpu->stream), doing, err);
}

static int64_t free_bytes(backend *b) {
    const cuda_backend *gpu = (cuda_backend *)b;
    size_t available = 0;
    size_t total = 0;
    cuda_enter(gpu, NULL);
    gpu->cu->memory_info(&available, &total);
    return (int64_t)available;
}

static void release(backend *b, void *memory) {
    const cuda_backend *gpu = (cuda_backend *)b;
    if (memory && cuda_enter(gpu, NULL) == FATA_OK) {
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
                    "the GPU has %" PRId64 " MB free, and %" PRId64 " MB more are needed",
                    free_bytes(b) >> 20, ceil_div(bytes, 1 << 20));
    }
    TRY(driver_check(result, "allocate GPU memory", err));
    fata_status status =
        finish(gpu, gpu->cu->fill(memory, 0, size, gpu->stream), "clear GPU memory", err);
    if (status != FATA_OK) {
        release(b, memory);
        return status;
    }
    *out = memory;
    return FATA_OK;
}

static fata_status download(backend *b, void *to, const void *from, int64_t bytes,
                            fata_error *err) {
    const cuda_backend *gpu = (cuda_backend *)b;
    TRY(cuda_enter(gpu, err));
    return finish(gpu, gpu->cu->download(to, from, (size_t)bytes, gpu->stream), "copy from the GPU",
                  err);
}

/* A launch of one of the kernels of tools.cuh. */
typedef struct {
    const cuda_backend *gpu;
    int64_t blocks;
    void **args;
    void *function;
} tool;

static fata_status find_tool(cuda_backend *gpu, const char *name, tool *t, fata_error *err) {
    TRY(cuda_enter(gpu, err));
    if (!gpu->tools) {
        strbuf source = {0};
        cuda_emit_tools(&source);
        fata_status status = cuda_load_module(gpu, source.text, &gpu->tools, err);
        strbuf_free(&source);
        TRY(status);
    }
    return driver_check(gpu->cu->function_get(&t->function, gpu->tools, name), "find a kernel",
                        err);
}

static int launch_tool(void *user, int ordinal) {
    const tool *t = user;
    (void)ordinal;
    return t->gpu->cu->launch(t->function, (unsigned)t->blocks, 1, 1, TOOL_THREADS, 1, 1, 0,
                              t->gpu->stream, t->args, NULL);
}

static fata_status randomize(backend *b, void *to, const random_fill *fill, fata_error *err) {
    cuda_backend *gpu = (cuda_backend *)b;
    char name[32];
    snprintf(name, sizeof name, "randomize_%s", dtype_table[fill->type].name);
    tool t = {gpu, (int64_t)gpu->device.workers * FILL_BLOCKS_A_WORKER,
              (void *[]){&to, (void *)fill}, NULL};
    TRY(find_tool(gpu, name, &t, err));
    return finish(gpu, launch_tool(&t, 0), "make random weights", err);
}

static fata_status read_bandwidth(backend *b, double *bytes_per_second, fata_error *err) {
    cuda_backend *gpu = (cuda_backend *)b;
    TRY(cuda_enter(gpu, err));
    int64_t blocks = MIN(MOST_READ_BYTES, free_bytes(b) / 2) / READ_BYTES_A_BLOCK;
    random_fill words = {.rows = blocks,
                         .columns = READ_BYTES_A_BLOCK / 4,
                         .column_stride = 1,
                         .row_stride = READ_BYTES_A_BLOCK / 4,
                         .deviation = 1,
                         .type = DTYPE_F32};
    void *memory = NULL;
    tool t = {gpu, blocks, (void *[]){&memory}, NULL};
    double ms;
    fata_status status;
    TRY_OR_DONE(allocate(b, blocks * READ_BYTES_A_BLOCK, &memory, err));
    TRY_OR_DONE(randomize(b, memory, &words, err));
    TRY_OR_DONE(find_tool(gpu, "read_all", &t, err));
    TRY_OR_DONE(cuda_time(gpu, launch_tool, &t, READ_RUNS, &ms, err));
    *bytes_per_second = (double)(blocks * READ_BYTES_A_BLOCK) * 1e3 / ms;
done:
    release(b, memory);
    return status;
}

static fata_status load_program(backend *b, const plan *p, void *const *addresses,
                                const program_options *options, program **out, fata_error *err) {
    if (p->mugraph->launch.chunk_rows) {
        return cuda_chunk_load(b, p, out, err);
    }
    return p->mugraph->launch.called ? cuda_call_load(b, p, out, err)
                                     : cuda_program_load(b, p, addresses, options, out, err);
}

static void unload_program(program *p) {
    const launch_shape *launch = &((cuda_kernel *)p)->plan->mugraph->launch;
    (launch->chunk_rows ? cuda_chunk_unload
     : launch->called   ? cuda_call_unload
                        : cuda_program_unload)(p);
}

static const backend_calls calls = {
    .close = close_backend,
    .free_bytes = free_bytes,
    .allocate = allocate,
    .release = release,
    .upload = cuda_upload,
    .download = download,
    .randomize = randomize,
    .read_bandwidth = read_bandwidth,
    .load = load_program,
    .prepare = cuda_kernel_prepare,
    .unload = unload_program,
    .run = cuda_program_run,
    .task_times = cuda_program_task_times,
    .call = cuda_call,
    .call_rows = cuda_chunk_call,
    .wait = cuda_call_wait,
    .time_calls = cuda_call_time,
};

fata_status cuda_open(int ordinal, backend **out, fata_error *err) {
    static const char doing[] = "open the GPU";
    gpu_facts facts;
    TRY(driver_describe(ordinal, &facts, err));
    cuda_backend *gpu = xcalloc(1, sizeof *gpu);
    gpu->handle = facts.handle;
    fata_status status;
    TRY_OR_DONE(target_settle(facts.arch, facts.sms, facts.shared_bytes, &gpu->device, err));
    TRY_OR_DONE(nvrtc_find(facts.arch, NULL, err));
    TRY_OR_DONE(driver_get(&gpu->cu, err));
    TRY_OR_DONE(driver_check(gpu->cu->context_retain(&gpu->context, gpu->handle), doing, err));
    TRY_OR_DONE(cuda_enter(gpu, err));
    TRY_OR_DONE(
        driver_check(gpu->cu->stream_new(&gpu->stream, CU_STREAM_NON_BLOCKING), doing, err));
    gpu->base = (backend){.calls = &calls, .target = cuda_target(&gpu->device)};
    snprintf(gpu->base.description, sizeof gpu->base.description, "%s, sm_%d, %d SMs", facts.name,
             facts.arch, gpu->device.workers);
    *out = &gpu->base;
done:
    if (status != FATA_OK) {
        close_backend(&gpu->base);
    }
    return status;
}
