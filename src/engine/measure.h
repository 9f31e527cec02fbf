/* Runs steps outside the scheduler, to read their logits or to time them. These calls take slots of
 * the KV cache for themselves, so the model must have no unfinished request. */
#ifndef FATA_ENGINE_MEASURE_H
#define FATA_ENGINE_MEASURE_H

#include "engine/engine.h"

enum { TIMED_RUNS = 5 };

/* Takes TIMED_RUNS + 1 times, and ignores the first as a warm-up. Reorders the rest. */
double engine_median_time(double *times);

/* A pseudo-random token that depends only on `at` and the size of the vocabulary. */
int32_t engine_some_token(const fata_model *m, int at);

/* Teacher forcing: feeds the tokens to the bucket's first row, one a step, and fills `logits`,
 * which is [count, vocabulary]. */
fata_status engine_feed(fata_model *m, const bucket *b, const int32_t *tokens, int count,
                        float *logits, fata_error *err);

/* Gives the median time of a step, over runs of `steps` steps, in which each row starts at its
 * position in `firsts`. The KV cache must hold no NaN. `source` is as in
 * step_state. */
fata_status engine_time_steps(fata_model *m, const bucket *b, int rows, const int *firsts,
                              int steps, int source, double *step_ms, fata_error *err);

#endif
