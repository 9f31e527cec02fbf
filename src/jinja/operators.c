/* Arithmetic, comparison and membership. access.c has subscripts and attributes. */
#include "jinja/operators.h"

#include <math.h>

#include "jinja/format.h"
#include "jinja/print.h"
#include "jinja/string.h"

const jinja_op_info jinja_op_table[JINJA_OP_COUNT] = {
    [JINJA_OP_OR] = {"or", JINJA_LEVEL_OR},
    [JINJA_OP_AND] = {"and", JINJA_LEVEL_AND},
    [JINJA_OP_EQ] = {"==", JINJA_LEVEL_COMPARE},
    [JINJA_OP_NE] = {"!=", JINJA_LEVEL_COMPARE},
    [JINJA_OP_LT] = {"<", JINJA_LEVEL_COMPARE},
    [JINJA_OP_LE] = {"<=", JINJA_LEVEL_COMPARE},
    [JINJA_OP_GT] = {">", JINJA_LEVEL_COMPARE},
    [JINJA_OP_GE] = {">=", JINJA_LEVEL_COMPARE},
    [JINJA_OP_IN] = {"in", JINJA_LEVEL_COMPARE},
    [JINJA_OP_NOT_IN] = {"not in", JINJA_LEVEL_COMPARE},
    [JINJA_OP_ADD] = {"+", JINJA_LEVEL_SUM},
    [JINJA_OP_SUB] = {"-", JINJA_LEVEL_SUM},
    [JINJA_OP_CONCAT] = {"~", JINJA_LEVEL_CONCAT},
    [JINJA_OP_MUL] = {"*", JINJA_LEVEL_PRODUCT},
    [JINJA_OP_DIV] = {"/", JINJA_LEVEL_PRODUCT},
    [JINJA_OP_FLOOR_DIV] = {"//", JINJA_LEVEL_PRODUCT},
    [JINJA_OP_MOD] = {"%", JINJA_LEVEL_PRODUCT},
    [JINJA_OP_POW] = {"**", JINJA_LEVEL_POWER},
};

static jinja_value integer_power(jinja_run *run, int64_t base, int64_t exponent) {
    int64_t result = 1;
    for (; exponent; exponent /= 2) {
        if ((exponent % 2 && __builtin_mul_overflow(result, base, &result)) ||
            (exponent > 1 && __builtin_mul_overflow(base, base, &base))) {
            return jinja_overflow(run);
        }
    }
    return jinja_int(result);
}

static jinja_value integer_arithmetic(jinja_run *run, jinja_op op, int64_t a, int64_t b) {
    int64_t result;
    switch (op) {
    case JINJA_OP_ADD:
        return __builtin_add_overflow(a, b, &result) ? jinja_overflow(run) : jinja_int(result);
    case JINJA_OP_SUB:
        return __builtin_sub_overflow(a, b, &result) ? jinja_overflow(run) : jinja_int(result);
    case JINJA_OP_MUL:
        return __builtin_mul_overflow(a, b, &result) ? jinja_overflow(run) : jinja_int(result);
    case JINJA_OP_POW:
        return integer_power(run, a, b);
    default:
        break;
    }
    if (b == 0) {
        return JINJA_INVALID(run, "division by zero");
    }
    if (b == -1) { /* INT64_MIN / -1 traps. */
        return op == JINJA_OP_MOD ? jinja_int(0) : jinja_sign(run, jinja_int(a), true);
    }
    bool rounded_up = a % b != 0 && (a < 0) != (b < 0);
    return jinja_int(op == JINJA_OP_MOD ? a % b + (rounded_up ? b : 0) : a / b - rounded_up);
}

static jinja_value real_power(jinja_run *run, double a, double b) {
    double result = pow(a, b);
    if (isfinite(result) || !isfinite(a) || !isfinite(b)) {
        return jinja_real(result);
    }
    return isnan(result) ? JINJA_UNSUPPORTED(run, "complex numbers are not supported")
                         : JINJA_INVALID(run, "the power is out of range");
}

static jinja_value real_arithmetic(jinja_run *run, jinja_op op, double a, double b) {
    switch (op) {
    case JINJA_OP_ADD:
        return jinja_real(a + b);
    case JINJA_OP_SUB:
        return jinja_real(a - b);
    case JINJA_OP_MUL:
        return jinja_real(a * b);
    case JINJA_OP_POW:
        return real_power(run, a, b);
    default:
        break;
    }
    if (b == 0) {
        return JINJA_INVALID(run, "division by zero");
    }
    if (op == JINJA_OP_DIV) {
        return jinja_real(a / b);
    }
    /* The quotient comes from the exact remainder: floor(a / b) is wrong for 1 // 0.1. */
    double remainder = fmod(a, b);
    bool rounded_up = remainder != 0 && (remainder < 0) != (b < 0);
    if (op == JINJA_OP_MOD) {
        return jinja_real(copysign(rounded_up ? remainder + b : remainder, b));
    }
    double quotient = (a - remainder) / b - rounded_up;
    double whole = floor(quotient);
    return jinja_real(copysign(quotient - whole > 0.5 ? whole + 1 : whole, a / b));
}

static size_t size_bytes(jinja_value v) {
    return v.kind == JINJA_STRING ? v.length : v.length * sizeof(jinja_value);
}

/* Templates accumulate text and lists by `ns.x = ns.x + y` in a loop. To keep that linear in time
 * and memory, the left operand is extended in place if it still ends its buffer. */
