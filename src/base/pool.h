/* A fixed number of workers that run a job together. Any threads may use a pool at once, and so may
 * the child of a fork. A job must not use its own pool. */
#ifndef FATA_BASE_POOL_H
#define FATA_BASE_POOL_H

#include "base/error.h"

typedef struct pool pool;

/* The cores that this process can keep busy. */
int pool_core_count(void);

/* The thread that runs a job counts as one of `workers`. */
fata_status pool_new(int workers, pool **out, fata_error *err);
/* Gives the process-wide pool of this size. Jobs of different callers run concurrently while there
 * are enough cores, and otherwise take turns. */
fata_status pool_share(int workers, pool **out, fata_error *err);
/* A shared pool ends with its last user. */
void pool_free(pool *p);

/* Calls `job` on every worker at once, and returns when all have ended. */
void pool_run(pool *p, void (*job)(void *user, int worker), void *user);
/* Calls `job` for each item below `count`, on whichever worker is free. */
void pool_each(pool *p, int count, void (*job)(void *user, int item), void *user);

/* One iteration of a spin-wait for a device. `*turns` starts at 0, and once the wait is long the
 * core is yielded. */
void pool_spin(int64_t *turns);
/* The same for a wait on another thread. It yields sooner, and eventually sleeps. */
void pool_pause(int64_t *turns);

#endif
