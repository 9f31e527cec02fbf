/* The part of CUDA's driver interface that Fata uses. Handles and device addresses are pointers. */
#ifndef FATA_CUDA_RUNTIME_LIBRARIES_DRIVER_H
#define FATA_CUDA_RUNTIME_LIBRARIES_DRIVER_H

#include <stdint.h>

#include "base/error.h"

/* CUlaunchAttribute and CUlaunchConfig. */
typedef struct {
    int id;
    _Alignas(8) int value[16];
} launch_attribute;

typedef struct {
    unsigned grid[3], block[3];
    unsigned shared_bytes;
    void *stream;
    const launch_attribute *attributes;
    unsigned attribute_count;
} launch_config;

typedef struct {
    char bytes[64];
} memory_handle;

// clang-format off
#define DRIVER_CALLS(X)                                                                           \
    X(init, "cuInit", unsigned)                                                                   \
    X(version, "cuDriverGetVersion", int *)                                                       \
    X(error_text, "cuGetErrorString", int, const char **)                                         \
    X(device_count, "cuDeviceGetCount", int *)                                                    \
    X(device_get, "cuDeviceGet", int *, int)                                                      \
    X(device_name, "cuDeviceGetName", char *, int, int)                                           \
    X(device_attribute, "cuDeviceGetAttribute", int *, int, int)                                  \
    X(device_memory, "cuDeviceTotalMem_v2", size_t *, int)                                        \
    X(device_id, "cuDeviceGetUuid_v2", void *, int)                                               \
    X(device_reaches, "cuDeviceCanAccessPeer", int *, int, int)                                   \
    X(context_reach, "cuCtxEnablePeerAccess", void *, unsigned)                                   \
    X(context_retain, "cuDevicePrimaryCtxRetain", void **, int)                                   \
    X(context_release, "cuDevicePrimaryCtxRelease_v2", int)                                       \
    X(context_set, "cuCtxSetCurrent", void *)                                                     \
    X(memory_info, "cuMemGetInfo_v2", size_t *, size_t *)                                         \
    X(allocate, "cuMemAlloc_v2", void **, size_t)                                                 \
    X(release, "cuMemFree_v2", void *)                                                            \
    X(memory_export, "cuIpcGetMemHandle", memory_handle *, void *)                                \
    X(memory_map, "cuIpcOpenMemHandle_v2", void **, memory_handle, unsigned)                      \
    X(memory_unmap, "cuIpcCloseMemHandle", void *)                                                \
    X(host_allocate, "cuMemHostAlloc", void **, size_t, unsigned)                                 \
    X(host_release, "cuMemFreeHost", void *)                                                      \
    X(fill, "cuMemsetD8Async", void *, unsigned char, size_t, void *)                             \
    X(upload, "cuMemcpyHtoDAsync_v2", void *, const void *, size_t, void *)                       \
    X(download, "cuMemcpyDtoHAsync_v2", void *, const void *, size_t, void *)                     \
    X(stream_new, "cuStreamCreate", void **, unsigned)                                            \
    X(stream_free, "cuStreamDestroy_v2", void *)                                                  \
    X(stream_query, "cuStreamQuery", void *)                                                      \
    X(stream_wait, "cuStreamSynchronize", void *)                                                 \
    X(event_new, "cuEventCreate", void **, unsigned)                                              \
    X(event_free, "cuEventDestroy_v2", void *)                                                    \
    X(event_record, "cuEventRecord", void *, void *)                                              \
    X(event_elapsed, "cuEventElapsedTime", float *, void *, void *)                               \
    X(module_load, "cuModuleLoadData", void **, const void *)                                     \
    X(module_unload, "cuModuleUnload", void *)                                                    \
    X(function_get, "cuModuleGetFunction", void **, void *, const char *)                         \
    X(function_set, "cuFuncSetAttribute", void *, int, int)                                       \
    X(tensor_map_encode, "cuTensorMapEncodeTiled", void *, int, unsigned, void *,                 \
      const uint64_t *, const uint64_t *, const unsigned *, const unsigned *, int, int, int, int) \
    X(launch, "cuLaunchKernel", void *, unsigned, unsigned, unsigned, unsigned, unsigned,         \
      unsigned, unsigned, void *, void **, void **)                                               \
    X(launch_together, "cuLaunchCooperativeKernel", void *, unsigned, unsigned, unsigned,         \
      unsigned, unsigned, unsigned, unsigned, void *, void **)                                    \
    X(launch_with, "cuLaunchKernelEx", const launch_config *, void *, void **, void **)           \
    X(capture_begin, "cuStreamBeginCapture_v2", void *, int)                                      \
    X(capture_end, "cuStreamEndCapture", void *, void **)                                         \
    X(graph_free, "cuGraphDestroy", void *)                                                       \
    X(graph_instantiate, "cuGraphInstantiateWithFlags", void **, void *, unsigned long long)      \
    X(instance_launch, "cuGraphLaunch", void *, void *)                                           \
    X(instance_free, "cuGraphExecDestroy", void *)
// clang-format on

#define DRIVER_FIELD(field, symbol, ...) int (*(field))(__VA_ARGS__);
typedef struct {
    DRIVER_CALLS(DRIVER_FIELD)
} driver;

enum {
    CU_OUT_OF_MEMORY = 2,
    CU_NOT_READY = 600,
    CU_PEER_ALREADY_ENABLED = 704,
    CU_ATTRIBUTE_SMS = 16,
    CU_ATTRIBUTE_INTEGRATED = 18,
    CU_ATTRIBUTE_MAJOR = 75,
    CU_ATTRIBUTE_MINOR = 76,
    CU_ATTRIBUTE_SHARED_BYTES = 97,
    CU_FUNCTION_SHARED_BYTES = 8,
    CU_LAUNCH_COOPERATIVE = 2,
    CU_LAUNCH_CLUSTER = 4,
    CU_LAUNCH_EARLY = 6, /* Programmatic stream serialization. */
    FIRST_EARLY_LAUNCH_ARCH = 90,
    CU_MAP_WITH_PEER_ACCESS = 1,
    CU_MAP_OF_16_BITS = 1,
    CU_MAP_OF_32_BITS = 2,
    CU_MAP_OF_64_BITS = 4,
    CU_MAP_SWIZZLE_128 = 3,
    CU_MAP_PROMOTE_128 = 2, /* The bytes that L2 fetches at once. */
    CU_HOST_PORTABLE = 1,
    CU_HOST_MAPPED = 2,
    CU_STREAM_NON_BLOCKING = 1,
    CU_CAPTURE_THIS_THREAD = 1,
};

/* Loads and starts the driver once. Fails with the reason and the fix. */
fata_status driver_get(const driver **out, fata_error *err);

/* CUDA's version as 13000, or 0 without a driver. */
int driver_version(void);
/* The newest major version of CUDA whose cubins the driver can load. Without a driver, any. */
int driver_newest_major(void);

/* Turns a call's result into a status. `doing` completes "cannot ...". */
fata_status driver_check(int result, const char *doing, fata_error *err);

typedef struct {
    int handle;
    char name[96];
    int arch, sms, shared_bytes;
    int integrated; /* Its memory is the host's, as on DGX Spark and Jetson. */
    size_t memory_bytes;
} gpu_facts;

fata_status driver_describe(int ordinal, gpu_facts *out, fata_error *err);

#endif
