/* The cost model. It counts what one tile asks of each unit of an SM, and takes the busiest. The
 * rates are fitted to an H100. */
#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "ir/expr.h"
#include "ir/runs.h"
#include "tile/choose.h"
#include "tile/floor.h"
#include "tile/lower.h"

static const double LAUNCH_NS = 1000;
static const double TRIP_NS = 650;   /* To memory and back. */
static const double BLOCK_NS = 40;   /* An SM starts no more blocks than one in this time. */
static const double ZERO_ROW_NS = 6; /* That TMA fills, since it is out of bounds. */
static const double CONTENDED_ROW_NS = 28;
static const double STEP_NS = 50;   /* For a product's barriers, in each step of a loop. */
static const double FETCH_NS = 1.3; /* Of an instruction, the first time that it runs. */
static const double CYCLE_NS = 0.57;
static const double TENSOR_CYCLE_NS = 0.66; /* Under the card's power limit. */
static const double MEMORY_BYTES_A_NS = 3050;
/* These three are of one SM. */
static const double L2_BYTES_A_NS = 55;
static const double RING_BYTES_A_NS = 105;
static const double STORE_BYTES_A_NS = 28;
static const double CACHED_BYTES = 16 << 20; /* So much is still in L2 when it is read again. */
static const double L1_BYTES = 64 << 10;
enum { SECTOR = 32, LINE = 128, SLICE_BYTES = 2048, SCHEDULERS = 4 };

tile_rates tile_card_rates(void) {
    return (tile_rates){LAUNCH_NS,       MEMORY_BYTES_A_NS,       L2_BYTES_A_NS, CYCLE_NS,
                        TENSOR_CYCLE_NS, SCHEDULERS * WARP_LANES, SECTOR};
}

/* Of one tile of the grid. */
typedef struct {
    double instructions; /* Of one warp. */
    double tensor_ns;
    double ring_ns, ring_bytes;
    double refill_ns; /* The least time in which the slowest ring can pass its tiles. */
    double steps;
    double bytes, stored_bytes; /* Through L2. */
    double lines;               /* That L1 looks up. */
    double wait_ns;             /* In which a warp can do nothing else. */
} usage;

typedef struct {
    const tile_program *program;
    usage outside, inside; /* Of loops. */
    bool *counted;         /* By node. */
    bool loading;          /* The last operator was a load, so the next shares its trip. */
    double waste;          /* The bytes that memory moves in vain, since accesses are short. */
    double place;          /* Of the tile that is counted, from 0 for the grid's first to 1. */
    double passes; /* Of a loop over a group's rows, each of which reads the matrix again. */
    bool quick;    /* Its exponentials and quotients are approximate. */
} tally;

static double registers_of(const tile_program *p, index_set indices) {
    return (double)tile_registers(&p->schedule, indices);
}

static double node_instructions(tally *t, expr_id id) {
    const expr *e = block_expr(t->program->block, id);
    if (!id || t->counted[id] || e->op == OP_LOAD || op_table[e->op].kind == CLASS_REDUCER) {
        return 0;
    }
    t->counted[id] = true;
    int cost = e->op == OP_CAST ? 1 : op_table[e->op].cost;
    double count = (t->quick && cost < 8 ? 0.5 + cost / 2.0
                    : cost > 1           ? 2 * cost
                                         : cost) *
                   registers_of(t->program, e->free);
    for (int i = 0; i < ARG_COUNT; i++) {
        count += node_instructions(t, e->args[i]);
    }
    return count;
}

static bool is_affine(const block_graph *b, expr_id offset) {
    affine form = expr_affine(b, offset);
    bool plain = true;
    for (int i = 0; i < form.count; i++) {
        plain &= block_expr(b, form.terms[i].atom)->op == OP_INDEX;
    }
    return plain;
}

/* How many rows lie between those of neighbouring lanes. */
static int rows_apart(const tile_program *p, index_set rows) {
    int most = 1;
    FOR_EACH_INDEX(index, rows) {
        const tile_axis *axis = &p->schedule.axes[index];
        most = axis_threads(axis) % WARP_LANES ? MAX(most, axis_run(axis)) : most;
    }
    return most;
}

