/* Asynchronous atoms are awaited late, so that the tensor cores never idle between two steps. */
#include "base/util.h"
#include "tile/lower.h"

/* A loop of products alone waits for each step's only after it has issued the next. */
static bool lag_await(tile_program *p, tile_id loop, tile_id end) {
    int products = 0;
    tile_op *last = &p->ops.at[end - 1];
    for (const tile_op *op = tile_at(p, loop + 1); op < last; op++) {
        if (!tile_runs_on(op) && op->kind != TILE_STREAM) {
            return false;
        }
        products += op->kind == TILE_MMA;
    }
    last->lags = products > 0;
    last->pending = products;
    return last->lags;
}

/* A decoder takes about as long as its product. Only a prefill step has the registers, and tiles
 * long enough, to gain from decoding a step ahead. */
static void defer_await(tile_program *p, tile_id loop, tile_id end) {
    const tile_bounds *bounds = &tile_at(p, loop)->bounds;
    bool fits = p->machine.prefills && tile_at(p, end - 1)->kind == TILE_AWAIT &&
                tile_at(p, loop + 2)->kind == TILE_DECODE && !bounds->start && !bounds->limit;
    for (const tile_op *op = tile_at(p, loop + 1); op < tile_at(p, end - 1); op++) {
        fits &= op->kind == TILE_STREAM || op->kind == TILE_DECODE ||
                (tile_runs_on(op) && tile_at(p, op->from)->kind == TILE_DECODE);
    }
    p->ops.at[end - 1].deferred = fits;
}

/* Puts the operators in this order. order[i] is the one that comes to place i. */
static void reorder(tile_program *p, const tile_id *order, arena *a) {
    tile_op *old = arena_copy(a, p->ops.at, sizeof *old * (size_t)p->ops.count);
    tile_id *moved = ARENA_NEW(a, tile_id, p->ops.count);
    for (tile_id id = 0; id < p->ops.count; id++) {
        moved[order[id]] = id;
    }
    for (tile_id id = 0; id < p->ops.count; id++) {
        tile_op *op = &p->ops.at[id];
        *op = old[order[id]];
        op->into = moved[op->into];
        op->from = moved[op->from];
        op->with = moved[op->with];
        for (int i = 0; i < op->frees.count; i++) {
            op->frees.at[i] = moved[op->frees.at[i]];
        }
        for (int i = 0; i < op->uses.count; i++) {
            op->uses.at[i] = moved[op->uses.at[i]];
        }
    }
}

/* Attention's loop, as FlashAttention-3 runs it. The marked operators are of the step before:
 *
 *     keys x queries; await; softmax; scale; convert; weights x values; await
 *     keys x queries; *weights x values; await the first; softmax; *await; scale; convert
 */
static void rotate(tile_program *p, tile_id loop, tile_id end, arena *a) {
    tile_id tail = end - 1;
    int products = 0;
    while (tile_runs_on(tile_at(p, tail - 1)) || tile_at(p, tail - 1)->kind == TILE_STREAM ||
           tile_at(p, tail - 1)->kind == TILE_SCRUB) {
        products += tile_at(p, --tail)->kind == TILE_MMA;
    }
    tile_id first = 0;  /* The await of the scores. */
    tile_id writes = 0; /* The first operator that touches the last products' registers. */
    bool fits = products && tile_at(p, end - 1)->kind == TILE_AWAIT;
    for (tile_id id = loop + 1; id < end - 1; id++) {
        const tile_op *op = tile_at(p, id);
        first = op->kind == TILE_AWAIT ? id : first;
        writes = !writes && (op->kind == TILE_SCALE || op->kind == TILE_CONVERT) ? id : writes;
        fits &= op->kind != TILE_LOOP && op->kind != TILE_DECODE &&
                (op->kind != TILE_MMA || tile_runs_on(op));
        fits &= op->kind != TILE_MMA || id < tail ||
                (op->with >= tail && tile_at(p, op->from)->kind == TILE_CONVERT);
    }
    if (!fits || !first || writes < first) {
        return;
    }
    tile_id *order = ARENA_NEW(a, tile_id, p->ops.count);
    const tile_id runs[][2] = {{0, first},     {tail, end - 1}, {first, writes},
                               {end - 1, end}, {writes, tail},  {end, p->ops.count}};
    int count = 0;
    for (int i = 0; i < COUNT_OF(runs); i++) {
        for (tile_id id = runs[i][0]; id < runs[i][1]; id++) {
            p->ops.at[id].lags |= id >= tail && id < end;
            order[count++] = id;
        }
    }
    p->ops.at[first].pending = products;
    reorder(p, order, a);
}

/* The await that completes the product, or the end of the outermost loop that the stream outlives.
 */
static tile_id last_reader(const tile_program *p, tile_id stream, tile_id product) {
    for (tile_id id = stream; id < product; id++) {
        if (tile_at(p, id)->kind == TILE_LOOP && tile_loop_end(p, id) > product) {
            return tile_loop_end(p, id);
        }
    }
    for (const tile_op *op = tile_at(p, product);; op++) {
        for (int i = 0; i < op->uses.count && op->kind == TILE_AWAIT; i++) {
            if (op->uses.at[i] == tile_at(p, product)->into) {
                return (tile_id)(op - p->ops.at);
            }
        }
    }
}

void tile_pipeline(tile_program *p, arena *a) {
    for (tile_id id = 1; id < p->ops.count; id++) {
        if (tile_at(p, id)->kind != TILE_LOOP || lag_await(p, id, tile_loop_end(p, id))) {
            continue;
        }
        defer_await(p, id, tile_loop_end(p, id));
        if (p->schedule.overlaps) {
            rotate(p, id, tile_loop_end(p, id), a);
        }
    }
    for (tile_id stream = 1; stream < p->ops.count; stream++) {
        tile_id last = 0;
        for (tile_id id = stream; id < p->ops.count && tile_at(p, stream)->kind == TILE_STREAM;
             id++) {
            const tile_op *op = tile_at(p, id);
            last = op->kind == TILE_MMA && (op->from == stream || op->with == stream) ? id : last;
        }
        if (last) {
            tile_op *reader = &p->ops.at[last_reader(p, stream, last)];
            LIST_PUSH(a, reader->frees, stream);
        }
    }
}
