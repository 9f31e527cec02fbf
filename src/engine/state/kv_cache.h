/* The paged KV cache's bookkeeping: which pages each running request holds. It is all on the host.
 * The pages' memory is in tensors.c, and runner.c uploads the page tables.
 *
 * A KV page (vLLM's block) holds PAGE_TOKENS positions of every layer of one kind. A running
 * request has a slot, which is its row of the page tables. Pages that no slot holds stay in the
 * prefix cache until they are taken. Only filled pages are shared between slots, and those are
 * never written again, so nothing is ever copied.
 *
 * Layers with a sliding window have a pool of their own, whose pages a slot gives up once they lie
 * behind the window. The prefix cache lists only the pages of the other, global layers, even in a
 * model that has none. Each of those knows the window page for the same positions, while it lasts:
 *
 *   global  | 7 | 3 | 9 | 4 | 2 |
 *   window          | 5 | 1 | 8 |    a prompt can resume where a whole window's pages are left
 */
#ifndef FATA_ENGINE_STATE_KV_CACHE_H
#define FATA_ENGINE_STATE_KV_CACHE_H

#include "engine/state/page_pool.h"
#include "engine/state/prefix_cache.h"
#include "plan/step.h"

typedef enum { KV_GLOBAL, KV_WINDOW, KV_KINDS } kv_kind;

enum { SURE_SLOTS = 16 };

/* Pages of each kind. */
typedef struct {
    int64_t of[KV_KINDS];
} page_counts;

typedef struct {
    int64_t positions; /* The most of a request. */
    int64_t window;    /* The longest of any layer, or 0. */
    int ahead;         /* The most positions that a run adds to a request. */
    page_counts pages;
} kv_sizes;

/* A slot's row of one page table. Entries that it does not hold are stale, but name valid pages. */
typedef struct {
    int32_t *table; /* [width] */
    int first, end; /* The entries that it holds. */
    int uploaded;   /* The device's table agrees on those before this one. */
} kv_row;

typedef struct {
    kv_row rows[KV_KINDS];
    int computed;    /* As kv_cache_advance last heard. */
    int shared;      /* This many leading pages came from the prefix cache, or went into it. */
    uint64_t serial; /* Of the last of those, or else the digest of the salt. */
} kv_slot;

typedef struct {
    kv_sizes sizes;
    page_pool pools[KV_KINDS]; /* A page that is only in the prefix cache counts as free. */
    /* By page: the page of the other kind that has the same positions, or NO_PAGE. */
    int32_t *partners[KV_KINDS];
    int32_t *tables; /* [KV_KINDS, STEP_REQUESTS, width] */
    int64_t width;
    bool caches_prefixes;
    prefix_cache prefixes;
    kv_slot slots[STEP_REQUESTS];
    int slots_end; /* No slot from this one on holds a page. */
} kv_cache;

/* The window pages that one request can hold at once. */
int64_t kv_window_pages_of_one(const kv_sizes *sizes);
/* The pages that are sure to hold `tokens` in all, however they are divided among SURE_SLOTS
 * requests. They are no more than `slots` requests can use. */
page_counts kv_pages_needed(const kv_sizes *sizes, int64_t tokens, int slots);

/* Close `kv` after a failure too. */
fata_status kv_cache_open(kv_cache *kv, kv_sizes sizes, bool caches_prefixes, fata_error *err);
void kv_cache_close(kv_cache *kv);

/* The first slot that holds no page. */
int kv_cache_free_slot(const kv_cache *kv);
/* Gives an empty slot to a request. `salt` is from prefix_cache_salt. */
void kv_cache_begin(kv_cache *kv, int slot, uint64_t salt);

/* Adds the pages that the slot lacks to hold `tokens` in all. Of window pages, only those count
 * that the next run can reach. */
void kv_cache_add_lacking(const kv_cache *kv, int slot, int tokens, page_counts *lacking);
/* Whether that many are free, and `spare` more of each kind. */
bool kv_cache_has_free(const kv_cache *kv, page_counts wanted, int spare);
/* Takes the pages that the slot lacks. If too few are free, takes none and returns false. */
bool kv_cache_reserve(kv_cache *kv, int slot, int tokens);
/* Whether no slot holds a page. */
bool kv_cache_is_idle(const kv_cache *kv);

/* Lists entries of the page tables that the device lacks, as an index into `tables` and a page
 * each, in at most `most` words. Returns the number of words. */
int kv_cache_take_changes(kv_cache *kv, int32_t *words, int most);

/* In these three, the slot's pages hold the keys and values of the first `computed` of `tokens`.
 * If `tokens` is NULL, they stay out of the prefix cache. */

/* Enters the slot's filled pages in the prefix cache, so that others can use them while it runs,
 * and gives up those that lie behind the window. */
void kv_cache_advance(kv_cache *kv, int slot, const int32_t *tokens, int computed);
/* Extends the computed tokens, up to `most`, with pages from the prefix cache, and returns the new
 * `computed`. A partly filled page will be appended to, so it leaves the prefix cache. */
int kv_cache_reuse_prefix(kv_cache *kv, int slot, const int32_t *tokens, int computed, int most);
/* Enters all computed tokens in the prefix cache, and empties the slot. */
void kv_cache_release(kv_cache *kv, int slot, const int32_t *tokens, int computed);

#endif
