/* The prefix cache: a hash table from tokens to the KV page that already holds their keys and
 * values. It only keeps this index; kv_cache.c decides who holds a page and when it is recycled.
 *
 * A page's values depend on all tokens before it, so its key is its own tokens and the serial
 * number of its parent, the page before it. A serial is never given to other contents, so a match
 * is exact, unlike one of hashes. A first page has the digest of the request's salt for its parent:
 *
 *   salt <- page 7, serial 1 <- page 3, serial 2 <- page 9, partly filled
 *                            <- page 4, serial 3     (a prompt that differs after 64 tokens)
 */
#ifndef FATA_ENGINE_STATE_PREFIX_CACHE_H
#define FATA_ENGINE_STATE_PREFIX_CACHE_H

#include "base/error.h"

enum { NO_PAGE = -1 };

/* Even a few tokens take a whole page, and on the CPU a page costs no memory until it is touched.
 * So only this many of the latest partly filled pages stay cached. */
enum { MOST_PARTIAL_PAGES = 32 };

typedef struct {
    int32_t token_count; /* 0 if the page is not cached. */
    int32_t next;        /* The next page in its hash chain. */
    uint64_t parent;
    uint64_t serial;   /* Only a full page has one. */
    int partial_index; /* Where `partials` lists a partly filled page. */
} prefix_entry;

typedef struct {
    int32_t page_count;
    prefix_entry *entries; /* [page_count] */
    int32_t *tokens;       /* [page_count, PAGE_TOKENS] */
    int32_t *chains;       /* [page_count]: the first page of each hash chain. */
    uint64_t last_serial;
    /* A circular list of the latest partly filled pages. Some may since have been recycled. */
    int32_t partials[MOST_PARTIAL_PAGES];
    uint64_t partial_count;
} prefix_cache;

/* Returns false if there is no memory. Close `c` then too. */
bool prefix_cache_open(prefix_cache *c, int32_t page_count);
void prefix_cache_close(prefix_cache *c);

/* The digest of a request's cache salt, which may be NULL. It equals no page's serial. */
uint64_t prefix_cache_salt(const char *salt);

/* Finds the child of `parent` that begins with most of these `count` tokens, or NO_PAGE, and sets
 * `*matched` to how many those are. A full page counts only if all of its tokens match. */
int32_t prefix_cache_find(const prefix_cache *c, uint64_t parent, const int32_t *tokens, int count,
                          int *matched);

/* These two enter a page that is not cached. Each returns a page that the new one displaces, which
 * the caller must remove, or NO_PAGE. */
int32_t prefix_cache_add_full(prefix_cache *c, int32_t page, uint64_t parent,
                              const int32_t *tokens);
int32_t prefix_cache_add_partial(prefix_cache *c, int32_t page, uint64_t parent,
                                 const int32_t *tokens, int count);

/* Does nothing if the page is not cached. */
void prefix_cache_remove(prefix_cache *c, int32_t page);
void prefix_cache_clear(prefix_cache *c);

#endif