/* The index along which neighbours read one element, or the next: as in x[i / 2]. Or NO_INDEX. */
static int repeating_index(const block_graph *b, expr_id offset) {
    affine form = expr_affine(b, offset);
    for (int i = 0; i < form.count; i++) {
        const expr *e = block_expr(b, form.terms[i].atom);
        if (e->op == OP_QUOTIENT && block_expr(b, e->args[0])->op == OP_INDEX &&
            llabs(form.terms[i].factor) <= 2) {
            return index_last(block_expr(b, e->args[0])->free);
        }
    }
    return NO_INDEX;
}

static void count_access(tally *t, const tile_op *op, usage *u, double times) {
    const tile_program *p = t->program;
    const block_graph *b = p->block;
    const store *s = op->kind == TILE_STORE ? &b->stores.at[op->store] : NULL;
    const tensor_layout *layout = &b->params.at[s ? s->param : block_expr(b, op->node)->param];
    expr_id offset = s ? s->offset : block_expr(b, op->node)->args[0];
    int index = op->index == NO_INDEX ? repeating_index(b, offset) : op->index;
    double element = layout_element_bytes(layout);
    double accesses = registers_of(p, op->indices) / op->width;
    const tile_axis *axis = index == NO_INDEX ? &(tile_axis){0} : &p->schedule.axes[index];
    int lanes = 1 << __builtin_popcount(tile_threads(&p->schedule, op->indices) % WARP_LANES);
    int neighbours = 1 << __builtin_popcount(axis_threads(axis) % WARP_LANES);
    double row = index == NO_INDEX ? 1 : (double)b->extents[index];
    double pitch = MAX(axis_run(axis), op->width) * element;
    bool narrow = row * element < SECTOR && index != NO_INDEX;
    int apart = narrow ? rows_apart(p, op->indices & ~index_bit(index)) : 1;
    double lines = narrow
                       ? ceil(lanes * fmin(apart * row * element, LINE) / neighbours / LINE)
                       : (double)lanes / neighbours * ceil(neighbours * fmin(pitch, LINE) / LINE);
    double piece = fmin(s ? neighbours * op->width : axis_size(axis), row) * element;
    double points = fmin((double)tile_points(&p->schedule, op->indices),
                         (double)block_share_points(b, op->indices));
    double bytes = times * points * element;
    bool small = !s && (double)layout_bytes(layout) <= L1_BYTES;
    /* Many tiles read a small tensor, so it is in L2; and a product hides a part of the trip. */
    double trip_ns = (double)layout_bytes(layout) > CACHED_BYTES / 16 ? TRIP_NS
                     : p->loaders                                     ? TRIP_NS / 4
                                                                      : TRIP_NS * 0.7;
    double waste = piece >= row * element && !(s && apart > 1)
                       ? 0
                       : fmax(1, SECTOR / piece) - 1 + fmin(1, 16 / piece);
    u->instructions += times * (accesses * (is_affine(b, offset) ? 3 : 12) +
                                (element < 4) * registers_of(p, op->indices) * (s ? 0.5 : 1) *
                                    (layout->format.kind ? 5 : 1) +
                                op->exchanges * accesses * 12);
    u->lines += times * accesses * 1.5 * lines * p->schedule.threads / WARP_LANES;
    *(s ? &u->stored_bytes : &u->bytes) += bytes * (1 + waste) * (small ? 0.1 : 1);
    t->waste += small ? 0 : bytes * fmin(waste, 1);
    u->wait_ns += !s && (!t->loading || op->uses.count) ? times * trip_ns : 0;
}

