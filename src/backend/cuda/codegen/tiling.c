#include "backend/cuda/codegen/tiling.h"

#include <inttypes.h>

#include "backend/cuda/device/abi.h"
#include "base/util.h"
#include "ir/cluster.h"
#include "ir/work.h"

enum {
    LEAST_RING_SLOTS = 2,
    MOST_RING_SLOTS = 24,
    LEAST_SCRATCH_BYTES = 256, /* For the folds of a whole block. */
    TILE_SCRATCH_BYTES = 8192, /* The most that a tile program may take from the ring. */
    SHORT_TERMS = 32,
};

int param_words(const tensor_layout *layout, bool called) {
    return layout->role == ROLE_STEP && !called ? 0 : layout->role == ROLE_EDGE ? 1 : 2;
}

bool is_short_reducer(const block_graph *b, const expr *reducer) {
    return b->extents[reducer->index] <= SHORT_TERMS && !reducer->args[ARG_LIMIT] &&
           !block_cut(b, reducer->index);
}

static load task_loads(const block_graph *b, const code_tiling *t) {
    const contraction_tiling *c = &t->contraction;
    int64_t slots = 0;
    if (t->kind == TILED_CONTRACTION) {
        int64_t tiles = ceil_div(b->extents[c->form.n], STRIPS) / block_cut(b, c->form.n)->parts;
        tiles = ceil_div(MAX(tiles, 1), c->gang);
        slots = (tiles * c->form.count + c->low_count * ceil_div(c->low_rows, STRIPS)) *
                (c->chunks - (c->tail > 0));
    } else if (t->kind == TILED_ATTENTION) {
        slots = 2;
    }
    bool routed = t->kind == TILED_CONTRACTION && c->form.route;
    return (load){.slots = (int)MIN(INT32_MAX, slots), .routed = routed};
}

void tile_code(const cuda_device *device, const block_graph *b, const launch_shape *launch,
               arena *a, code_tiling *out) {
    *out = (code_tiling){.kind = TILED_CONTRACTION};
    int64_t bytes = tile_contraction(device, b, launch, &out->contraction);
    if (!bytes) {
        out->kind = TILED_ATTENTION;
        bytes = tile_attention(device, b, launch, &out->attention);
    }
    if (!bytes && launch->hasty) {
        out->kind = TILED_PROGRAM;
    } else if (!bytes) {
        tile_machine worker = {device->workers,
                               device->arch,
                               TILE_SCRATCH_BYTES,
                               CONSUMERS,
                               .one_order = !launch->called,
                               .draw = device->draw};
        out->kind = TILED_PROGRAM;
        out->tiles = tile_compile(b, &worker, a);
        bytes = out->tiles->scratch_bytes;
    }
    out->scratch_bytes = bytes;
    out->loads = task_loads(b, out);
}

/* The slots that a worker streams in the mean stage, in rings. */
static double rings_a_stage(const cuda_device *device, const mugraph *m, const kernel_tiling *t) {
    double slots = 0;
    for (int k = 0; k < m->kernels.count; k++) {
        int code = m->kernels.at[k].code;
        slots += (double)t->codes[code].loads.slots * block_count(m->codes.at[code]);
    }
    return slots / t->ring_slots / device->workers / MAX(m->stage_count, 1);
}

static int most_items(const mugraph *m, const kernel_tiling *t) {
    int items = 0;
    for (int i = 0; i < m->codes.count; i++) {
        items = MAX(items, t->codes[i].kind == TILED_ATTENTION ? t->codes[i].attention.items : 0);
    }
    return items;
}

/* Quantised and routed matrices were measured to prefer the shorter queue at any size. */
static bool prefers_short_queue(const mugraph *m, const kernel_tiling *t) {
    bool found = false;
    for (const code_tiling *c = t->codes; c < t->codes + m->codes.count; c++) {
        found |= c->loads.routed ||
                 (c->kind == TILED_CONTRACTION && format_is_lossy(c->contraction.format.kind));
    }
    return found;
}

