#include "backend/cpu/tiles/run.h"

#include "backend/cpu/tiles/thread.h"
#include "base/util.h"
#include "ir/mugraph.h"

/* Several, so that a thread that falls behind gets less to do. */
enum { TILES_A_THREAD = 2, MOST_SHARES_A_THREAD = 16, LINE_BYTES = 64 };

/* Less work is not worth another thread. */
static const double LEAST_SHARE_NS = 3000;

static index_set grid_indices(const cpu_kernel *k) {
    return tile_axes_of_kind(k->program->block, &k->program->schedule, AXIS_GRID);
}

static int64_t share_of(const cpu_kernel *k, int index, int rows) {
    int64_t share = block_share(k->program->block, index);
    return tile_is_dynamic(&k->program->machine, index) ? MIN(share, rows) : share;
}

/* The longest side of the tile that can be halved, or NO_INDEX. A side that rows run along counts
 * in whole units, unless a product packs along both. */
static int side_to_halve(const cpu_kernel *k, const tile_grid *grid) {
    bool multiplies = k->program->schedule.rows != NO_INDEX;
    int best = NO_INDEX;
    int most = 0;
    FOR_EACH_INDEX(index, grid_indices(k)) {
        int unit = k->units[index];
        int length = !unit || grid->sizes[index] <= unit ? 0
                     : multiplies ? grid->sizes[index] * (unit == GEMM_COLUMNS ? 4 : 1)
                     : unit == 1  ? INT32_MAX - index
                                  : grid->sizes[index];
        best = length > most ? index : best;
        most = MAX(most, length);
    }
    return best;
}

void grid_divide(const cpu_kernel *k, int rows, int threads, tile_grid *out) {
    const block_graph *b = k->program->block;
    double ns = k->work_ns * block_count(b);
    ns *= tile_is_dynamic(&k->program->machine, PREFILL_ROW_INDEX)
              ? (double)rows / (double)b->extents[PREFILL_ROW_INDEX]
              : 1;
    int64_t worth = threads > 1 ? (int64_t)MIN(ns / LEAST_SHARE_NS + 1, INT32_MAX) : 1;
    out->rows = rows;
    FOR_EACH_INDEX(index, grid_indices(k)) {
        out->sizes[index] = (int)MAX(1, MIN(kernel_size(k, index), share_of(k, index, rows)));
    }
    for (int side = NO_INDEX;;) {
        out->tiles = 1;
        FOR_EACH_INDEX(index, grid_indices(k)) {
            out->steps[index] = ceil_div(share_of(k, index, rows), out->sizes[index]);
            out->tiles *= out->steps[index];
        }
        int64_t all = out->tiles * block_count(b);
        bool enough =
            all >= worth || all >= (all % threads ? 4 : 1) * TILES_A_THREAD * (int64_t)threads;
        if (enough || (side = side_to_halve(k, out)) == NO_INDEX) {
            out->shares = (int)MIN(MIN(all, worth), (int64_t)threads * MOST_SHARES_A_THREAD);
            return;
        }
        out->sizes[side] = (int)round_up(ceil_div(out->sizes[side], 2), k->units[side]);
    }
}

static void set_tile(tile_thread *t, int index, int64_t begin, int64_t end) {
    t->moved_at[index] =
        begin != t->begin[index] || end != t->end[index] ? ++t->now : t->moved_at[index];
    t->point[index] = t->begin[index] = begin;
    t->end[index] = end;
}

/* The ends of the loop's start and limit, over the points of the tiles around it. */
static void find_bounds(tile_thread *t, tile_id loop, interval found[2]) {
    const sweep *s = &t->kernel->ops[loop].sweep;
    for (int i = 0; i < 2; i++) {
        int64_t unbounded = i ? INT64_MAX : 0;
        found[i] = s->roots[i] ? (interval){INT64_MAX, 0} : (interval){unbounded, unbounded};
    }
    for (bool more = s->code.count && sweep_first(t, s); more; more = sweep_next(t)) {
        for (int i = 0; i < 2; i++) {
            strip x = strip_of(t, s->roots[i]);
            for (int row = 0; x.at && row < (x.pitch ? t->rows : 1); row++) {
                for (int column = 0; column < (x.varies ? t->count : 1); column++) {
                    int64_t bound = strip_integer(x, row, column);
                    found[i] = (interval){MIN(found[i].low, bound), MAX(found[i].high, bound)};
                }
            }
        }
    }
}

static void run_ops(tile_thread *t, tile_id first, tile_id end);

/* Steps begin at multiples of their size, wherever the bounds lie. */
static void run_loop(tile_thread *t, tile_id id) {
    int index = op_of(t, id)->index;
    int size = kernel_size(t->kernel, index);
    interval bounds[2];
    find_bounds(t, id, bounds);
    const interval outer = {t->begin[index], t->end[index]};
    const bool was_plain = t->plain;
    const int64_t outer_limit = t->least_limit;
    const int64_t outer_next = t->next_step;
    span share = t->shares[index];
    share.end = MIN(share.end, bounds[1].high);
    for (int64_t run = share.begin; run < share.end; run += share.stride) {
        int64_t end = MIN(run + share.tile, share.end);
        int64_t skipped = bounds[0].low > run ? MIN(bounds[0].low, end) - run : 0;
        for (int64_t at = run + skipped / size * size; at < end && run + skipped < end;
             at += size) {
            set_tile(t, index, at, MIN(at + size, end));
            int64_t next = at + size < end ? at + size : run + share.stride;
            t->next_step = next < share.end ? next : at;
            t->least_limit = bounds[1].low;
            t->plain = at >= bounds[0].high && t->end[index] <= bounds[1].low;
            run_ops(t, id + 1, t->kernel->ops[id].end);
        }
    }
    set_tile(t, index, outer.low, outer.high);
    t->plain = was_plain;
    t->least_limit = outer_limit;
    t->next_step = outer_next;
}

