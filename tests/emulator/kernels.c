/* The part of CUDA's driver interface that loads kernels and launches them. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/util.h"
#include "driver.h"

enum {
    PORTABLE_CLUSTER_BLOCKS = 8,
    MAX_PARAM_BYTES = 4096,

    FUNCTION_SHARED_BYTES = 8,
    FUNCTION_CARVEOUT = 9,
    FUNCTION_LARGE_CLUSTERS = 14,
    LAUNCH_IGNORED = 0,
    LAUNCH_COOPERATIVE = 2,
    LAUNCH_CLUSTER_SIZE = 4,
    LAUNCH_PROGRAMMATIC = 6,
};

typedef struct {
    launch base; /* The parts that every launch of it shares. */
    unsigned most_shared_bytes, most_cluster_blocks;
} function;

typedef struct {
    arena arena;
    void *library;
    int file, device;
    const char *path;
    LIST(function *) functions;
} module;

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

/* ---- Modules */

static int free_module(module *m) {
    if (m->library) {
        dlclose(m->library);
    }
    close(m->file);
    arena_free(&m->arena);
    free(m);
    return CUDA_OK;
}

EMU_API int cuModuleUnload(module *m) {
    pthread_mutex_lock(&streams_lock);
    streams_drain(m->device);
    return unlock(free_module(m));
}

static int load_module(module **out, const char *image) {
    emu_image header;
    if (strncmp(image, EMU_IMAGE_MAGIC, sizeof header.magic) != 0) {
        return CUDA_INVALID_IMAGE;
    }
    memcpy(&header, image, sizeof header);
    module *m = xcalloc(1, sizeof *m);
    m->device = current_device();
    m->file = memfd_create("kernel", MFD_CLOEXEC);
    /* By this name addr2line and debuggers can read it too. */
    m->path = arena_printf(&m->arena, "/proc/%d/fd/%d", getpid(), m->file);
    if (write(m->file, image + sizeof header, header.bytes) == (ssize_t)header.bytes) {
        m->library = dlopen(m->path, RTLD_NOW);
    }
    if (!m->library) {
        free_module(m);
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
                                .module_base = info.dli_fbase,
                                .device = m->device},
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
    if (config->grid_size.x > INT32_MAX || config->grid_size.y > UINT16_MAX ||
        config->grid_size.z > UINT16_MAX) {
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