static void count_product(const tile_program *p, const tile_op *op, usage *u, double times) {
    const tile_axis *axes = p->schedule.axes;
    const tile_atom *atom = op->atom;
    bool streamed = tile_is_shared(tile_at(p, op->from));
    double rows = axis_registers(&axes[p->schedule.rows]) * 8;
    double columns = axis_registers(&axes[tile_at(p, op->into)->inner]) * 4;
    double depth = streamed ? axis_size(&axes[op->index]) : axis_registers(&axes[op->index]) * 4;
    double warps = (double)p->schedule.threads / WARP_LANES;
    double terms = rows * columns * depth;
    double read =
        streamed * rows + (atom->asynchronous ? rows / ATOM_ROWS / atom->warps : 1) * columns;
    double read_cycles = warps * read * depth * dtype_table[atom->type].bytes / LINE;
    u->tensor_ns += times * fmax(warps * terms / atom->terms_a_cycle * TENSOR_CYCLE_NS,
                                 read_cycles * CYCLE_NS * 1.1);
    double issued = terms / ATOM_ROWS / (atom->asynchronous ? columns : 8) / atom->depth;
    u->instructions += times * (atom->asynchronous        ? 4 * issued
                                : atom->type == DTYPE_F32 ? 4 * issued + read * depth / 6
                                                          : issued + read * depth / 128);
}

static void count_stream(tally *t, const tile_op *op, usage *u, double times) {
    const tile_program *p = t->program;
    const tile_ring *ring = &op->ring;
    double slot = ring->slot_bytes;
    int filled = ring_filled_rows(p, ring);
    slot *= ring->transport == BY_QBLOCKS ? 1 : (double)filled / ring->rows;
    double real = slot * fmin(1, (double)p->block->extents[ring->outer] / filled);
    double ns =
        real / RING_BYTES_A_NS + (ring->last_rows ? 0 : (slot - real) / PANEL_BYTES * ZERO_ROW_NS);
    if (ring->transport == BY_TMA) {
        /* A row that lies across two lines takes two requests. */
        const expr *e = block_expr(p->block, op->node);
        run_shape row = expr_run(p->block, e->args[0], ring->inner, LINE);
        ns *= row.multiple * dtype_table[op->type].bytes < LINE ? 2 : 1;
        /* All SMs queue for the few slices of L2 that hold a tiny tensor. */
        double slices = fmax(1, (double)layout_bytes(&p->block->params.at[e->param]) / SLICE_BYTES);
        ns = fmax(ns, real / PANEL_BYTES * CONTENDED_ROW_NS / slices);
    } else if (ring->transport == BY_THREADS) {
        double elements = slot / dtype_table[op->type].bytes / ring->loaders;
        ns = elements * (TRIP_NS / 16 + 10 +
                         4 * node_instructions(t, op->node) / registers_of(p, op->indices));
    }
    u->ring_ns += times * (ring->box_rows ? ns : 2 * ns);
    u->ring_bytes += times * real;
    u->instructions += times * 10;
    /* One slot is refilled only once it has been used. */
    double refill_ns = times * (TRIP_NS + real / L2_BYTES_A_NS);
    u->wait_ns += ring->slots == 1 && u == &t->inside ? refill_ns : 0;
    u->refill_ns = fmax(u->refill_ns, refill_ns / fmax(ring->slots - 0.5, 1));
}

static double join_instructions(const tile_program *p, const tile_op *op, usage *u, double times) {
    int warps = 1 << __builtin_popcount(op->among / WARP_LANES);
    int shuffles = __builtin_popcount(op->among % WARP_LANES);
    u->wait_ns += times * (shuffles * 16 + (warps > 1) * 70);
    return registers_of(p, op->indices) * (2 * shuffles + (warps > 1) * 2 * warps);
}

