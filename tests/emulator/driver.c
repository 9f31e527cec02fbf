/* CUDA's driver interface, on the emulated GPU. Work runs when it is queued, so every stream is
 * always idle. As on a real card, a failed launch fails every later call. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/util.h"
#include "gpu.h"

enum {
    DEFAULT_SMS = 8,
    DEFAULT_MEMORY_MB = 2048,
    SM_THREADS = 2048,
    SM_BLOCKS = 32,
    SM_SHARED_BYTES = MAX_SHARED_BYTES + RESERVED_SHARED_BYTES,
    DEFAULT_SHARED_BYTES = 48 * 1024,
    PORTABLE_CLUSTER_BLOCKS = 8,
    MAX_PARAM_BYTES = 4096,

    FUNCTION_SHARED_BYTES = 8,
    FUNCTION_CARVEOUT = 9,
    FUNCTION_LARGE_CLUSTERS = 14,
    LAUNCH_IGNORED = 0,
    LAUNCH_COOPERATIVE = 2,
    LAUNCH_CLUSTER_SIZE = 4,
    LAUNCH_PROGRAMMATIC = 6,
    LAST_DEFAULT_STREAM = 2, /* The handles 0, 1 and 2 all name default streams. */
};

typedef struct {
    launch base; /* The parts that every launch of it shares. */
    unsigned most_shared_bytes, most_cluster_blocks;
} function;

typedef struct {
    arena arena;
    void *library;
    int file;
    const char *path;
    LIST(function *) functions;
} module;

typedef struct {
    bool recorded;
    uint64_t at_ns;
} event;

/* One of a launch, a copy, a fill and an event's record. */
typedef struct {
    launch launch;
    void *to;
    const void *from;
    size_t bytes;
    unsigned char fill;
    event *event;
} work;

typedef struct {
    arena arena;
    LIST(work) work;
} graph;

typedef struct {
    graph *capture;
} stream;

typedef struct {
    int id;
    union {
        emu_index cluster_size;
        int flag;
        uint64_t room[8];
    };
} launch_attribute;

typedef struct {
    emu_index grid_size, block_size;
    unsigned shared_bytes;
    stream *stream;
    const launch_attribute *attributes;
    unsigned attribute_count;
} launch_config;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local void *current_context;

static int context_state(void) {
    return gpu.failure[0] ? CUDA_LAUNCH_FAILED : current_context ? CUDA_OK : CUDA_INVALID_CONTEXT;
}

static int unlock(int result) {
    pthread_mutex_unlock(&lock);
    return result;
}

/* The result of `call`, which is made under the lock and only in a working context. */
#define IN_CONTEXT(call) \
    (pthread_mutex_lock(&lock), unlock(context_state() ? context_state() : (call)))

/* ---- The device */

static int64_t setting(const char *name, int64_t otherwise) {
    const char *text = getenv(name);
    return text && *text ? strtoll(text, NULL, 10) : otherwise;
}

EMU_API int cuInit(unsigned flags) {
    int64_t sms = setting("FATA_EMULATOR_SMS", DEFAULT_SMS);
    int64_t memory_mb = setting("FATA_EMULATOR_MEMORY_MB", DEFAULT_MEMORY_MB);
    if (flags || sms < 1 || sms > 1024 || memory_mb < 1 || memory_mb > INT32_MAX) {
        return CUDA_INVALID_VALUE;
    }
    gpu.sms = (int)sms;
    gpu.memory_bytes = (size_t)memory_mb << 20;
    gpu.seed = (uint64_t)setting("FATA_EMULATOR_SEED", 0);
    return CUDA_OK;
}

EMU_API int cuDriverGetVersion(int *version) {
    *version = (int)setting("FATA_EMULATOR_DRIVER", 13000);
    return CUDA_OK;
}

