/* The result of an optimization, as it is kept in the user's cache folder. It is found by the graph
 * and the target, and outlives Fata's version. docs/superoptimizer.md has the format. */
#ifndef FATA_SEARCH_TUNING_H
#define FATA_SEARCH_TUNING_H

#include "backend/backend.h"
#include "search/recipe.h"

enum { TUNING_FORMAT = 3, MAX_LAUNCHES = 8 };

typedef struct {
    int format;
    int form; /* From format 3 on: tuning_form_of the graph. */
    recipe recipe;
    launch_shape launches[MAX_LAUNCHES]; /* One for each bucket of a model; a program has one. */
    int launch_count;                    /* 0 if nothing is stored. */
    const char *timed_on;                /* The device, or NULL if the cost model chose. */
    bool complete;                       /* The default was a candidate, and pruning was on. */
    double cut_at_seconds;               /* The budget, if that ended the search; else 0. */
    fata_verdict verdict;
    double before_ns, after_ns;
    const char *path; /* Where it is, or would be; NULL without a cache folder. */
} tuning;

/* Gives a tuning that has only its path. A model's graph is that of one row. */
tuning tuning_locate(const graph *g, const compile_target *target, arena *a);
/* Fills in the rest, in `a`, if there is a file. It may be of an older format. */
fata_status tuning_read(tuning *t, arena *a, fata_error *err);
fata_status tuning_write(const tuning *t, fata_error *err);

/* A hash of how the canonical form numbers its nodes. It is the same for any rows. */
int tuning_form_of(const graph *g);
/* Whether the recipe may fail through no fault of its file. In format 1 no cast rounded, and later
 * rules may give a graph another canonical form. */
bool tuning_is_outdated(const tuning *t, const graph *g);
/* Returns `status`. If that is a failure, adds the tuning's file and the fix to the message. */
fata_status tuning_blame(const tuning *t, fata_status status, fata_error *err);

#endif
