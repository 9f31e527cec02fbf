/* Decides whether a back end's tensor is close enough to the reference's. */
#ifndef FATA_TESTS_TRIAL_JUDGE_H
#define FATA_TESTS_TRIAL_JUDGE_H

#include "trial.h"

typedef struct {
    const char *name;
    dtype type;
    precision precision;
    int64_t count;
    const double *found;
    const bool *skipped;
    double allowed_error; /* Of the norm. */
} comparison;

/* The norm of the difference over that of `expected`, without the skipped elements. */
double relative_error(const comparison *c, const double *expected);
/* Integers must be equal. */
fata_status judge_values(const comparison *c, const double *expected, fata_error *err);
/* Accepts any place whose term is within the tolerance of the largest, by its size or the tensor's.
 */
fata_status judge_argmax(const comparison *c, const shape *s, int axis, const double *terms,
                         fata_error *err);

#endif
