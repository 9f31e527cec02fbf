/* The state of the emulated GPU. One launch runs at a time, on the host thread that asked for it.
 *
 * Each CUDA thread is a fiber. In a round, each warp runs until all its lanes wait or have yielded,
 * and then virtual time moves on. Nothing depends on the host's clock, so runs repeat exactly. */
#ifndef FATA_EMULATOR_GPU_H
#define FATA_EMULATOR_GPU_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "device/machine.h"

enum {
    MAX_BLOCK_THREADS = 1024,
    MAX_CLUSTER_BLOCKS = 16,
    NAMED_BARRIERS = 16,
    MAX_SHARED_BYTES = 227 * 1024,
    RESERVED_SHARED_BYTES = 1024, /* Before a block's own, as on an H100. */
    GARBAGE = 0xff,               /* NaN in every real type. */
};

enum {
    CUDA_OK = 0,
    CUDA_INVALID_VALUE = 1,
    CUDA_OUT_OF_MEMORY = 2,
    CUDA_INVALID_IMAGE = 200,
    CUDA_INVALID_CONTEXT = 201,
    CUDA_INVALID_HANDLE = 400,
    CUDA_ILLEGAL_STATE = 401,
    CUDA_NOT_FOUND = 500,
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
    unsigned live_warps;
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
    emu_index grid_size, block_size;
    unsigned shared_bytes, cluster_size;
    unsigned resident_blocks; /* A multiple of the cluster's size. */
    void **params;
} launch;

typedef struct {
    int sms;
    uint64_t seed; /* 0 runs every warp in every round. */
    size_t memory_bytes;
    uint64_t now_ns, draws;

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

/* scheduler.c */
bool scheduler_run(const launch *l);
/* Gives up the processor, until something makes the running fiber ready again. */
void scheduler_pause(void);
__attribute__((noreturn)) void scheduler_abandon(void);
unsigned scheduler_draw(unsigned limit);
bool fiber_owns(const fiber *f, const void *address);

/* sync.c. Lets go whoever waited only for the running fiber. */
void sync_exit(void);

/* copies.c */
void copies_land(void);
void copies_drop(void);

/* memory.c */
int memory_allocate(void **out, size_t bytes, size_t device_bytes);
int memory_release(void *start);
bool memory_holds(const void *start, size_t bytes);
size_t memory_used(void);
/* Garbage that ends at a guard page, or within `alignment` of it. NULL on failure. */
char *guarded_new(size_t bytes, size_t alignment);
void guarded_free(char *start, size_t bytes, size_t alignment);

/* report.c. Reports go to stderr. */
void report_waits(const char *heading);
void report_catch_signals(bool on);

#endif
