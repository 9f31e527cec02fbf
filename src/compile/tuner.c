#include "compile/tuner.h"

#include <inttypes.h>
#include <math.h>

#include "base/hash.h"
#include "base/util.h"
#include "compile/compile.h"
#include "compile/describe.h"
#include "passes/canonical/canonical.h"
#include "search/search.h"
#include "search/tuning.h"
#include "verify/verify.h"

enum {
    BASELINE = 0,
    VERIFIER_SEED = 1,
    /* Each check may take seconds, and a piece's candidates mostly fail for one reason. */
    MOST_CHECKED = 6,
    /* A speed-up by this factor cannot be noise, and so slow a baseline takes long to time, so it
       is not timed again. */
    CLEAR_GAIN = 2,
};

typedef struct {
    recipe recipe;
    launch_shape launch;
    const char *label;
    double ns;         /* Infinite until it is timed, and once it is ruled out. */
    uint64_t identity; /* Of its µGraph. */
    arena arena;       /* Holds the plan while that is needed. */
    plan plan;
    fata_status status;
} trial;

typedef struct {
    const tuner_setup *setup;
    arena *arena;
    LIST(trial) trials;
    int first_untimed;
    int best; /* Later rounds vary this one. */
    int64_t search_ns;
} tuner;

static int add_trial(tuner *t, recipe r, launch_shape launch, const char *label) {
    LIST_PUSH(t->arena, t->trials,
              (trial){.recipe = r, .launch = launch, .label = label, .ns = INFINITY});
    return t->trials.count - 1;
}

static fata_status plan_trial(const tuner_setup *setup, trial *x, fata_error *err) {
    arena_free(&x->arena);
    /* The tuner's graph is in canonical form already. */
    recipe own = x->recipe;
    own.as_written = true;
    /* Only a candidate that wins is verified. */
    compile_settings settings = {&own, x->launch, .unverified = true};
    return compile_graph(setup->graph, setup->target, settings, &x->arena, &x->plan, err);
}

static void prepare_trial(void *user, int item) {
    const tuner *t = user;
    const backend *device = t->setup->backend;
    trial *x = &t->trials.at[t->first_untimed + item];
    x->status = plan_trial(t->setup, x, NULL);
    if (x->status != FATA_OK) {
        return;
    }
    strbuf text = {0};
    mugraph_print(x->plan.mugraph, &text);
    x->identity = hash_bytes(text.text, text.length, 0);
    strbuf_free(&text);
    if (device && device->calls->prepare && clock_ns() < t->setup->deadline_ns) {
        device->calls->prepare(device, &x->plan);
    }
}

static fata_status time_trial(const tuner_setup *setup, trial *x, fata_error *err) {
    if (!setup->time) {
        x->ns = compile_estimate_ns(setup->target, x->plan.mugraph);
        return FATA_OK;
    }
    double ns;
    TRY(setup->time(setup->user, &x->plan, &ns, err));
    x->ns = ns;
    return FATA_OK;
}

static void report_trial(const tuner *t, int id, const char *failure) {
    const trial *x = &t->trials.at[id];
    strbuf *out = t->setup->report;
    strbuf_printf(out, "%4d  ", id);
    if (failure) {
        strbuf_printf(out, "%13s", "failed");
    } else {
        strbuf_printf(out, "%10.2f us", x->ns / 1e3);
    }
    strbuf_printf(out, "  %s: ", x->label);
    describe_mugraph(x->plan.mugraph, id == BASELINE ? NULL : t->trials.at[BASELINE].plan.mugraph,
                     out);
    strbuf_printf(out, "%s%s\n", failure ? ": " : "", failure ? failure : "");
}

static bool is_repeat(const tuner *t, int id) {
    for (int earlier = t->setup->drops_baseline; earlier < id; earlier++) {
        if (t->trials.at[earlier].identity == t->trials.at[id].identity) {
            return true;
        }
    }
    return false;
}

static bool beats(const tuner *t, int id, int other) {
    double ns = t->trials.at[id].ns;
    if (other == BASELINE) {
        return t->setup->drops_baseline ? isfinite(ns)
                                        : ns < t->trials.at[other].ns * (1 - t->setup->least_gain);
    }
    return ns < t->trials.at[other].ns;
}

/* Compiles the new trials in parallel, and then times them one by one. After the deadline it goes
 * on only if there is no result yet. */
