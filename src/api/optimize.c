/* fata_optimize: checks the options, runs the optimizer, and stores and reports its result. */
#include <math.h>

#include "api/arguments.h"
#include "backend/cpu/cpu.h"
#include "base/util.h"
#include "engine/optimizer/optimizer.h"
#include "ir/text/parse.h"
#include "verify/verify.h"

enum { PROGRAM_SECONDS = 50, MODEL_SECONDS = 300, LONGEST_SECONDS = 1000000 };

static fata_status check_options(const fata_optimization *options, bool is_program,
                                 fata_error *err) {
    if (!(options->budget_seconds >= 0 && options->budget_seconds <= LONGEST_SECONDS)) {
        return FAIL(err, FATA_INVALID, "the budget is %g s, expected 0 to %d",
                    options->budget_seconds, LONGEST_SECONDS);
    }
    if (options->threads < 0 || options->threads > MAX_THREADS) {
        return FAIL(err, FATA_INVALID, "%d threads; expected 1 to %d", options->threads,
                    MAX_THREADS);
    }
    if (options->arch && options->device) {
        return FAIL(err, FATA_INVALID, "both a device and an architecture are given; expected one");
    }
    if (!is_program && (options->arch || options->no_default)) {
        return FAIL(err, FATA_INVALID,
                    "a model is timed against its default on a device, so %s is only for programs",
                    options->arch ? "an architecture" : "leaving out the default");
    }
    return FATA_OK;
}

static void sum_up(optimizer *o) {
    const tuning *t = &o->result;
    fata_optimization *out = o->options;
    out->timed = t->timed_on != NULL;
    out->stop = o->budget.stop;
    out->verdict = t->verdict;
    out->states = o->budget.visited;
    out->search_seconds = (double)o->search_ns / 1e9;
    out->before_us = t->before_ns / 1e3;
    out->after_us = t->after_ns / 1e3;
    if (out->reused) {
        strbuf_printf(&o->report, "optimized before, with the verdict %s\n",
                      verdict_name(t->verdict));
    }
    strbuf_printf(&o->report, "before %.2f us, after %.2f us (%.2fx), %s%s\nstored in %s\n",
                  out->before_us, out->after_us, t->before_ns / fmax(t->after_ns, 1),
                  t->timed_on ? "timed on " : "by the cost model alone",
                  t->timed_on ? t->timed_on : "", t->path);
}

fata_status fata_optimize(const char *name, fata_optimization *optimization, char **report,
                          fata_error *err) {
    if (report) {
        *report = NULL;
    }
    REQUIRE(name);
    fata_optimization own;
    bool is_program = names_program(name);
    TRY(sized_read(&own, sizeof own, optimization, "fata_optimization", err));
    TRY(check_options(&own, is_program, err));
    own.reused = false;
    double seconds = own.budget_seconds > 0 ? own.budget_seconds
                     : is_program           ? PROGRAM_SECONDS
                                            : MODEL_SECONDS;
    optimizer o = {
        .options = &own,
        .budget = {.prunes = !own.no_pruning, .on_line = own.on_line, .user = own.user},
        .seconds = seconds,
    };
    fata_status status;
    TRY_OR_DONE(pool_new(own.threads ? own.threads : MIN(pool_core_count(), MAX_THREADS),
                         &o.budget.threads, err));
    TRY_OR_DONE(is_program ? optimize_program(&o, name, err) : optimize_model(&o, name, err));
    if (!own.reused) {
        o.result.cut_at_seconds = o.budget.stop == FATA_STOP_BUDGET ? seconds : 0;
        TRY_OR_DONE(tuning_write(&o.result, err));
    }
    sum_up(&o);
    if (optimization) {
        sized_write(optimization, &own, sizeof own);
    }
    if (report) {
        *report = strbuf_take(&o.report);
    }
done:
    pool_free(o.budget.threads);
    strbuf_free(&o.report);
    arena_free(&o.arena);
    return status;
}
