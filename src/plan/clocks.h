/* Vector clocks, which show when a buffer may be reused. A task's clock counts, for each worker,
 * the tasks that have surely ended before it writes anything.
 *
 * The clocks hold on every back end, even one whose readers poll tagged data. Such a reader learns
 * nothing about a producer whose words it does not read, and it may see a producer's words before
 * that producer has finished its own reads. So a wait advances a clock only if it is `whole`, only
 * at the task's end, and only to the clocks that its producers began with. */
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
