#include "compile/autotune.h"

#include <math.h>

#include "compile/compile.h"
#include "compile/reference_check.h"
#include "search/schedules.h"

enum { SEED = 1 };

static const double LEAST_GAIN = 0.01;

typedef struct {
    backend *runner;
    reference_check *reference_check;
} stage;

static fata_status load_plan(const stage *s, const plan *p, program **out, fata_error *err) {
    return s->runner->calls->load(s->runner, p, NULL, &(program_options){.next_tokens = -1}, out,
                                  err);
}

static fata_status time_plan(void *user, const plan *p, double *ns, fata_error *err) {
    const stage *s = user;
    program *loaded;
    TRY(load_plan(s, p, &loaded, err));
    fata_status status = reference_check_time(s->reference_check, loaded, ns, err);
    s->runner->calls->unload(loaded);
    return status;
}

static fata_status measure_errors(const stage *s, const plan *p, check_error *errors,
                                  fata_error *err) {
    program *loaded;
    TRY(load_plan(s, p, &loaded, err));
    fata_status status = reference_check_run(s->reference_check, loaded, errors, err);
    s->runner->calls->unload(loaded);
    return status;
}

static fata_status check_plan(void *user, const plan *p, const plan *baseline, bool *right,
                              strbuf *account, fata_error *err) {
    static const char *const names[ROUND_COUNT] = {"", " on large values", " on short contexts"};
    check_error errors[ROUND_COUNT];
    check_error of_default[ROUND_COUNT] = {0};
    bool compared = p == baseline;
    TRY(measure_errors(user, p, errors, err));
    bool within = true;
    for (int round = 0; round < ROUND_COUNT; round++) {
        if (!compared && !reference_check_accepts(errors[round], of_default[round])) {
            TRY(measure_errors(user, baseline, of_default, err));
            compared = true;
        }
        within &= reference_check_accepts(errors[round], of_default[round]);
        if (round == ROUND_PLAIN || errors[round].norm > 0 || errors[round].spoilt) {
            strbuf_printf(account, "%s %.1e%s", round ? "," : "; error against float64",
                          errors[round].spoilt ? INFINITY : errors[round].norm, names[round]);
        }
    }
    if (!within && p == baseline) {
        strbuf_puts(account, "; warning: rounding or overflow spoils this program on such inputs");
    }
    *right = within || p == baseline;
    return FATA_OK;
}

fata_status autotune_run(tuner_setup setup, backend *runner, bool times, arena *a,
                         tuner_result *out, fata_error *err) {
    plan layouts;
    TRY(compile_graph(setup.graph, setup.target, COMPILE_UNVERIFIED, a, &layouts, err));
    stage s = {runner, reference_check_new(setup.graph, layouts.mugraph, runner, SEED)};
    setup.backend = times ? runner : NULL;
    setup.time = times ? time_plan : NULL;
    setup.check = check_plan;
    setup.user = &s;
    setup.least_gain = LEAST_GAIN;
    setup.candidates = MAX_CANDIDATES;
    setup.tunes_launch = true;
    fata_status status = tuner_run(&setup, a, out, err);
    reference_check_free(s.reference_check);
    return status;
}
