/* Tensor maps, and the TMA's copies of their boxes. A load lands late, as other bulk copies do. A
 * store's source must stay as it is until a wait covers it, and the store reaches global memory as
 * late as it may: at a wait without .read, or when the block exits. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/util.h"
#include "driver.h"

enum {
    MAX_RANK = 5,
    MAX_BOX_EXTENT = 256,
    MAP_BYTES = 128,
    MAP_ALIGNMENT = 64,
    MAP_MAGIC = 0x7e450a9,
    BOX_ALIGNMENT = 128,
    SWIZZLE_128B = 3,
    L2_PROMOTION_256B = 3,
};

/* CUtensorMap. Dimension 0 is the innermost, and is counted in bytes. */
typedef struct {
    uint32_t magic;
    uint8_t rank, element_bytes, swizzle_bytes;
    char *base;
    int64_t extents[MAX_RANK], strides[MAX_RANK];
    uint16_t box[MAX_RANK];
} tensor_map;
_Static_assert(sizeof(tensor_map) <= MAP_BYTES, "a tensor map has 128 bytes");

struct box {
    tensor_map map;
    int64_t corner[MAX_RANK];
    unsigned offset; /* In shared memory. */
    unsigned rows, pitch;
};

typedef struct store {
    struct store *next;
    box box;
    const fiber *owner;
    unsigned group;
    bool is_read;
    char source[]; /* The rows as they were at the issue, unswizzled. */
} store;

/* ---- Maps */

/* Returns what is wrong, or NULL. */
static const char *set_dimensions(tensor_map *map, const uint64_t *extents, const uint64_t *strides,
                                  const uint32_t *box_extents, const uint32_t *steps) {
    for (int i = 0; i < map->rank; i++) {
        unsigned unit = i ? 1 : map->element_bytes;
        if (extents[i] < 1 || extents[i] > 1ULL << 32) {
            return "an extent is not from 1 to 2^32";
        }
        if (i && (strides[i - 1] % CHUNK_BYTES || strides[i - 1] >= 1ULL << 40)) {
            return "a stride is not a multiple of 16 below 2^40";
        }
        if (box_extents[i] < 1 || box_extents[i] > MAX_BOX_EXTENT) {
            return "an extent of the box is not from 1 to 256";
        }
        if (steps[i] != 1) {
            return "the emulator has only element strides of 1";
        }
        map->extents[i] = (int64_t)(extents[i] * unit);
        map->strides[i] = i ? (int64_t)strides[i - 1] : 1;
        map->box[i] = (uint16_t)(box_extents[i] * unit);
    }
    if (map->box[0] % CHUNK_BYTES) {
        return "a row of the box is not a multiple of 16 bytes";
    }
    bool too_wide = map->swizzle_bytes > CHUNK_BYTES && map->box[0] > map->swizzle_bytes;
    return too_wide ? "a row of the box is wider than the swizzle" : NULL;
}

static int refuse_map(const char *reason) {
    fprintf(stderr, "emulator: a tensor map is refused: %s\n", reason);
    return CUDA_INVALID_VALUE;
}

EMU_API int cuTensorMapEncodeTiled(void *out, unsigned type, unsigned rank, char *base,
                                   const uint64_t *extents, const uint64_t *strides,
                                   const uint32_t *box_extents, const uint32_t *steps,
                                   unsigned interleave, unsigned swizzle, unsigned promotion,
                                   unsigned fill) {
    /* By CUtensorMapDataType, up to bf16. */
    static const uint8_t element_bytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2};
    int state = IN_CONTEXT(CUDA_OK);
    if (state) {
        return state;
    }
    /* The driver takes any address. Only a copy needs the map aligned. */
    if (!out) {
        return refuse_map("its own address is null");
    }
    if (!base || (uintptr_t)base % CHUNK_BYTES) {
        return refuse_map("the tensor's address is not aligned to 16 bytes");
    }
    if (rank < 1 || rank > MAX_RANK || !extents || !strides || !box_extents || !steps) {
        return refuse_map("the rank is not from 1 to 5, or an array is null");
    }
    if (type >= sizeof element_bytes || interleave || swizzle > SWIZZLE_128B ||
        promotion > L2_PROMOTION_256B || fill) {
        return refuse_map("the emulator lacks its type, interleave, swizzle, promotion or fill");
    }
    tensor_map map = {.magic = MAP_MAGIC,
                      .rank = (uint8_t)rank,
                      .element_bytes = element_bytes[type],
                      .swizzle_bytes = (uint8_t)(CHUNK_BYTES << swizzle),
                      .base = base};
    const char *wrong = set_dimensions(&map, extents, strides, box_extents, steps);
    if (wrong) {
        return refuse_map(wrong);
    }
    memcpy(memset(out, 0, MAP_BYTES), &map, sizeof map);
    return CUDA_OK;
}