/* Where a store lacks an index of the grid, only the first tile does it. */
static void run_store(tile_thread *t, tile_id id) {
    const tile_op *op = op_of(t, id);
    for (index_set left = t->grid & ~op->indices; left; left &= left - 1) {
        if (t->begin[__builtin_ctzll(left)] != t->shares[__builtin_ctzll(left)].begin) {
            return;
        }
    }
    for (bool more = sweep_first(t, &t->kernel->ops[id].sweep); more; more = sweep_next(t)) {
        store_strip(t, op->store);
    }
}

static void run_ops(tile_thread *t, tile_id first, tile_id end) {
    static void (*const runners[TILE_KINDS])(tile_thread *, tile_id) = {
        [TILE_LOOP] = run_loop,       [TILE_STREAM] = run_stream, [TILE_MAP] = run_map,
        [TILE_CONVERT] = run_convert, [TILE_CARRY] = run_carry,   [TILE_REDUCE] = run_reduce,
        [TILE_MMA] = run_mma,         [TILE_WEIGH] = run_weigh,   [TILE_SCALE] = run_scale,
        [TILE_SCRUB] = run_scrub,     [TILE_RESULT] = run_result, [TILE_STORE] = run_store,
    };
    for (tile_id id = first; id < end; id = MAX(id, t->kernel->ops[id].end) + 1) {
        tile_kind kind = op_of(t, id)->kind;
        if (runners[kind] && !t->kernel->ops[id].skipped) {
            runners[kind](t, id);
        }
    }
}

static int64_t values_bytes(const cpu_kernel *k) {
    return round_up(k->program->block->exprs.count * (int64_t)sizeof(node_value), LINE_BYTES);
}

static int64_t states_bytes(const cpu_kernel *k) {
    return round_up(k->program->ops.count * (int64_t)sizeof(tile_state), LINE_BYTES);
}

static int64_t slots_bytes(const cpu_kernel *k) {
    return (k->slots + SPARE_COUNT) * (int64_t)SLOT_BYTES;
}

/* A strip may read a group past a tile's end. */
int64_t kernel_memory_bytes(const cpu_kernel *k) {
    return values_bytes(k) + states_bytes(k) + slots_bytes(k) + k->scratch_bytes + 2 * LINE_BYTES;
}

static void begin_block(tile_thread *t, int block, int rows) {
    block_spans(t->block, block, t->shares);
    for (int index = 0; index < t->block->index_count; index++) {
        span *share = &t->shares[index];
        if (tile_is_dynamic(&t->kernel->program->machine, index)) {
            share->end = MIN(share->end, rows);
        }
        if (share->tile == share->stride) {
            share->tile = share->stride = MAX(share->end - share->begin, 1);
        }
        set_tile(t, index, share->begin, share->end);
    }
}

/* The last index changes fastest. Later rows come first, since under a mask they take longest. */
static bool place_tile(tile_thread *t, const tile_grid *grid, int64_t tile) {
    for (index_set left = t->grid; left; left &= ~index_bit(index_last(left))) {
        int index = index_last(left);
        int64_t step = tile % grid->steps[index];
        step = index == t->kernel->program->schedule.rows ? grid->steps[index] - 1 - step : step;
        int64_t begin = t->shares[index].begin + step * grid->sizes[index];
        set_tile(t, index, begin, MIN(begin + grid->sizes[index], t->shares[index].end));
        tile /= grid->steps[index];
    }
    return points_any(t, t->grid);
}

/* The tiles of all blocks are numbered in one sequence. */
static void run_tiles(const cpu_kernel *k, const tile_grid *grid, int64_t first, int64_t end,
                      const tile_context *c) {
    tile_thread t = {c->simd,   c->multiply_rounded,     k,       k->program->block,
                     c->params, (node_value *)c->memory, .now = 1};
    t.states = memset(c->memory + values_bytes(k), 0, (size_t)states_bytes(k));
    t.slots = (char *)t.states + states_bytes(k);
    t.scratch = t.slots + slots_bytes(k);
    t.grid = grid_indices(k);
    t.values[0] = (node_value){0};
    for (int64_t tile = first; tile < end; tile++) {
        if (tile == first || tile % grid->tiles == 0) {
            begin_block(&t, (int)(tile / grid->tiles), grid->rows);
        }
        if (place_tile(&t, grid, tile % grid->tiles)) {
            run_ops(&t, 1, k->program->ops.count);
        }
    }
}

void kernel_run_share(const cpu_kernel *k, const tile_grid *grid, int share,
                      const tile_context *c) {
    int64_t all = grid->tiles * block_count(k->program->block);
    int64_t first = all / grid->shares * share + MIN(share, all % grid->shares);
    run_tiles(k, grid, first, first + all / grid->shares + (share < all % grid->shares), c);
}

void kernel_run_block(const cpu_kernel *k, const tile_grid *grid, int block,
                      const tile_context *c) {
    run_tiles(k, grid, block * grid->tiles, (block + 1) * grid->tiles, c);
}
