/* Where the tiles of a program, and their points, lie. */
#include <inttypes.h>

#include "backend/cuda/codegen/tiles/tile_emitter.h"
#include "base/util.h"
#include "ir/mugraph.h"
#include "ir/runs.h"

static const tile_axis *axis_of(const tile_emitter *t, int index) {
    return &t->program->schedule.axes[index];
}

static index_set tiled(const tile_emitter *t, index_set indices) {
    return indices & ~block_part_indices(t->program->block);
}

static const cut *cyclic_cut(const tile_emitter *t, int index) {
    const cut *c = block_cut(t->program->block, index);
    return c && c->cyclic && c->parts > 1 ? c : NULL;
}

/* Under a cyclic cut, places count only the block's own values. */
const char *index_at(tile_emitter *t, int index, const char *place) {
    const cut *c = cyclic_cut(t, index);
    return c ? TEXT(t->e, "(int)(((u32)(%s) / %d * %d + part%d) * %d + (u32)(%s) %% %d)", place,
                    c->tile, c->parts, index, c->tile, place, c->tile)
             : place;
}

/* The first place whose index is at least `value`, which is not negative. */
static const char *place_of(tile_emitter *t, int index, const char *value) {
    const cut *c = cyclic_cut(t, index);
    int64_t round = c ? (int64_t)c->tile * c->parts : 0;
    return c ? TEXT(t->e,
                    "(int)((u32)(%s) / %" PRId64 " * %d) + op_clamp<int>((u32)(%s) %% %" PRId64
                    " - part%d * %d, 0, %d)",
                    value, round, c->tile, value, round, index, c->tile, c->tile)
             : value;
}

static const char *share_begin(tile_emitter *t, int index) {
    const cut *c = block_cut(t->program->block, index);
    return c && !c->cyclic ? TEXT(t->e, "begin%d", index) : "0";
}

static const char *share_end(tile_emitter *t, int index) {
    const block_graph *b = t->program->block;
    const cut *c = block_cut(b, index);
    return tile_is_dynamic(&t->program->machine, index) ? "rows_in_use"
           : c && !c->cyclic                            ? TEXT(t->e, "end%d", index)
                             : place_of(t, index, TEXT(t->e, "%" PRId64, b->extents[index]));
}

static const char *steps_text(tile_emitter *t, index_set indices) {
    index_set dynamic = indices & tile_dynamic_indices(&t->program->machine);
    const char *text = TEXT(t->e, "%" PRId64 "u", tile_steps(t->program, indices & ~dynamic));
    int size = axis_size(axis_of(t, PREFILL_ROW_INDEX));
    return dynamic ? TEXT(t->e, "(%s * ((rows_in_use + %du) / %d))", text, size - 1, size) : text;
}

const char *tile_count_text(tile_emitter *t) {
    return steps_text(t, tile_axes_of_kind(t->program->block, &t->program->schedule, AXIS_GRID));
}

static void emit_origin(tile_emitter *t, int index, const char *step) {
    int used = axis_of(t, index)->used;
    emit(t->e, "const int at%d = %s + (int)(%s) * %d;", index, share_begin(t, index), step,
         axis_step(axis_of(t, index)));
    if (used) {
        emit(t->e, "const int stop%d = min(%s, at%d + %d);", index, share_end(t, index), index,
             used);
    }
}

void emit_origins(tile_emitter *t) {
    emitter *e = t->e;
    const block_graph *b = t->program->block;
    const tile_schedule *s = &t->program->schedule;
    index_set left = tile_axes_of_kind(b, s, AXIS_GRID) & ~index_bit(s->swept);
    for (int index = 0; index < b->index_count; index++) {
        if (tiled(t, index_bit(index)) && !axis_of(t, index)->used) {
            emit(e, "const int stop%d = %s;", index, share_end(t, index));
        }
    }
    emit(e, "u32 rest = tile;");
    if (s->swept != NO_INDEX) {
        const char *steps = steps_text(t, index_bit(s->swept));
        emit(e, "const u32 grouped = tile / (%d * %s) * %d, within = tile - grouped * %s;",
             s->group, steps, s->group, steps);
        emit(e, "const u32 group = min(%du, %s - grouped);", s->group, steps_text(t, left));
        emit(e, "rest = grouped + within %% group;");
        emit_origin(t, s->swept,
                    s->backwards ? TEXT(e, "%s - 1 - within / group", steps) : "within / group");
    }
    for (; left; left &= ~index_bit(index_last(left))) {
        const char *steps = steps_text(t, index_bit(index_last(left)));
        emit_origin(t, index_last(left), left & (left - 1) ? TEXT(e, "rest %% %s", steps) : "rest");
        emit(e, "rest /= %s;", steps);
    }
    FOR_EACH_INDEX(index, tiled(t, tile_axes_of_kind(b, s, AXIS_WHOLE))) {
        emit_origin(t, index, "0");
    }
}

