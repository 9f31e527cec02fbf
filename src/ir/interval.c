#include "ir/interval.h"

#include "base/util.h"

static const interval ANYTHING = {INT64_MIN, INT64_MAX};

static interval hull(interval a, interval b) {
    return (interval){MIN(a.low, b.low), MAX(a.high, b.high)};
}

/* For operators that take their extremes at the operands' ends. */
static interval corners(op_kind op, interval a, interval b) {
    interval result = {INT64_MAX, INT64_MIN};
    for (int i = 0; i < 4; i++) {
        int64_t x = i & 1 ? a.high : a.low;
        int64_t y = i & 2 ? b.high : b.low;
        int64_t value;
        if ((op == OP_ADD && __builtin_add_overflow(x, y, &value)) ||
            (op == OP_SUB && __builtin_sub_overflow(x, y, &value)) ||
            (op == OP_MUL && __builtin_mul_overflow(x, y, &value))) {
            return ANYTHING;
        }
        value = op_apply_integer(op, x, y, 0);
        result = hull(result, (interval){value, value});
    }
    return result;
}

static interval divided(op_kind op, interval a, interval b) {
    interval towards_zero = hull(a, (interval){0, 0});
    if (b.low <= 0) {
        return towards_zero;
    }
    if (op == OP_QUOTIENT) {
        return corners(op, a, b);
    }
    if (b.low == b.high && a.low >= 0 && a.low / b.low == a.high / b.low) {
        return (interval){a.low % b.low, a.high % b.low};
    }
    return (interval){MAX(towards_zero.low, 1 - b.high), MIN(towards_zero.high, b.high - 1)};
}

interval interval_apply(op_kind op, interval a, interval b, interval c) {
    switch (op) {
    case OP_NEG:
        return corners(OP_SUB, (interval){0, 0}, a);
    case OP_QUOTIENT:
    case OP_REMAINDER:
        return divided(op, a, b);
    case OP_CLAMP:
        return corners(OP_MINIMUM, corners(OP_MAXIMUM, a, b), c);
    case OP_EQUAL:
        return (interval){a.low == a.high && b.low == b.high && a.low == b.low,
                          a.low <= b.high && b.low <= a.high};
    case OP_WRAP_I32:
        return interval_fits_i32(a) ? a : (interval){INT32_MIN, INT32_MAX};
    case OP_SELECT:
        return hull(b, c);
    default:
        return corners(op, a, b);
    }
}
