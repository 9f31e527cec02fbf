/* What the phases of one optimization share: threads, a deadline, and the search's statistics. */
#ifndef FATA_SEARCH_BUDGET_H
#define FATA_SEARCH_BUDGET_H

#include "base/pool.h"

typedef struct {
    pool *threads;
    int64_t deadline_ns;
    bool prunes;
    fata_line_fn on_line; /* May be NULL. */
    void *user;
    /* The rest is filled in. */
    fata_stop stop; /* The gravest reason for which any phase ended. */
    bool cancelled;
    int64_t visited;   /* Operators that were tried on known expressions. */
    int64_t kept;      /* Distinct expressions among those. */
    int64_t schedules; /* Kernels with a grid that the cost model has priced. */
    int64_t said_ns;
} budget;

/* Passes a line on to the user, unless the last was a moment ago. Returns whether to go on. */
PRINTF_LIKE(2) bool budget_continues(budget *b, const char *format, ...);

#endif
