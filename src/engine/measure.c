#include "engine/measure.h"

#include <stdlib.h>

#include "base/util.h"
#include "engine/runner.h"

static int compare_times(const void *a, const void *b) {
    double x = *(const double *)a;
    double y = *(const double *)b;
    return (x > y) - (x < y);
}

double engine_median_time(double *times) {
    qsort(times + 1, TIMED_RUNS, sizeof *times, compare_times);
    return times[1 + TIMED_RUNS / 2];
}

int32_t engine_some_token(const fata_model *m, int at) {
    uint64_t bits = random_bits(0, (unsigned)at);
    return (int32_t)(bits % (uint64_t)m->info.vocabulary);
}

typedef struct {
    int rows, position, failure;
} progress;

/* Notes a row that fails, since it would end early and make the steps look faster. */
static bool note_step(void *user, const int *tokens, const token_scores *scores) {
    progress *p = user;
    (void)scores;
    p->position += p->failure == STEP_IDLE;
    for (int row = 0; row < p->rows; row++) {
        p->failure = MIN(p->failure, tokens[row]);
    }
    return true;
}

static fata_status time_runs(fata_model *m, const bucket *b, int rows, const int *firsts, int steps,
                             int source, double *times, fata_error *err) {
    TRY(engine_upload_page_table(m, err));
    for (int run = 0; run <= TIMED_RUNS; run++) {
        step_clear(&m->step);
        for (int row = 0; row < rows; row++) {
            step_add_row(&m->step, row, firsts[row], engine_some_token(m, row));
            step_add_output(&m->step, steps, source, false);
        }
        int64_t begin_ns = clock_ns();
        progress p = {rows, firsts[0], STEP_IDLE};
        while (m->step.remaining[0] > 0) {
            TRY(engine_run(m, b, m->step.remaining[0], note_step, &p, err));
        }
        TRY(p.failure == STEP_IDLE ? FATA_OK : engine_explain_token(p.failure, p.position, err));
        times[run] = (double)(clock_ns() - begin_ns) / 1e6 / steps;
    }
    return FATA_OK;
}

fata_status engine_time_steps(fata_model *m, const bucket *b, int rows, const int *firsts,
                              int steps, int source, double *step_ms, fata_error *err) {
    bool fits = true;
    for (int row = 0; row < rows; row++) {
        kv_cache_advance(&m->kv, row, NULL, firsts[row]);
        fits &= kv_cache_reserve(&m->kv, row, firsts[row] + steps);
    }
    double times[TIMED_RUNS + 1] = {0};
    fata_status status =
        fits ? time_runs(m, b, rows, firsts, steps, source, times, err)
             : FAIL(err, FATA_INVALID, "the KV cache has too few pages for %d requests", rows);
    for (int row = 0; row < rows; row++) {
        kv_cache_release(&m->kv, row, NULL, 0);
    }
    *step_ms = engine_median_time(times);
    return status;
}

static fata_status feed(fata_model *m, const bucket *b, const int32_t *tokens, int count,
                        float *logits, fata_error *err) {
    const void *row = m->tensors.addresses[mugraph_find_tensor(b->plan.mugraph, STEP_LOGITS)];
    int64_t vocabulary = m->info.vocabulary;
    for (int position = 0; position < count; position++) {
        kv_cache_advance(&m->kv, 0, NULL, position);
        kv_cache_reserve(&m->kv, 0, position + 1);
        TRY(engine_upload_page_table(m, err));
        step_clear(&m->step);
        step_add_row(&m->step, 0, position, tokens[position]);
        step_add_output(&m->step, 1, STEP_ARGMAX, false);
        TRY(engine_run(m, b, 1, NULL, NULL, err));
        TRY(m->backend->calls->download(m->backend, logits + position * vocabulary, row,
                                        vocabulary * (int64_t)sizeof *logits, err));
    }
    return FATA_OK;
}

fata_status engine_feed(fata_model *m, const bucket *b, const int32_t *tokens, int count,
                        float *logits, fata_error *err) {
    fata_status status = feed(m, b, tokens, count, logits, err);
    kv_cache_release(&m->kv, 0, NULL, 0);
    return status;
}
