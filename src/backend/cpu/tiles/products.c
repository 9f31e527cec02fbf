/* The operators of a matrix product. */
#include <math.h>

#include "backend/cpu/tiles/thread.h"
#include "base/util.h"

/* The rows of a [K, N] matrix that are asked for ahead of their packing. */
enum { ROWS_AHEAD = 16 };

static panels panels_of(const tile_thread *t, tile_id stream) {
    return (panels){tile_floats(t, stream), t->kernel->ops[stream].elements,
                    op_of(t, stream)->type == DTYPE_BF16};
}

/* Whether the sweep is only a plain load whose rows are neighbours; then also its whole tile. */
static bool lies_as_matrix(tile_thread *t, const sweep *s, int inner, int outer, matrix *out) {
    const expr *e = block_expr(t->block, s->roots[0]);
    if (s->code.count != 1 || e->op != OP_LOAD || t->block->params.at[e->param].format.kind) {
        return false;
    }
    const affine *offset = t->kernel->source->offsets[s->roots[0]];
    dtype type = t->block->params.at[e->param].type;
    t->sweep = s;
    *out =
        (matrix){type, t->params[e->param] + places_of(t, offset).first * dtype_table[type].bytes,
                 affine_movement(t->block, offset, outer).stride, tile_extent(t, outer),
                 .columns = tile_extent(t, inner)};
    return affine_movement(t->block, offset, inner).stride == 1;
}

void run_stream(tile_thread *t, tile_id id) {
    const sweep *s = &t->kernel->ops[id].sweep;
    int summed = op_of(t, id)->ring.outer;
    int side = op_of(t, id)->ring.inner;
    panels to = panels_of(t, id);
    matrix w;
    if (lies_as_matrix(t, s, s->inner, s->second, &w) && (!to.pairs || w.type == DTYPE_BF16)) {
        w.ahead_bytes = ROWS_AHEAD * w.pitch * dtype_table[w.type].bytes;
        t->simd->pack(&w, s->inner == summed, &to, 0, 0);
        return;
    }
    for (bool more = sweep_first(t, s); more; more = sweep_next(t)) {
        if (!load_in_place(t, s->roots[0], &w) || (to.pairs && w.type != DTYPE_BF16)) {
            strip x = strip_spread(t, strip_of(t, s->roots[0]), SPARE_VALUES);
            w = (matrix){DTYPE_F32, x.at, x.pitch, t->rows, .columns = t->count};
        }
        t->simd->pack(&w, s->inner == summed, &to, t->point[summed] - t->begin[summed],
                      t->point[side] - t->begin[side]);
    }
}

/* A last pair is completed with a zero. */
static void convert_row(const tile_thread *t, dtype type, const float *from, char *to, int count) {
    t->simd->narrow(type, from, to, count);
    if (type == DTYPE_BF16 && count % 2) {
        memset(to + 2 * (int64_t)count, 0, 2);
    }
}

void run_convert(tile_thread *t, tile_id id) {
    const tile_op *op = op_of(t, id);
    const sweep *s = &t->kernel->ops[id].sweep;
    int rows = t->kernel->program->schedule.rows;
    int64_t bytes = dtype_table[op->type].bytes;
    char *own = (char *)tile_floats(t, id);
    tile_state *state = &t->states[id];
    *state = (tile_state){own, .pitch_bytes = tile_stride(t, id, rows) * bytes};
    matrix w;
    if (!op->node && op->type == DTYPE_F32) {
        state->at = (char *)tile_floats(t, op->from);
    } else if (!op->node) {
        for (int64_t row = 0; row < tile_extent(t, rows); row++) {
            convert_row(t, op->type,
                        tile_floats(t, op->from) + row * tile_stride(t, op->from, rows),
                        own + row * state->pitch_bytes, tile_extent(t, op->inner));
        }
    } else if (lies_as_matrix(t, s, op->inner, rows, &w) && w.type == op->type &&
               w.columns * bytes % 4 == 0) {
        *state = (tile_state){w.bytes, .pitch_bytes = w.pitch * bytes};
    } else {
        for (bool more = sweep_first(t, s); more; more = sweep_next(t)) {
            strip x = strip_cut(t, strip_of(t, op->node), op->inner, strip_of(t, s->roots[2]), 0);
            char *to = own + tile_place_of(t, id) * bytes;
            for (int row = 0; row < t->rows; row++, to += tile_stride(t, id, s->second) * bytes) {
                convert_row(t, op->type, strip_reals(x, row), to, t->count);
            }
        }
    }
}

void run_mma(tile_thread *t, tile_id id) {
    const tile_op *op = op_of(t, id);
    int rows = t->kernel->program->schedule.rows;
    t->simd->multiply(&(gemm_job){
        .w = panels_of(t, op->with),
        .x = t->states[op->from].at,
        .x_pitch_bytes = t->states[op->from].pitch_bytes,
        .rows = tile_extent(t, rows),
        .columns = tile_extent(t, op_of(t, op->into)->inner),
        .depth = tile_extent(t, op->index),
        .out = {tile_floats(t, op->into), tile_stride(t, op->into, rows)},
        .adds = !t->states[op->into].blank,
    });
    t->states[op->into].blank = false;
}

/* All rows see the positions below the least limit, so those need no clearing. */
void run_scrub(tile_thread *t, tile_id id) {
    const tile_op *op = op_of(t, id);
    const sweep *s = &t->kernel->ops[id].sweep;
    panels values = panels_of(t, op->from);
    int64_t first = INT64_MAX;
    for (int64_t at = t->end[op->index] - 1; at >= MAX(t->least_limit, t->begin[op->index]); at--) {
        if (t->simd->scrub(&values, at - t->begin[op->index],
                           tile_extent(t, op_of(t, op->from)->ring.inner))) {
            first = at;
        }
    }
    for (bool more = first < INT64_MAX && sweep_first(t, s); more; more = sweep_next(t)) {
        double *totals = (double *)tile_words(t, op->into) + tile_place_of(t, op->into);
        for (int i = 0; i < t->rows * t->count; i++) {
            if (strip_integer(strip_of(t, s->roots[2]), i / t->count, i % t->count) > first) {
                totals[i / t->count * tile_stride(t, op->into, s->second) +
                       i % t->count * tile_stride(t, op->into, s->inner)] = NAN;
            }
        }
    }
}
