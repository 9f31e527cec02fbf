/* A fixed team of threads. One thread at a time may use a pool. */
#ifndef FATA_BASE_POOL_H
#define FATA_BASE_POOL_H

#include "base/error.h"

typedef struct pool pool;

/* The physical cores that this process may run on. */
int pool_core_count(void);
bool pool_has_every_core(void);

/* The calling thread counts as one of `workers`. */
fata_status pool_new(int workers, pool **out, fata_error *err);
void pool_free(pool *p);

/* Calls `job` on every worker at once, and returns when all have ended. */
void pool_run(pool *p, void (*job)(void *user, int worker), void *user);
/* Deals the items below `count` to whichever worker is free. */
void pool_each(pool *p, int count, void (*job)(void *user, int item), void *user);

/* One turn of a wait for a device. It gives up the core once `*turns` shows that it is long. */
void pool_spin(int64_t *turns);
/* The same for another thread. It gives up the core sooner, and in the end sleeps. */
void pool_pause(int64_t *turns);

#endif