static void run_round(tuner *t) {
    const tuner_setup *setup = t->setup;
    budget *b = setup->budget;
    int count = t->trials.count - t->first_untimed;
    bool needs_one = setup->drops_baseline && t->best == BASELINE;
    if (count && (needs_one || budget_continues(b, "compiling %d candidates", count))) {
        pool_each(b->threads, count, prepare_trial, t);
    }
    for (; t->first_untimed < t->trials.count; t->first_untimed++) {
        int id = t->first_untimed;
        trial *x = &t->trials.at[id];
        if (x->identity && !is_repeat(t, id) &&
            (budget_continues(b, "timing candidate %d", id) ||
             (needs_one && t->best == BASELINE))) {
            fata_error err;
            report_trial(t, id, time_trial(setup, x, &err) == FATA_OK ? NULL : err.message);
            t->best = beats(t, id, t->best) ? id : t->best;
        }
        arena_free(&x->arena);
    }
}

static recipe with_piece(const recipe *r, const piece_recipe *own, arena *a) {
    recipe changed = {.most_splits = r->most_splits};
    for (int i = 0; i < r->pieces.count; i++) {
        if (r->pieces.at[i].root != own->root) {
            LIST_PUSH(a, changed.pieces, r->pieces.at[i]);
        }
    }
    LIST_PUSH(a, changed.pieces, *own);
    return changed;
}

static void report_search(const budget *b, int pieces, int64_t ns, strbuf *out) {
    static const char *const reasons[] = {
        [FATA_STOP_EXHAUSTED] = "nothing was left to try",
        [FATA_STOP_STATES] = "a piece reached the limit on states",
        [FATA_STOP_BUDGET] = "the time budget ended",
    };
    strbuf_printf(out,
                  "searched %d distinct piece%s in %.2f s: %" PRId64 " states visited, %" PRId64
                  " kept, %" PRId64 " kernels priced; stopped because %s\n",
                  pieces, pieces == 1 ? "" : "s", (double)ns / 1e9, b->visited, b->kept,
                  b->schedules, reasons[b->stop]);
}

/* One piece at a time varies, and the others stay at their best so far. */
static void try_pieces(tuner *t, const search_result *found) {
    const tuner_setup *setup = t->setup;
    recipe start = setup->baseline;
    for (int i = 0; i < found->count && setup->drops_baseline; i++) {
        start = with_piece(&start, &found->at[i].best[0].recipe, t->arena);
    }
    for (const piece_candidates *p = found->at; p && p < found->at + found->count; p++) {
        recipe others = t->best == BASELINE ? start : t->trials.at[t->best].recipe;
        for (const candidate *c = p->best; c < p->best + MIN(p->count, setup->candidates); c++) {
            add_trial(t, with_piece(&others, &c->recipe, t->arena),
                      (launch_shape){.cluster = c->cluster},
                      arena_printf(t->arena, "%s%sformula %d", p->name, *p->name ? ", " : "",
                                   c->formula + 1));
        }
        run_round(t);
    }
}

/* Tries numbers of splits for attention over a KV cache, which the search leaves alone. In other
 * programs these trials repeat earlier ones. */
static void try_splits(tuner *t) {
    static const int splits[] = {4, 8, 16, 64};
    trial best = t->trials.at[t->best];
    for (int i = 0; i < COUNT_OF(splits) && !(t->setup->drops_baseline && t->best == BASELINE);
         i++) {
        best.recipe.most_splits = splits[i];
        add_trial(t, best.recipe, best.launch, "splits");
    }
    run_round(t);
}

static void try_launches(tuner *t) {
    const compile_target *target = t->setup->target;
    trial best = t->trials.at[t->best];
    if (!target->launches || (t->setup->drops_baseline && t->best == BASELINE)) {
        return;
    }
    for (const launch_shape *l = target->launches; l->in_flight; l++) {
        if (l->called == target->fuse.called) {
            launch_shape own = *l;
            own.cluster = best.launch.cluster;
            add_trial(t, best.recipe, own, "launch");
        }
    }
    run_round(t);
}

static verdict verify(tuner *t, const plan *p) {
    verdict found;
    int64_t began_ns = clock_ns();
    verify_stages(t->setup->graph, p->fused, VERIFIER_SEED, &found);
    t->search_ns += clock_ns() - began_ns;
    return found;
}

/* If the verifier cannot prove even the baseline, a candidate is accepted on its normal form and
 * the reference check. */
static fata_status judge(tuner *t, int id, fata_verdict *result, bool *accepted, fata_error *err) {
    const tuner_setup *setup = t->setup;
    const plan *p = &t->trials.at[id].plan;
    const plan *baseline = &t->trials.at[BASELINE].plan;
    verdict found = verify(t, p);
    *result = found.verdict;
    *accepted = found.verdict == FATA_EQUAL ||
                (found.verdict == FATA_NOT_PROVED &&
                 (id == BASELINE || verify(t, baseline).verdict != FATA_EQUAL));
    strbuf account = {0};
    fata_status status = FATA_OK;
    strbuf_printf(&account, "%s: %s", verdict_name(found.verdict), found.detail);
    if (*accepted) {
        status = setup->check(setup->user, p, baseline, accepted, &account, err);
    }
    if (status == FATA_OK && !*accepted && id == BASELINE) {
        status =
            FAIL(err, FATA_UNSUPPORTED, "the default kernels fail their check: %s", account.text);
    }
    strbuf_printf(setup->report, "%s %d: %s\n", *accepted ? "winner" : "rejected", id,
                  account.text);
    strbuf_free(&account);
    return status;
}