EMU_API int cuGetErrorString(int result, const char **text) {
    static const char *const texts[] = {
        [CUDA_OK] = "no error",
        [CUDA_INVALID_VALUE] = "invalid argument",
        [CUDA_OUT_OF_MEMORY] = "out of memory",
        [CUDA_INVALID_IMAGE] = "the kernel was not compiled for the emulator",
        [CUDA_INVALID_CONTEXT] = "invalid device context",
        [CUDA_INVALID_HANDLE] = "invalid resource handle",
        [CUDA_ILLEGAL_STATE] = "the operation cannot be performed in the present state",
        [CUDA_NOT_FOUND] = "named symbol not found",
        [CUDA_LAUNCH_FAILED] = gpu.failure,
        [CUDA_COOPERATIVE_TOO_LARGE] = "too many blocks in cooperative launch",
        [CUDA_CAPTURE_UNSUPPORTED] = "operation not permitted when stream is capturing",
        [CUDA_INVALID_CLUSTER_SIZE] = "invalid cluster size",
    };
    *text = result >= 0 && result < COUNT_OF(texts) ? texts[result] : NULL;
    return *text ? CUDA_OK : CUDA_INVALID_VALUE;
}

EMU_API int cuDeviceGetCount(int *count) {
    *count = 1;
    return CUDA_OK;
}

EMU_API int cuDeviceGet(int *device, int ordinal) {
    *device = 0;
    return ordinal ? CUDA_INVALID_VALUE : CUDA_OK;
}

EMU_API int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, (size_t)size, "Emulated GPU");
    return device ? CUDA_INVALID_VALUE : CUDA_OK;
}

EMU_API int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int arch = (int)setting("FATA_EMULATOR_ARCH", 90);
    const int values[][2] = {
        {1, MAX_BLOCK_THREADS}, {8, DEFAULT_SHARED_BYTES},
        {10, EMU_LANES},        {16, gpu.sms},
        {38, 50 << 20},                          /* L2's bytes. */
        {39, SM_THREADS},       {75, arch / 10}, /* The architecture, major... */
        {76, arch % 10},                         /* ...and minor. */
        {81, SM_SHARED_BYTES},  {95, 1},         /* Cooperative launches. */
        {97, MAX_SHARED_BYTES}, {120, 1},        /* Clusters. */
    };
    for (int i = 0; i < COUNT_OF(values) && device == 0; i++) {
        if (values[i][0] == attribute) {
            *value = values[i][1];
            return CUDA_OK;
        }
    }
    return CUDA_INVALID_VALUE;
}

EMU_API int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    *bytes = gpu.memory_bytes;
    return device ? CUDA_INVALID_VALUE : CUDA_OK;
}

EMU_API int cuDevicePrimaryCtxRetain(void **context, int device) {
    *context = &gpu;
    return device ? CUDA_INVALID_VALUE : CUDA_OK;
}

EMU_API int cuDevicePrimaryCtxRelease_v2(int device) {
    return device ? CUDA_INVALID_VALUE : CUDA_OK;
}

EMU_API int cuCtxSetCurrent(void *context) {
    current_context = context;
    return CUDA_OK;
}

EMU_API int cuCtxGetCurrent(void **context) {
    *context = current_context;
    return CUDA_OK;
}

EMU_API int cuCtxSynchronize(void) {
    return IN_CONTEXT(CUDA_OK);
}

/* ---- Streams, graphs and events */

static graph *capture_of(const stream *s) {
    return (uintptr_t)s > LAST_DEFAULT_STREAM ? s->capture : NULL;
}

static int perform(const work *w) {
    if (w->launch.kernel) {
        return scheduler_run(&w->launch) ? CUDA_OK : CUDA_LAUNCH_FAILED;
    }
    if (w->event) {
        *w->event = (event){true, gpu.now_ns};
    } else if (w->from) {
        memmove(w->to, w->from, w->bytes);
    } else if (w->bytes) {
        memset(w->to, w->fill, w->bytes);
    }
    return CUDA_OK;
}

/* A graph has its own copy of a launch's parameters. */
static int graph_add(graph *g, work w) {
    const emu_kernel *kernel = w.launch.kernel;
    if (kernel) {
        void **params = ARENA_NEW(&g->arena, void *, kernel->param_count);
        for (int i = 0; i < kernel->param_count; i++) {
            params[i] = arena_copy(&g->arena, w.launch.params[i], kernel->param_bytes[i]);
        }
        w.launch.params = params;
    }
    LIST_PUSH(&g->arena, g->work, w);
    return CUDA_OK;
}

static int queue(const stream *s, work w) {
    return capture_of(s) ? graph_add(s->capture, w) : perform(&w);
}

