/* Integers that are linear over a strip take three numbers, whatever its size. So the clamps,
 * divisions and comparisons of views and masks cost nothing in the strips that they do not cross.
 */
#include "backend/cpu/tiles/thread.h"
#include "base/util.h"

/* A strip is not cut shorter than this. */
enum { LEAST_CUT = 8 };

static bool is_level(ramp x) {
    return !x.step && !x.pitch;
}

static ramp level(int64_t value) {
    return (ramp){.first = value};
}

static ramp add_times(ramp x, ramp y, int64_t factor) {
    return (ramp){x.first + factor * y.first, x.step + factor * y.step, x.pitch + factor * y.pitch};
}

/* Whether all of x lies in [low, high]. If the rows leave that range at one place, a strip that may
 * be cut ends there. */
static bool stays_within(tile_thread *t, ramp x, int64_t low, int64_t high) {
    int64_t below = x.first + MIN(0, x.pitch * (t->rows - 1));
    int64_t above = x.first + MAX(0, x.pitch * (t->rows - 1));
    int64_t along = x.step * (t->count - 1);
    if (below + MIN(0, along) >= low && above + MAX(0, along) <= high) {
        return true;
    }
    if (!t->sweep->may_cut || x.pitch) {
        return false;
    }
    int64_t count = (x.step > 0 ? high - x.first : low - x.first) / x.step + 1;
    t->count = count >= LEAST_CUT ? (int)count : t->count;
    return count >= LEAST_CUT;
}

/* Whether x < y is the same all over the strip; then also what it is. */
static bool compare(tile_thread *t, ramp x, ramp y, bool *less) {
    ramp gap = add_times(y, x, -1);
    *less = gap.first > 0;
    return stays_within(t, gap, *less ? 1 : INT64_MIN, *less ? INT64_MAX : 0);
}

/* Where the two start out equal, their slopes decide. */
static bool pick(tile_thread *t, ramp x, ramp y, bool larger, ramp *out) {
    ramp gap = add_times(y, x, -1);
    bool less = gap.first ? gap.first > 0 : gap.step ? gap.step > 0 : gap.pitch > 0;
    *out = less == larger ? y : x;
    return stays_within(t, gap, less ? 0 : INT64_MIN, less ? INT64_MAX : 0);
}

static bool divide(tile_thread *t, op_kind op, ramp x, ramp by, ramp *out) {
    if (!is_level(by) || by.first <= 0 || x.first < 0) {
        return false;
    }
    int64_t quotient = x.first / by.first;
    x.first -= quotient * by.first;
    *out = op == OP_QUOTIENT ? level(quotient) : x;
    return stays_within(t, x, 0, by.first - 1);
}

/* No difference of such numbers overflows, also at a strip's padding. */
static bool is_modest(const expr *e) {
    return e->range.low > -(INT64_C(1) << 48) && e->range.high < INT64_C(1) << 48;
}

bool ramp_apply(tile_thread *t, const expr *e, ramp *out) {
    ramp args[ARG_COUNT] = {0};
    bool all_level = true;
    bool modest = is_modest(e);
    for (int i = 0; i < op_table[e->op].arity; i++) {
        if (!t->values[e->args[i]].is_ramp) {
            return false;
        }
        args[i] = t->values[e->args[i]].ramp;
        all_level &= is_level(args[i]);
        modest &= is_modest(block_expr(t->block, e->args[i]));
    }
    if (all_level) {
        *out = level(op_apply_integer(e->op, args[0].first, args[1].first, args[2].first));
        return true;
    }
    bool less = false;
    bool known = false;
    switch (modest ? e->op : OP_COUNT) {
    case OP_ADD:
    case OP_SUB:
        *out = add_times(args[0], args[1], e->op == OP_ADD ? 1 : -1);
        return true;
    case OP_MUL:
        known =
            is_level(args[1]) && (t->count > 1 || !args[0].step) && (t->rows > 1 || !args[0].pitch);
        *out = known ? add_times(level(0), args[0], args[1].first) : level(0);
        return known;
    case OP_MINIMUM:
    case OP_MAXIMUM:
        return pick(t, args[0], args[1], e->op == OP_MAXIMUM, out);
    case OP_CLAMP:
        return pick(t, args[0], args[1], true, out) && pick(t, *out, args[2], false, out);
    case OP_LESS:
    case OP_LESS_EQUAL:
        known = compare(t, args[0], add_times(args[1], level(e->op == OP_LESS_EQUAL), 1), &less);
        *out = level(less);
        return known;
    case OP_QUOTIENT:
    case OP_REMAINDER:
        return divide(t, e->op, args[0], args[1], out);
    default:
        return false;
    }
}

strip ramp_spell_out(const tile_thread *t, ramp x, int64_t *out) {
    int64_t pitch = x.step ? strip_pitch(t->count) : 1;
    int64_t rows = !x.pitch ? 1 : x.step ? t->rows : strip_pitch(t->rows);
    for (int64_t row = 0; row < rows; row++) {
        int64_t *restrict to = out + row * pitch;
        for (int64_t i = 0, value = x.first + row * x.pitch; i < pitch; i++, value += x.step) {
            to[i] = value;
        }
    }
    return (strip){out, x.pitch ? pitch : 0, x.step != 0};
}