static void count_op(tally *t, const tile_op *op, usage *u, double times) {
    const tile_program *p = t->program;
    double elements = registers_of(p, op->indices);
    double instructions = 0;
    switch (op->kind) {
    case TILE_STREAM:
        count_stream(t, op, u, times);
        break;
    case TILE_STORE:
        instructions = node_instructions(t, op->node);
        /* fall through */
    case TILE_LOAD:
        count_access(t, op, u, times);
        break;
    case TILE_MAP:
        instructions = node_instructions(t, op->node) +
                       (u == &t->inside ? 0 : 2 * tile_is_ragged(p, op->index) * elements);
        break;
    case TILE_REDUCE:
        instructions = node_instructions(t, op->node) +
                       elements * (tile_at(p, op->into)->reducer == OP_ARGMAX ? 12 : 1);
        break;
    case TILE_WEIGH:
        instructions = 12 * elements + join_instructions(p, op, u, times) +
                       (op->from ? 6 * registers_of(p, tile_at(p, op->from)->indices) : 0);
        break;
    case TILE_JOIN:
        instructions = join_instructions(p, op, u, times);
        break;
    case TILE_MMA:
        count_product(p, op, u, times);
        if (op->chain) {
            double chains = (double)axis_size(&p->schedule.axes[op->index]) / op->chain;
            instructions = chains * elements;
            u->wait_ns += times * chains * 60;
        }
        break;
    case TILE_AWAIT:
        u->wait_ns += op->lags || op->deferred ? 0 : times * 60;
        break;
    case TILE_SHARE:
        instructions = 2 * elements;
        u->wait_ns += times * 60;
        break;
    case TILE_DECODE:
        /* The lossless format's patches stall a whole warpgroup. */
        instructions =
            (format_is_lossy(p->block->params.at[block_expr(p->block, op->node)->param].format.kind)
                 ? 2.5
                 : 4.5) *
            elements;
        break;
    case TILE_CONVERT:
        instructions = elements / 2;
        break;
    default:
        instructions = op->kind == TILE_SCALE || op->kind == TILE_FOLD ||
                               (op->kind == TILE_CARRY && !op->fresh)
                           ? elements
                           : 0;
    }
    u->instructions += times * instructions;
    t->loading = op->kind == TILE_LOAD || (t->loading && op->kind == TILE_CARRY);
}

static double loop_steps(const tally *t, const tile_op *loop) {
    const tile_program *p = t->program;
    const block_graph *b = p->block;
    span spans[MAX_INDICES];
    for (int i = 0; i < b->index_count; i++) {
        int64_t size = axis_size(&p->schedule.axes[i]);
        int64_t begin = (int64_t)((double)MAX(0, b->extents[i] - size) * t->place);
        spans[i] = (span){begin, MIN(begin + size, b->extents[i]), size, size};
    }
    double extent = (double)b->extents[loop->index];
    const tile_bounds *bounds = &loop->bounds;
    double start = bounds->start ? (double)expr_interval(b, bounds->start, spans).low : 0;
    double limit = bounds->limit ? (double)expr_interval(b, bounds->limit, spans).high : extent;
    double steps = (double)tile_steps(p, index_bit(loop->index));
    if (loop->segments || loop->stride) {
        return loop->segments ? loop->segments : steps / loop->stride;
    }
    if (store_limit(b, b->stores.at, loop->index) && p->machine.dealt) {
        return steps;
    }
    if (store_limit(b, b->stores.at, loop->index)) {
        /* The groups share the rows out, but not evenly. */
        return fmax(1,
                    1.5 * steps / block_real_points(b, block_expr(b, bounds->limit)->free) + 0.3);
    }
    double used = (fmin(limit, extent) - fmax(start, 0)) / extent;
    /* A split that ends early leaves its SM idle. */
    const cut *c = block_cut(b, loop->index);
    return c && !c->cyclic ? steps : fmax(1, fmin(steps, steps * used));
}

static tile_id count_scope(tally *t, tile_id id, double times, bool inside) {
    const tile_program *p = t->program;
    for (; id < p->ops.count && tile_at(p, id)->kind != TILE_END; id++) {
        const tile_op *op = tile_at(p, id);
        if (op->kind == TILE_LOOP) {
            double steps = loop_steps(t, op);
            t->loading = false;
            t->inside.instructions += times * steps * 8;
            t->passes = store_limit(p->block, p->block->stores.at, op->index) ? steps : t->passes;
            t->inside.wait_ns += times * steps * (p->loaders ? STEP_NS : 0);
            t->inside.steps = fmax(t->inside.steps, times * steps);
            id = count_scope(t, id + 1, times * steps, true);
            t->loading = false;
        } else {
            count_op(t, op, inside ? &t->inside : &t->outside, times);
        }
    }
    return id;
}