EMU_API int cuStreamCreate(stream **out, unsigned flags) {
    *out = xcalloc(1, sizeof **out);
    return flags > 1 ? CUDA_INVALID_VALUE : CUDA_OK;
}

EMU_API int cuStreamDestroy_v2(stream *s) {
    free(s);
    return CUDA_OK;
}

EMU_API int cuStreamSynchronize(const stream *s) {
    return IN_CONTEXT(capture_of(s) ? CUDA_CAPTURE_UNSUPPORTED : CUDA_OK);
}

EMU_API int cuStreamQuery(const stream *s) {
    return cuStreamSynchronize(s);
}

EMU_API int cuStreamWaitEvent(const stream *s, const event *e, unsigned flags) {
    (void)s, (void)flags;
    return IN_CONTEXT(e ? CUDA_OK : CUDA_INVALID_HANDLE);
}

EMU_API int cuStreamBeginCapture_v2(stream *s, int mode) {
    (void)mode;
    if ((uintptr_t)s <= LAST_DEFAULT_STREAM) {
        return CUDA_CAPTURE_UNSUPPORTED;
    }
    if (s->capture) {
        return CUDA_ILLEGAL_STATE;
    }
    s->capture = xcalloc(1, sizeof *s->capture);
    return CUDA_OK;
}

EMU_API int cuStreamEndCapture(stream *s, graph **out) {
    *out = capture_of(s);
    if (!*out) {
        return CUDA_ILLEGAL_STATE;
    }
    s->capture = NULL;
    return CUDA_OK;
}

EMU_API int cuGraphInstantiateWithFlags(graph **out, const graph *g, unsigned long long flags) {
    (void)flags;
    *out = xcalloc(1, sizeof **out);
    for (int i = 0; i < g->work.count; i++) {
        graph_add(*out, g->work.at[i]);
    }
    return CUDA_OK;
}

EMU_API int cuGraphLaunch(const graph *g, const stream *s) {
    int result = capture_of(s) ? CUDA_CAPTURE_UNSUPPORTED : CUDA_OK;
    for (int i = 0; i < g->work.count && result == CUDA_OK; i++) {
        result = IN_CONTEXT(perform(&g->work.at[i]));
    }
    return result;
}

EMU_API int cuGraphDestroy(graph *g) {
    arena_free(&g->arena);
    free(g);
    return CUDA_OK;
}

EMU_API int cuGraphExecDestroy(graph *g) {
    return cuGraphDestroy(g);
}

EMU_API int cuEventCreate(event **out, unsigned flags) {
    (void)flags;
    *out = xcalloc(1, sizeof **out);
    return CUDA_OK;
}

EMU_API int cuEventDestroy_v2(event *e) {
    free(e);
    return CUDA_OK;
}

EMU_API int cuEventRecord(event *e, const stream *s) {
    return IN_CONTEXT(e ? queue(s, (work){.event = e}) : CUDA_INVALID_HANDLE);
}

EMU_API int cuEventSynchronize(const event *e) {
    return IN_CONTEXT(e ? CUDA_OK : CUDA_INVALID_HANDLE);
}

EMU_API int cuEventQuery(const event *e) {
    return cuEventSynchronize(e);
}

EMU_API int cuEventElapsedTime(float *ms, const event *begin, const event *end) {
    *ms = (float)(int64_t)(end->at_ns - begin->at_ns) / 1e6F;
    return IN_CONTEXT(begin->recorded && end->recorded ? CUDA_OK : CUDA_INVALID_HANDLE);
}

/* ---- Memory */

EMU_API int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = gpu.memory_bytes;
    return IN_CONTEXT((*free_bytes = gpu.memory_bytes - memory_used(), CUDA_OK));
}

EMU_API int cuMemAlloc_v2(void **out, size_t bytes) {
    return IN_CONTEXT(memory_allocate(out, bytes, bytes));
}

EMU_API int cuMemFree_v2(void *start) {
    return IN_CONTEXT(memory_release(start));
}

EMU_API int cuMemHostAlloc(void **out, size_t bytes, unsigned flags) {
    (void)flags;
    return IN_CONTEXT(memory_allocate(out, bytes, 0));
}

EMU_API int cuMemFreeHost(void *start) {
    return cuMemFree_v2(start);
}