const void *emu_tensor_map_at(unsigned long long address) {
    if (fiber_owns(running(), (void *)address)) {
        emu_fault("a tensor map is in local memory; its parameter must be __grid_constant__");
    }
    const tensor_map *map = emu_generic_at(address, MAP_BYTES, 1);
    if (address % MAP_ALIGNMENT || map->magic != MAP_MAGIC) {
        emu_fault("0x%llx is not the address of a tensor map, aligned to 64 bytes", address);
    }
    return map;
}

/* ---- Boxes */

/* Faults unless the part of the box that is inside the tensor lies in one allocation. */
static void check_global(const box *b) {
    int64_t first = 0;
    int64_t last = 0;
    for (int i = 0; i < b->map.rank; i++) {
        int64_t begin = MAX(b->corner[i], 0);
        int64_t end = MIN(b->corner[i] + b->map.box[i], b->map.extents[i]);
        if (begin >= end) {
            return;
        }
        first += begin * b->map.strides[i];
        last += (end - 1) * b->map.strides[i];
    }
    emu_global_at((uintptr_t)(b->map.base + first), (unsigned)MIN(last - first + 1, UINT32_MAX), 1);
}

static box box_at(unsigned long long map, const int *corner, int rank, unsigned address) {
    box b = {.map = *(const tensor_map *)emu_tensor_map_at(map), .rows = 1};
    if (rank != b.map.rank) {
        emu_fault("a %dd copy with a tensor map of rank %d", rank, b.map.rank);
    }
    for (int i = 0; i < rank; i++) {
        b.corner[i] = (int64_t)corner[i] * (i ? 1 : b.map.element_bytes);
        b.rows = (unsigned)MIN((uint64_t)b.rows * (i ? b.map.box[i] : 1), SM_SHARED_BYTES);
    }
    if (b.corner[0] % CHUNK_BYTES) {
        emu_fault("a box starts at element %d of a row; expected a multiple of 16 bytes",
                  corner[0]);
    }
    /* A row that is narrower than the swizzle still takes its whole span. */
    b.pitch = MAX(b.map.box[0], b.map.swizzle_bytes);
    emu_cluster_at(address, b.rows * b.pitch, BOX_ALIGNMENT);
    b.offset = shared_offset(address);
    check_global(&b);
    return b;
}

/* The bytes `begin` to `end` of a box's row are inside the tensor, from `global` on. */
typedef struct {
    char *global;
    size_t begin, end;
} row_part;

static row_part part_inside(const box *b, unsigned row) {
    const tensor_map *map = &b->map;
    int64_t begin = MAX(b->corner[0], 0);
    int64_t end = MIN(b->corner[0] + map->box[0], map->extents[0]);
    int64_t offset = begin;
    bool inside = begin < end;
    for (int i = 1; i < map->rank && inside; row /= map->box[i++]) {
        int64_t at = b->corner[i] + row % map->box[i];
        inside = at >= 0 && at < map->extents[i];
        offset += inside ? at * map->strides[i] : 0;
    }
    return inside ? (row_part){map->base + offset, (size_t)(begin - b->corner[0]),
                               (size_t)(end - b->corner[0])}
                  : (row_part){map->base, 0, 0};
}

static unsigned chunk_offset(const box *b, unsigned row, unsigned byte) {
    return swizzled(b->offset + row * b->pitch + byte, b->map.swizzle_bytes);
}

/* ---- Loads */

void box_land(const box *b, block *target) {
    char bytes[MAX_BOX_EXTENT * sizeof(double)];
    for (unsigned row = 0; row < b->rows; row++) {
        row_part part = part_inside(b, row);
        memset(bytes, 0, b->map.box[0]);
        memcpy(bytes + part.begin, part.global, part.end - part.begin);
        for (unsigned at = 0; at < b->map.box[0]; at += CHUNK_BYTES) {
            copy_ends(target, chunk_offset(b, row, at), bytes + at, CHUNK_BYTES, CHUNK_BYTES);
        }
    }
}

