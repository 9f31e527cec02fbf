#include "engine/state/page_pool.h"

#include <assert.h>
#include <stdlib.h>

struct pool_page {
    int32_t holders;      /* The slots that hold it. */
    int32_t older, newer; /* Its neighbours in the free list, while it has no holder. */
};

bool page_pool_open(page_pool *p, int32_t count) {
    *p = (page_pool){calloc((size_t)count + 1, sizeof *p->pages), .count = count};
    if (!p->pages) {
        return false;
    }
    p->pages[count].older = p->pages[count].newer = count;
    for (int32_t page = 0; page < count; page++) {
        p->pages[page].holders = 1;
        page_pool_let_go(p, page, false);
    }
    return true;
}

void page_pool_close(page_pool *p) {
    free(p->pages);
}

void page_pool_hold(page_pool *p, int32_t page) {
    pool_page *own = &p->pages[page];
    if (own->holders++ == 0) {
        p->pages[own->older].newer = own->newer;
        p->pages[own->newer].older = own->older;
        p->free_count--;
    }
}

void page_pool_let_go(page_pool *p, int32_t page, bool is_cached) {
    pool_page *own = &p->pages[page];
    if (--own->holders == 0) {
        own->older = is_cached ? p->pages[p->count].older : p->count;
        own->newer = p->pages[own->older].newer;
        p->pages[own->older].newer = p->pages[own->newer].older = page;
        p->free_count++;
    }
}

int32_t page_pool_take(page_pool *p) {
    assert(p->free_count > 0);
    int32_t page = p->pages[p->count].newer;
    page_pool_hold(p, page);
    return page;
}

void page_pool_expire(page_pool *p, int32_t page) {
    page_pool_hold(p, page);
    page_pool_let_go(p, page, false);
}
