#include "tile/check.h"

#include <inttypes.h>

#include "base/util.h"
#include "ir/runs.h"
#include "tile/lower.h"
#include "tile/normalize.h"

enum {
    MOST_THREADS = 1024,
    /* The swizzle repeats after this many bytes, and takes its phase from the address. */
    RING_ALIGNMENT = SWIZZLE_ROWS * PANEL_BYTES,
    SLOT_BARRIER_BYTES = 2 * sizeof(uint64_t),
};

#define K(kind) (1u << TILE_##kind)
#define NONE K(KINDS)
#define HELD (K(LOAD) | K(RESULT))

const tile_kind_info tile_kinds[TILE_KINDS] = {
    [TILE_LOOP] = {"loop", .makes_tile = false},
    [TILE_END] = {"end", .makes_tile = false},
    [TILE_STREAM] = {"stream", .makes_tile = true},
    [TILE_LOAD] = {"load", true, .uses = HELD},
    [TILE_MAP] = {"map", true, .uses = HELD},
    [TILE_CONVERT] = {"convert", true, .from = K(MAP)},
    [TILE_DECODE] = {"decode", true, .from = K(STREAM)},
    [TILE_SHARE] = {"share", true, .from = K(MAP)},
    [TILE_CARRY] = {"carry", .makes_tile = true},
    [TILE_REDUCE] = {"reduce", .into = K(CARRY), .from = K(MAP) | NONE, .uses = HELD},
    [TILE_MMA] = {"mma", .into = K(CARRY), .from = K(STREAM) | K(CONVERT) | K(DECODE) | K(SHARE),
                  .with = K(STREAM)},
    [TILE_AWAIT] = {"await", .uses = K(CARRY)},
    [TILE_WEIGH] = {"weigh", true, .into = K(CARRY), .from = K(MAP) | NONE},
    [TILE_SCALE] = {"scale", .into = K(CARRY), .from = K(WEIGH)},
    [TILE_SCRUB] = {"scrub", .into = K(CARRY), .from = K(STREAM), .uses = HELD},
    [TILE_FOLD] = {"fold", .into = K(CARRY), .from = K(CARRY)},
    [TILE_JOIN] = {"join", .into = K(CARRY)},
    [TILE_RESULT] = {"result", true, .from = K(CARRY) | NONE, .with = K(CARRY) | NONE},
    [TILE_STORE] = {"store", .uses = HELD},
};

/* A loop whose operators lag has three kinds of step. */
typedef enum { EVERY_STEP, FIRST_STEP, AFTER_LAST_STEP } step_kind;

typedef struct {
    bool in_scope;
    bool carried;      /* The step before made it. */
    int taken, freed;  /* Of a stream: slots so far. */
    unsigned unjoined; /* Of a carry: the threads that hold only parts of it. */
} tile_state;

/* An asynchronous product that no await has completed. */
typedef struct {
    tile_id mma;
    int slots[2]; /* The values of `taken` that its operands had. */
} product;

typedef struct {
    const tile_program *program;
    fata_error *err;
    arena arena;
    tile_id at;
    tile_state *tiles;
    LIST(product) running;      /* The oldest first. */
    tile_id loops[MAX_INDICES]; /* The innermost open one of each index. */
    int *visits, walk;          /* By node. */
    bool *stored;               /* By store. */
} checker;

#define REQUIRE(c, condition, ...) \
    TRY((condition) ? FATA_OK : FAIL((c)->err, FATA_INVALID, __VA_ARGS__))

static const tile_op *op_at(const checker *c, tile_id id) {
    return tile_at(c->program, id);
}

static const tile_axis *axis_of(const checker *c, int index) {
    return &c->program->schedule.axes[index];
}

static index_set tiled(const checker *c, index_set indices) {
    return indices & ~block_part_indices(c->program->block);
}

/* ---- Layouts and shared memory */