static double median_of_three(const double *ns) {
    return fmax(fmin(ns[0], ns[1]), fmin(fmax(ns[0], ns[1]), ns[2]));
}

/* The fastest of many timings is also the luckiest, so the winner and the baseline are timed again,
 * alternately. */
static fata_status still_wins(tuner *t, int id, bool *wins, fata_error *err) {
    trial *const pair[] = {&t->trials.at[BASELINE], &t->trials.at[id]};
    double ns[2][3];
    TRY(plan_trial(t->setup, pair[1], err));
    if (pair[1]->ns * CLEAR_GAIN > pair[0]->ns) {
        for (int turn = 0; turn < 2 * 3; turn++) {
            TRY(time_trial(t->setup, pair[turn % 2], err));
            ns[turn % 2][turn / 2] = pair[turn % 2]->ns;
        }
        pair[0]->ns = median_of_three(ns[0]);
        pair[1]->ns = median_of_three(ns[1]);
    } else {
        TRY(time_trial(t->setup, pair[1], err));
    }
    *wins = beats(t, id, BASELINE);
    return FATA_OK;
}

static fata_status choose(tuner *t, tuner_result *out, fata_error *err) {
    bool accepted = false;
    for (int checked = 0; !accepted; checked++) {
        t->best = BASELINE;
        for (int id = 1; id < t->trials.count && checked < MOST_CHECKED; id++) {
            t->best = beats(t, id, t->best) ? id : t->best;
        }
        budget_continues(t->setup->budget, "checking candidate %d", t->best);
        if (t->setup->budget->cancelled) {
            return FAIL(err, FATA_CANCELLED, "the optimization was cancelled");
        }
        bool wins = true;
        if (t->best != BASELINE) {
            TRY(still_wins(t, t->best, &wins, err));
        }
        if (wins) {
            TRY(judge(t, t->best, &out->verdict, &accepted, err));
        }
        t->trials.at[t->best].ns = accepted ? t->trials.at[t->best].ns : INFINITY;
    }
    const trial *winner = &t->trials.at[t->best];
    out->recipe = winner->recipe;
    out->launch = winner->launch;
    out->changed = t->best != BASELINE;
    out->before_ns = t->trials.at[BASELINE].ns;
    out->after_ns = winner->ns;
    out->search_ns = t->search_ns;
    return FATA_OK;
}

static fata_status time_baseline(tuner *t, fata_error *err) {
    const tuner_setup *setup = t->setup;
    add_trial(t, setup->baseline, (launch_shape){0}, "default");
    TRY(plan_trial(setup, t->trials.at, err));
    prepare_trial(t, 0);
    TRY(time_trial(setup, t->trials.at, err));
    report_trial(t, t->first_untimed++, NULL);
    return FATA_OK;
}

static fata_status tune(const tuner_setup *setup, arena *a, tuner_result *out, fata_error *err) {
    tuner t = {.setup = setup, .arena = a};
    search_result found = {0};
    if (setup->candidates) {
        int64_t began_ns = clock_ns();
        found = search_graph(setup->graph, setup->target, setup->budget, a);
        t.search_ns = clock_ns() - began_ns;
        report_search(setup->budget, found.count, t.search_ns, setup->report);
    }
    setup->budget->deadline_ns = setup->deadline_ns;
    fata_status status;
    TRY_OR_DONE(time_baseline(&t, err));
    if (setup->challenger) {
        add_trial(&t, *setup->challenger, (launch_shape){0}, "tuned");
        run_round(&t);
    }
    try_pieces(&t, &found);
    if (setup->time && setup->candidates) {
        try_splits(&t);
    }
    if (setup->time && setup->tunes_launch) {
        try_launches(&t);
    }
    status = choose(&t, out, err);
done:
    for (int id = 0; id < t.trials.count; id++) {
        arena_free(&t.trials.at[id].arena);
    }
    return status;
}

/* Recipes and edges name nodes of the canonical form. */
fata_status tuner_run(const tuner_setup *setup, arena *a, tuner_result *out, fata_error *err) {
    TRY(graph_check(setup->graph, err));
    tuner_setup own = *setup;
    own.graph = canonical_form(setup->graph, a);
    return tune(&own, a, out, err);
}
