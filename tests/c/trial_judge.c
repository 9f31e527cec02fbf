#include "trial_judge.h"

#include <inttypes.h>
#include <math.h>

static const double FLOAT_TOLERANCE = 1e-4;
/* The error of one element may be this many times the mean one. */
static const double WORST_SHARE = 4;

/* Half a unit in the last place. */
static double storage_error(dtype type, double value) {
    switch (type) {
    case DTYPE_BF16:
        return fabs(value) * 0x1p-8;
    case DTYPE_F16:
        return fmax(fabs(value) * 0x1p-11, 0x1p-25);
    default:
        return 0;
    }
}

static double root_mean_square(const comparison *c, const double *values, const double *less) {
    double squares = 0;
    double judged = 0;
    for (int64_t i = 0; i < c->count; i++) {
        double value = values[i] - (less ? less[i] : 0);
        squares += c->skipped[i] ? 0 : value * value;
        judged += !c->skipped[i];
    }
    return judged > 0 ? sqrt(squares / judged) : 0;
}

double relative_error(const comparison *c, const double *expected) {
    double error = root_mean_square(c, c->found, expected);
    return error == 0 ? 0 : error / root_mean_square(c, expected, NULL);
}

fata_status judge_values(const comparison *c, const double *expected, fata_error *err) {
    bool integer = dtype_is_integer(c->type);
    double size = root_mean_square(c, expected, NULL);
    for (int64_t i = 0; i < c->count && (integer || c->precision == PRECISION_FLOAT); i++) {
        double limit =
            FLOAT_TOLERANCE * (size + fabs(expected[i])) + storage_error(c->type, expected[i]);
        if (!c->skipped[i] && !(fabs(c->found[i] - expected[i]) <= (integer ? 0 : limit))) {
            return FAIL(err, FATA_INVALID, "%s[%" PRId64 "] is %.7g, expected %.7g", c->name, i,
                        c->found[i], expected[i]);
        }
    }
    double error = relative_error(c, expected);
    return error <= c->allowed_error
               ? FATA_OK
               : FAIL(err, FATA_INVALID, "%s has the relative error %.2g, and %.2g is allowed",
                      c->name, error, c->allowed_error);
}

fata_status judge_argmax(const comparison *c, const shape *s, int axis, const double *terms,
                         fata_error *err) {
    double tolerance = WORST_SHARE * c->allowed_error;
    tolerance = c->precision == PRECISION_FLOAT ? fmin(tolerance, FLOAT_TOLERANCE) : tolerance;
    int64_t extent = s->dims[axis];
    int64_t stride = layout_row_major(ROLE_INPUT, DTYPE_F32, *s).strides[axis];
    double squares = 0;
    double judged = 0;
    for (int64_t i = 0; i < c->count * extent; i++) {
        if (!c->skipped[i / stride / extent * stride + i % stride]) {
            squares += terms[i] * terms[i];
            judged++;
        }
    }
    for (int64_t i = 0; i < c->count; i++) {
        const double *line = terms + i / stride * stride * extent + i % stride;
        int64_t found = (int64_t)c->found[i];
        int64_t best = 0;
        for (int64_t at = 0; at < extent; at++) {
            best = line[at * stride] > line[best * stride] ? at : best;
        }
        double top = line[best * stride];
        double lowest = top - tolerance * fmax(fabs(top), sqrt(squares / judged));
        if (!c->skipped[i] && !(found >= 0 && found < extent && line[found * stride] >= lowest)) {
            return FAIL(err, FATA_INVALID, "%s[%" PRId64 "] is %" PRId64 ", expected %" PRId64,
                        c->name, i, found, best);
        }
    }
    return FATA_OK;
}
