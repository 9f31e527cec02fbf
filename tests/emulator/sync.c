/* Meetings of a warp's lanes, and the barriers of blocks and clusters. No one waits for a thread
 * that has exited, except at a barrier with a count. */
#include "gpu.h"

/* Resolves the meeting that `lane` is in, if it is complete. */
static void try_meeting(warp *w, unsigned lane) {
    unsigned members = w->masks[lane] & w->alive;
    if (members & ~w->meeting) {
        return;
    }
    void *offers[EMU_LANES];
    for (unsigned i = 0; i < EMU_LANES; i++) {
        bool member = members >> i & 1;
        if (member && (w->masks[i] != w->masks[lane] || w->resolvers[i] != w->resolvers[lane])) {
            return;
        }
        offers[i] = member ? w->offers[i] : NULL;
    }
    w->meeting &= ~members;
    w->ready |= members;
    w->resolvers[lane](offers);
}

void emu_meet(unsigned mask, emu_resolver *resolve, void *own) {
    fiber *self = running();
    warp *w = self->warp;
    unsigned lane = self->identity.lane;
    if (!(mask >> lane & 1)) {
        emu_fault("lane %u is not in its own mask 0x%08x", lane, mask);
    }
    w->masks[lane] = mask;
    w->resolvers[lane] = resolve;
    w->offers[lane] = own;
    w->meeting |= 1U << lane;
    try_meeting(w, lane);
    self->waits_for = "other lanes of the warp";
    scheduler_pause();
    self->waits_for = NULL;
}

void barrier_open(barrier *b, warp *warps, unsigned count) {
    b->arrived = 0;
    b->generation++;
    emu_progress();
    for (warp *w = warps; w < warps + count; w++) {
        w->ready |= w->barred;
        w->barred = 0;
    }
}

void barrier_wait(const barrier *b, unsigned generation, const char *what) {
    fiber *self = running();
    self->waits_for = what;
    while (b->generation == generation) {
        self->warp->barred |= 1U << self->identity.lane;
        scheduler_pause();
    }
    self->waits_for = NULL;
}

static void try_block_barrier(block *b, barrier *named) {
    unsigned expected = named->expected ? named->expected : b->live_warps * EMU_LANES;
    if (named->arrived && named->arrived >= expected) {
        barrier_open(named, b->warps, gpu.warps_a_block);
    }
}

typedef struct {
    unsigned id, threads, generation;
} arrival;

/* A warp counts as 32 threads, however many are alive. */
static void arrive_as_warp(void *const *lanes) {
    block *b = running()->warp->block;
    const arrival *first = lanes[__builtin_ctz(running()->warp->alive)];
    barrier *named = &b->barriers[first->id];
    for (int i = 0; i < EMU_LANES; i++) {
        arrival *lane = lanes[i];
        if (lane && (lane->id != first->id || lane->threads != first->threads)) {
            emu_fault("a warp's lanes are at different barriers, %u and %u", first->id, lane->id);
        } else if (lane) {
            lane->generation = named->generation;
        }
    }
    if (named->arrived && named->expected != first->threads) {
        emu_fault("barrier %u is used with counts of both %u and %u", first->id, named->expected,
                  first->threads);
    }
    named->expected = first->threads;
    named->arrived += EMU_LANES;
    try_block_barrier(b, named);
}

void emu_barrier(unsigned id, unsigned threads, int waits) {
    if (id >= NAMED_BARRIERS || threads % EMU_LANES) {
        emu_fault("barrier %u for %u threads; expected an id below 16 and whole warps", id,
                  threads);
    }
    arrival own = {id, threads, 0};
    emu_meet(~0U, arrive_as_warp, &own);
    if (waits) {
        barrier_wait(&running()->warp->block->barriers[id], own.generation,
                     "a barrier of the block");
    }
}

static void try_cluster_barrier(block *cluster) {
    barrier *b = &cluster->cluster_barrier;
    if (b->arrived && b->arrived == b->expected) {
        barrier_open(b, cluster->warps, gpu.launch->cluster_size * gpu.warps_a_block);
    }
}

void emu_cluster_arrive(void) {
    fiber *self = running();
    block *cluster = self->warp->block->cluster;
    if (self->cluster_arrived) {
        emu_fault("a second arrival at the cluster's barrier, with no wait between");
    }
    self->cluster_arrived = true;
    self->cluster_generation = cluster->cluster_barrier.generation;
    cluster->cluster_barrier.arrived++;
    try_cluster_barrier(cluster);
}

void emu_cluster_wait(void) {
    fiber *self = running();
    if (!self->cluster_arrived) {
        emu_fault("a wait at the cluster's barrier, with no arrival before");
    }
    barrier_wait(&self->warp->block->cluster->cluster_barrier, self->cluster_generation,
                 "the barrier of the cluster");
    self->cluster_arrived = false;
}

static void finish_block(block *b) {
    if (b->copies_in_flight) {
        emu_fault("the block exits while copies into its shared memory are in flight");
    }
    /* The guard page begins only at the next multiple of the alignment. */
    for (unsigned at = gpu.launch->shared_bytes; at % SHARED_ALIGNMENT; at++) {
        if ((uint8_t)b->shared[at] != GARBAGE) {
            emu_fault("the block wrote past its shared memory, at offset %u", at);
        }
    }
    stores_finish(b);
    warpgroups_finish(b);
}

void sync_exit(void) {
    fiber *self = running();
    warp *w = self->warp;
    block *b = w->block;
    w->alive &= ~(1U << self->identity.lane);
    for (unsigned lane = 0; lane < EMU_LANES && w->meeting; lane++) {
        if (w->meeting >> lane & 1) {
            try_meeting(w, lane);
        }
    }
    if (!w->alive) {
        if (b->live_warps == 1) {
            finish_block(b);
        }
        b->live_warps--;
        for (int id = 0; id < NAMED_BARRIERS; id++) {
            try_block_barrier(b, &b->barriers[id]);
        }
    }
    barrier *all = &b->cluster->cluster_barrier;
    all->arrived -= self->cluster_arrived && self->cluster_generation == all->generation;
    all->expected--;
    try_cluster_barrier(b->cluster);
}
