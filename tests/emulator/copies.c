/* Asynchronous copies and mbarriers. A copy lands some rounds after its issue, and only then reads
 * its source. Bulk copies overtake each other; the others land in order. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/util.h"
#include "gpu.h"

enum {
    WHEEL_ROUNDS = 8,
    COPY_ROUNDS = 4,
    FASTEST_BULK_ROUNDS = 2,
    BULK_SPREAD_ROUNDS = 4,
    MBARRIER_MAGIC = 0x2b5,
    MOST_BYTES = (1 << 20) - 1,
};

typedef struct {
    uint16_t expected, pending;
    uint32_t magic : 10, parity : 1, biased_bytes : 21; /* The bytes awaited, plus MOST_BYTES. */
} mbarrier;

/* What happens at a landing. Any part may be absent. */
typedef struct {
    block *target;
    char *to;
    const char *from;
    unsigned bytes, source_bytes;
    mbarrier *barrier; /* Gets the bytes, or an arrival if there are none. */
    fiber *group_of;
    box *box; /* Instead of `to` and `from`. */
} landing;

struct wheel {
    arena arena;
    LIST(landing) due[WHEEL_ROUNDS];
    unsigned round;
};

struct wheel *copies_new(void) {
    return xcalloc(1, sizeof(struct wheel));
}

static void drop(struct wheel *w) {
    for (int i = 0; i < WHEEL_ROUNDS; i++) {
        while (w->due[i].count) {
            free(w->due[i].at[--w->due[i].count].box);
        }
    }
}

void copies_free(struct wheel *w) {
    drop(w);
    arena_free(&w->arena);
    free(w);
}

static mbarrier *initialised(void *address) {
    mbarrier *b = address;
    if (b->magic != MBARRIER_MAGIC) {
        emu_fault("the mbarrier has not been initialised");
    }
    return b;
}

/* Returns false if a count would leave its range. */
static bool update(mbarrier *b, int64_t arrivals, int64_t bytes) {
    int64_t pending = b->pending - arrivals;
    bytes += b->biased_bytes;
    if (pending < 0 || pending > UINT16_MAX || bytes < 0 || bytes > 2 * MOST_BYTES) {
        return false;
    }
    bool ends = pending == 0 && bytes == MOST_BYTES;
    b->parity ^= ends;
    b->pending = ends ? b->expected : (uint16_t)pending;
    b->biased_bytes = (uint32_t)bytes & (2 * MOST_BYTES + 1);
    emu_progress();
    return true;
}

static void update_or_fault(mbarrier *b, int64_t arrivals, int64_t bytes) {
    if (!update(b, arrivals, bytes)) {
        emu_fault("an mbarrier overflows: it awaits %d arrivals and %d bytes", b->pending,
                  (int)b->biased_bytes - MOST_BYTES);
    }
}

void emu_mbarrier_init(void *address, unsigned count) {
    if (count < 1 || count > UINT16_MAX) {
        emu_fault("an mbarrier for %u arrivals", count);
    }
    *(mbarrier *)address = (mbarrier){.magic = MBARRIER_MAGIC,
                                      .expected = (uint16_t)count,
                                      .pending = (uint16_t)count,
                                      .biased_bytes = MOST_BYTES};
}

unsigned emu_mbarrier_arrive(void *address, unsigned count, int bytes) {
    mbarrier *b = initialised(address);
    unsigned parity = b->parity;
    update_or_fault(b, count, bytes);
    return parity;
}

int emu_mbarrier_ended(void *address, unsigned parity) {
    if (initialised(address)->parity != (parity & 1)) {
        return 1;
    }
    running()->waits_for = "an mbarrier";
    emu_yield();
    running()->waits_for = NULL;
    return 0;
}

static block *block_holding(const char *address) {
    block *b = running()->warp->block->cluster;
    while ((uintptr_t)address - (uintptr_t)b->shared >= gpu.launch->shared_bytes) {
        b++;
    }
    return b;
}

