/* Where tiles lie: the rings and the scratch in shared memory, and the rest in registers. */
#include <stdlib.h>

#include "base/util.h"
#include "ir/runs.h"
#include "tile/lower.h"

enum {
    MOST_SLOTS = 8,
    BARRIER_BYTES = 1024,
    MOST_STREAMS = BARRIER_BYTES / (2 * MOST_SLOTS * 8) - 1,
    WARPGROUP = WARPGROUP_WARPS * WARP_LANES,
    SM_REGISTERS = 65536,
    SM_THREADS = 1536, /* The least that any card has. */
    MOST_REGISTERS = 255,
    /* Addresses, loop counters and an expression's temporaries. */
    SPARE_REGISTERS = 24,
    /* Of two warpgroups, once their loaders have given up what they can. */
    TRADED_REGISTERS = 232,
    EDGE_RING_BYTES = 32 << 10,
    MOST_WIDE_SCRATCH_BYTES = 8 << 10,
};

static int op_registers(const tile_program *p, const tile_op *op) {
    int count = (int)tile_registers(&p->schedule, op->indices);
    int bytes = dtype_table[op->type].bytes;
    switch (op->kind) {
    case TILE_LOAD:
        return (int)ceil_div((int64_t)op->width * bytes, 4) * count / op->width;
    case TILE_CONVERT:
    case TILE_DECODE:
        return count * bytes / 4;
    case TILE_CARRY:
        return count * (op->reducer == OP_ARGMAX                  ? 3
                        : op->reducer == OP_LOGSUMEXP || op->wide ? 2
                                                                  : 1);
    case TILE_MAP:
    case TILE_WEIGH:
    case TILE_RESULT:
        return count;
    default:
        return 0;
    }
}

bool tile_trades_registers(const tile_program *p) {
    return p->machine.arch == 90 &&
           (p->machine.wide || (p->loaders && p->schedule.threads == 2 * WARPGROUP));
}

int tile_blocks_at_once(const tile_program *p) {
    int threads = p->schedule.threads;
    int by_registers =
        SM_REGISTERS / threads / (int)round_up(p->registers + SPARE_REGISTERS / 2, 8);
    return p->loaders || p->machine.fixed_threads || p->machine.wide
               ? 1
               : MAX(1, MIN(SM_THREADS / threads, by_registers));
}

int tile_register_budget(const tile_program *p) {
    int threads = p->machine.wide ? WIDE_THREADS + WARPGROUP : p->schedule.threads + p->loaders;
    if (p->machine.fixed_threads) {
        threads += WARPGROUP;
    } else if (tile_trades_registers(p)) {
        return TRADED_REGISTERS;
    }
    return MIN(MOST_REGISTERS, SM_REGISTERS / (int)round_up(threads, WARPGROUP) / 8 * 8);
}

/* A tile that a loop uses from outside, or from its last step, lives to that loop's end. */
static void note_use(const tile_program *p, tile_id tile, tile_id user, tile_id *first,
                     tile_id *last) {
    last[tile] = MAX(last[tile], user);
    for (tile_id id = 1; id < user && tile; id++) {
        tile_id end = tile_at(p, id)->kind == TILE_LOOP ? tile_loop_end(p, id) : 0;
        if (end > user && (tile < id || tile > user)) {
            first[tile] = MIN(first[tile], id);
            last[tile] = MAX(last[tile], end);
        }
    }
}

static int count_registers(const tile_program *p) {
    tile_id *first = xcalloc(2 * (size_t)p->ops.count, sizeof *first);
    tile_id *last = first + p->ops.count;
    int fragments = 0;
    int chain = 0;
    for (tile_id id = 1; id < p->ops.count; id++) {
        first[id] = id;
    }
    for (tile_id id = 1; id < p->ops.count; id++) {
        const tile_op *op = tile_at(p, id);
        const tile_id named[] = {op->into, op->from, op->with};
        /* A product reads its left operand until it is awaited. */
        for (tile_id later = id;
             tile_runs_on(op) && tile_at(p, later - 1)->kind != TILE_AWAIT && later < p->ops.count;
             later++) {
            last[op->from] =
                MAX(last[op->from], tile_at(p, op->from)->kind == TILE_DECODE ? later : 0);
        }
        for (int i = 0; i < COUNT_OF(named) + op->uses.count; i++) {
            note_use(p, i < COUNT_OF(named) ? named[i] : op->uses.at[i - COUNT_OF(named)], id,
                     first, last);
        }
        if (op->kind == TILE_MMA && !op->atom->asynchronous) {
            int rows = axis_registers(&p->schedule.axes[p->schedule.rows]);
            fragments =
                MAX(fragments, op->atom->type == DTYPE_F32 ? 16 * rows + 24 : 2 * rows + 16);
        }
        chain = op->chain ? MAX(chain, (int)tile_registers(&p->schedule, op->indices)) : chain;
    }
    int most = 0;
    for (tile_id at = 1; at < p->ops.count; at++) {
        int live = 0;
        for (tile_id id = 1; id < p->ops.count; id++) {
            live += first[id] <= at && at < last[id] ? op_registers(p, tile_at(p, id)) : 0;
        }
        most = MAX(most, live);
    }
    free(first);
    return most + fragments + chain + SPARE_REGISTERS;
}