/* Each byte once; but a row that is read again is no longer in L2, if all in flight do not fit. */
static double memory_bytes(const tile_program *p) {
    const block_graph *b = p->block;
    index_set grid = tile_axes_of_kind(b, &p->schedule, AXIS_GRID) | block_part_indices(b);
    double total = 0;
    for (int param = 0; param < b->params.count; param++) {
        const tensor_layout *layout = &b->params.at[param];
        double points = 0;
        double in_flight = 0;
        for (const tile_op *op = tile_at(p, 1); op < tile_at(p, p->ops.count); op++) {
            const store *s = op->kind == TILE_STORE ? &b->stores.at[op->store] : NULL;
            const expr *e = block_expr(b, s ? s->offset : op->node);
            bool reads = (op->kind == TILE_LOAD || op->kind == TILE_STREAM) && e->op == OP_LOAD;
            if (s ? s->param == param : reads && e->param == param) {
                points += block_real_points(b, e->free);
                in_flight = (double)tile_points(&p->schedule, e->free & grid) *
                            (double)block_share_points(b, e->free & ~grid);
            }
        }
        double element = layout_element_bytes(layout);
        double whole = (double)shape_elements(&layout->shape);
        in_flight *= element * p->machine.workers * tile_blocks_at_once(p);
        double missed = fmin(p->loaders ? INFINITY : in_flight, whole * element) / CACHED_BYTES;
        double again = fmin(points - whole, 2 * whole) * fmin(fmax(missed - 1.5, 0) / 8, 1);
        double bytes = (points > whole ? whole + again : points) * element;
        total += layout->role == ROLE_EDGE && bytes <= CACHED_BYTES ? bytes / 2 : bytes;
    }
    return total;
}

/* Between the larger and the sum: units overlap well, but not perfectly. */
static double overlapped(double a, double b) {
    return sqrt(sqrt(a * a * a * a + b * b * b * b));
}

/* The busiest unit but the tensor cores, while all warps of the block run. */
static double units_ns(const tile_program *p, const usage *u) {
    double warps = fmax((double)p->schedule.threads / WARP_LANES, SCHEDULERS);
    return overlapped(
        overlapped(u->instructions * warps / SCHEDULERS * CYCLE_NS * 1.15, u->lines * CYCLE_NS),
        u->bytes / L2_BYTES_A_NS + u->stored_bytes / STORE_BYTES_A_NS);
}

/* One block has its SM to itself. Two warpgroups hide each other's arithmetic. */
static double product_ns(const tile_program *p, const usage *u) {
    bool paired = p->schedule.threads > WARPGROUP_WARPS * WARP_LANES;
    double cycles = paired ? 2.7 : 2; /* From one instruction of a warp to its next. */
    bool lags = false;
    bool computes = false;
    for (const tile_op *op = tile_at(p, 1); op < tile_at(p, p->ops.count); op++) {
        lags |= op->lags || op->deferred;
        computes |= op->kind == TILE_MAP || op->kind == TILE_DECODE ||
                    (op->kind == TILE_MMA && !op->atom->asynchronous);
        /* Its three products wait for each other. */
        cycles = op->kind == TILE_MMA && op->atom->type == DTYPE_F32 && !paired ? 4 : cycles;
    }
    double own = fmax(units_ns(p, u), u->instructions * CYCLE_NS * cycles) + u->wait_ns;
    /* A warp's own products are among its instructions. */
    computes &= p->schedule.atom_warps > 1 || paired;
    double exposed = !computes ? 0 : (lags ? 0.3 : 0.45) + (paired ? 0 : 0.35);
    return fmax(own, u->tensor_ns) + exposed * fmin(own, u->tensor_ns);
}