static fata_status check_axes(const checker *c) {
    const tile_program *p = c->program;
    int threads = p->schedule.threads;
    REQUIRE(c, threads >= (p->machine.cached ? 1 : WARP_LANES) && !(threads & (threads - 1)),
            "%d threads are no power of two of warps", threads);
    REQUIRE(c, p->loaders <= MOST_THREADS - threads, "it has over %d threads", MOST_THREADS);
    for (const cut *own = p->block->cuts; own < p->block->cuts + p->block->cut_count; own++) {
        REQUIRE(c, own->parts > 0 && own->tile > 0, "the cut of i%d is empty", own->index);
    }
    for (int index = 0; index < p->block->index_count; index++) {
        const tile_axis *axis = axis_of(c, index);
        int64_t points = 1;
        for (int i = 0; i < axis->digit_count; i++) {
            points *= axis->digits[i].count;
        }
        REQUIRE(c, points == axis_size(axis), "the layout of i%d reads a thread's bit twice",
                index);
        REQUIRE(c, axis_threads(axis) < (unsigned)threads,
                "the layout of i%d needs more than %d threads", index, threads);
    }
    return FATA_OK;
}

static fata_status check_layout(const checker *c, const tile_op *op) {
    unsigned taken = 0;
    FOR_EACH_INDEX(index, tiled(c, op->indices)) {
        const tile_axis *axis = axis_of(c, index);
        int64_t share = block_share(c->program->block, index);
        REQUIRE(c, axis->kind != AXIS_WHOLE || axis_size(axis) >= share,
                "one tile of i%d holds %d of %" PRId64 " points", index, axis_size(axis), share);
        REQUIRE(c, axis->kind != AXIS_LOOP || c->loops[index], "no loop over i%d is open", index);
        REQUIRE(c, op->kind == TILE_STREAM || !(taken & axis_threads(axis)),
                "i%d lies on the same threads as another of its indices", index);
        taken |= axis_threads(axis);
    }
    if (op->kind == TILE_LOAD || op->kind == TILE_STORE) {
        int run = op->index == NO_INDEX ? 1
                  : op->exchanges       ? axis_registers(axis_of(c, op->index))
                                        : axis_run(axis_of(c, op->index));
        REQUIRE(c, op->width > 0 && run % op->width == 0, "a thread holds no vectors of %d",
                op->width);
        REQUIRE(c, op->width == 1 || !tile_splits_vectors(&c->program->machine, op->index),
                "the rows may end inside its vectors");
    }
    return FATA_OK;
}

static int64_t ring_end(const tile_ring *ring) {
    return ring->offset_bytes + (int64_t)ring->slots * ring->slot_bytes;
}

static fata_status check_ring(const checker *c, const tile_op *op) {
    const tile_program *p = c->program;
    const tile_ring *ring = &op->ring;
    int64_t row_bytes = (int64_t)axis_size(axis_of(c, ring->inner)) * dtype_table[op->type].bytes;
    REQUIRE(c,
            op->kind == TILE_SHARE ||
                (ring->loaders && ring->first_loader <= p->loaders - ring->loaders),
            "there are no loaders");
    int64_t panels = ring->transport == BY_QBLOCKS ? 0 : ring->panels;
    REQUIRE(c,
            ring->rows == axis_size(axis_of(c, ring->outer)) &&
                (!panels || panels >= ceil_div(row_bytes, PANEL_BYTES)) &&
                ring->rows * panels <= ring->slot_bytes / PANEL_BYTES,
            "a slot does not hold its tile");
    REQUIRE(c, ring_end(ring) <= p->ring_bytes, "it ends past the rings' %d bytes", p->ring_bytes);
    REQUIRE(c,
            (ring->offset_bytes | ring->slot_bytes) % RING_ALIGNMENT == 0 &&
                ring->rows % SWIZZLE_ROWS == 0,
            "its slots are not aligned to %d bytes", RING_ALIGNMENT);
    REQUIRE(c,
            (ring->transport != BY_TMA && !ring->box_rows) ||
                (p->machine.tma && ring->box_rows > 0 && ring->box_rows <= MOST_BOX_ROWS &&
                 ring->box_rows % SWIZZLE_ROWS == 0 &&
                 ring_filled_rows(p, ring) % ring->box_rows == 0),
            "TMA cannot fill it in boxes of %d rows", ring->box_rows);
    for (const tile_op *other = op_at(c, 1); other < op; other++) {
        REQUIRE(c,
                !tile_is_shared(other) || ring_end(&other->ring) <= ring->offset_bytes ||
                    ring_end(ring) <= other->ring.offset_bytes,
                "its ring overlaps another");
    }
    return FATA_OK;
}

