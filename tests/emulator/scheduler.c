/* Fibers, rounds and virtual time. A grid runs in waves of as many blocks as the SMs hold. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <xmmintrin.h>

#include "base/arena.h"
#include "base/random.h"
#include "base/util.h"
#include "gpu.h"

enum {
    /* The odd cache lines keep the tops of the stacks out of each other's cache sets. */
    STACK_BYTES = 256 * 1024 + 17 * 64,
    SHARED_ALIGNMENT = 128,
    FLUSH_DENORMALS = 0x8040,

    ROUND_NS = 100,
    LAUNCH_NS = 2000,
    /* After so many rounds of nothing but polling, time speeds up so that time-outs expire. */
    QUIET_ROUNDS = 1000,
    LONGEST_ROUND_NS = 20000000,
    REPORT_AFTER_MS = 200,
    GIVE_UP_AFTER_MS = 30000,
};

gpu_state gpu;
emu_identity *emu_self;
char *emu_shared;

static struct {
    void *stack_pointer;
    char *stacks; /* Kept between launches. */
    size_t stack_count;
    bool progressed;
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

static void start_block(unsigned slot, uint64_t ordinal, warp *warps, char *shared) {
    const launch *l = gpu.launch;
    unsigned threads = (unsigned)volume(l->block_size);
    unsigned rank = slot % l->cluster_size;
    block *b = &gpu.blocks[slot];
    *b = (block){.cluster = b - rank,
                 .warps = warps,
                 .live_warps = gpu.warps_a_block,
                 .shared = memset(shared, GARBAGE, l->shared_bytes),
                 .cluster_barrier.expected = threads * l->cluster_size};
    memset(warps, 0, gpu.warps_a_block * sizeof *warps);
    emu_identity identity = {.block = index_in(l->grid_size, ordinal),
                             .block_size = l->block_size,
                             .grid_size = l->grid_size,
                             .sm = slot % (unsigned)gpu.sms,
                             .cluster = (unsigned)(ordinal / l->cluster_size),
                             .cluster_rank = rank,
                             .cluster_size = l->cluster_size,
                             .patience = EMU_PATIENCE};
    for (unsigned thread = 0; thread < threads; thread++) {
        identity.thread = index_in(l->block_size, thread);
        identity.warp = thread / EMU_LANES;
        identity.lane = thread % EMU_LANES;
        warp *w = &warps[identity.warp];
        char *stack = scheduler.stacks + ((size_t)slot * threads + thread) * STACK_BYTES;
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

static void run_wave(void) {
    uint64_t moved_ns = gpu.now_ns;
    int quiet_rounds = 0;
    bool reported = false;
    while (any_alive() && !gpu.failure[0]) {
        scheduler.progressed = false;
        int runnable = run_round();
        if (scheduler.progressed) {
            moved_ns = gpu.now_ns;
            quiet_rounds = 0;
        }
        uint64_t quiet_ns = gpu.now_ns - moved_ns;
        gpu.now_ns +=
            ++quiet_rounds < QUIET_ROUNDS ? ROUND_NS : MIN(quiet_ns / 16, LONGEST_ROUND_NS);
        if (!gpu.failure[0] && (!runnable || quiet_ns > GIVE_UP_AFTER_MS * 1000000ULL)) {
            snprintf(gpu.failure, sizeof gpu.failure, "deadlock in %s", gpu.launch->name);
            report_waits(gpu.failure);
        } else if (!reported && quiet_ns > REPORT_AFTER_MS * 1000000ULL) {
            report_waits("every thread polls or waits, so time now runs fast");
            reported = true;
        }
    }
}

static void reserve_stacks(size_t count) {
    if (count > scheduler.stack_count) {
        if (scheduler.stacks) {
            munmap(scheduler.stacks, scheduler.stack_count * STACK_BYTES);
        }
        scheduler.stacks = mmap(NULL, count * STACK_BYTES, PROT_READ | PROT_WRITE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
        if (scheduler.stacks == MAP_FAILED) {
            perror("emulator: no room for the threads' stacks");
            abort();
        }
        madvise(scheduler.stacks, count * STACK_BYTES, MADV_NOHUGEPAGE);
        scheduler.stack_count = count;
    }
}

bool scheduler_run(const launch *l) {
    uint64_t total = volume(l->grid_size);
    unsigned slots = (unsigned)MIN(total, l->resident_blocks);
    gpu.launch = l;
    gpu.warps_a_block = (unsigned)ceil_div((int64_t)volume(l->block_size), EMU_LANES);
    gpu.blocks = xcalloc(slots, sizeof *gpu.blocks);
    gpu.now_ns += LAUNCH_NS;
    warp *warps = xcalloc((size_t)slots * gpu.warps_a_block, sizeof *warps);
    reserve_stacks(slots * volume(l->block_size));
    for (unsigned slot = 0; slot < slots; slot++) {
        gpu.blocks[slot].shared = guarded_new(l->shared_bytes, SHARED_ALIGNMENT);
    }
    unsigned host_modes = _mm_getcsr();
    _mm_setcsr(host_modes | FLUSH_DENORMALS);
    report_catch_signals(true);
    for (uint64_t first = 0; first < total && !gpu.failure[0]; first += slots) {
        gpu.block_count = (unsigned)MIN(slots, total - first);
        for (unsigned slot = 0; slot < gpu.block_count; slot++) {
            start_block(slot, first + slot, &warps[slot * gpu.warps_a_block],
                        gpu.blocks[slot].shared);
        }
        run_wave();
        copies_drop();
    }
    report_catch_signals(false);
    _mm_setcsr(host_modes);
    for (unsigned slot = 0; slot < slots; slot++) {
        guarded_free(gpu.blocks[slot].shared, l->shared_bytes, SHARED_ALIGNMENT);
    }
    free(warps);
    free(gpu.blocks);
    return !gpu.failure[0];
}
