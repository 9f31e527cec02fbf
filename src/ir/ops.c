#include "ir/ops.h"

#include <assert.h>
#include <math.h>

#define FORMULA_ROW(id, name, arity, cost, formula, reals, integers) \
    [OP_##id] = {#name, formula, CLASS_ELEMENTWISE, arity, cost, reals, integers},
#define ANY_TYPE_ROW(id, name, arity, cost, f) FORMULA_ROW(id, name, arity, cost, #f, true, true)
#define REAL_ROW(id, name, arity, cost, f) FORMULA_ROW(id, name, arity, cost, #f, true, false)
#define INTEGER_ROW(id, name, arity, cost, f) FORMULA_ROW(id, name, arity, cost, #f, false, true)
#define OTHER_ROW(id, name, arity, kind) [OP_##id] = {#name, 0, kind, arity, 0, true, true},

const op_info op_table[OP_COUNT + 1] = {ANY_TYPE_OPS(ANY_TYPE_ROW) REAL_OPS(REAL_ROW) INTEGER_OPS(
    INTEGER_ROW) OTHER_OPS(OTHER_ROW) ROUNDING_OPS(REAL_ROW) WRAPPING_OPS(INTEGER_ROW)};

#define POW(x, y) pow(x, y)
#define ABS(x) fabs(x)
#define SQRT(x) sqrt(x)
#define EXP(x) exp(x)
#define LOG(x) log(x)
#define TANH(x) tanh(x)
#define SIN(x) sin(x)
#define COS(x) cos(x)
#define ERF(x) erf(x)
#define ROUND_BF16(x) dtype_round(DTYPE_BF16, x)
#define ROUND_F16(x) dtype_round(DTYPE_F16, x)
#define ROUND_EDGE(x) op_round_edge((float)(x))
#define APPLY(id, name, arity, cost, formula) \
    case OP_##id:                             \
        return formula;

double op_apply_real(op_kind op, double a, double b, double c) {
    typedef double T;
    switch (op) {
        ANY_TYPE_OPS(APPLY)
        REAL_OPS(APPLY)
        ROUNDING_OPS(APPLY)
    default:
        assert(false);
        return 0;
    }
}

int64_t op_apply_integer(op_kind op, int64_t a, int64_t b, int64_t c) {
    typedef int64_t T;
    switch (op) {
        ANY_TYPE_OPS(APPLY)
        INTEGER_OPS(APPLY)
        WRAPPING_OPS(APPLY)
    default:
        assert(false);
        return 0;
    }
}

int64_t op_truncate(double value) {
    return isnan(value) ? 0 : value >= 0x1p63 ? INT64_MAX : (int64_t)fmax(value, -0x1p63);
}

float op_round_edge(float value) {
    union {
        float real;
        uint32_t bits;
    } power = {value}, rounded;
    power.bits &= 0xff800000;
    rounded.real = fmaf(power.real, 0x1p-16f, value);
    rounded.bits &= ~0xffu;
    return rounded.real;
}