/* The barriers follow the scratch, and a word that says whether a wait has run out follows them. */
static fata_status check_memory(checker *c) {
    const tile_program *p = c->program;
    int64_t barriers = (int64_t)p->ring_bytes + p->scratch_bytes;
    int64_t end = barriers + (p->loaders ? (int)sizeof(int) : 0);
    for (c->at = 1; c->at < p->ops.count; c->at++) {
        const tile_op *op = op_at(c, c->at);
        TRY(tile_is_shared(op) ? check_ring(c, op) : FATA_OK);
        end += p->machine.wide ? 0 : (int64_t)op->ring.slots * SLOT_BARRIER_BYTES;
    }
    c->at = 0;
    REQUIRE(c, p->ring_bytes % VECTOR_BYTES == 0 && barriers % VECTOR_BYTES == 0,
            "the scratch or the barriers are not aligned");
    REQUIRE(c, end <= p->shared_bytes,
            "it needs %" PRId64 " bytes of shared memory, and asks for %d", end, p->shared_bytes);
    REQUIRE(c, p->shared_bytes <= p->machine.shared_bytes,
            "it asks for %d bytes of shared memory, and the machine has %d", p->shared_bytes,
            p->machine.shared_bytes);
    return FATA_OK;
}

/* ---- Operands */

static fata_status check_operand(const checker *c, const tile_op *op, tile_id id, unsigned kinds) {
    const tile_op *operand = op_at(c, id);
    const tile_state *state = &c->tiles[id];
    REQUIRE(c, (kinds ? kinds : NONE) >> operand->kind & 1, "an operand is %s%s",
            id ? "a " : "missing", id ? tile_kinds[operand->kind].name : "");
    if (!id) {
        return FATA_OK;
    }
    const char *name = tile_kinds[operand->kind].name;
    REQUIRE(c, id < c->at ? state->in_scope : op->lags && state->carried, "its %s is not in scope",
            name);
    FOR_EACH_INDEX(index, operand->indices) {
        REQUIRE(c, id > c->loops[index], "its %s is from outside this loop over i%d", name, index);
    }
    REQUIRE(c, !state->taken || state->freed < state->taken, "its stream has been freed");
    bool may_overlap = op->kind == TILE_AWAIT || tile_runs_on(op);
    for (int i = 0; i < c->running.count && !may_overlap; i++) {
        REQUIRE(c, op_at(c, c->running.at[i].mma)->into != id, "its carry has not been awaited");
    }
    index_set beyond = operand->indices & ~op->indices & ~index_bit(op->index);
    REQUIRE(c, op->kind == TILE_AWAIT || operand->kind == TILE_STREAM || !tiled(c, beyond),
            "its %s has an index that it lacks", name);
    return FATA_OK;
}

static fata_status check_operands(const checker *c, const tile_op *op) {
    const tile_kind_info *info = &tile_kinds[op->kind];
    TRY(check_operand(c, op, op->into, info->into));
    TRY(check_operand(c, op, op->from, info->from));
    TRY(check_operand(c, op, op->with, info->with));
    for (int i = 0; i < op->uses.count; i++) {
        TRY(check_operand(c, op, op->uses.at[i], info->uses));
    }
    return FATA_OK;
}

/* Between the node and the tiles that the operator uses there must be only arithmetic. */
static fata_status check_computable(checker *c, const tile_op *op, expr_id id) {
    const expr *e = block_expr(c->program->block, id);
    if (!id || c->visits[id] == c->walk) {
        return FATA_OK;
    }
    c->visits[id] = c->walk;
    REQUIRE(c, !tiled(c, e->free & ~op->indices), "it evaluates a node over other indices");
    for (int i = 0; i < op->uses.count; i++) {
        if (op_at(c, op->uses.at[i])->node == id) {
            return FATA_OK;
        }
    }
    REQUIRE(c, e->op != OP_LOAD && op_table[e->op].kind != CLASS_REDUCER,
            "it evaluates a %s that none of its uses holds", op_table[e->op].name);
    for (int i = 0; i < ARG_COUNT; i++) {
        TRY(check_computable(c, op, e->args[i]));
    }
    return FATA_OK;
}

