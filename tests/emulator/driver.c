/* CUDA's driver interface, on the emulated GPUs. As on a real card, a failed launch fails every
 * later call, though here it does so on every device. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/util.h"
#include "driver.h"

enum {
    DEFAULT_SMS = 8,
    DEFAULT_MEMORY_MB = 2048,
    UUID_BYTES = 16,
    LAST_DEFAULT_STREAM = 2, /* The handles 0, 1 and 2 all name default streams. */
};

typedef struct graph {
    arena arena;
    int device;
    LIST(work) work;
} graph;

static _Thread_local context *current_context;
static stream *default_streams[MAX_DEVICES]; /* Each opens at its first use. */

int current_device(void) {
    return (int)(current_context - gpu.contexts);
}

static int check_device(int device) {
    return device >= 0 && device < gpu.devices ? CUDA_OK : CUDA_INVALID_DEVICE;
}

int context_state(void) {
    return gpu.failure[0] ? CUDA_LAUNCH_FAILED : current_context ? CUDA_OK : CUDA_INVALID_CONTEXT;
}

/* ---- The device */

static int64_t setting(const char *name, int64_t otherwise) {
    const char *text = getenv(name);
    return text && *text ? strtoll(text, NULL, 10) : otherwise;
}

EMU_API int cuInit(unsigned flags) {
    int64_t sms = setting("FATA_EMULATOR_SMS", DEFAULT_SMS);
    int64_t memory_mb = setting("FATA_EMULATOR_MEMORY_MB", DEFAULT_MEMORY_MB);
    int64_t devices = setting("FATA_EMULATOR_DEVICES", 1);
    if (flags || devices < 1 || devices > MAX_DEVICES || sms < 1 || sms > MAX_SMS ||
        memory_mb < 1 || memory_mb > INT32_MAX) {
        return CUDA_INVALID_VALUE;
    }
    gpu.devices = (int)devices;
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
        [CUDA_INVALID_DEVICE] = "invalid device ordinal",
        [CUDA_INVALID_IMAGE] = "the kernel was not compiled for the emulator",
        [CUDA_INVALID_CONTEXT] = "invalid device context",
        [CUDA_INVALID_HANDLE] = "invalid resource handle",
        [CUDA_ILLEGAL_STATE] = "the operation cannot be performed in the present state",
        [CUDA_NOT_FOUND] = "named symbol not found",
        [CUDA_NOT_READY] = "device not ready",
        [CUDA_PEER_ALREADY_ENABLED] = "peer access is already enabled",
        [CUDA_LAUNCH_FAILED] = gpu.failure,
        [CUDA_COOPERATIVE_TOO_LARGE] = "too many blocks in cooperative launch",
        [CUDA_CAPTURE_UNSUPPORTED] = "operation not permitted when stream is capturing",
        [CUDA_INVALID_CLUSTER_SIZE] = "invalid cluster size",
    };
    *text = result >= 0 && result < COUNT_OF(texts) ? texts[result] : NULL;
    return *text ? CUDA_OK : CUDA_INVALID_VALUE;
}

EMU_API int cuDeviceGetCount(int *count) {
    *count = gpu.devices;
    return CUDA_OK;
}

EMU_API int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return check_device(ordinal);
}

EMU_API int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, (size_t)size, "Emulated GPU");
    return check_device(device);
}

EMU_API int cuDeviceGetUuid_v2(char *id, int device) {
    memset(id, device, UUID_BYTES);
    return check_device(device);
}

EMU_API int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int arch = (int)setting("FATA_EMULATOR_ARCH", 90);
    int integrated = (int)setting("FATA_EMULATOR_INTEGRATED", 0);
    const int values[][2] = {
        {1, MAX_BLOCK_THREADS}, {8, DEFAULT_SHARED_BYTES},
        {10, EMU_LANES},        {16, gpu.sms},
        {38, 50 << 20},                          /* L2's bytes. */
        {39, SM_THREADS},       {75, arch / 10}, /* The architecture, major... */
        {76, arch % 10},                         /* ...and minor. */
        {81, SM_SHARED_BYTES},  {95, 1},         /* Cooperative launches. */
        {97, MAX_SHARED_BYTES}, {120, 1},        /* Clusters. */
        {18, integrated},
    };
    for (int i = 0; i < COUNT_OF(values) && !check_device(device); i++) {
        if (values[i][0] == attribute) {
            *value = values[i][1];
            return CUDA_OK;
        }
    }
    return CUDA_INVALID_VALUE;
}

EMU_API int cuDeviceTotalMem_v2(size_t *bytes, int device) {
    *bytes = gpu.memory_bytes;
    return check_device(device);
}

EMU_API int cuDevicePrimaryCtxRetain(context **out, int device) {
    *out = check_device(device) ? NULL : &gpu.contexts[device];
    return check_device(device);
}

EMU_API int cuDevicePrimaryCtxRelease_v2(int device) {
    return check_device(device);
}

