/* The state of the emulated GPU. Launches run on whichever host thread is in the driver.
 *
 * Each CUDA thread is a fiber. In a round, each warp of each resident launch runs until all its
 * lanes wait or have yielded, and then virtual time moves on, for all devices alike. With one host
 * thread nothing depends on the host's clock, so runs repeat exactly. */
#ifndef FATA_EMULATOR_GPU_H
#define FATA_EMULATOR_GPU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "device/machine.h"

enum {
    MAX_DEVICES = 16,
    ALL_DEVICES = -1, /* Also the owner of mapped host memory. */
    MAX_SMS = 1024,
    SM_THREADS = 2048,
    SM_BLOCKS = 32,
    MAX_BLOCK_THREADS = 1024,
    MAX_CLUSTER_BLOCKS = 16,
    NAMED_BARRIERS = 16,
    MAX_SHARED_BYTES = 227 * 1024,
    RESERVED_SHARED_BYTES = 1024, /* Before a block's own, as on an H100. */
    SM_SHARED_BYTES = MAX_SHARED_BYTES + RESERVED_SHARED_BYTES,
    GARBAGE = 0xff, /* NaN in every real type. */
};

enum {
    CUDA_OK = 0,
    CUDA_INVALID_VALUE = 1,
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_INVALID_DEVICE = 101,
    CUDA_INVALID_IMAGE = 200,
    CUDA_INVALID_CONTEXT = 201,
    CUDA_INVALID_HANDLE = 400,
    CUDA_ILLEGAL_STATE = 401,
    CUDA_NOT_FOUND = 500,
    CUDA_NOT_READY = 600,
    CUDA_PEER_ALREADY_ENABLED = 704,
    CUDA_LAUNCH_FAILED = 719,
    CUDA_COOPERATIVE_TOO_LARGE = 720,
    CUDA_CAPTURE_UNSUPPORTED = 900,
    CUDA_INVALID_CLUSTER_SIZE = 912,
};

typedef struct {
    unsigned arrived, expected, generation;
} barrier;

typedef struct {
    emu_identity identity; /* First, so that emu_self is the fiber too. */
    void *stack_pointer;   /* While it is not running. */
    char *stack;
    struct warp *warp;
    const char *waits_for; /* NULL while it runs or polls. */
    unsigned groups_committed, groups_landed;
    unsigned cluster_generation;
    bool cluster_arrived;
} fiber;

/* The masks have a bit for each lane. */
typedef struct warp {
    unsigned alive;
    unsigned ready;   /* In this round. */
    unsigned yielded; /* Ready in the next. */
    unsigned meeting; /* In emu_meet. */
    unsigned barred;  /* At a barrier. */
    struct block *block;
    unsigned masks[EMU_LANES];
    emu_resolver *resolvers[EMU_LANES];
    void *offers[EMU_LANES];
    fiber lanes[EMU_LANES];
} warp;

typedef struct block {
    struct block *cluster; /* Its first block; the others follow. */
    warp *warps;
    unsigned live_warps, sm;
    char *shared;
    barrier barriers[NAMED_BARRIERS];
    barrier cluster_barrier; /* Of the cluster's first block. */
    int copies_in_flight;
} block;

typedef struct {
    const emu_kernel *kernel;
    const char *name;
    const char *module_path;
    const char *module_base;
    int device;
    emu_index grid_size, block_size;
    unsigned shared_bytes, cluster_size;
    unsigned resident_blocks; /* A multiple of the cluster's size. */
    void **params;
} launch;

typedef struct {
    bool reaches[MAX_DEVICES]; /* The peers whose memory it may use. */
} context;

typedef struct {
    int devices;
    context contexts[MAX_DEVICES];
    int sms;       /* Of each device, as is the memory. */
    bool shared;   /* Another process may write to some of its memory. */
    uint64_t seed; /* 0 runs every warp in every round. */
    size_t memory_bytes;
    uint64_t now_ns, draws;
    uint64_t moves; /* Grows whenever work is queued or makes progress. */

    /* Of the launch whose turn it is. */
    struct wheel *wheel;
    const launch *launch;
    block *blocks;
    unsigned block_count, warps_a_block;
    char failure[200]; /* Empty until a launch fails. */
} gpu_state;

extern gpu_state gpu;

static inline fiber *running(void) {
    return (fiber *)emu_self;
}

static inline uint64_t volume(emu_index size) {
    return (uint64_t)size.x * size.y * size.z;
}

/* scheduler.c. Makes the launch resident, unless the SMs lack room for its first wave. Both
 * arguments must last until *ended is set. */
bool scheduler_start(const launch *l, bool *ended);
/* Runs the resident launches, and returns true as soon as one ends. Unless it `must_finish`,
 * time keeps its pace, and it gives up when all only poll or after `most_rounds`. */
bool scheduler_run(bool must_finish, int64_t most_rounds);
/* Gives up the processor, until something makes the running fiber ready again. */
void scheduler_pause(void);
__attribute__((noreturn)) void scheduler_abandon(void);
unsigned scheduler_draw(unsigned limit);
bool fiber_owns(const fiber *f, const void *address);

/* sync.c. Lets go whoever waited only for the running fiber. */
void sync_exit(void);

/* copies.c */
struct wheel *copies_new(void);
void copies_free(struct wheel *w);
void copies_land(void);
void copies_drop(void);

/* memory.c */
int memory_allocate(void **out, size_t bytes, int device);
int memory_release(void *start);
/* CUipcMemHandle. */
typedef struct {
    size_t bytes;
    char path[56];
} exported_memory;
/* For an allocation of whole pages. */
int memory_export(void *start, exported_memory *out);
int memory_import(const exported_memory *handle, void **out);
bool memory_holds(const void *start, size_t bytes);
size_t memory_used(int device);
/* Makes the pages that `device` may not use fault. ALL_DEVICES opens them all again. */
void memory_show(int device);
/* If the running launch may not use the device that has `address`, says so in gpu.failure. */
bool memory_refuses(const void *address);
/* Garbage that ends at a guard page, or within `alignment` of it. NULL on failure. */
char *guarded_new(size_t bytes, size_t alignment);
void guarded_free(char *start, size_t bytes, size_t alignment);

/* report.c. Reports go to stderr. */
/* Ends the running launch, for the reason in gpu.failure. */
__attribute__((noreturn)) void report_failure(void);
void report_waits(const char *heading);
void report_catch_signals(bool on);

#endif