/* `device` is the end of the transfer that must lie in device memory. */
static int transfer(const stream *s, const void *device, work w) {
    return IN_CONTEXT(!w.bytes || memory_holds(device, w.bytes) ? queue(s, w) : CUDA_INVALID_VALUE);
}

EMU_API int cuMemsetD8Async(void *to, unsigned char value, size_t bytes, const stream *s) {
    return transfer(s, to, (work){.to = to, .bytes = bytes, .fill = value});
}

EMU_API int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, const stream *s) {
    return transfer(s, to, (work){.to = to, .from = from, .bytes = bytes});
}

EMU_API int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, const stream *s) {
    return transfer(s, from, (work){.to = to, .from = from, .bytes = bytes});
}

EMU_API int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, const stream *s) {
    int result = IN_CONTEXT(!bytes || memory_holds(from, bytes) ? CUDA_OK : CUDA_INVALID_VALUE);
    return result ? result : cuMemcpyHtoDAsync_v2(to, from, bytes, s);
}

/* ---- Modules */

EMU_API int cuModuleUnload(module *m) {
    if (m->library) {
        dlclose(m->library);
    }
    close(m->file);
    arena_free(&m->arena);
    free(m);
    return CUDA_OK;
}

static int load_module(module **out, const char *image) {
    emu_image header;
    if (strncmp(image, EMU_IMAGE_MAGIC, sizeof header.magic) != 0) {
        return CUDA_INVALID_IMAGE;
    }
    memcpy(&header, image, sizeof header);
    module *m = xcalloc(1, sizeof *m);
    m->file = memfd_create("kernel", MFD_CLOEXEC);
    /* By this name addr2line and debuggers can read it too. */
    m->path = arena_printf(&m->arena, "/proc/%d/fd/%d", getpid(), m->file);
    if (write(m->file, image + sizeof header, header.bytes) == (ssize_t)header.bytes) {
        m->library = dlopen(m->path, RTLD_NOW);
    }
    if (!m->library) {
        cuModuleUnload(m);
        return CUDA_INVALID_IMAGE;
    }
    *out = m;
    return CUDA_OK;
}

EMU_API int cuModuleLoadData(module **out, const void *image) {
    return IN_CONTEXT(load_module(out, image));
}

static int find_function(function **out, module *m, const char *name) {
    for (int i = 0; i < m->functions.count; i++) {
        if (strcmp(m->functions.at[i]->base.name, name) == 0) {
            *out = m->functions.at[i];
            return CUDA_OK;
        }
    }
    const emu_kernel *kernel = dlsym(m->library, arena_printf(&m->arena, "emu_kernel_%s", name));
    Dl_info info;
    if (!kernel || !dladdr(kernel, &info)) {
        return CUDA_NOT_FOUND;
    }
    *out = ARENA_NEW(&m->arena, function, 1);
    **out = (function){.base = {.kernel = kernel,
                                .name = arena_printf(&m->arena, "%s", name),
                                .module_path = m->path,
                                .module_base = info.dli_fbase},
                       .most_shared_bytes = DEFAULT_SHARED_BYTES,
                       .most_cluster_blocks = PORTABLE_CLUSTER_BLOCKS};
    LIST_PUSH(&m->arena, m->functions, *out);
    return CUDA_OK;
}

EMU_API int cuModuleGetFunction(function **out, module *m, const char *name) {
    return IN_CONTEXT(find_function(out, m, name));
}

EMU_API int cuFuncSetAttribute(function *f, int attribute, int value) {
    if (attribute == FUNCTION_SHARED_BYTES && value >= 0 && value <= MAX_SHARED_BYTES) {
        f->most_shared_bytes = (unsigned)value;
    } else if (attribute == FUNCTION_LARGE_CLUSTERS) {
        f->most_cluster_blocks = value ? MAX_CLUSTER_BLOCKS : PORTABLE_CLUSTER_BLOCKS;
    } else if (attribute != FUNCTION_CARVEOUT) {
        return CUDA_INVALID_VALUE;
    }
    return CUDA_OK;
}

/* ---- Launches */