static fata_status check_nodes(checker *c, const tile_op *op) {
    const block_graph *b = c->program->block;
    const expr *e = block_expr(b, op->node);
    c->walk++;
    switch (op->kind) {
    case TILE_LOAD:
        REQUIRE(c, e->op == OP_LOAD, "its node is no load");
        return check_computable(c, op, e->args[0]);
    case TILE_STREAM:
        REQUIRE(c, !e->reduces && !(e->free & ~op->indices), "the loaders cannot compute its node");
        return FATA_OK;
    case TILE_RESULT:
        REQUIRE(c, op_table[e->op].kind == CLASS_REDUCER && (op->from || op->with),
                "its node is no reducer, or it has no carry");
        return FATA_OK;
    case TILE_MAP:
    case TILE_REDUCE:
    case TILE_SCRUB:
        REQUIRE(c, op->index != NO_INDEX, "it runs along no index");
        TRY(check_computable(c, op, op->node));
        TRY(check_computable(c, op, op->value));
        return check_computable(c, op, op_at(c, c->loops[op->index])->bounds.cutoff);
    default:
        return FATA_OK;
    }
}

/* ---- What an operator does */

/* A store may pass an earlier one only if nothing can tell. */
static bool is_in_turn(const checker *c, int number) {
    const block_graph *b = c->program->block;
    bool is_due = number < b->stores.count && !c->stored[number];
    for (int i = 0; i < number && is_due; i++) {
        is_due = c->stored[i] || (b->stores.at[i].param != b->stores.at[number].param &&
                                  !block_reads_own_stores(b));
    }
    return is_due;
}

static fata_status run_store(checker *c, const tile_op *op) {
    const block_graph *b = c->program->block;
    REQUIRE(c, is_in_turn(c, op->store),
            "store %d is out of turn; each of the %d is done once, a tensor's in order", op->store,
            b->stores.count);
    c->stored[op->store] = true;
    const store *s = &b->stores.at[op->store];
    REQUIRE(c, op->indices == s->domain && op->node == s->value, "it differs from store %d",
            op->store);
    for (int index = 0; index < b->index_count; index++) {
        REQUIRE(c, !c->loops[index] || s->domain & index_bit(index),
                "each step over i%d would do it again", index);
    }
    TRY(check_computable(c, op, s->value));
    TRY(check_computable(c, op, s->offset));
    return check_computable(c, op, s->when);
}

/* The threads that divide the terms which the operator adds to its carry. An atom itself adds those
 * of a quad's lanes, and a warp takes all terms of an operand in shared memory. */
static unsigned dividing_terms(const checker *c, const tile_op *op) {
    unsigned threads = axis_threads(axis_of(c, op->index));
    return op->kind != TILE_MMA                 ? threads
           : tile_is_shared(op_at(c, op->from)) ? 0
                                                : threads & ~(unsigned)QUAD;
}

static fata_status run_terms(checker *c, const tile_op *op) {
    const tile_axis *axis = axis_of(c, op->index);
    REQUIRE(c, axis->kind != AXIS_GRID, "it reduces i%d, which is dealt to the blocks", op->index);
    TRY(check_layout(c, &(tile_op){op->kind, .indices = index_bit(op->index)}));
    c->tiles[op->into].unjoined |= dividing_terms(c, op);
    if (op->kind != TILE_MMA) {
        return FATA_OK;
    }
    int arch = c->program->machine.arch;
    REQUIRE(c, arch >= op->atom->first_arch && arch <= op->atom->last_arch, "sm_%d has no %s", arch,
            op->atom->name);
    if (tile_runs_on(op)) {
        product own = {c->at, {c->tiles[op->from].taken, c->tiles[op->with].taken}};
        LIST_PUSH(&c->arena, c->running, own);
    }
    return FATA_OK;
}

/* Whether a product in flight reads the tile, or for a stream that slot of it. */
static bool is_being_read(const checker *c, tile_id id, int slot) {
    bool read = false;
    for (int i = 0; i < c->running.count; i++) {
        const product *own = &c->running.at[i];
        read |= (op_at(c, own->mma)->from == id && own->slots[0] == slot) ||
                (op_at(c, own->mma)->with == id && own->slots[1] == slot);
    }
    return read;
}

