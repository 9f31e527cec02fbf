/* Enumerates the grids of one kernel, and keeps those that the cost model ranks best. */
#ifndef FATA_SEARCH_GRIDS_H
#define FATA_SEARCH_GRIDS_H

#include "backend/backend.h"
#include "search/build.h"

enum { BEST_GRIDS = 3 };

typedef struct {
    const compile_target *target;
    launch_shape launch;
    int workers;
    /* With clusters: the kernel whose edges this one reads, with its grid. Else NULL. */
    const built_kernel *writer;
} grid_problem;

typedef struct {
    int count;
    kernel_recipe best[BEST_GRIDS]; /* Fastest first. */
    double ns[BEST_GRIDS];
    int priced;
} grid_choices;

/* `r` has all but the axes. The kernel is left with some grid. */
grid_choices grids_choose(const grid_problem *problem, built_kernel *k, kernel_recipe r);

#endif