static unsigned blocks_an_sm(uint64_t threads, size_t shared_bytes) {
    uint64_t by_threads = SM_THREADS / (uint64_t)round_up((int64_t)threads, EMU_LANES);
    uint64_t by_shared = SM_SHARED_BYTES / (shared_bytes + RESERVED_SHARED_BYTES);
    return (unsigned)MIN(SM_BLOCKS, MIN(by_threads, by_shared));
}

static int describe_launch(const launch_config *config, const function *f, launch *out,
                           bool *cooperative) {
    emu_index cluster = {1, 1, 1};
    *cooperative = false;
    for (unsigned i = 0; i < config->attribute_count; i++) {
        const launch_attribute *attribute = &config->attributes[i];
        if (attribute->id == LAUNCH_CLUSTER_SIZE) {
            cluster = attribute->cluster_size;
        } else if (attribute->id == LAUNCH_COOPERATIVE) {
            *cooperative = attribute->flag;
        } else if (attribute->id != LAUNCH_PROGRAMMATIC && attribute->id != LAUNCH_IGNORED) {
            return CUDA_INVALID_VALUE;
        }
    }
    const emu_kernel *kernel = f->base.kernel;
    uint64_t threads = volume(config->block_size);
    unsigned param_bytes = 0;
    for (int i = 0; i < kernel->param_count; i++) {
        param_bytes += kernel->param_bytes[i];
    }
    if (threads < 1 || threads > (uint64_t)kernel->most_threads || !volume(config->grid_size) ||
        config->shared_bytes > f->most_shared_bytes || param_bytes > MAX_PARAM_BYTES) {
        return CUDA_INVALID_VALUE;
    }
    /* Clusters lie along x only. */
    if (cluster.x < 1 || cluster.x > f->most_cluster_blocks || volume(cluster) != cluster.x ||
        config->grid_size.x % cluster.x) {
        return CUDA_INVALID_CLUSTER_SIZE;
    }
    *out = f->base;
    out->grid_size = config->grid_size;
    out->block_size = config->block_size;
    out->shared_bytes = config->shared_bytes;
    out->cluster_size = cluster.x;
    out->resident_blocks =
        (unsigned)gpu.sms * blocks_an_sm(threads, config->shared_bytes) / cluster.x * cluster.x;
    return CUDA_OK;
}

EMU_API int cuOccupancyMaxActiveClusters(int *count, const function *f,
                                         const launch_config *config) {
    launch l;
    bool cooperative;
    int result = describe_launch(config, f, &l, &cooperative);
    *count = result ? 0 : (int)(l.resident_blocks / l.cluster_size);
    return result;
}

EMU_API int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count, const function *f, int threads,
                                                        size_t shared_bytes) {
    *count = threads < 1 || shared_bytes > f->most_shared_bytes
                 ? 0
                 : (int)blocks_an_sm((uint64_t)threads, shared_bytes);
    return threads < 1 ? CUDA_INVALID_VALUE : CUDA_OK;
}

EMU_API int cuLaunchKernelEx(const launch_config *config, const function *f, void **params,
                             void **extra) {
    launch l;
    bool cooperative;
    int result = extra ? CUDA_INVALID_VALUE : describe_launch(config, f, &l, &cooperative);
    if (result) {
        return result;
    }
    if (!l.resident_blocks) {
        return CUDA_INVALID_CLUSTER_SIZE;
    }
    if (cooperative && volume(l.grid_size) > l.resident_blocks) {
        return CUDA_COOPERATIVE_TOO_LARGE;
    }
    l.params = params;
    return IN_CONTEXT(queue(config->stream, (work){.launch = l}));
}

EMU_API int cuLaunchKernel(const function *f, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                           unsigned block_x, unsigned block_y, unsigned block_z,
                           unsigned shared_bytes, stream *s, void **params, void **extra) {
    launch_config config = {
        {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, s, NULL, 0};
    return cuLaunchKernelEx(&config, f, params, extra);
}

EMU_API int cuLaunchCooperativeKernel(const function *f, unsigned grid_x, unsigned grid_y,
                                      unsigned grid_z, unsigned block_x, unsigned block_y,
                                      unsigned block_z, unsigned shared_bytes, stream *s,
                                      void **params) {
    launch_attribute together = {.id = LAUNCH_COOPERATIVE, .flag = 1};
    launch_config config = {
        {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, s, &together, 1};
    return cuLaunchKernelEx(&config, f, params, NULL);
}