static fata_status run_frees(checker *c, const tile_op *op) {
    for (int i = 0; i < op->frees.count; i++) {
        tile_id id = op->frees.at[i];
        tile_state *stream = &c->tiles[id];
        REQUIRE(c, stream->freed++ < stream->taken, "it frees a slot that is not held");
        REQUIRE(c, !is_being_read(c, id, stream->freed), "it frees a slot that a product reads");
        REQUIRE(c, !op->lags || op_at(c, id)->ring.slots > 1, "a ring that lags has one slot");
    }
    return FATA_OK;
}

static void run_await(checker *c, int pending) {
    int done = MAX(c->running.count - pending, 0);
    c->running.count -= done;
    for (int i = 0; i < c->running.count; i++) {
        c->running.at[i] = c->running.at[i + done];
    }
}

static fata_status run_effects(checker *c, const tile_op *op, step_kind step) {
    tile_state *own = &c->tiles[c->at];
    switch (op->kind) {
    case TILE_STREAM:
        REQUIRE(c, c->program->machine.cached || own->taken++ - own->freed < op->ring.slots,
                "it waits for a slot while it holds all %d", op->ring.slots);
        return FATA_OK;
    case TILE_CONVERT:
    case TILE_DECODE:
    case TILE_SHARE:
        REQUIRE(c, !is_being_read(c, c->at, 0), "it overwrites what a product reads");
        return run_frees(c, op);
    case TILE_WEIGH:
        return op->from ? run_terms(c, op) : FATA_OK;
    case TILE_REDUCE:
    case TILE_MMA:
        TRY(run_terms(c, op));
        return run_frees(c, op);
    case TILE_AWAIT:
        run_await(c, step == EVERY_STEP ? op->pending : 0);
        return run_frees(c, op);
    case TILE_FOLD:
        c->tiles[op->into].unjoined |= c->tiles[op->from].unjoined;
        return FATA_OK;
    case TILE_JOIN:
        REQUIRE(c, !(op->among & ~c->tiles[op->into].unjoined), "it joins copies, and not parts");
        c->tiles[op->into].unjoined &= ~op->among;
        return FATA_OK;
    case TILE_RESULT:
        REQUIRE(c, !c->tiles[op->from].unjoined && !c->tiles[op->with].unjoined,
                "its carry has not been joined");
        return FATA_OK;
    case TILE_STORE:
        return run_store(c, op);
    default:
        return FATA_OK;
    }
}

static fata_status run_op(checker *c, const tile_op *op, step_kind step) {
    TRY(check_layout(c, op));
    TRY(check_operands(c, op));
    TRY(check_nodes(c, op));
    TRY(run_effects(c, op, step));
    int bytes = tile_scratch_bytes(c->program, op);
    REQUIRE(c, bytes <= c->program->scratch_bytes, "it needs %d bytes of scratch", bytes);
    c->tiles[c->at].in_scope = true;
    return FATA_OK;
}

/* ---- Loops */

static fata_status run_loop(checker *c, tile_id loop);

static fata_status run_ops(checker *c, tile_id first, tile_id end, step_kind step) {
    for (tile_id id = first; id < end; id++) {
        const tile_op *op = op_at(c, id);
        c->at = id;
        if (op->kind == TILE_LOOP) {
            TRY(run_loop(c, id));
            id = tile_loop_end(c->program, id);
        } else if (step == EVERY_STEP || op->lags == (step == AFTER_LAST_STEP)) {
            TRY(run_op(c, op, step));
        }
    }
    for (tile_id id = first; id < end; id++) {
        tile_state *own = &c->tiles[id];
        own->carried = own->in_scope && op_at(c, id)->kind == TILE_CONVERT;
        own->in_scope = false;
    }
    c->at = end < c->program->ops.count ? end : 0;
    return FATA_OK;
}

/* What is held at one moment. A step that leaves it as it was can be repeated any number of times.
 */
typedef struct {
    const tile_state *tiles;
    int products;
} holdings;

