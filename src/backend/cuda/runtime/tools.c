#include "backend/cuda/runtime/tools.h"

#include <stdio.h>

#include "backend/cuda/codegen/source.h"
#include "base/util.h"

enum {
    TOOL_THREADS = 512,
    FILL_BLOCKS_A_WORKER = 16,
    READ_BYTES_A_BLOCK = TOOL_THREADS * 64,
    READ_RUNS = 7,
    CODING_THREADS = 128,
    PATCH_THREADS = 128,
};

/* Large enough that neither L2 nor the launch shows in the time. */
static const int64_t MOST_READ_BYTES = INT64_C(8) << 30;

typedef struct {
    const cuda_backend *gpu;
    int64_t blocks;
    void **args;
    void *function;
} tool;

static fata_status find_kernel(cuda_backend *gpu, void **module, void (*write_source)(strbuf *),
                               const char *name, void **function, fata_error *err) {
    TRY(cuda_enter(gpu, err));
    if (!*module) {
        strbuf source = {0};
        write_source(&source);
        fata_status status = cuda_load_module(gpu, source.text, module, err);
        strbuf_free(&source);
        TRY(status);
    }
    return driver_check(gpu->cu->function_get(function, *module, name), "find a kernel", err);
}

static fata_status find_tool(cuda_backend *gpu, const char *name, tool *t, fata_error *err) {
    return find_kernel(gpu, &gpu->tools, cuda_emit_tools, name, &t->function, err);
}

static void emit_patcher(strbuf *source) {
    emit_device_file(source, "patch.h");
    emit_device_file(source, "patch.cuh");
}

fata_status cuda_patch(backend *b, const patch_list *list, fata_error *err) {
    cuda_backend *gpu = (cuda_backend *)b;
    void *function;
    TRY(find_kernel(gpu, &gpu->patcher, emit_patcher, "apply_patches", &function, err));
    return driver_check(gpu->cu->launch(function, (unsigned)list->count, 1, 1, PATCH_THREADS, 1, 1,
                                        0, gpu->stream, (void *[]){(void *)list}, NULL),
                        "write to the GPU", err);
}

static int launch_tool(void *user, int ordinal) {
    const tool *t = user;
    (void)ordinal;
    return t->gpu->cu->launch(t->function, (unsigned)t->blocks, 1, 1, TOOL_THREADS, 1, 1, 0,
                              t->gpu->stream, t->args, NULL);
}

fata_status cuda_randomize(backend *b, void *to, const random_fill *fill, fata_error *err) {
    cuda_backend *gpu = (cuda_backend *)b;
    char name[32];
    snprintf(name, sizeof name, "randomize_%s", dtype_table[fill->type].name);
    tool t = {gpu, (int64_t)gpu->device.workers * FILL_BLOCKS_A_WORKER,
              (void *[]){&to, (void *)fill}, NULL};
    TRY(find_tool(gpu, name, &t, err));
    return cuda_finish(gpu, launch_tool(&t, 0), "make random weights", err);
}

fata_status cuda_read_bandwidth(backend *b, double *bytes_per_second, fata_error *err) {
    cuda_backend *gpu = (cuda_backend *)b;
    TRY(cuda_enter(gpu, err));
    int64_t blocks = MIN(MOST_READ_BYTES, b->calls->free_bytes(b) / 2) / READ_BYTES_A_BLOCK;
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
    TRY_OR_DONE(b->calls->allocate(b, blocks * READ_BYTES_A_BLOCK, &memory, err));
    TRY_OR_DONE(cuda_randomize(b, memory, &words, err));
    TRY_OR_DONE(find_tool(gpu, "read_all", &t, err));
    TRY_OR_DONE(cuda_time(gpu, launch_tool, &t, READ_RUNS, &ms, err));
    *bytes_per_second = (double)(blocks * READ_BYTES_A_BLOCK) * 1e3 / ms;
done:
    b->calls->release(b, memory);
    return status;
}

static fata_status queue_coding(cuda_backend *gpu, const char *name, const matrix_slice *slice,
                                int threads_a_qblock, fata_error *err) {
    tool t = {0};
    TRY(find_tool(gpu, name, &t, err));
    unsigned blocks = (unsigned)ceil_div(slice_qblocks(slice) * threads_a_qblock, CODING_THREADS);
    return driver_check(gpu->cu->launch(t.function, blocks, 1, 1, CODING_THREADS, 1, 1, 0,
                                        gpu->stream, (void *[]){(void *)slice}, NULL),
                        "launch a kernel", err);
}

fata_status cuda_encode(backend *b, const matrix_slice *slice, fata_error *err) {
    cuda_backend *gpu = (cuda_backend *)b;
    TRY(queue_coding(gpu, "encode", slice, 1, err));
    return cuda_finish(gpu, 0, "encode weights", err);
}

fata_status cuda_expand(backend *b, const matrix_slice *slice, fata_error *err) {
    cuda_backend *gpu = (cuda_backend *)b;
    TRY(queue_coding(gpu, "expand", slice, 32, err));
    return cuda_finish(gpu, 0, "expand weights", err);
}
