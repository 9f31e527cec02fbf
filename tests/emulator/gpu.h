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
#include <string.h>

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
    SHARED_ALIGNMENT = 1024,
    RANK_SHIFT = 24,  /* Of the block's rank in a shared address. */
    CHUNK_BYTES = 16, /* What a swizzle moves as one. */
    GARBAGE = 0xff,   /* NaN in every real type. */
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
    unsigned stores_committed, products_committed; /* Groups of TMA stores, and of wgmma. */
    unsigned cluster_generation;
    bool cluster_arrived, has_fenced;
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
    uint8_t *awaited;     /* The copies in flight to each chunk of shared memory. */
    struct store *stores; /* The TMA's, until they reach global memory. */
    struct warpgroup *warpgroups[MAX_BLOCK_THREADS / 128]; /* Each is made at its first use. */
    int spare_registers; /* Given up by setmaxnreg, for each thread of a warpgroup. */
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

static inline unsigned shared_offset(unsigned address) {
    return (address & ((1U << RANK_SHIFT) - 1)) - RESERVED_SHARED_BYTES;
}

/* Within each span of 32, 64 or 128 bytes, the chunk's number is XORed with the low bits of the
 * 128-byte line's. A span of one chunk is no swizzle. Offsets and addresses agree in those bits. */
static inline unsigned swizzled(unsigned offset, unsigned span_bytes) {
    return offset ^ (offset >> 3 & (span_bytes - CHUNK_BYTES));
}

static inline float float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float from_16_bits(uint16_t bits, bool is_f16) {
    return is_f16 ? emu_from_f16(bits) : float_of((uint32_t)bits << 16);
}

/* scheduler.c. Makes the launch resident, unless the SMs lack room for its first wave. Both
 * arguments must last until *ended is set. */
bool scheduler_start(const launch *l, bool *ended);
/* Runs the resident launches, and returns true as soon as one ends. Unless it `must_finish`,
 * time keeps its pace, and it gives up when all only poll or after `most_rounds`. */
bool scheduler_run(bool must_finish, int64_t most_rounds);
/* Gives up the processor, until something makes the running fiber ready again. */
void scheduler_pause(void);
/* Lets the other warps run for a few rounds, so that a race with them shows. */
void scheduler_linger(const char *waits_for);
__attribute__((noreturn)) void scheduler_abandon(void);
unsigned scheduler_draw(unsigned limit);
bool fiber_owns(const fiber *f, const void *address);

/* sync.c. Lets go whoever waited only for the running fiber. */
void sync_exit(void);
/* Wakes every lane of the warps that is at any barrier. Each then looks whether it was meant. */
void barrier_open(barrier *b, warp *warps, unsigned count);
void barrier_wait(const barrier *b, unsigned generation, const char *what);

/* tma.c and warpgroup.c. A block finishes as its last thread exits, and drops at a failure. */
typedef struct box box;
void box_land(const box *b, block *target);
void stores_finish(block *b);
void stores_drop(block *b);
void warpgroups_finish(block *b);
void warpgroups_drop(block *b);

/* copies.c */
struct wheel *copies_new(void);
void copies_free(struct wheel *w);
void copies_land(void);
void copies_drop(void);
/* The bytes are garbage from the first call to the second, which fills up with zeros. */
void copy_begins(block *target, size_t offset, unsigned bytes);
void copy_ends(block *target, size_t offset, const char *from, unsigned source_bytes,
               unsigned bytes);
/* Calls box_land later, and frees `b`. */
void copy_box(block *target, box *b, unsigned bytes, void *barrier_at);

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
