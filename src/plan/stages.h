/* What plan_build and plan_check do for a wide step. Its fences are the barriers that all ranks
 * share. */
#ifndef FATA_PLAN_STAGES_H
#define FATA_PLAN_STAGES_H

#include "plan/plan.h"

/* `p` has its µGraph, its workers and empty lists. */
void stages_build(plan *p, arena *a);
fata_status stages_check(const plan *p, fata_error *err);

#endif
