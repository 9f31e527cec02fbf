/* Each operator's meaning in float64, which is that of the operator table. NaN is undefined. */
#include <math.h>

#include "base/random.h"
#include "verify/world.h"

/* Far above what reordering a sum of millions of terms changes. */
static const double TOLERANCE = 1e-7;

static number constant(double value) {
    return isnan(value) ? UNDEFINED : (number){.real = value, .kind = NUMBER_REAL};
}

double number_as_real(number x) {
    return x.kind == NUMBER_WHOLE  ? (double)number_integer(x)
           : x.kind == NUMBER_REAL ? x.real
                                   : NAN;
}

static number literal(world *w, double value) {
    (void)w;
    return constant(value);
}

static number draw(const world *w, uint64_t bits) {
    double value = random_normal(bits, 0);
    return constant(w->options.scale < 0 ? fabs(value * w->options.scale)
                                         : value * w->options.scale);
}

static number apply(world *w, op_kind op, const number *args) {
    (void)w;
    double x[3] = {0};
    for (int i = 0; i < op_table[op].arity; i++) {
        x[i] = number_as_real(args[i]);
    }
    if (op == OP_CAST) {
        return number_whole(op_truncate(x[0]));
    }
    double result = op_apply_real(op, x[0], x[1], x[2]);
    return op_compares(op) ? number_whole((int64_t)result) : constant(result);
}

static number dot(world *w, const number *a, const number *b, int64_t count) {
    (void)w;
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        sum += number_as_real(a[i]) * number_as_real(b[i]);
    }
    return constant(sum);
}

static void reduce(world *w, op_kind op, number_accumulator *f, number term, number value) {
    (void)w;
    double x = number_as_real(term);
    double top = f->count ? f->top.real : -INFINITY;
    if (x == -INFINITY) {
        return;
    }
    if (op == OP_SOFTMAX || op == OP_LOGSUMEXP) {
        double own = exp(top - fmax(top, x));
        double weight = exp(x - fmax(top, x));
        f->total = constant(number_as_real(f->total) * own + weight);
        f->weighted = constant(number_as_real(f->weighted) * own + weight * number_as_real(value));
    }
    if (x > top) {
        f->top = constant(x);
        f->chosen = value;
    }
    f->count++;
}

static number reduced(world *w, op_kind op, const number_accumulator *f) {
    (void)w;
    double top = f->count ? f->top.real : -INFINITY;
    switch (op) {
    case OP_ARGMAX:
        return f->chosen;
    case OP_SOFTMAX:
        return constant(number_as_real(f->weighted) / number_as_real(f->total));
    case OP_LOGSUMEXP:
        return constant(f->count ? top + log(number_as_real(f->total)) : top);
    default:
        return constant(top);
    }
}

/* Overflow confirms nothing. Near 0 the tolerance is absolute, since sums cancel. */
static bool same(number a, number b) {
    double x = number_as_real(a);
    double y = number_as_real(b);
    return !isfinite(x) || !isfinite(y) || fabs(x - y) <= TOLERANCE * (1 + fabs(x) + fabs(y));
}

const arithmetic float_arithmetic = {draw, literal, apply, dot, reduce, reduced, same, false};
