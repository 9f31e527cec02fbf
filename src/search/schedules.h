/* Enumerates the ways to cut a piece's formulas into kernels, to split a reducer over the grid, and
 * to deal the rest to blocks. */
#ifndef FATA_SEARCH_SCHEDULES_H
#define FATA_SEARCH_SCHEDULES_H

#include "search/budget.h"
#include "search/grids.h"

enum { MAX_CANDIDATES = 16 };

typedef struct {
    piece_recipe recipe;
    int formula;
    int cluster;
    double ns; /* By the cost model. */
} candidate;

typedef struct {
    const fuser *fuser; /* The piece's. */
    const piece *piece;
    const formula *formulas;
    int formula_count;
    const compile_target *target;
    int workers;
    bool may_cluster;
} schedule_problem;

/* Fills the best few that differ, fastest first, and returns their count. They borrow the formulas.
 * However late it is, the first formula is priced as one kernel. */
int schedules_choose(const schedule_problem *problem, budget *b, candidate out[MAX_CANDIDATES]);

#endif
