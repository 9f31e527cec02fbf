/* Times the search's candidates and the back end's launch settings, and picks the fastest that both
 * the verifier and the reference check accept. */
#ifndef FATA_COMPILE_TUNER_H
#define FATA_COMPILE_TUNER_H

#include "backend/backend.h"
#include "search/budget.h"
#include "search/recipe.h"

typedef struct {
    const graph *graph;
    const compile_target *target;
    const backend *backend; /* That `time` runs on, or NULL. */
    budget *budget;
    /* For the whole tuning. The budget's deadline is for the search alone. */
    int64_t deadline_ns;
    strbuf *report;
    /* Times a plan. If NULL, the cost model ranks. A failure only rules that candidate out. */
    fata_status (*time)(void *user, const plan *p, double *ns, fata_error *err);
    /* Runs a plan, and appends a few words on its error. `baseline` may be `p` itself. */
    fata_status (*check)(void *user, const plan *p, const plan *baseline, bool *right,
                         strbuf *account, fata_error *err);
    void *user;

    recipe baseline;
    bool drops_baseline;      /* The baseline wins only if no candidate is accepted. */
    double least_gain;        /* The share of the time that a change must save. */
    int candidates;           /* The most that are timed of each piece; 0 skips the search. */
    const recipe *challenger; /* Also timed, unless NULL. */
    bool tunes_launch;
} tuner_setup;

typedef struct {
    recipe recipe;
    launch_shape launch;
    bool changed; /* Else it is the baseline. */
    fata_verdict verdict;
    double before_ns, after_ns;
    int64_t search_ns; /* Spent on searching and verifying. */
} tuner_result;

/* The result lives in `a`. */
fata_status tuner_run(const tuner_setup *setup, arena *a, tuner_result *out, fata_error *err);

#endif
