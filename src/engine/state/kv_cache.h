/* The paged KV cache's bookkeeping: which pages each running request holds. It is all on the host.
 * The pages' memory is in tensors.c, and runner.c uploads the page table.
 *
 * A KV page (vLLM's block) holds PAGE_TOKENS positions of every layer. A running request has a
 * slot, which is its row of the page table. Pages that no slot holds form a free list, the least
 * recently used first, and stay in the prefix cache until they are taken. Only full pages are
 * shared between slots, and those are never written again, so nothing is ever copied. */
#ifndef FATA_ENGINE_STATE_KV_CACHE_H
#define FATA_ENGINE_STATE_KV_CACHE_H

#include "engine/state/prefix_cache.h"
#include "plan/step.h"

enum { SURE_SLOTS = 16 };

typedef struct {
    int32_t *table;  /* [width]. The entries past `held` are stale, but still name valid pages. */
    int held;        /* The number of pages that it holds. */
    int uploaded;    /* The device's page table agrees on this many leading entries. */
    int shared;      /* This many leading pages came from the prefix cache, or went into it. */
    uint64_t serial; /* Of the last of those, or else the digest of the salt. */
} kv_slot;

typedef struct kv_page kv_page;

typedef struct {
    kv_page *pages;            /* [count + 1]. The last is the head of the circular free list. */
    int32_t *tables;           /* [slots, width]: the page table. */
    int32_t count, free_count; /* A page that is only in the prefix cache counts as free. */
    int64_t width;
    bool caches_prefixes;
    prefix_cache prefixes;
    kv_slot slots[STEP_REQUESTS];
    int slots_end; /* No slot from this one on holds a page. */
} kv_cache;

/* The number of pages that is sure to hold `tokens` in all, however they are divided among
 * SURE_SLOTS requests of at most `positions` each. It is no more than `slots` requests can use. */
int64_t kv_cache_pages_needed(int64_t tokens, int64_t positions, int slots);

/* Close `kv` after a failure too. */
fata_status kv_cache_open(kv_cache *kv, int64_t count, int64_t positions, bool caches_prefixes,
                          fata_error *err);
void kv_cache_close(kv_cache *kv);

/* Gives an empty slot to a request. `salt` is from prefix_cache_salt. */
void kv_cache_begin(kv_cache *kv, int slot, uint64_t salt);

/* How many more pages the slot needs to hold `tokens` in all. */
int kv_cache_pages_lacking(const kv_cache *kv, int slot, int tokens);
/* Takes those pages from the free list. If it has too few, takes none and returns false. */
bool kv_cache_reserve(kv_cache *kv, int slot, int tokens);

/* Lists entries of the page table that the device lacks, as an index and a page each, in at most
 * `most` words. Returns the number of words. */
int kv_cache_take_changes(kv_cache *kv, int32_t *words, int most);

/* In these three, the slot's pages hold the keys and values of the first `computed` of `tokens`. */

/* Enters the slot's full pages in the prefix cache, so that others can use them while it runs. */
void kv_cache_share(kv_cache *kv, int slot, const int32_t *tokens, int computed);
/* Extends the computed tokens, up to `most`, with pages from the prefix cache, and returns the new
 * `computed`. A partly filled page will be appended to, so it leaves the prefix cache. */
int kv_cache_reuse_prefix(kv_cache *kv, int slot, const int32_t *tokens, int computed, int most);
/* Enters all computed tokens in the prefix cache, and empties the slot. */
void kv_cache_release(kv_cache *kv, int slot, const int32_t *tokens, int computed);

#endif
