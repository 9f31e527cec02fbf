/* The parts of tensors that tasks read and write. A task depends on those whose writes overlap its
 * reads. */
#ifndef FATA_PLAN_REGIONS_H
#define FATA_PLAN_REGIONS_H

#include "plan/plan.h"

typedef struct region_cache region_cache;

/* Lives in `a`. Needs only the plan's tasks. */
region_cache *regions_new(const plan *p, arena *a);

/* If the task reads this parameter and another kernel writes it, fills `out` and returns true. The
 * list of producers lasts until the next call. It may hold more than are needed, never fewer. */
bool regions_dependency(region_cache *r, int task_id, int param, event *out);

#endif
