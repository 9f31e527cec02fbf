/* Arithmetic on layouts, and on the sizes that follow from them. */
#include <assert.h>

#include "base/util.h"
#include "ir/mugraph.h"
#include "tile/tile.h"

index_set tile_dynamic_indices(const tile_machine *machine) {
    return machine->dynamic_rows ? index_bit(PREFILL_ROW_INDEX) : 0;
}

bool tile_is_dynamic(const tile_machine *machine, int index) {
    return machine->dynamic_rows && index == PREFILL_ROW_INDEX;
}

bool tile_splits_vectors(const tile_machine *machine, int index) {
    return tile_is_dynamic(machine, index) && !machine->wide;
}

void axis_push(tile_axis *axis, int count, int shift) {
    tile_digit *last = axis->digit_count ? &axis->digits[axis->digit_count - 1] : NULL;
    bool continues = last && (last->shift == IN_REGISTERS
                                  ? shift == IN_REGISTERS
                                  : shift == last->shift + __builtin_ctz((unsigned)last->count));
    if (continues) {
        last->count *= count;
    } else if (count > 1) {
        assert(axis->digit_count < MAX_DIGITS);
        axis->digits[axis->digit_count++] = (tile_digit){count, shift};
    }
}

int axis_size(const tile_axis *axis) {
    return axis_registers(axis) << __builtin_popcount(axis_threads(axis));
}

int axis_step(const tile_axis *axis) {
    return axis->used ? axis->used : axis_size(axis);
}

int axis_registers(const tile_axis *axis) {
    int count = 1;
    for (const tile_digit *d = axis->digits; d < axis->digits + axis->digit_count; d++) {
        count *= d->shift == IN_REGISTERS ? d->count : 1;
    }
    return count;
}

int axis_run(const tile_axis *axis) {
    return axis->digit_count && axis->digits[0].shift == IN_REGISTERS ? axis->digits[0].count : 1;
}

unsigned axis_threads(const tile_axis *axis) {
    unsigned bits = 0;
    for (const tile_digit *d = axis->digits; d < axis->digits + axis->digit_count; d++) {
        bits |= d->shift == IN_REGISTERS ? 0 : (unsigned)(d->count - 1) << d->shift;
    }
    return bits;
}

int64_t tile_points(const tile_schedule *s, index_set indices) {
    int64_t points = 1;
    FOR_EACH_INDEX(index, indices) {
        points *= axis_size(&s->axes[index]);
    }
    return points;
}

int64_t tile_registers(const tile_schedule *s, index_set indices) {
    int64_t count = 1;
    FOR_EACH_INDEX(index, indices) {
        count = MIN(count * axis_registers(&s->axes[index]), INT32_MAX);
    }
    return count;
}

unsigned tile_threads(const tile_schedule *s, index_set indices) {
    unsigned bits = 0;
    FOR_EACH_INDEX(index, indices) {
        bits |= axis_threads(&s->axes[index]);
    }
    return bits;
}

index_set tile_axes_of_kind(const block_graph *b, const tile_schedule *s, axis_kind kind) {
    index_set found = 0;
    for (int i = 0; i < b->index_count; i++) {
        found |= s->axes[i].kind == kind ? index_bit(i) : 0;
    }
    return found;
}

int64_t tile_steps(const tile_program *p, index_set indices) {
    int64_t steps = 1;
    FOR_EACH_INDEX(index, indices) {
        steps *= ceil_div(block_share(p->block, index), axis_step(&p->schedule.axes[index]));
    }
    return steps;
}

bool tile_is_ragged(const tile_program *p, int index) {
    const block_graph *b = p->block;
    const cut *c = block_cut(b, index);
    int size = axis_size(&p->schedule.axes[index]);
    if (index_bit(index) & block_part_indices(b)) {
        return false;
    }
    if (p->schedule.axes[index].used) {
        return true;
    }
    if (c && b->extents[index] % ((int64_t)c->tile * c->parts)) {
        /* Shares differ, so the last tiles of the grid can be empty. */
        return c->tile % size || b->extents[index] % size ||
               p->schedule.axes[index].kind != AXIS_LOOP;
    }
    return block_share(b, index) % size || (tile_is_dynamic(&p->machine, index) && size > 1);
}

int64_t tile_count(const tile_program *p, int rows) {
    index_set grid = tile_axes_of_kind(p->block, &p->schedule, AXIS_GRID);
    index_set dynamic = grid & tile_dynamic_indices(&p->machine);
    return tile_steps(p, grid & ~dynamic) *
           (dynamic ? ceil_div(rows, axis_size(&p->schedule.axes[PREFILL_ROW_INDEX])) : 1);
}

tile_id tile_loop_end(const tile_program *p, tile_id loop) {
    tile_id id = loop + 1;
    for (; tile_at(p, id)->kind != TILE_END; id++) {
        id = tile_at(p, id)->kind == TILE_LOOP ? tile_loop_end(p, id) : id;
    }
    return id;
}

bool tile_is_quick(const tile_program *p) {
    bool quick = false;
    for (const tile_op *op = tile_at(p, 1); op < tile_at(p, p->ops.count); op++) {
        quick |= op->kind == TILE_MMA && dtype_is_half(op->atom->type);
    }
    return quick && !p->block->order.chain && !p->block->order.groups;
}

int ring_filled_rows(const tile_program *p, const tile_ring *ring) {
    return axis_step(&p->schedule.axes[ring->outer]);
}

int ring_maps(const tile_op *stream) {
    const tile_ring *ring = &stream->ring;
    bool narrows = ring->last_columns * dtype_table[stream->type].bytes % PANEL_BYTES != 0;
    return stream->kind == TILE_STREAM && ring->box_rows ? (1 + narrows) << (ring->last_rows > 0)
                                                         : 0;
}
