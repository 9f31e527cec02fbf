/* Fibers, rounds and virtual time. A grid runs in waves of as many blocks as the SMs hold,
 * and keeps its share of them until it ends. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/arena.h"
#include "base/random.h"
#include "base/util.h"
#include "gpu.h"

enum {
    /* The odd cache lines keep the tops of the stacks out of each other's cache sets. */
    STACK_BYTES = 256 * 1024 + 17 * 64,

    ROUND_NS = 100,
    LAUNCH_NS = 2000,
    /* After so many rounds of nothing but polling, time speeds up so that time-outs expire. */
    QUIET_ROUNDS = 1000,
    /* Enough for a thread that polls to see what the host has written since the last call. */
    LOOK_ROUNDS = 32,
    LINGER_ROUNDS = 3,
    LONGEST_ROUND_NS = 20000000,
    REPORT_AFTER_MS = 200,
    GIVE_UP_AFTER_MS = 30000,
};

gpu_state gpu;
emu_identity *emu_self;
char *emu_shared;

typedef struct {
    char *start;
    size_t count;
} stack_set;

/* A resident launch. */
typedef struct grid {
    const launch *launch;
    bool *ended;
    block *blocks;
    warp *warps;
    struct wheel *wheel;
    stack_set stacks;
    unsigned slots, block_count, warps_a_block;
    uint64_t blocks_started;
    struct grid *next;
} grid;

typedef struct {
    int blocks, threads, shared_bytes;
} sm_load;

static struct {
    void *stack_pointer;
    grid *grids; /* Oldest first. */
    sm_load loads[MAX_DEVICES][MAX_SMS];
    arena arena;
    LIST(stack_set) spare_stacks; /* Kept between launches. */
    bool progressed, reported;
    uint64_t moved_ns;
    int64_t quiet_rounds;
} scheduler;

