#include "trial_judge.h"

#include <inttypes.h>
#include <math.h>

static const double tolerances[] = {[PRECISION_FLOAT] = 1e-4, [PRECISION_TENSOR_CORE] = 2e-2};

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

fata_status judge_values(const comparison *c, const double *expected, fata_error *err) {
    double squares = 0;
    double error_squares = 0;
    double judged = 0;
    for (int64_t i = 0; i < c->count; i++) {
        if (!c->skipped[i]) {
            squares += expected[i] * expected[i];
            error_squares += (c->found[i] - expected[i]) * (c->found[i] - expected[i]);
            judged++;
        }
    }
    double tolerance = tolerances[c->precision];
    bool by_norm = c->precision == PRECISION_TENSOR_CORE && c->type != DTYPE_I32;
    if (by_norm && error_squares <= tolerance * tolerance * squares) {
        return FATA_OK;
    }
    /* A norm that is too large has an element that is above its share. */
    for (int64_t i = 0; i < c->count; i++) {
        double size = sqrt(squares / judged) + (by_norm ? 0 : fabs(expected[i]));
        double limit = tolerance * size + (by_norm ? 0 : storage_error(c->type, expected[i]));
        if (!c->skipped[i] &&
            !(fabs(c->found[i] - expected[i]) <= (c->type == DTYPE_I32 ? 0 : limit))) {
            return FAIL(err, FATA_INVALID,
                        "%s[%" PRId64 "] is %.7g, expected %.7g; the relative norm error is %.2g",
                        c->name, i, c->found[i], expected[i], sqrt(error_squares / squares));
        }
    }
    return FATA_OK;
}

fata_status judge_argmax(const comparison *c, const shape *s, int axis, const double *terms,
                         fata_error *err) {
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
        double lowest = top - tolerances[c->precision] * fmax(fabs(top), sqrt(squares / judged));
        if (!c->skipped[i] && !(found >= 0 && found < extent && line[found * stride] >= lowest)) {
            return FAIL(err, FATA_INVALID, "%s[%" PRId64 "] is %" PRId64 ", expected %" PRId64,
                        c->name, i, found, best);
        }
    }
    return FATA_OK;
}
