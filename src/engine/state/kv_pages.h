/* Which pages of the KV pool each slot holds, and the prefix cache. No device is touched.
 *
 * A page is cached under its tokens and the serial number of the page before it. A serial is never
 * given to other contents, so a match is exact. A first page has a digest of the request's salt in
 * place of that serial. Only full pages are shared, and none is written. */
#ifndef FATA_ENGINE_STATE_KV_PAGES_H
#define FATA_ENGINE_STATE_KV_PAGES_H

#include "base/error.h"
#include "plan/step.h"

typedef struct {
    int32_t *table; /* [width]. Entries past `held` name some page. */
    int held;
    int uploaded;    /* The device has this many entries as they are here. */
    int sealed;      /* Full pages that came from the cache, or were given to it. */
    uint64_t serial; /* Of the last of those, or else the salt's. */
} page_slot;

/* A few tokens take a whole page, which on the CPU is memory that nothing had touched. So only this
 * many of the latest partly filled pages stay cached. */
enum { MOST_PARTIAL_PAGES = 2 * STEP_ROWS };

typedef struct page page;

typedef struct {
    page *pages;     /* [count + 1]. The last heads the ring of those that no slot holds. */
    int32_t *tokens; /* [count, PAGE_TOKENS] */
    int32_t *chains; /* [count]. The first cached page of each hash. */
    int32_t *tables;
    int32_t count, free_count; /* Cached pages are free too. */
    int64_t width;
    bool caches;
    uint64_t serials;
    int32_t partials[MOST_PARTIAL_PAGES]; /* A ring. Some may since have been put to other use. */
    uint64_t partial_count;
    page_slot slots[STEP_ROWS];
} page_pool;

/* The pages that hold `tokens`, however STEP_ROWS requests of at most `positions` share them. */
int64_t pages_needed(int64_t tokens, int64_t positions);

fata_status pages_open(page_pool *p, int64_t count, int64_t positions, bool caches,
                       fata_error *err);
void pages_close(page_pool *p);

/* What stands for a cache salt, which may be NULL. It equals no page's serial. */
uint64_t pages_salt(const char *salt);
/* Gives an empty slot the salt of its next request. */
void pages_begin(page_pool *p, int slot, uint64_t salt);

/* How many more pages the slot needs for `tokens` in all. */
int pages_lacking(const page_pool *p, int slot, int tokens);
/* Takes those, the least recently used first, or takes none and returns false. */
bool pages_reserve(page_pool *p, int slot, int tokens);

/* In these three, the slot's pages hold the first `computed` of `tokens`. */

/* Caches the full pages. */
void pages_seal(page_pool *p, int slot, const int32_t *tokens, int computed);
/* Goes on with cached pages, up to `most` tokens, and returns the new `computed`. */
int pages_reuse(page_pool *p, int slot, const int32_t *tokens, int computed, int most);
/* Caches all of them, and empties the slot. */
void pages_release(page_pool *p, int slot, const int32_t *tokens, int computed);

/* Empties the cache. */
void pages_forget(page_pool *p);

#endif