static holdings note_holdings(checker *c) {
    size_t bytes = sizeof *c->tiles * (size_t)c->program->ops.count;
    return (holdings){arena_copy(&c->arena, c->tiles, bytes), c->running.count};
}

static fata_status check_holdings(checker *c, holdings before) {
    REQUIRE(c, c->running.count == before.products, "a product is not awaited once");
    for (tile_id id = 1; id < c->program->ops.count; id++) {
        if (c->tiles[id].taken - c->tiles[id].freed !=
            before.tiles[id].taken - before.tiles[id].freed) {
            c->at = id;
            return FAIL(c->err, FATA_INVALID, "it is not freed once each time that it is taken");
        }
    }
    return FATA_OK;
}

static fata_status run_steps(checker *c, tile_id first, tile_id end, bool lags) {
    holdings outside = note_holdings(c);
    if (lags) {
        TRY(run_ops(c, first, end, FIRST_STEP));
        holdings between = note_holdings(c);
        TRY(run_ops(c, first, end, EVERY_STEP));
        TRY(check_holdings(c, between));
    }
    TRY(run_ops(c, first, end, lags ? AFTER_LAST_STEP : EVERY_STEP));
    for (tile_id id = first; id < end; id++) {
        c->tiles[id].carried = false;
    }
    return check_holdings(c, outside);
}

static fata_status run_loop(checker *c, tile_id loop) {
    const tile_op *op = op_at(c, loop);
    const expr *start = block_expr(c->program->block, op->bounds.start);
    const expr *limit = block_expr(c->program->block, op->bounds.limit);
    tile_id end = tile_loop_end(c->program, loop);
    REQUIRE(c, axis_of(c, op->index)->kind == AXIS_LOOP, "i%d is no loop's axis", op->index);
    REQUIRE(c, !start->reduces && !limit->reduces, "the loaders cannot compute its bounds");
    bool lags = false;
    bool nests = false;
    for (tile_id id = loop + 1; id < end; id++) {
        nests |= op_at(c, id)->kind == TILE_LOOP;
        id = op_at(c, id)->kind == TILE_LOOP ? tile_loop_end(c->program, id) : id;
        lags |= op_at(c, id)->lags;
    }
    REQUIRE(c, !lags || !nests, "it both lags and holds a loop");
    tile_id outer = c->loops[op->index];
    c->loops[op->index] = loop;
    TRY(run_steps(c, loop + 1, end, lags));
    c->loops[op->index] = outer;
    return run_frees(c, op_at(c, end));
}

static fata_status check_nesting(checker *c) {
    int depth = 0;
    for (c->at = 1; c->at < c->program->ops.count; c->at++) {
        const tile_op *op = op_at(c, c->at);
        depth += (op->kind == TILE_LOOP) - (op->kind == TILE_END);
        REQUIRE(c, depth >= 0, "no loop is open");
        REQUIRE(c, depth <= MAX_INDICES, "loops nest more than %d deep", MAX_INDICES);
        REQUIRE(c, depth || !op->lags, "it lags outside a loop");
    }
    c->at = 0;
    REQUIRE(c, !depth, "a loop has no end");
    return FATA_OK;
}

static fata_status check_program(checker *c) {
    const tile_program *p = c->program;
    TRY(check_axes(c));
    TRY(check_nesting(c));
    TRY(p->machine.cached ? FATA_OK : check_memory(c));
    TRY(run_steps(c, 1, p->ops.count, false));
    for (int i = 0; i < p->block->stores.count; i++) {
        REQUIRE(c, c->stored[i], "store %d is never done", i);
    }
    return FATA_OK;
}

fata_status tile_check(const tile_program *p, tile_id *blamed, fata_error *err) {
    checker c = {p, .err = err};
    c.tiles = ARENA_NEW(&c.arena, tile_state, p->ops.count);
    c.visits = ARENA_NEW(&c.arena, int, p->block->exprs.count);
    c.stored = ARENA_NEW(&c.arena, bool, p->block->stores.count);
    fata_status status = check_program(&c);
    if (status != FATA_OK && c.at) {
        error_prefix(err, "operator %d (%s)", c.at, tile_kinds[tile_at(p, c.at)->kind].name);
    }
    if (blamed) {
        *blamed = c.at;
    }
    arena_free(&c.arena);
    return status;
}
