/* Evaluates the nodes of a sweep. A node that lacks one of the strip's indices is computed only for
 * the other: as one row, as one column whose values lie side by side, or as one value. */
#include "backend/cpu/tiles/thread.h"
#include "base/util.h"

static bool is_one_value(strip x) {
    return !x.varies && !x.pitch;
}

static strip apply(const tile_thread *t, const expr *e, void *out) {
    strip args[ARG_COUNT] = {0};
    bool varies = false;
    bool has_rows = false;
    for (int i = 0; i < op_table[e->op].arity; i++) {
        args[i] = strip_of(t, e->args[i]);
        varies |= args[i].varies;
        has_rows |= args[i].pitch != 0;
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

/* The operand that a select takes all over the strip, or 0. */
static expr_id chosen_by(const tile_thread *t, const expr *e) {
    const node_value *test = &t->values[e->args[0]];
    if (test->is_ramp) {
        return test->ramp.step || test->ramp.pitch ? 0 : e->args[test->ramp.first ? 1 : 2];
    }
    strip x = strip_of(t, e->args[0]);
    return is_one_value(x) ? e->args[*strip_reals(x, 0) != 0 ? 1 : 2] : 0;
}

static bool find_ramp(tile_thread *t, const instruction *in, const expr *e, ramp *out) {
    const sweep *s = t->sweep;
    if (e->op == OP_INDEX) {
        *out = (ramp){t->point[e->index], e->index == s->inner, e->index == s->second};
        return true;
    }
    if (e->op == OP_CONSTANT || (in->is_mask && t->plain)) {
        *out = (ramp){.first = e->op == OP_CONSTANT ? e->number : 1};
        return true;
    }
    return op_table[e->op].formula && ramp_apply(t, e, out);
}

/* An integer that is one value is always a ramp. */
static void evaluate(tile_thread *t, const instruction *in) {
    const expr *e = block_expr(t->block, in->node);
    node_value *value = &t->values[in->node];
    expr_id chosen = e->op == OP_SELECT ? chosen_by(t, e) : 0;
    if (chosen) {
        *value = t->values[chosen];
        return;
    }
    void *out = value->buffer = t->slots + (int64_t)in->slot * SLOT_BYTES;
    value->is_ramp = e->integer && find_ramp(t, in, e, &value->ramp);
    if (value->is_ramp) {
        value->strip.at = NULL;
    } else if (e->op == OP_CONSTANT) {
        *(float *)out = (float)e->real;
        value->strip = (strip){.at = out};
    } else if (in->tile) {
        value->strip = load_tile(t, in->tile, out);
    } else if (e->op == OP_LOAD) {
        places at = places_of(t, t->kernel->source->offsets[in->node]);
        value->param = e->param;
        value->ramp = (ramp){at.first, at.step, at.pitch};
        value->strip = e->integer || at.rest ? load_tensor(t, e->param, &at, out) : (strip){0};
    } else {
        value->strip = apply(t, e, out);
    }
    if (e->integer && !value->is_ramp && is_one_value(value->strip)) {
        value->is_ramp = true;
        value->ramp = (ramp){.first = strip_integer(value->strip, 0, 0)};
    }
}

static bool is_needed(const tile_thread *t, const instruction *in) {
    if (!in->branch) {
        return true;
    }
    const instruction *select = &t->sweep->code.at[in->guard];
    if (!is_needed(t, select)) {
        return false;
    }
    expr_id chosen = chosen_by(t, block_expr(t->block, select->node));
    return !chosen || chosen == in->branch;
}

static bool evaluate_strip(tile_thread *t) {
    const sweep *s = t->sweep;
    t->count = s->inner == NO_INDEX ? 1 : (int)MIN(s->width, t->end[s->inner] - t->point[s->inner]);
    t->rows =
        s->second == NO_INDEX ? 1 : (int)MIN(s->height, t->end[s->second] - t->point[s->second]);
    for (const instruction *in = s->code.at; in < s->code.at + s->code.count; in++) {
        if (is_needed(t, in)) {
            evaluate(t, in);
        }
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
    return (advance(t, s->inner, t->count) || advance(t, s->second, s->height) ||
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