EMU_API int cuCtxSetCurrent(context *c) {
    pthread_mutex_lock(&streams_lock);
    current_context = c;
    streams_note_thread();
    return unlock(CUDA_OK);
}

EMU_API int cuCtxGetCurrent(context **out) {
    *out = current_context;
    return CUDA_OK;
}

EMU_API int cuCtxSynchronize(void) {
    return IN_CONTEXT(streams_drain(current_device()));
}

EMU_API int cuDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = device != peer;
    return check_device(device) ? CUDA_INVALID_DEVICE : check_device(peer);
}

static int enable_peer(const context *peer) {
    if (!peer || peer == current_context) {
        return peer ? CUDA_INVALID_DEVICE : CUDA_INVALID_CONTEXT;
    }
    bool *reaches = &current_context->reaches[peer - gpu.contexts];
    int result = *reaches ? CUDA_PEER_ALREADY_ENABLED : CUDA_OK;
    *reaches = true;
    return result;
}

EMU_API int cuCtxEnablePeerAccess(const context *peer, unsigned flags) {
    return IN_CONTEXT(flags ? CUDA_INVALID_VALUE : enable_peer(peer));
}

/* ---- Streams, graphs and events */

static graph *capture_of(const stream *s) {
    return (uintptr_t)s > LAST_DEFAULT_STREAM ? s->capture : NULL;
}

/* Turns a handle into a stream of the current context. */
static int resolve(stream **s) {
    if ((uintptr_t)*s <= LAST_DEFAULT_STREAM) {
        stream **own = &default_streams[current_device()];
        *s = *own = *own ? *own : stream_open(current_device());
    }
    return (*s)->device == current_device() ? CUDA_OK : CUDA_INVALID_HANDLE;
}

/* The same, for calls that a graph cannot hold. */
static int resolve_live(stream **s) {
    return capture_of(*s) ? CUDA_CAPTURE_UNSUPPORTED : resolve(s);
}

static int graph_add(graph *g, work w) {
    w = work_copy(&g->arena, w);
    LIST_PUSH(&g->arena, g->work, w);
    return CUDA_OK;
}

int queue(stream *s, work w) {
    if (resolve(&s) || (w.launch.kernel && w.launch.device != s->device) ||
        (w.event && w.event->device != s->device)) {
        return CUDA_INVALID_HANDLE;
    }
    if (s->capture) {
        return graph_add(s->capture, w);
    }
    stream_push(s, w);
    return streams_advance();
}

/* How the stand-ins for libraries queue their work. `call` gets a copy of the argument. */
EMU_API int emu_queue_call(stream *s, void (*call)(const void *), const void *argument,
                           size_t bytes) {
    return IN_CONTEXT(
        queue(s, (work){.call = call, .from = argument, .bytes = bytes, .stages = true}));
}

EMU_API int cuStreamCreate(stream **out, unsigned flags) {
    return IN_CONTEXT(flags > 1 ? CUDA_INVALID_VALUE
                                : (*out = stream_open(current_device()), CUDA_OK));
}

EMU_API int cuStreamDestroy_v2(stream *s) {
    if ((uintptr_t)s <= LAST_DEFAULT_STREAM) {
        return CUDA_INVALID_HANDLE;
    }
    pthread_mutex_lock(&streams_lock);
    stream_close(s);
    return unlock(CUDA_OK);
}

static int await_stream(stream *s, int (*await)(ticket)) {
    int result = resolve_live(&s);
    return result ? result : await(stream_last(s));
}

EMU_API int cuStreamSynchronize(stream *s) {
    return IN_CONTEXT(await_stream(s, streams_wait));
}

EMU_API int cuStreamQuery(stream *s) {
    return IN_CONTEXT(await_stream(s, streams_query));
}

EMU_API int cuStreamWaitEvent(stream *s, const event *e, unsigned flags) {
    if (flags || capture_of(s)) {
        return flags ? CUDA_INVALID_VALUE : CUDA_CAPTURE_UNSUPPORTED;
    }
    return IN_CONTEXT(e ? queue(s, (work){.awaited = e->record}) : CUDA_INVALID_HANDLE);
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
    s->capture->device = s->device;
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
    (*out)->device = g->device;
    for (int i = 0; i < g->work.count; i++) {
        graph_add(*out, g->work.at[i]);
    }
    return CUDA_OK;
}

static int queue_graph(const graph *g, stream *s) {
    int result = g->device == current_device() ? resolve_live(&s) : CUDA_INVALID_HANDLE;
    for (int i = 0; i < g->work.count && !result; i++) {
        stream_push(s, g->work.at[i]);
    }
    return result ? result : streams_advance();
}

EMU_API int cuGraphLaunch(const graph *g, stream *s) {
    return IN_CONTEXT(queue_graph(g, s));
}

EMU_API int cuGraphDestroy(graph *g) {
    arena_free(&g->arena);
    free(g);
    return CUDA_OK;
}