/* Leaves the frame pointer at *save, with the return address above it, as a frame record. */
void switch_stack(void **save, void *restore);
__asm__(".text\n"
        ".type switch_stack, @function\n"
        "switch_stack:\n"
        "push %rbp; mov %rsp, (%rdi)\n"
        "push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "lea -40(%rsi), %rsp\n"
        "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "ret\n");

bool fiber_owns(const fiber *f, const void *address) {
    return (uintptr_t)address - (uintptr_t)f->stack < STACK_BYTES;
}

unsigned scheduler_draw(unsigned limit) {
    return (unsigned)(random_bits(gpu.seed, gpu.draws++) % limit);
}

static void resume_next(warp *w, void **save) {
    unsigned first = gpu.seed ? scheduler_draw(EMU_LANES) : 0;
    unsigned later = w->ready >> first << first;
    int lane = __builtin_ctz(later ? later : w->ready);
    fiber *next = &w->lanes[lane];
    w->ready &= ~(1U << lane);
    emu_self = &next->identity;
    if (save != &next->stack_pointer) {
        switch_stack(save, next->stack_pointer);
    }
}

void scheduler_pause(void) {
    fiber *self = running();
    if (!fiber_owns(self, __builtin_frame_address(0))) {
        emu_fault("the thread's stack has overflowed");
    }
    if (self->warp->ready) {
        resume_next(self->warp, &self->stack_pointer);
    } else {
        switch_stack(&self->stack_pointer, scheduler.stack_pointer);
    }
}

void scheduler_abandon(void) {
    void *unused;
    switch_stack(&unused, scheduler.stack_pointer);
    abort();
}

void emu_yield(void) {
    fiber *self = running();
    self->warp->yielded |= 1U << self->identity.lane;
    self->identity.patience = EMU_PATIENCE;
    scheduler_pause();
}

void scheduler_linger(const char *waits_for) {
    running()->waits_for = waits_for;
    for (int i = 0; i < LINGER_ROUNDS; i++) {
        emu_yield();
    }
    running()->waits_for = NULL;
}

void emu_progress(void) {
    scheduler.progressed = true;
}

unsigned long long emu_now_ns(void) {
    return gpu.now_ns;
}

void emu_sleep(unsigned ns) {
    uint64_t until_ns = gpu.now_ns + MIN(ns, 1000000);
    running()->waits_for = "the end of a sleep";
    do {
        emu_yield();
    } while (gpu.now_ns < until_ns);
    running()->waits_for = NULL;
}

static void fiber_main(void) {
    gpu.launch->kernel->call(gpu.launch->params);
    sync_exit();
    emu_progress();
    scheduler_pause();
}

static emu_index index_in(emu_index size, uint64_t at) {
    return (emu_index){(unsigned)(at % size.x), (unsigned)(at / size.x % size.y),
                       (unsigned)(at / size.x / size.y)};
}

static void start_block(const grid *g, unsigned slot, uint64_t ordinal) {
    const launch *l = g->launch;
    warp *warps = &g->warps[slot * g->warps_a_block];
    unsigned threads = (unsigned)volume(l->block_size);
    unsigned rank = slot % l->cluster_size;
    block *b = &gpu.blocks[slot];
    *b = (block){.cluster = b - rank,
                 .warps = warps,
                 .live_warps = gpu.warps_a_block,
                 .sm = b->sm,
                 .awaited = b->awaited,
                 .shared = memset(b->shared, GARBAGE, l->shared_bytes),
                 .cluster_barrier.expected = threads * l->cluster_size};
    memset(warps, 0, gpu.warps_a_block * sizeof *warps);
    emu_identity identity = {.block = index_in(l->grid_size, ordinal),
                             .block_size = l->block_size,
                             .grid_size = l->grid_size,
                             .sm = b->sm,
                             .cluster = (unsigned)(ordinal / l->cluster_size),
                             .cluster_rank = rank,
                             .cluster_size = l->cluster_size,
                             .patience = EMU_PATIENCE};
    for (unsigned thread = 0; thread < threads; thread++) {
        identity.thread = index_in(l->block_size, thread);
        identity.warp = thread / EMU_LANES;
        identity.lane = thread % EMU_LANES;
        warp *w = &warps[identity.warp];
        char *stack = g->stacks.start + ((size_t)slot * threads + thread) * STACK_BYTES;
        /* A frame record that "returns" into fiber_main, whose own return address is null. */
        uintptr_t *record = (uintptr_t *)(stack + STACK_BYTES) - 3;
        record[0] = record[2] = 0;
        record[1] = (uintptr_t)fiber_main;
        w->lanes[identity.lane] =
            (fiber){.identity = identity, .stack_pointer = record, .stack = stack, .warp = w};
        w->block = b;
        w->ready = w->alive |= 1U << identity.lane;
    }
}

/* Returns the number of warps that could run. */
static int run_round(void) {
    int runnable = 0;
    copies_land();
    for (block *b = gpu.blocks; b < gpu.blocks + gpu.block_count; b++) {
        emu_shared = b->shared;
        for (warp *w = b->warps; w < b->warps + gpu.warps_a_block && !gpu.failure[0]; w++) {
            w->ready |= w->yielded;
            w->yielded = 0;
            runnable += w->ready != 0;
            if (w->ready && (!gpu.seed || scheduler_draw(3))) {
                resume_next(w, &scheduler.stack_pointer);
                emu_self = NULL;
            }
        }
    }
    return runnable;
}

static bool any_alive(void) {
    for (unsigned i = 0; i < gpu.block_count; i++) {
        if (gpu.blocks[i].live_warps) {
            return true;
        }
    }
    return false;
}

static void enter(const grid *g) {
    gpu.launch = g->launch;
    gpu.blocks = g->blocks;
    gpu.block_count = g->block_count;
    gpu.warps_a_block = g->warps_a_block;
    gpu.wheel = g->wheel;
}

static void note_progress(void) {
    scheduler.moved_ns = gpu.now_ns;
    scheduler.quiet_rounds = 0;
    gpu.moves++;
}

static void start_wave(grid *g) {
    g->block_count = (unsigned)MIN(g->slots, volume(g->launch->grid_size) - g->blocks_started);
    enter(g);
    copies_drop();
    for (unsigned slot = 0; slot < g->block_count; slot++) {
        start_block(g, slot, g->blocks_started++);
    }
    note_progress();
    scheduler.reported = false;
}

static stack_set take_stacks(size_t count) {
    stack_set set = {0};
    if (scheduler.spare_stacks.count) {
        set = scheduler.spare_stacks.at[--scheduler.spare_stacks.count];
    }
    if (!set.start || count > set.count) {
        if (set.start) {
            munmap(set.start, set.count * STACK_BYTES);
        }
        set.start = mmap(NULL, count * STACK_BYTES, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
        if (set.start == MAP_FAILED) {
            perror("emulator: no room for the threads' stacks");
            abort();
        }
        madvise(set.start, count * STACK_BYTES, MADV_NOHUGEPAGE);
        set.count = count;
    }
    return set;
}

/* `load` with `blocks` more of the launch's blocks. */
static sm_load loaded(sm_load load, const launch *l, int blocks) {
    return (sm_load){load.blocks + blocks,
                     load.threads +
                         blocks * (int)round_up((int64_t)volume(l->block_size), EMU_LANES),
                     load.shared_bytes + blocks * (int)(l->shared_bytes + RESERVED_SHARED_BYTES)};
}

static void leave_sms(const launch *l, const block *blocks, unsigned count) {
    sm_load *loads = scheduler.loads[l->device];
    for (unsigned i = 0; i < count; i++) {
        loads[blocks[i].sm] = loaded(loads[blocks[i].sm], l, -1);
    }
}

/* Puts each block on the emptiest SM that has room, or places none. */
static bool take_sms(const launch *l, block *blocks, unsigned count) {
    sm_load *loads = scheduler.loads[l->device];
    for (unsigned i = 0; i < count; i++) {
        int best = -1;
        for (int sm = 0; sm < gpu.sms; sm++) {
            sm_load with = loaded(loads[sm], l, 1);
            if (with.blocks <= SM_BLOCKS && with.threads <= SM_THREADS &&
                with.shared_bytes <= SM_SHARED_BYTES &&
                (best < 0 || loads[sm].blocks < loads[best].blocks)) {
                best = sm;
            }
        }
        if (best < 0) {
            leave_sms(l, blocks, i);
            return false;
        }
        blocks[i].sm = (unsigned)best;
        loads[best] = loaded(loads[best], l, 1);
    }
    return true;
}

bool scheduler_start(const launch *l, bool *ended) {
    unsigned slots = (unsigned)MIN(volume(l->grid_size), l->resident_blocks);
    block *blocks = xcalloc(slots, sizeof *blocks);
    if (!take_sms(l, blocks, slots)) {
        free(blocks);
        return false;
    }
    for (unsigned slot = 0; slot < slots; slot++) {
        blocks[slot].shared = guarded_new(l->shared_bytes, SHARED_ALIGNMENT);
        blocks[slot].awaited = xcalloc(l->shared_bytes / CHUNK_BYTES + 1, 1);
    }
    grid **end = &scheduler.grids;
    while (*end) {
        end = &(*end)->next;
    }
    grid *g = *end = xcalloc(1, sizeof *g);
    *g = (grid){.launch = l,
                .blocks = blocks,
                .wheel = copies_new(),
                .stacks = take_stacks(slots * volume(l->block_size)),
                .slots = slots,
                .warps_a_block = (unsigned)ceil_div((int64_t)volume(l->block_size), EMU_LANES)};
    g->ended = ended;
    g->warps = xcalloc((size_t)slots * g->warps_a_block, sizeof *g->warps);
    gpu.now_ns += LAUNCH_NS;
    start_wave(g);
    return true;
}

static void end_grid(grid *g) {
    *g->ended = true;
    leave_sms(g->launch, g->blocks, g->slots);
    for (unsigned slot = 0; slot < g->slots; slot++) {
        guarded_free(g->blocks[slot].shared, g->launch->shared_bytes, SHARED_ALIGNMENT);
        free(g->blocks[slot].awaited);
        stores_drop(&g->blocks[slot]);
        warpgroups_drop(&g->blocks[slot]);
    }
    LIST_PUSH(&scheduler.arena, scheduler.spare_stacks, g->stacks);
    copies_free(g->wheel);
    free(g->warps);
    free(g->blocks);
    free(g);
}

/* Starts the waves that are due. Returns whether a launch has ended, as all do at a failure. */
static bool retire(void) {
    bool any = false;
    for (grid **at = &scheduler.grids; *at;) {
        grid *g = *at;
        enter(g);
        if (!any_alive() && g->blocks_started < volume(g->launch->grid_size)) {
            start_wave(g);
        }
        if (any_alive() && !gpu.failure[0]) {
            at = &g->next;
        } else {
            *at = g->next;
            end_grid(g);
            any = true;
        }
    }
    return any;
}

/* Reports every resident launch, under its name if there are several. */
static void report_all(const char *heading) {
    for (const grid *g = scheduler.grids; g; g = g->next) {
        char named[2 * sizeof gpu.failure];
        snprintf(named, sizeof named, "%s (threads of %s on device %d)", heading, g->launch->name,
                 g->launch->device);
        enter(g);
        report_waits(scheduler.grids->next ? named : heading);
    }
}

static void step(bool must_finish) {
    const grid *dead = NULL;
    scheduler.progressed = false;
    for (const grid *g = scheduler.grids; g && !gpu.failure[0]; g = g->next) {
        enter(g);
        memory_show(g->launch->device);
        dead = run_round() ? dead : g;
    }
    if (scheduler.progressed) {
        note_progress();
    }
    uint64_t quiet_ns = gpu.now_ns - scheduler.moved_ns;
    bool fast = ++scheduler.quiet_rounds >= QUIET_ROUNDS && must_finish;
    gpu.now_ns += fast ? MIN(quiet_ns / 16, LONGEST_ROUND_NS) : ROUND_NS;
    if (quiet_ns > GIVE_UP_AFTER_MS * 1000000ULL && !dead) {
        dead = scheduler.grids;
    }
    if (!gpu.failure[0] && dead) {
        snprintf(gpu.failure, sizeof gpu.failure, "deadlock in %s", dead->launch->name);
        report_all(gpu.failure);
    } else if (!scheduler.reported && quiet_ns > REPORT_AFTER_MS * 1000000ULL) {
        report_all("every thread polls or waits, so time now runs fast");
        scheduler.reported = true;
    }
}

bool scheduler_run(bool must_finish, int64_t most_rounds) {
    if (!scheduler.grids) {
        return false;
    }
    report_catch_signals(true);
    bool ended = false;
    for (int64_t rounds = 0; !ended; rounds++) {
        bool stuck = rounds >= LOOK_ROUNDS && scheduler.quiet_rounds >= QUIET_ROUNDS;
        if (!must_finish && (stuck || rounds >= most_rounds)) {
            break;
        }
        step(must_finish);
        ended = retire();
    }
    memory_show(ALL_DEVICES);
    report_catch_signals(false);
    return ended;
}
