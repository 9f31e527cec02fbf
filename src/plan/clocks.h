/* Vector clocks: for each task, how many tasks of each worker are sure to have ended before it
 * writes anything.
 *
 * They count only what holds on every back end. One that polls the data itself learns nothing from
 * producers whose words it does not read, and a producer's words can show before its own reads have
 * ended. So a task's wait tells it nothing until its end, and then only if it was `whole`, and only
 * what its producers knew when they began. */
#ifndef FATA_PLAN_CLOCKS_H
#define FATA_PLAN_CLOCKS_H

#include "plan/plan.h"

typedef uint16_t tick;

enum { MAX_TASKS_A_WORKER = UINT16_MAX };

typedef struct clocks clocks;

/* `order` has every task after its producers and its worker's earlier tasks. Lives in `a`. */
clocks *clocks_new(const plan *p, const int *order, arena *a);

/* Whether every task that reads or writes the edge `before` has ended before any task begins to
 * write the edge `after`. */
bool clocks_ordered(const clocks *c, int before, int after);

#endif