EMU_API int cuGraphExecDestroy(graph *g) {
    return cuGraphDestroy(g);
}

static int create_event(event **out) {
    *out = xcalloc(1, sizeof **out);
    (*out)->device = current_device();
    return CUDA_OK;
}

EMU_API int cuEventCreate(event **out, unsigned flags) {
    (void)flags;
    return IN_CONTEXT(create_event(out));
}

EMU_API int cuEventDestroy_v2(event *e) {
    pthread_mutex_lock(&streams_lock);
    streams_forget(e);
    free(e);
    return unlock(CUDA_OK);
}

EMU_API int cuEventRecord(event *e, stream *s) {
    return IN_CONTEXT(e ? queue(s, (work){.event = e}) : CUDA_INVALID_HANDLE);
}

EMU_API int cuEventSynchronize(const event *e) {
    return IN_CONTEXT(e ? streams_wait(e->record) : CUDA_INVALID_HANDLE);
}

EMU_API int cuEventQuery(const event *e) {
    return IN_CONTEXT(e ? streams_query(e->record) : CUDA_INVALID_HANDLE);
}

static int time_between(float *ms, const event *begin, const event *end) {
    if (!begin->record || !end->record || begin->device != end->device) {
        return CUDA_INVALID_HANDLE;
    }
    *ms = (float)(int64_t)(end->at_ns - begin->at_ns) / 1e6F;
    return streams_done(begin->record) && streams_done(end->record) ? CUDA_OK : CUDA_NOT_READY;
}

EMU_API int cuEventElapsedTime(float *ms, const event *begin, const event *end) {
    return IN_CONTEXT(time_between(ms, begin, end));
}

/* ---- Memory */

EMU_API int cuMemGetInfo_v2(size_t *free_bytes, size_t *total_bytes) {
    *total_bytes = gpu.memory_bytes;
    return IN_CONTEXT((*free_bytes = gpu.memory_bytes - memory_used(current_device()), CUDA_OK));
}

EMU_API int cuMemAlloc_v2(void **out, size_t bytes) {
    return IN_CONTEXT(memory_allocate(out, bytes, current_device()));
}

/* Any device's work may still use the memory. */
EMU_API int cuMemFree_v2(void *start) {
    return IN_CONTEXT(streams_drain(ALL_DEVICES) ? CUDA_LAUNCH_FAILED : memory_release(start));
}

EMU_API int cuIpcGetMemHandle(exported_memory *out, void *start) {
    return IN_CONTEXT(setting("FATA_EMULATOR_IPC", 1) ? memory_export(start, out)
                                                      : CUDA_INVALID_VALUE);
}

EMU_API int cuIpcOpenMemHandle_v2(void **out, exported_memory handle, unsigned flags) {
    return IN_CONTEXT(flags != 1 ? CUDA_INVALID_VALUE : memory_import(&handle, out));
}

EMU_API int cuIpcCloseMemHandle(void *start) {
    return cuMemFree_v2(start);
}

EMU_API int cuMemHostAlloc(void **out, size_t bytes, unsigned flags) {
    (void)flags;
    return IN_CONTEXT(memory_allocate(out, bytes, ALL_DEVICES));
}

EMU_API int cuMemFreeHost(void *start) {
    return cuMemFree_v2(start);
}

/* `device` is the end of the transfer that must lie in device memory. As in CUDA, the call is done
 * with pageable memory when it returns. */
static int transfer(stream *s, const void *device, work w) {
    if (w.bytes && !memory_holds(device, w.bytes)) {
        return CUDA_INVALID_VALUE;
    }
    w.stages = w.from && !capture_of(s) && !memory_holds(w.from, w.bytes);
    bool waits = w.bytes && !capture_of(s) && !memory_holds(w.to, w.bytes);
    int result = queue(s, w);
    return result || !waits ? result : await_stream(s, streams_wait);
}

EMU_API int cuMemsetD8Async(void *to, unsigned char value, size_t bytes, stream *s) {
    return IN_CONTEXT(transfer(s, to, (work){.to = to, .bytes = bytes, .fill = value}));
}

EMU_API int cuMemcpyHtoDAsync_v2(void *to, const void *from, size_t bytes, stream *s) {
    return IN_CONTEXT(transfer(s, to, (work){.to = to, .from = from, .bytes = bytes}));
}

EMU_API int cuMemcpyDtoHAsync_v2(void *to, const void *from, size_t bytes, stream *s) {
    return IN_CONTEXT(transfer(s, from, (work){.to = to, .from = from, .bytes = bytes}));
}

EMU_API int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t bytes, stream *s) {
    int result = IN_CONTEXT(!bytes || memory_holds(from, bytes) ? CUDA_OK : CUDA_INVALID_VALUE);
    return result ? result : cuMemcpyHtoDAsync_v2(to, from, bytes, s);
}