/* Warps exchange their accumulators through scratch, a copy for each group of lanes. */
int tile_scratch_bytes(const tile_program *p, const tile_op *op) {
    if (op->among < WARP_LANES) {
        return 0;
    }
    const tile_op *carry = tile_at(p, op->into);
    int copies = p->schedule.threads >> __builtin_popcount(op->among % WARP_LANES);
    int bytes = carry->reducer == OP_ARGMAX ? 16 : carry->wide ? 8 : 4;
    return (int)round_up(copies * tile_registers(&p->schedule, op->indices) * bytes, VECTOR_BYTES);
}

/* The streams of the innermost loops get equally many slots. The others get a second one, for the
 * next tile of the grid, if that costs the first ones nothing that they need. */
static bool place_rings(tile_program *p, int room) {
    int bytes[2] = {0}; /* Of one slot each: outside loops, and inside. */
    bool lags = false;
    int depth = 0;
    for (tile_op *op = p->ops.at + 1; op < p->ops.at + p->ops.count; op++) {
        depth += (op->kind == TILE_LOOP) - (op->kind == TILE_END);
        lags |= op->lags;
        op->ring.slots = depth > 0;
        bytes[depth > 0] += op->kind == TILE_STREAM ? op->ring.slot_bytes : 0;
        room -= op->kind == TILE_SHARE ? op->ring.slot_bytes : 0;
    }
    int slots[2] = {bytes[0] ? MIN(MOST_SLOTS, room / bytes[0]) : 1, 0};
    if (bytes[1]) {
        bool again = tile_count(p, INT32_MAX / 2) * block_count(p->block) > p->machine.workers;
        slots[0] = 1 + (again && 2 * (bytes[0] + bytes[1]) <= room);
        slots[1] = MIN(MOST_SLOTS, (room - slots[0] * bytes[0]) / bytes[1]);
    }
    for (tile_op *op = p->ops.at + 1; op < p->ops.at + p->ops.count; op++) {
        op->ring.slots = op->kind == TILE_STREAM ? slots[op->ring.slots] : op->kind == TILE_SHARE;
        op->ring.offset_bytes = op->ring.slots ? p->ring_bytes : 0;
        p->ring_bytes += op->ring.slots * op->ring.slot_bytes;
    }
    return slots[0] > 0 && (!bytes[1] || slots[1] > lags);
}

/* Each stream that TMA fills has a warp of its own, while there are any, so that weights do not
 * wait for activations. Streams that threads fill share the other warps. */
static void assign_loaders(tile_program *p) {
    int counts[2] = {0}; /* Filled by threads, and by TMA. */
    for (const tile_op *op = p->ops.at + 1; op < p->ops.at + p->ops.count; op++) {
        counts[op->ring.box_rows > 0] += op->kind == TILE_STREAM;
    }
    int for_tma = MIN(counts[1], counts[0] ? 1 : WARPGROUP_WARPS);
    int given = 0;
    for (tile_op *op = p->ops.at + 1; op < p->ops.at + p->ops.count; op++) {
        bool by_tma = op->ring.box_rows > 0;
        if (op->kind == TILE_STREAM) {
            op->ring.first_loader = (by_tma ? given++ % for_tma : for_tma) * WARP_LANES;
            op->ring.loaders = by_tma ? WARP_LANES : WARPGROUP - op->ring.first_loader;
        }
    }
}

/* The streams of one of a wide step's rings. They share its slots, in the order of their use. */
typedef struct {
    int streams, slot_bytes;
    tile_id loop; /* The innermost that is around them. */
} shared_ring;