static void load_box(const box *b, unsigned rank, unsigned address, unsigned barrier_address) {
    block *target = &running()->warp->block->cluster[rank];
    emu_cluster_at(emu_address_in_block(address, rank), 0, 1);
    void *barrier_at = emu_cluster_at(emu_address_in_block(barrier_address, rank), 8, 8);
    for (unsigned row = 0; row < b->rows; row++) {
        for (unsigned at = 0; at < b->map.box[0]; at += CHUNK_BYTES) {
            copy_begins(target, chunk_offset(b, row, at), CHUNK_BYTES);
        }
    }
    copy_box(target, memcpy(xcalloc(1, sizeof *b), b, sizeof *b), b->rows * b->map.box[0],
             barrier_at);
}

void emu_tensor_load(unsigned to, unsigned long long map, const int *corner, int rank,
                     unsigned barrier_address, int multicast_mask) {
    box b = box_at(map, corner, rank, to);
    if (to >> RANK_SHIFT != barrier_address >> RANK_SHIFT) {
        emu_fault("a bulk copy's target and its mbarrier are in different blocks");
    }
    unsigned mask = multicast_mask < 0 ? 1U << (to >> RANK_SHIFT) : (unsigned)multicast_mask;
    for (; mask; mask &= mask - 1) {
        load_box(&b, (unsigned)__builtin_ctz(mask), to, barrier_address);
    }
}

/* ---- Stores */

void emu_tensor_store(unsigned long long map, const int *corner, int rank, unsigned from) {
    fiber *self = running();
    block *own = self->warp->block;
    emu_shared_at(from, 0, 1);
    box b = box_at(map, corner, rank, from);
    for (int i = 0; i < rank; i++) {
        if (corner[i] < 0) {
            emu_fault("a stored box starts at %d; expected no negative coordinate", corner[i]);
        }
    }
    store *s = xcalloc(1, sizeof *s + (size_t)b.rows * b.map.box[0]);
    *s = (store){.next = own->stores, .box = b, .owner = self, .group = self->stores_committed};
    own->stores = s;
    for (unsigned at = 0; at < b.rows * b.map.box[0]; at += CHUNK_BYTES) {
        memcpy(s->source + at, own->shared + chunk_offset(&b, at / b.map.box[0], at % b.map.box[0]),
               CHUNK_BYTES);
    }
}

void emu_store_commit(void) {
    running()->stores_committed++;
}

static void end_reading(store *s, const char *shared) {
    unsigned row_bytes = s->box.map.box[0];
    for (unsigned at = 0; at < s->box.rows * row_bytes && !s->is_read; at += CHUNK_BYTES) {
        unsigned offset = chunk_offset(&s->box, at / row_bytes, at % row_bytes);
        if (memcmp(s->source + at, shared + offset, CHUNK_BYTES) != 0) {
            emu_fault("shared memory changed at offset %u while a TMA store was reading it",
                      offset);
        }
    }
    s->is_read = true;
}

/* Writes the store and takes it off its list. */
static void end_store(store **link) {
    store *s = *link;
    for (unsigned row = 0; row < s->box.rows; row++) {
        row_part part = part_inside(&s->box, row);
        /* An H100 writes whole chunks, even past the end of a row. */
        memcpy(part.global, s->source + row * s->box.map.box[0],
               (size_t)round_up((int64_t)part.end, CHUNK_BYTES));
    }
    *link = s->next;
    free(s);
    emu_progress();
}

void emu_store_wait(unsigned groups_left, int only_reads) {
    fiber *self = running();
    block *own = self->warp->block;
    if (!self->stores_committed) {
        return;
    }
    scheduler_linger("a group of TMA stores");
    for (store **link = &own->stores; *link;) {
        store *s = *link;
        bool is_due = s->owner == self && self->stores_committed - s->group > groups_left;
        if (is_due) {
            end_reading(s, own->shared);
        }
        if (is_due && !only_reads) {
            end_store(link);
        } else {
            link = &s->next;
        }
    }
}

void stores_finish(block *b) {
    while (b->stores) {
        if (!b->stores->is_read) {
            emu_fault("the block exits while a TMA store reads its shared memory");
        }
        end_store(&b->stores);
    }
}

void stores_drop(block *b) {
    while (b->stores) {
        store *s = b->stores;
        b->stores = s->next;
        free(s);
    }
}