static bool can_overrun(const tile_emitter *t, int index) {
    return tile_is_ragged(t->program, index) || (t->loops[index] && t->loops[index]->bounds.cutoff);
}

void define_index(tile_emitter *t, int index, const char *place, int unit, const char *within) {
    emitter *e = t->e;
    const char *kept = TEXT(e, "q%d", index);
    int strip = axis_of(t, index)->strip;
    emit(e, "const int q%d = %s;", index,
         strip ? TEXT(e, "across_strips<%d>(%s)", strip, place) : place);
    if (can_overrun(t, index)) {
        emit(e, "const bool live%d = q%d < stop%d;", index, index, index);
        kept = t->overruns ? kept
               : unit == 1 ? TEXT(e, "min(q%d, stop%d - 1)", index, index)
                           : TEXT(e, "min(q%d - (%s), stop%d - 1 & -%d) + (%s)", index, within,
                                  index, unit, within);
    }
    emit(e, "const int i%d = %s;", index, index_at(t, index, kept));
    emit_bound(e, index_bit(index));
}

const char *live_text(tile_emitter *t, index_set indices) {
    const char *text = "true";
    FOR_EACH_INDEX(index, tiled(t, indices)) {
        text = can_overrun(t, index) ? TEXT(t->e, "%s && live%d", text, index) : text;
    }
    return text + (strlen(text) > strlen("true") ? strlen("true && ") : 0);
}

const char *thread_place(tile_emitter *t, int index, unsigned bits, const char *thread) {
    const tile_axis *axis = axis_of(t, index);
    const char *text = "0";
    int stride = 1;
    for (const tile_digit *d = axis->digits; d < axis->digits + axis->digit_count; d++) {
        unsigned mask = d->shift == IN_REGISTERS ? 0 : (unsigned)(d->count - 1) & bits >> d->shift;
        text = mask ? TEXT(t->e, "%s + (int)(%s >> %d & %u) * %d", text, thread, d->shift, mask,
                           stride)
                    : text;
        stride *= d->count;
    }
    return text + (strlen(text) > 1 ? strlen("0 + ") : 0);
}

void define_points(tile_emitter *t, index_set indices) {
    FOR_EACH_INDEX(index, tiled(t, indices)) {
        const tile_axis *axis = axis_of(t, index);
        const char *text = TEXT(t->e, "at%d + %s", index, thread_place(t, index, ~0u, "thread"));
        int stride = 1;
        int registers = 1;
        for (const tile_digit *d = axis->digits; d < axis->digits + axis->digit_count; d++) {
            if (d->shift == IN_REGISTERS) {
                text = TEXT(t->e, "%s + u%d / %d %% %d * %d", text, index, registers, d->count,
                            stride);
                registers *= d->count;
            }
            stride *= d->count;
        }
        int unit = tile_splits_vectors(&t->program->machine, index) || axis->strip
                       ? 1
                       : block_longest_run(t->program->block, index, axis_run(axis));
        define_index(t, index, text, unit, TEXT(t->e, "u%d %% %d", index, unit));
    }
}

void open_registers(tile_emitter *t, index_set indices, int inner, int step) {
    const char *text = "";
    for (int turn = 0; turn < 2; turn++) {
        FOR_EACH_INDEX(index, indices & (turn ? index_bit(inner) : ~index_bit(inner))) {
            int count = axis_registers(axis_of(t, index));
            if (count > 1) {
                text = TEXT(t->e, "%s%s#pragma unroll\nfor (int u%d = 0; u%d < %d; u%d += %d)",
                            text, *text ? "\n" : "", index, index, count, index, turn ? step : 1);
            }
        }
    }
    emit_open(t->e, 0, "%s", text);
}

