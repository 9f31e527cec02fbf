#include "verify/trials.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"

enum {
    INTEGER_DRAWS = 32,
    /* Of a proof with small extents. It keeps each element, in up to 400 bytes. */
    SMALL_BUDGET_ELEMENTS = 1000000,
};

static const struct {
    bool shifts, identities;
} laws[] = {{false, false}, {true, false}, {false, true}};

bool tally_element(tally *t, const world *w, const char *name, int64_t rank, const point *p,
                   number first, number second) {
    bool undefined = first.kind == NUMBER_UNDEFINED || second.kind == NUMBER_UNDEFINED;
    if (undefined && (first.kind == second.kind || !w->arithmetic->is_exact)) {
        t->undefined++;
        t->one_sided |= first.kind != second.kind && !w->exhausted;
    } else if (!undefined && w->arithmetic->same(first, second)) {
        t->agreed++;
    } else {
        *t = (tally){t->agreed, t->undefined, false, true, name, *p, rank, first, second};
    }
    return !t->disagreed && !w->exhausted;
}

void boundary_add(arena *a, boundary_list *list, int64_t value) {
    for (int i = 0; i < list->count; i++) {
        if (list->at[i] == value) {
            return;
        }
    }
    LIST_PUSH(a, *list, value);
}

static void conclude(verdict *out, fata_verdict what, const tally *t, const char *reason) {
    strbuf text = {0};
    if (t) {
        strbuf_printf(&text, "%s[", t->name);
        for (int i = 0; i < t->rank; i++) {
            strbuf_printf(&text, "%s%" PRId64, i ? ", " : "", t->place.at[i]);
        }
        strbuf_puts(&text, "] ");
    }
    if (what == FATA_DIFFERENT) {
        strbuf_puts(&text, "is ");
        strbuf_real(&text, number_as_real(t->first));
        strbuf_puts(&text, " in the first and ");
        strbuf_real(&text, number_as_real(t->second));
        strbuf_puts(&text, " in the second, ");
    }
    out->verdict = what;
    snprintf(out->detail, sizeof out->detail, "%s%s", text.text ? text.text : "", reason);
    strbuf_free(&text);
}

/* A disagreement in the fields may only mean that they lack an identity, so it is confirmed in
 * float64. That uses reals of several sizes and signs, and the trial's own integers unless those
 * were symbolic. Returns whether, at the plainest size, only one side is undefined. */
static bool confirm(const trial_plan *plan, world_options options, const tally *suspect, world *w,
                    verdict *out) {
    static const double scales[] = {1, -1, 0.05, 20};
    bool one_sided = false;
    for (int i = 0; i < (options.symbolic ? INTEGER_DRAWS : COUNT_OF(scales)); i++) {
        tally t = {0};
        options.scale = scales[i % COUNT_OF(scales)];
        options.seed += options.symbolic;
        world_begin(w, &float_arithmetic, &options);
        plan->compare(plan->user, w, &t);
        one_sided |= i == 0 && t.one_sided;
        if (w->exhausted) {
            break;
        }
        if (t.disagreed) {
            conclude(out, FATA_DIFFERENT, &t, "in float64 on random inputs");
            return false;
        }
        options.budget = w->options.budget;
    }
    conclude(out, FATA_NOT_PROVED, suspect,
             one_sided ? "differs in the finite fields, and float64 has NaN on one side only"
                       : "differs in the finite fields, but float64 shows no difference");
    return one_sided;
}

verdict verdict_too_large(void) {
    return (verdict){FATA_NOT_PROVED, true, .detail = "it is too large or too deep to evaluate"};
}

static trial_totals run_once(const trial_plan *plan, verdict *out) {
    world *w = xcalloc(1, sizeof *w);
    trial_totals totals = {0};
    int64_t last_work = 0;
    int passed = 0;
    *out = (verdict){.verdict = FATA_EQUAL};
    for (int trial = 0; passed < plan->trials && trial < plan->trials + plan->redraws; trial++) {
        int64_t most = passed ? plan->enough : MAX(plan->enough, plan->world.budget);
        if (plan->enough && totals.work + last_work > most) {
            totals.cut_short = true;
            break;
        }
        tally t = {0};
        world_options options = plan->world;
        options.seed = random_bits(options.seed, (unsigned)trial);
        options.trial = trial;
        world_begin(w, &field_arithmetic, &options);
        plan->compare(plan->user, w, &t);
        last_work = options.budget - w->options.budget;
        totals.work += last_work;
        if (w->exhausted) {
            *out = verdict_too_large();
            break;
        }
        if (t.disagreed) {
            totals.one_sided = confirm(plan, options, &t, w, out);
            break;
        }
        totals.agreed += t.agreed;
        passed += plan->needs_all_defined ? t.undefined == 0 : t.agreed > 0;
    }
    if (out->verdict == FATA_EQUAL && !passed) {
        conclude(out, FATA_NOT_PROVED, NULL,
                 "every trial met an undefined value, such as a division by zero");
    }
    world_free(w);
    return totals;
}

trial_totals trials_run(const trial_plan *plan, verdict *out) {
    trial_totals totals = run_once(plan, out);
    for (int i = 1; i < COUNT_OF(laws) && out->verdict == FATA_NOT_PROVED && !out->exhausted; i++) {
        trial_plan other = *plan;
        other.world.shifts = laws[i].shifts;
        other.world.cases = other.world.identities = laws[i].identities;
        verdict found;
        trial_totals own = run_once(&other, &found);
        own.work = totals.work += own.work;
        if (found.verdict != FATA_NOT_PROVED) {
            *out = found;
            totals = own;
        }
    }
    return totals;
}

bool trials_prove(bool (*proves)(void *user, world *w), void *user, uint64_t seed) {
    world *w = xcalloc(1, sizeof *w);
    bool proved = false;
    for (int i = 0; i < COUNT_OF(laws) && !proved && !w->exhausted; i++) {
        world_begin(w, &field_arithmetic,
                    &(world_options){.seed = random_bits(seed, 0),
                                     .budget = SMALL_BUDGET_ELEMENTS,
                                     .shifts = laws[i].shifts,
                                     .cases = true,
                                     .identities = laws[i].identities});
        proved = proves(user, w) && !w->exhausted;
    }
    world_free(w);
    return proved;
}
