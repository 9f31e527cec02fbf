/* Which pages of the KV pool each request holds. Only the host's side: no device is touched. */
#ifndef FATA_ENGINE_PAGES_H
#define FATA_ENGINE_PAGES_H

#include "base/error.h"
#include "plan/step.h"

typedef struct {
    int32_t *table; /* [STEP_ROWS, width]. Entries past a request's pages are 0. */
    int64_t width;
    int64_t held[STEP_ROWS];
    int32_t *unused; /* A stack. */
    int64_t unused_count;
} page_pool;

/* The pages that hold `tokens`, however STEP_ROWS requests of at most `positions` share them. */
int64_t pages_needed(int64_t tokens, int64_t positions);

fata_status pages_open(page_pool *p, int64_t count, int64_t positions, fata_error *err);
void pages_close(page_pool *p);

/* Gives a request that holds nothing room for `tokens`, or returns false. */
bool pages_take(page_pool *p, int request, int64_t tokens);
void pages_release_all(page_pool *p);

#endif