static bool has_lopsided(const mugraph *m, const kernel_tiling *t) {
    bool found = false;
    for (const code_tiling *c = t->codes; c < t->codes + m->codes.count; c++) {
        found |= c->kind == TILED_CONTRACTION && c->contraction.lopsided;
    }
    return found;
}

/* One more copy in flight gains bandwidth and delays each hand-over. That pays where stages are
 * longer than the ring, unless a full batch makes the hand-overs large. */
static int choose_in_flight(const cuda_device *device, const mugraph *m, const kernel_tiling *t) {
    bool deep = m->launch.called || (rings_a_stage(device, m, t) > 1 &&
                                     most_items(m, t) < NARROW_ROWS && !prefers_short_queue(m, t));
    /* The long blocks of a lopsided product double this. */
    bool shallow = !m->launch.called && has_lopsided(m, t) && most_items(m, t) <= 2;
    int chosen = m->launch.in_flight ? m->launch.in_flight : shallow ? 2 : 3 + deep;
    return MIN(device->in_flight ? device->in_flight : chosen, t->ring_slots);
}

/* One warp takes about 0.7 us to issue a slot, so all SMs together just fill the memory system, and
 * evenly. A call needs more where fewer blocks stream, or where several stream the same bytes. */
static bool needs_loaders(const cuda_device *device, const mugraph *m, const kernel_tiling *t) {
    double turns = 0;
    double bytes = 0;
    for (int k = 0; k < m->kernels.count; k++) {
        const block_graph *b = m->codes.at[m->kernels.at[k].code];
        int slots = t->codes[m->kernels.at[k].code].loads.slots;
        bool beside = k > 0 && m->kernels.at[k].stage == m->kernels.at[k - 1].stage;
        turns += beside ? 0 : slots;
        bytes += slots ? work_reads(b).kernel : 0;
    }
    return turns * STRIPS * STRIP_BYTES * device->workers > 1.2 * bytes;
}

/* A model's consumers empty a full ring faster than one loader can refill it. */
static int choose_loaders(const cuda_device *device, const mugraph *m, const kernel_tiling *t) {
    if (m->launch.loaders) {
        return m->launch.loaders;
    }
    return !m->launch.called ? MOST_LOADERS : needs_loaders(device, m, t) ? MOST_CALL_LOADERS : 1;
}

/* Each loader has its own slots. With an odd number in flight, two wait on each other's, which
 * only a long ring keeps them from lapping, and only while that number stays the same. */
static void divide_ring(const cuda_device *device, const mugraph *m, kernel_tiling *t) {
    int in_flight = choose_in_flight(device, m, t);
    t->loaders = MIN(choose_loaders(device, m, t), in_flight);
    t->ring_slots = t->ring_slots / t->loaders * t->loaders;
    bool lopsided = has_lopsided(m, t);
    bool interlocks = t->loaders == 2 && !lopsided && t->ring_slots >= 2 * in_flight;
    t->in_flight = (int)MIN(round_up(in_flight, interlocks ? 1 : t->loaders), t->ring_slots);
    t->deep_in_flight = lopsided ? MIN(2 * t->in_flight, t->ring_slots) : 0;
}

static int64_t count_held_words(const mugraph *m) {
    int64_t words = 0;
    for (int tensor = mugraph_outer_count(m); m->launch.cluster && tensor < m->tensors.count;
         tensor++) {
        edge_homes homes;
        cluster_tensor_homes(m, tensor, &homes);
        words += homes.elements;
    }
    return words;
}

static fata_status check_launch(const cuda_device *device, const mugraph *m, fata_error *err) {
    const launch_shape *l = &m->launch;
    bool fits = l->loaders <= (l->called ? MOST_CALL_LOADERS : MOST_LOADERS);
    for (int i = 0; i < m->codes.count && l->cluster; i++) {
        fits &= block_count(m->codes.at[i]) <= device->workers;
    }
    return fits ? FATA_OK : FAIL(err, FATA_INVALID, "the launch settings do not fit the kernel");
}