static bool survey_shared_rings(tile_program *p, shared_ring *rings) {
    tile_id loops[MAX_INDICES + 1] = {0};
    int depth = 0;
    bool fits = true;
    for (tile_id id = 1; id < p->ops.count; id++) {
        tile_op *op = &p->ops.at[id];
        depth += (op->kind == TILE_LOOP) - (op->kind == TILE_END);
        loops[depth] = op->kind == TILE_LOOP ? id : loops[depth];
        fits &= op->kind != TILE_SHARE;
        if (op->kind == TILE_STREAM) {
            const expr *e = block_expr(p->block, op->node);
            op->ring.shared = e->op != OP_LOAD || p->block->params.at[e->param].role == ROLE_EDGE;
            shared_ring *ring = &rings[op->ring.shared];
            /* A slot that outlived a loop over later ones would stop the ring. */
            fits &= !ring->streams++ || ring->loop == loops[depth];
            ring->loop = loops[depth];
            ring->slot_bytes = MAX(ring->slot_bytes, op->ring.slot_bytes);
        }
    }
    return fits;
}

/* Edges come from L2 and get a few slots. All else goes to the ring that bridges the barriers. */
static bool place_shared_rings(tile_program *p, int room) {
    shared_ring rings[WIDE_RINGS] = {0};
    bool fits = survey_shared_rings(p, rings);
    bool lags = false;
    for (const tile_op *op = p->ops.at + 1; op < p->ops.at + p->ops.count; op++) {
        lags |= op->lags;
    }
    int bytes[] = {rings[0].streams * rings[0].slot_bytes, rings[1].streams * rings[1].slot_bytes};
    int even = room / MAX(1, bytes[0] + bytes[1]);
    int slots[WIDE_RINGS];
    slots[1] = rings[0].loop != rings[1].loop
                   ? MIN((1 + (even > 1)) * WIDE_THREADS / p->schedule.threads,
                         MAX(2, EDGE_RING_BYTES / MAX(bytes[1], 1)))
               : p->machine.prefills ? even
                                     : MIN(even, MAX(3, EDGE_RING_BYTES / MAX(bytes[1], 1)));
    slots[0] = (room - slots[1] * bytes[1]) / MAX(bytes[0], 1);
    for (tile_op *op = p->ops.at + 1; op < p->ops.at + p->ops.count; op++) {
        tile_ring *ring = &op->ring;
        if (op->kind == TILE_STREAM) {
            ring->slots = slots[ring->shared];
            ring->slot_bytes = rings[ring->shared].slot_bytes;
            ring->offset_bytes = p->ring_bytes;
            ring->first_loader = ring->shared * WARP_LANES;
            ring->loaders = WARP_LANES;
            p->ring_bytes += ring->slots * ring->slot_bytes;
        }
    }
    return fits && even > 0 && slots[0] > lags &&
           (slots[1] > lags || rings[0].loop != rings[1].loop);
}

bool tile_place(tile_program *p) {
    int streams = 0;
    int argument_bytes = (int)sizeof(void *) * p->block->params.count;
    for (const tile_op *op = p->ops.at + 1; op < p->ops.at + p->ops.count; op++) {
        p->scratch_bytes = MAX(p->scratch_bytes, tile_scratch_bytes(p, op));
        streams += op->kind == TILE_STREAM;
        argument_bytes += ring_maps(op) * TILE_MAP_BYTES;
    }
    p->loaders = streams ? WARPGROUP : 0;
    bool shares = streams && p->machine.wide;
    int beside = (shares ? WIDE_SCRATCH_BYTES : p->scratch_bytes) + (streams ? BARRIER_BYTES : 0);
    int most_scratch = !p->machine.wide ? INT32_MAX
                       : shares         ? WIDE_SCRATCH_BYTES
                                        : MOST_WIDE_SCRATCH_BYTES;
    if (beside > p->machine.shared_bytes || p->scratch_bytes > most_scratch ||
        streams > MOST_STREAMS || (streams && argument_bytes > TILE_ARGUMENT_BYTES) ||
        !(shares ? place_shared_rings : place_rings)(p, p->machine.shared_bytes - beside)) {
        return false;
    }
    p->shared_bytes = p->ring_bytes + beside;
    if (!shares) {
        assign_loaders(p);
    }
    p->registers = count_registers(p);
    return true;
}
