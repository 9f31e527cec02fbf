/* Turns comparisons of elements into a verdict. */
#ifndef FATA_VERIFY_TRIALS_H
#define FATA_VERIFY_TRIALS_H

#include "ir/point.h"
#include "verify/verify.h"
#include "verify/world.h"

/* What one trial has seen. */
typedef struct {
    int64_t agreed;
    /* Elements that are undefined on both sides, or on the first side where that allows any
     * value. */
    int64_t undefined;
    bool one_sided; /* In float64, one of those is defined on one side. */
    bool disagreed;
    /* The element that disagreed. */
    const char *name;
    point place;
    int64_t rank;
    number first, second;
} tally;

/* Counts one element. Returns whether the trial goes on. */
bool tally_element(tally *t, const world *w, const char *name, int64_t rank, const point *p,
                   number first, number second);

typedef struct {
    /* Compares elements, the same ones in any arithmetic, until tally_element says to stop. */
    void (*compare)(void *user, world *w, tally *t);
    void *user;
    world_options world;
    int trials;
    int redraws; /* Further trials, in place of those that met an undefined value. */
    /* Whether a proof needs a trial in which no element is undefined. */
    bool needs_all_defined;
    /* Unless 0, no trial starts that would take the work of all past this, once one has passed. */
    int64_t enough;
} trial_plan;

typedef struct {
    int64_t agreed; /* Elements. */
    int64_t work;   /* Of the trials in the fields, counted as a world's budget is. */
    bool cut_short; /* By `enough`. */
    bool one_sided; /* Float64 too has an element that only one side defines. */
} trial_totals;

/* Each set of laws is sound, and proves some things that the others cannot, so all are tried. The
 * detail is filled unless they are equal. */
trial_totals trials_run(const trial_plan *plan, verdict *out);

/* Whether `proves` holds under some set of laws. It is for small extents (see unknowns.h), whose
 * mismatches show nothing. */
bool trials_prove(bool (*proves)(void *user, world *w), void *user, uint64_t seed);

/* The verdict where a trial does not fit its budget. */
verdict verdict_too_large(void);

void boundary_add(arena *a, boundary_list *list, int64_t value);

#endif