/* A call that streams nothing leaves its SM's shared memory to the next launch. */
static int wanted_slots(const mugraph *m, const kernel_tiling *t) {
    bool streams = !m->launch.called;
    for (int i = 0; i < m->codes.count; i++) {
        streams |= t->codes[i].loads.slots > 0;
    }
    int slots = !streams ? 0 : m->launch.ring_slots ? m->launch.ring_slots : MOST_RING_SLOTS;
    return MAX(LEAST_RING_SLOTS, MIN(slots, MOST_RING_SLOTS));
}

static int slot_bytes(const code_tiling *t) {
    const contraction_tiling *c = &t->contraction;
    if (t->kind == TILED_ATTENTION) {
        const attention_tiling *a = &t->attention;
        int64_t strip = a->strip * MAX(a->key_pitch, a->value_pitch) * dtype_table[a->type].bytes;
        return (int)MAX(PLAIN_SLOT_BYTES, round_up(STRIPS * (strip + STRIP_PAD_BYTES), 128));
    }
    if (t->kind != TILED_CONTRACTION) {
        return PLAIN_SLOT_BYTES;
    }
    int plain = PLAIN_SLOT_BYTES + STRIPS * c->tail * dtype_table[c->type].bytes;
    int coded = c->gang * (WARPS + c->tail / QBLOCK_COLUMNS) * qblock_bytes(c->format);
    return (int)round_up(!c->format.kind ? plain : c->low_count ? MAX(plain, coded) : coded, 128);
}

fata_status tiling_choose(const cuda_device *device, const mugraph *m, arena *a, kernel_tiling *out,
                          fata_error *err) {
    TRY(check_launch(device, m, err));
    *out = (kernel_tiling){.codes = ARENA_NEW(a, code_tiling, m->codes.count),
                           .slot_bytes = PLAIN_SLOT_BYTES};
    int64_t scratch = LEAST_SCRATCH_BYTES;
    int most_words = RECORD_PARAMS;
    for (int i = 0; i < m->codes.count; i++) {
        const block_graph *b = m->codes.at[i];
        tile_code(device, b, &m->launch, a, &out->codes[i]);
        scratch = MAX(scratch, out->codes[i].scratch_bytes);
        out->slot_bytes = MAX(out->slot_bytes, slot_bytes(&out->codes[i]));
        int words = RECORD_PARAMS;
        for (int p = 0; p < b->params.count; p++) {
            words += param_words(&b->params.at[p], m->launch.called);
        }
        most_words = MAX(most_words, words);
    }
    int64_t held_words = count_held_words(m);
    int64_t beside_ring = round_up(scratch, 128) + held_words * EDGE_WORD_BYTES;
    int64_t room = device->shared_bytes - BOOKKEEPING_BYTES;
    if (room - beside_ring < (int64_t)LEAST_RING_SLOTS * out->slot_bytes) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "the kernel needs %" PRId64 " bytes of shared memory, and a block of this GPU "
                    "has %" PRId64,
                    BOOKKEEPING_BYTES + beside_ring + (int64_t)LEAST_RING_SLOTS * out->slot_bytes,
                    BOOKKEEPING_BYTES + room);
    }
    out->record_words = (int)round_up(most_words, 32);
    out->scratch_bytes = (int)round_up(scratch, 128);
    out->held_words = (int)held_words;
    out->ring_slots = (int)MIN(wanted_slots(m, out), (room - beside_ring) / out->slot_bytes);
    divide_ring(device, m, out);
    out->shared_bytes = BOOKKEEPING_BYTES + (int)beside_ring + out->ring_slots * out->slot_bytes;
    return FATA_OK;
}

int tiling_threads(const kernel_tiling *t, bool called) {
    return CONSUMERS + 32 * (t->loaders + !called);
}
