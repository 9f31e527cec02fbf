/* KV pages of one size, and who holds them. Those that no slot holds form a free list, in which the
 * least recently used comes first. */
#ifndef FATA_ENGINE_STATE_PAGE_POOL_H
#define FATA_ENGINE_STATE_PAGE_POOL_H

#include "base/error.h"

typedef struct pool_page pool_page;

typedef struct {
    pool_page *pages; /* [count + 1]. The last is the head of the circular free list. */
    int32_t count, free_count;
} page_pool;

/* Returns false if there is no memory. A zeroed pool may be closed. */
bool page_pool_open(page_pool *p, int32_t count);
void page_pool_close(page_pool *p);

void page_pool_hold(page_pool *p, int32_t page);
/* With its last holder gone, a page that `is_cached` joins the free list at the back, and any other
 * at the front. */
void page_pool_let_go(page_pool *p, int32_t page, bool is_cached);
/* Holds the first free page, and returns it. */
int32_t page_pool_take(page_pool *p);
/* Moves a page to the front of the free list, if it is free. */
void page_pool_expire(page_pool *p, int32_t page);

#endif