static jinja_value concatenate(jinja_run *run, jinja_value a, jinja_value b) {
    jinja_buffer *to = a.owner;
    if (!to || a.bytes != to->bytes || size_bytes(a) != to->length) {
        to = jinja_alloc(run, sizeof *to);
        jinja_append(run, to, a.bytes, size_bytes(a));
    }
    jinja_append(run, to, b.bytes, size_bytes(b));
    jinja_value joined = a.kind == JINJA_STRING ? jinja_text(*to) : jinja_collect(a.kind, *to);
    joined.owner = to;
    return joined;
}

static jinja_value add_sequences(jinja_run *run, jinja_value a, jinja_value b) {
    if (!a.safe && !b.safe) {
        return concatenate(run, a, b);
    }
    jinja_value joined = concatenate(run, jinja_escape(run, a), jinja_escape(run, b));
    joined.safe = true;
    return joined;
}

static jinja_value repeat(jinja_run *run, jinja_value v, int64_t times) {
    jinja_buffer out = {0};
    jinja_repeat(run, &out, v.bytes, size_bytes(v), times);
    jinja_value repeated = v.kind == JINJA_STRING ? jinja_text(out) : jinja_collect(v.kind, out);
    repeated.safe = v.safe;
    return repeated;
}

static bool is_repeatable(jinja_value v) {
    return v.kind == JINJA_STRING || jinja_is_array(v);
}

static jinja_value arithmetic(jinja_run *run, jinja_op op, jinja_value a, jinja_value b) {
    if (jinja_is_integer(a) && jinja_is_integer(b) && op != JINJA_OP_DIV &&
        (op != JINJA_OP_POW || b.integer >= 0)) {
        return integer_arithmetic(run, op, a.integer, b.integer);
    }
    if (jinja_is_number(a) && jinja_is_number(b)) {
        return real_arithmetic(run, op, jinja_as_real(a), jinja_as_real(b));
    }
    if (op == JINJA_OP_ADD && is_repeatable(a) && a.kind == b.kind) {
        return add_sequences(run, a, b);
    }
    if (op == JINJA_OP_MUL && is_repeatable(a) && jinja_is_integer(b)) {
        return repeat(run, a, b.integer);
    }
    if (op == JINJA_OP_MUL && jinja_is_integer(a) && is_repeatable(b)) {
        return repeat(run, b, a.integer);
    }
    if (op == JINJA_OP_MOD && a.kind == JINJA_STRING) {
        return jinja_format_percent(run, a, b);
    }
    if (op == JINJA_OP_SUB && (jinja_is_view(a) || jinja_is_view(b))) {
        return JINJA_UNSUPPORTED(run, "sets are not supported");
    }
    const char *spelling = jinja_op_table[op].spelling;
    if (a.kind == JINJA_UNDEFINED || b.kind == JINJA_UNDEFINED) {
        return jinja_wrong_type(run, spelling, "a value", a.kind == JINJA_UNDEFINED ? a : b);
    }
    return JINJA_INVALID(run, "cannot apply '%s' to %s and %s", spelling, jinja_kind_name(a),
                         jinja_kind_name(b));
}

static bool contains(jinja_run *run, jinja_value whole, jinja_value part) {
    if (whole.kind == JINJA_DICT) {
        return jinja_find(run, whole, part) != NULL;
    }
    if (whole.kind == JINJA_STRING) {
        if (part.kind == JINJA_STRING) {
            return jinja_search(run, whole, part, 0) != SIZE_MAX;
        }
        jinja_wrong_type(run, "'in' a string", "a string", part);
        return false;
    }
    jinja_value list = jinja_list(run, whole);
    for (size_t i = 0; i < list.length && jinja_ok(run); i++) {
        if (jinja_equal(run, list.items[i], part)) {
            if (whole.kind == JINJA_ITERATOR) {
                *whole.rest = (jinja_value){
                    .kind = JINJA_LIST, .items = list.items + i + 1, .length = list.length - i - 1};
            }
            return true;
        }
    }
    return false;
}

jinja_value jinja_operate(jinja_run *run, jinja_op op, jinja_value a, jinja_value b) {
    switch (op) {
    case JINJA_OP_EQ:
    case JINJA_OP_NE:
        return jinja_bool(jinja_equal(run, a, b) == (op == JINJA_OP_EQ));
    case JINJA_OP_LT:
    case JINJA_OP_LE:
    case JINJA_OP_GT:
    case JINJA_OP_GE: {
        jinja_order order = jinja_compare(run, a, b);
        bool wants_below = op == JINJA_OP_LT || op == JINJA_OP_LE;
        return jinja_bool(order == (wants_below ? JINJA_BELOW : JINJA_ABOVE) ||
                          (order == JINJA_SAME && (op == JINJA_OP_LE || op == JINJA_OP_GE)));
    }
    case JINJA_OP_IN:
    case JINJA_OP_NOT_IN:
        return jinja_bool(contains(run, b, a) == (op == JINJA_OP_IN));
    case JINJA_OP_CONCAT:
        return concatenate(run, jinja_str(run, a), jinja_str(run, b));
    default:
        return arithmetic(run, op, a, b);
    }
}

jinja_value jinja_sign(jinja_run *run, jinja_value v, bool negate) {
    if (v.kind == JINJA_REAL) {
        return jinja_real(negate ? -v.real : v.real);
    }
    if (!jinja_is_integer(v)) {
        return jinja_wrong_type(run, negate ? "'-'" : "'+'", "a number", v);
    }
    if (negate && v.integer == INT64_MIN) {
        return jinja_overflow(run);
    }
    return jinja_int(negate ? -v.integer : v.integer);
}
