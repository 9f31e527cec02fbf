/* The state of one reducer, fed a term at a time. */
#ifndef FATA_CPU_REDUCER_H
#define FATA_CPU_REDUCER_H

#include <math.h>

#include "ir/ops.h"

typedef struct {
    float top;
    double total, weighted; /* In floats, the error would grow with the number of terms. */
    bool started;
    int64_t chosen;
} accumulator;

#define ACCUMULATOR_EMPTY ((accumulator){.top = -INFINITY})

/* What exponents are shifted by: the largest term, but never -inf, since -inf - -inf is NaN. */
static inline float accumulator_shift(float top) {
    return top == -INFINITY ? 0 : top;
}

/* Raises the largest term of a softmax, and returns the factor that its sums so far need. */
static inline float accumulator_raise(accumulator *f, float top) {
    if (!(top > f->top)) {
        return 1;
    }
    float factor = f->top == -INFINITY ? 0 : expf(f->top - top);
    f->top = top;
    f->total *= factor;
    f->weighted *= factor;
    return factor;
}

static inline void accumulator_add(accumulator *f, op_kind op, float term, float value,
                                   int64_t choice) {
    if (op == OP_SUM) {
        f->total += term;
    } else if (op == OP_MAX || op == OP_ARGMAX) {
        bool tops = op_tops(term, f->top);
        f->chosen = tops || !f->started ? choice : f->chosen;
        f->top = tops ? term : f->top;
        f->started = true;
    } else {
        accumulator_raise(f, term);
        float weight =
            term == f->top && isfinite(term) ? 1 : expf(term - accumulator_shift(f->top));
        f->total += weight;
        f->weighted += weight * value;
    }
}

/* What a softmax's weighted sums are multiplied by at the end. With no weight left, a `partial`
 * result is 0, and a whole one NaN. */
static inline float accumulator_scale(const accumulator *f, bool partial) {
    return f->total == 0 && partial ? 0 : 1 / (float)f->total;
}

static inline float accumulator_real(const accumulator *f, op_kind op, bool partial) {
    switch (op) {
    case OP_SUM:
        return (float)f->total;
    case OP_MAX:
        return f->top;
    case OP_LOGSUMEXP:
        return f->top + logf((float)f->total);
    default:
        return (float)f->weighted * accumulator_scale(f, partial);
    }
}

#endif