static void count_copy(block *target, size_t offset, unsigned bytes, int change) {
    uint8_t *awaited = target->awaited + offset / CHUNK_BYTES;
    for (size_t i = 0; i * CHUNK_BYTES < bytes; i++) {
        awaited[i] = (uint8_t)(awaited[i] + change);
    }
    target->copies_in_flight += change;
}

void copy_begins(block *target, size_t offset, unsigned bytes) {
    memset(target->shared + offset, GARBAGE, bytes);
    count_copy(target, offset, bytes, 1);
}

void copy_ends(block *target, size_t offset, const char *from, unsigned source_bytes,
               unsigned bytes) {
    memcpy(target->shared + offset, from, source_bytes);
    if (bytes > source_bytes) {
        memset(target->shared + offset + source_bytes, 0, bytes - source_bytes);
    }
    count_copy(target, offset, bytes, -1);
}

static unsigned bulk_rounds(void) {
    return FASTEST_BULK_ROUNDS + scheduler_draw(BULK_SPREAD_ROUNDS);
}

static void issue(unsigned rounds, landing l) {
    if (l.to) {
        l.target = block_holding(l.to);
        copy_begins(l.target, (size_t)(l.to - l.target->shared), l.bytes);
    }
    LIST_PUSH(&gpu.wheel->arena, gpu.wheel->due[(gpu.wheel->round + rounds) % WHEEL_ROUNDS], l);
}

void emu_copy_bulk(void *to, const void *from, unsigned bytes, void *address) {
    if (bytes == 0 || bytes % 16) {
        emu_fault("a bulk copy of %u bytes; expected a positive multiple of 16", bytes);
    }
    if (block_holding(to) != block_holding(address)) {
        emu_fault("a bulk copy's target and its mbarrier are in different blocks");
    }
    issue(bulk_rounds(), (landing){.to = to,
                                   .from = from,
                                   .bytes = bytes,
                                   .source_bytes = bytes,
                                   .barrier = initialised(address)});
}

void copy_box(block *target, box *b, unsigned bytes, void *barrier_at) {
    issue(
        bulk_rounds(),
        (landing){.target = target, .box = b, .bytes = bytes, .barrier = initialised(barrier_at)});
}

void emu_copy(void *to, const void *from, unsigned bytes, unsigned source_bytes) {
    if (source_bytes > bytes) {
        emu_fault("a copy of %u bytes has %u of source", bytes, source_bytes);
    }
    issue(COPY_ROUNDS,
          (landing){.to = to, .from = from, .bytes = bytes, .source_bytes = source_bytes});
}

void emu_copy_arrive(void *address, int counted) {
    mbarrier *b = initialised(address);
    if (!counted) {
        update_or_fault(b, -1, 0);
    }
    issue(COPY_ROUNDS, (landing){.barrier = b});
}

void emu_copy_commit(void) {
    running()->groups_committed++;
    issue(COPY_ROUNDS, (landing){.group_of = running()});
}

void emu_copy_wait(unsigned groups_left) {
    fiber *self = running();
    self->waits_for = "a group of copies";
    while (self->groups_committed - self->groups_landed > groups_left) {
        emu_yield();
    }
    self->waits_for = NULL;
}

void copies_land(void) {
    unsigned now = ++gpu.wheel->round % WHEEL_ROUNDS;
    for (int i = 0; i < gpu.wheel->due[now].count; i++) {
        const landing *l = &gpu.wheel->due[now].at[i];
        if (l->box) {
            box_land(l->box, l->target);
            free(l->box);
        } else if (l->to) {
            copy_ends(l->target, (size_t)(l->to - l->target->shared), l->from, l->source_bytes,
                      l->bytes);
        }
        if (l->barrier && !update(l->barrier, !l->bytes, -(int64_t)l->bytes)) {
            snprintf(gpu.failure, sizeof gpu.failure, "an mbarrier overflows as a copy lands");
        }
        if (l->group_of) {
            l->group_of->groups_landed++;
        }
        emu_progress();
    }
    gpu.wheel->due[now].count = 0;
}

void copies_drop(void) {
    drop(gpu.wheel);
}
