/* Evaluates the nodes of a sweep. A node that lacks one of the strip's indices is computed only for
 * the other: as one row, as one column whose values lie side by side, or as one value. */
#include "backend/cpu/tiles/thread.h"
#include "base/util.h"

static strip count_up(const tile_thread *t, int index, int64_t *out) {
    const sweep *s = t->sweep;
    int64_t first = t->point[index];
    int64_t count = strip_pitch(index == s->inner ? t->count : index == s->second ? t->rows : 1);
    for (int64_t i = 0; i < count; i++) {
        out[i] = first + i;
    }
    return (strip){out, index == s->second, index == s->inner};
}

static bool is_one_value(strip x) {
    return !x.varies && !x.pitch;
}

static strip apply(const tile_thread *t, const expr *e, void *out) {
    strip args[ARG_COUNT] = {0};
    bool varies = false;
    bool has_rows = false;
    for (int i = 0; i < op_table[e->op].arity; i++) {
        args[i] = t->values[e->args[i]];
        varies |= args[i].varies;
        has_rows |= args[i].pitch != 0;
    }
    if (e->op == OP_SELECT && is_one_value(args[0])) {
        bool holds =
            e->integer ? *(const int64_t *)args[0].at != 0 : *(const float *)args[0].at != 0;
        return args[holds ? 1 : 2];
    }
    int rows = has_rows ? t->rows : 1;
    for (int i = 0; i < ARG_COUNT && !varies; i++) {
        args[i] = (strip){args[i].at, 0, args[i].pitch != 0};
    }
    if (e->integer) {
        t->simd->map_integers(e->op, args, varies ? rows : 1, varies ? t->count : rows, out);
    } else {
        t->simd->map_reals(e->op, args, varies ? rows : 1, varies ? t->count : rows, out);
    }
    return (strip){out, !has_rows ? 0 : varies ? strip_pitch(t->count) : 1, varies};
}

static strip evaluate(tile_thread *t, const instruction *in) {
    static const int64_t holds = 1;
    const expr *e = block_expr(t->block, in->node);
    void *out = t->slots + (int64_t)in->slot * SLOT_BYTES;
    if (in->tile) {
        return load_tile(t, in->tile, out);
    }
    if (in->is_mask && t->plain) {
        return (strip){.at = &holds};
    }
    switch (e->op) {
    case OP_CONSTANT:
        *(float *)out = (float)e->real;
        return (strip){.at = e->integer ? &e->number : out};
    case OP_INDEX:
        return count_up(t, e->index, out);
    case OP_LOAD:
        return load_tensor(t, e->param, t->kernel->source->offsets[in->node], out);
    default:
        return apply(t, e, out);
    }
}

static bool evaluate_strip(tile_thread *t) {
    const sweep *s = t->sweep;
    t->count = s->inner == NO_INDEX ? 1 : (int)MIN(s->width, t->end[s->inner] - t->point[s->inner]);
    t->rows =
        s->second == NO_INDEX ? 1 : (int)MIN(s->height, t->end[s->second] - t->point[s->second]);
    for (const instruction *in = s->code.at; in < s->code.at + s->code.count; in++) {
        t->values[in->node] = evaluate(t, in);
    }
    return true;
}

static bool advance(tile_thread *t, int index, int step) {
    if (index == NO_INDEX) {
        return false;
    }
    bool goes_on = t->point[index] + step < t->end[index];
    t->point[index] = goes_on ? t->point[index] + step : t->begin[index];
    return goes_on;
}

bool points_any(const tile_thread *t, index_set indices) {
    for (; indices; indices &= indices - 1) {
        if (tile_extent(t, __builtin_ctzll(indices)) <= 0) {
            return false;
        }
    }
    return true;
}

bool points_next(tile_thread *t, index_set indices) {
    while (indices && !advance(t, index_last(indices), 1)) {
        indices &= ~index_bit(index_last(indices));
    }
    return indices != 0;
}

bool sweep_first(tile_thread *t, const sweep *s) {
    t->sweep = s;
    return points_any(t, s->indices) && evaluate_strip(t);
}

bool sweep_next(tile_thread *t) {
    const sweep *s = t->sweep;
    return (advance(t, s->inner, s->width) || advance(t, s->second, s->height) ||
            points_next(t, s->indices & ~index_bit(s->inner) & ~index_bit(s->second))) &&
           evaluate_strip(t);
}

static strip copy_rows(const tile_thread *t, strip x, int rows, float *out) {
    int64_t pitch = strip_pitch(t->count);
    for (int row = 0; row < rows; row++) {
        const float *from = strip_reals(x, row);
        float *restrict to = out + row * pitch;
        if (x.varies) {
            memcpy(to, from, sizeof *to * (size_t)pitch);
        }
        for (int64_t i = 0; i < pitch && !x.varies; i++) {
            to[i] = *from;
        }
    }
    return (strip){out, rows > 1 ? pitch : 0, true};
}

strip strip_spread(tile_thread *t, strip x, spare buffer) {
    return x.varies ? x : copy_rows(t, x, x.pitch ? t->rows : 1, spare_buffer(t, buffer));
}

strip strip_cut(tile_thread *t, strip x, int index, strip limits, float fill) {
    if (!limits.at || t->plain) {
        return strip_spread(t, x, SPARE_VALUES);
    }
    float *out = spare_buffer(t, SPARE_VALUES);
    x = copy_rows(t, x, t->rows, out);
    int64_t first = t->point[index];
    for (int row = 0; row < t->rows; row++, out += x.pitch) {
        if (index == t->sweep->inner) {
            for (int64_t i = MAX(strip_integer(limits, row, 0), first) - first; i < t->count; i++) {
                out[i] = fill;
            }
        }
        for (int i = 0; i < t->count && index != t->sweep->inner; i++) {
            out[i] = first + row < strip_integer(limits, row, i) ? out[i] : fill;
        }
    }
    return x;
}