/* A stream outside the loops is fetched during the tile before. */
static double product_tile_ns(const tally *t) {
    double inside = fmax(product_ns(t->program, &t->inside), t->inside.refill_ns);
    return fmax(fmax(inside, t->inside.ring_ns) + product_ns(t->program, &t->outside),
                t->outside.ring_ns + t->inside.ring_ns) +
           0.2 * (t->outside.ring_ns + t->inside.ring_ns);
}

static tally count_tile(const tile_program *p, double place) {
    tally t = {p, .counted = xcalloc((size_t)p->block->exprs.count, sizeof(bool)), .place = place};
    t.quick = tile_is_quick(p);
    count_scope(&t, 1, 1, false);
    free(t.counted);
    return t;
}

/* Either the SMs wait for their first tiles and then stay busy, or memory stays busy and the SMs
 * finish after it. */
static double products_ns(const tally *t, double tiles, double memory_ns) {
    const tile_program *p = t->program;
    double tile_ns = product_tile_ns(t);
    double busy_ns = ceil(tiles / p->machine.workers) * tile_ns;
    if (p->schedule.uneven) {
        tally longest = count_tile(p, p->schedule.backwards);
        busy_ns = fmax(product_tile_ns(&longest), (tiles / p->machine.workers + 0.3) * tile_ns);
    }
    double steps = fmax(t->inside.steps, 1);
    double first_ns = (t->outside.ring_bytes + t->inside.ring_bytes / steps) / L2_BYTES_A_NS;
    double last_ns = product_ns(p, &t->inside) / steps + product_ns(p, &t->outside);
    double fetch_ns = (t->inside.instructions / steps + t->outside.instructions) * FETCH_NS;
    double hidden_ns = t->inside.instructions / steps * FETCH_NS * (steps > 1);
    double bounds[] = {first_ns + busy_ns + fetch_ns, memory_ns + last_ns + fetch_ns - hidden_ns};
    return TRIP_NS + sqrt(overlapped(bounds[0] * bounds[0], bounds[1] * bounds[1]));
}

double tile_estimate_ns(const tile_program *p) {
    const tile_machine *m = &p->machine;
    tally t = count_tile(p, 0.5);
    double own = (double)tile_steps(p, tile_axes_of_kind(p->block, &p->schedule, AXIS_GRID));
    double blocks = block_count(p->block);
    double memory_ns =
        (memory_bytes(p) * fmax(1, t.passes) + t.waste * own * blocks) / MEMORY_BYTES_A_NS;
    /* A wide step's ring runs ahead, so an SM that has waited must catch up. */
    memory_ns *= m->wide ? 0 : 1;
    double spills = pow(fmax(1, (double)p->registers / tile_register_budget(p)), 8);
    if (p->loaders) {
        return LAUNCH_NS + products_ns(&t, own * blocks, memory_ns) * spills;
    }
    bool is_worker = m->fixed_threads || m->wide;
    double turns =
        m->fixed_threads ? own * ceil(blocks / m->workers) : ceil(own * blocks / m->workers);
    double busy_ns = units_ns(p, &t.inside) + units_ns(p, &t.outside) + (is_worker ? 0 : BLOCK_NS);
    double alone_ns = t.inside.wait_ns + t.outside.wait_ns + 0.5 * busy_ns +
                      (t.inside.instructions + t.outside.instructions) * CYCLE_NS;
    double ns = hypot(turns * busy_ns, fmax(1, turns / tile_blocks_at_once(p)) * alone_ns);
    /* Memory idles while the last blocks finish. */
    double tail_ns = is_worker ? 0 : 0.3 * units_ns(p, &t.outside);
    /* A wide step's code is far larger than the instruction cache. */
    double fetch_ns =
        m->wide
            ? (t.inside.instructions / fmax(t.inside.steps, 1) + t.outside.instructions) * FETCH_NS
            : 0;
    return LAUNCH_NS + overlapped(ns * spills, memory_ns) + tail_ns + fetch_ns;
}