const char *entry_text(tile_emitter *t, tile_id tile) {
    const tile_op *op = tile_at(t->program, tile);
    const char *text = "0";
    int64_t stride = tile_registers(&t->program->schedule, op->indices);
    for (int turn = 0; turn < 2; turn++) {
        FOR_EACH_INDEX(index, op->indices & (turn ? index_bit(op->inner) : ~index_bit(op->inner))) {
            int count = axis_registers(axis_of(t, index));
            stride /= count;
            text = count > 1 ? TEXT(t->e, "%s + u%d * %" PRId64, text, index, stride) : text;
        }
    }
    return text + (strlen(text) > 1 ? strlen("0 + ") : 0);
}

/* Defines `least` and `most`, with this suffix: the ends of the node over the tile's points. Each
 * warp works them out for itself, so loaders and consumers agree without a barrier. */
static void emit_range(tile_emitter *t, int index, expr_id id, const char *name) {
    emitter *e = t->e;
    index_set indices = tiled(t, block_expr(e->block, id)->free);
    int64_t points = tile_points(&t->program->schedule, indices);
    emit(e, "int least_%s = 0x7fffffff, most_%s = 0;", name, name);
    bool shares = points > 1 && !t->lanes_differ;
    emit_open(e, 0, "%sfor (int point = %s; point < %" PRId64 "; point += %d)",
              t->lanes_differ ? "#pragma unroll 1\n" : "", shares ? "thread % 32" : "0", points,
              shares ? WARP_LANES : 1);
    int64_t stride = points;
    FOR_EACH_INDEX(own, indices) {
        int size = axis_size(axis_of(t, own));
        stride /= size;
        define_index(t, own, TEXT(e, "at%d + point / %" PRId64 " %% %d", own, stride, size), 1,
                     NULL);
    }
    emit(e, "const int bound = op_clamp<i64>(%s, 0, %" PRId64 ");", emit_value(e, id),
         e->block->extents[index]);
    emit(e, "least_%s = min(least_%s, %s);", name, name, place_of(t, index, "bound"));
    emit(e, "most_%s = max(most_%s, %s);", name, name, place_of(t, index, "bound"));
    emit_close(e);
    if (shares) {
        emit(e, "least_%s = __reduce_min_sync(ALL_LANES, least_%s);", name, name);
        emit(e, "most_%s = __reduce_max_sync(ALL_LANES, most_%s);", name, name);
    }
}

void open_bounds(tile_emitter *t, const tile_op *loop) {
    emitter *e = t->e;
    const tile_bounds *bounds = &loop->bounds;
    int index = loop->index;
    int size = axis_size(axis_of(t, index));
    const char *begin = share_begin(t, index);
    const char *end = TEXT(e, "(int)(%s)", share_end(t, index));
    const char *first = begin;
    emit_open(e, 0, "%s", "");
    if (bounds->start) {
        emit_range(t, index, bounds->start, "start");
        first = TEXT(e, "%s + max(least_start - %s, 0) / %d * %d", begin, begin, size, size);
    }
    if (bounds->limit) {
        emit_range(t, index, bounds->limit, "limit");
    }
    if (loop->stride) {
        first = TEXT(e, "%s + segment * %d", first, size);
    }
    emit(e, "int at%d = %s;", index, first);
    emit(e, "const int last%d = %s;", index,
         bounds->limit ? TEXT(e, "min(%s, most_limit)", end) : end);
    emit(e, "const int stop%d = %s;", index, bounds->cutoff ? TEXT(e, "last%d", index) : end);
    /* No point of a tile between these two is masked. */
    emit(e, "const int plain_begin%d = %s, plain_end%d = %s;", index,
         bounds->start ? "most_start" : "0", index,
         bounds->limit ? TEXT(e, "min(%s, least_limit)", end) : end);
    t->loops[index] = loop;
}

int loop_step(const tile_emitter *t, const tile_op *loop) {
    return axis_size(axis_of(t, loop->index)) * MAX(loop->stride, 1);
}

void open_segments(tile_emitter *t, const tile_op *loop) {
    emit_open(t->e, 0, "#pragma unroll 1\nfor (int segment = 0; segment < %d; segment++)",
              loop->segments);
}
