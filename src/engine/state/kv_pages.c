#include "engine/state/kv_pages.h"

#include <assert.h>
#include <inttypes.h>
#include <sha2.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/util.h"
#include "model/builder.h"

enum { NO_PAGE = -1 };

struct page {
    int32_t holders;
    int32_t older, newer; /* In the ring, while it has no holder. */
    int32_t cached;       /* Its tokens, or 0 if it is not in the cache. */
    int32_t next;         /* In its chain. */
    uint64_t parent, serial;
    int place; /* Among the partials, while it is cached and partly filled. */
};

int64_t pages_needed(int64_t tokens, int64_t positions) {
    /* Each request's last page may be nearly empty. */
    int64_t pages = ceil_div(tokens, PAGE_TOKENS) + STEP_ROWS - 1;
    return MIN(pages, STEP_ROWS * ceil_div(positions, PAGE_TOKENS));
}

/* A page with nothing cached counts as the oldest, so it is taken first. */
static void join_ring(page_pool *p, int32_t id) {
    page *pages = p->pages;
    int32_t older = pages[id].cached ? pages[p->count].older : p->count;
    pages[id].older = older;
    pages[id].newer = pages[older].newer;
    pages[pages[id].newer].older = id;
    pages[older].newer = id;
    p->free_count++;
}

static void hold(page_pool *p, int32_t id) {
    page *pages = p->pages;
    if (pages[id].holders++ == 0) {
        pages[pages[id].older].newer = pages[id].newer;
        pages[pages[id].newer].older = pages[id].older;
        p->free_count--;
    }
}

static void let_go(page_pool *p, int32_t id) {
    if (--p->pages[id].holders == 0) {
        join_ring(p, id);
    }
}

fata_status pages_open(page_pool *p, int64_t count, int64_t positions, bool caches,
                       fata_error *err) {
    *p = (page_pool){
        .count = (int32_t)count, .width = ceil_div(positions, PAGE_TOKENS), .caches = caches};
    p->pages = calloc((size_t)count + 1, sizeof *p->pages);
    p->tokens = calloc((size_t)count * PAGE_TOKENS, sizeof *p->tokens);
    p->chains = calloc((size_t)count, sizeof *p->chains);
    p->tables = calloc((size_t)(STEP_ROWS * p->width), sizeof *p->tables);
    if (!p->pages || !p->tokens || !p->chains || !p->tables) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for a table of %" PRId64 " KV pages", count);
    }
    p->pages[count].older = p->pages[count].newer = p->count;
    for (int32_t id = 0; id < count; id++) {
        p->chains[id] = NO_PAGE;
        join_ring(p, id);
    }
    for (int slot = 0; slot < STEP_ROWS; slot++) {
        p->slots[slot].table = p->tables + slot * p->width;
    }
    return FATA_OK;
}

void pages_close(page_pool *p) {
    free(p->pages);
    free(p->tokens);
    free(p->chains);
    free(p->tables);
}

static int32_t *tokens_of(const page_pool *p, int32_t id) {
    return p->tokens + (int64_t)id * PAGE_TOKENS;
}

/* A partly filled page serves any prompt that begins as it does, so only its first token counts. */
static int32_t *chain_of(const page_pool *p, uint64_t parent, const int32_t *tokens, bool full) {
    size_t bytes = (full ? PAGE_TOKENS : 1) * sizeof *tokens;
    return &p->chains[hash_bytes(tokens, bytes, parent) % (uint64_t)p->count];
}

static void uncache(page_pool *p, int32_t id) {
    page *g = &p->pages[id];
    if (g->cached) {
        int32_t *link = chain_of(p, g->parent, tokens_of(p, id), g->cached == PAGE_TOKENS);
        while (*link != id) {
            link = &p->pages[*link].next;
        }
        *link = g->next;
        g->cached = 0;
    }
}

/* Also moves a free page to where it is taken first. */
static void discard(page_pool *p, int32_t id) {
    hold(p, id);
    uncache(p, id);
    let_go(p, id);
}

static void cache(page_pool *p, int32_t id, uint64_t parent, const int32_t *tokens, int count) {
    int32_t *chain = chain_of(p, parent, tokens, count == PAGE_TOKENS);
    memcpy(tokens_of(p, id), tokens, (size_t)count * sizeof *tokens);
    p->pages[id].cached = count;
    p->pages[id].parent = parent;
    p->pages[id].next = *chain;
    *chain = id;
}

/* The full page that has these tokens, or the partly filled one that has most of `count`. */
static int32_t find(const page_pool *p, uint64_t parent, const int32_t *tokens, int count,
                    bool full, int *common) {
    int32_t best = NO_PAGE;
    *common = 0;
    for (int32_t id = *chain_of(p, parent, tokens, full); id != NO_PAGE; id = p->pages[id].next) {
        const page *g = &p->pages[id];
        if (g->parent != parent || (g->cached == PAGE_TOKENS) != full) {
            continue;
        }
        int same = 0;
        while (same < MIN(count, g->cached) && tokens_of(p, id)[same] == tokens[same]) {
            same++;
        }
        if (full ? same == PAGE_TOKENS : same > *common) {
            best = id;
            *common = same;
        }
    }
    return best;
}

/* Clients choose their salts, so the hash must be one for which they cannot find a collision. */
uint64_t pages_salt(const char *salt) {
    if (!salt || !salt[0]) {
        return 0;
    }
    SHA2_CTX context;
    uint8_t digest[SHA256_DIGEST_LENGTH];
    SHA256Init(&context);
    SHA256Update(&context, (const uint8_t *)salt, strlen(salt));
    SHA256Final(digest, &context);
    uint64_t serial;
    memcpy(&serial, digest, sizeof serial);
    return serial | UINT64_C(1) << 63;
}

void pages_begin(page_pool *p, int slot, uint64_t salt) {
    assert(p->slots[slot].held == 0);
    p->slots[slot].serial = salt;
}

int pages_lacking(const page_pool *p, int slot, int tokens) {
    return MAX((int)ceil_div(tokens, PAGE_TOKENS) - p->slots[slot].held, 0);
}

bool pages_reserve(page_pool *p, int slot, int tokens) {
    page_slot *s = &p->slots[slot];
    int count = pages_lacking(p, slot, tokens);
    assert(s->held + count <= p->width);
    if (count > p->free_count) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        int32_t id = p->pages[p->count].newer;
        hold(p, id);
        uncache(p, id);
        s->table[s->held++] = id;
    }
    return true;
}

void pages_seal(page_pool *p, int slot, const int32_t *tokens, int computed) {
    page_slot *s = &p->slots[slot];
    for (; p->caches && s->sealed < computed / PAGE_TOKENS; s->sealed++) {
        const int32_t *own = tokens + (ptrdiff_t)s->sealed * PAGE_TOKENS;
        int32_t id = s->table[s->sealed];
        /* It takes a twin's place and serial, so the pages that follow either are found. */
        int32_t twin = find(p, s->serial, own, PAGE_TOKENS, true, &(int){0});
        if (twin != NO_PAGE) {
            discard(p, twin);
        }
        cache(p, id, s->serial, own, PAGE_TOKENS);
        s->serial = p->pages[id].serial = twin == NO_PAGE ? ++p->serials : p->pages[twin].serial;
    }
}

int pages_reuse(page_pool *p, int slot, const int32_t *tokens, int computed, int most) {
    page_slot *s = &p->slots[slot];
    while (p->caches && computed < most && computed == s->sealed * PAGE_TOKENS) {
        int count = MIN(most - computed, PAGE_TOKENS);
        int common = 0;
        int32_t id = count == PAGE_TOKENS
                         ? find(p, s->serial, tokens + computed, count, true, &common)
                         : NO_PAGE;
        id = id == NO_PAGE ? find(p, s->serial, tokens + computed, count, false, &common) : id;
        if (id == NO_PAGE) {
            break;
        }
        hold(p, id);
        if (s->sealed < s->held) {
            let_go(p, s->table[s->sealed]);
        }
        s->table[s->sealed] = id;
        s->held = MAX(s->held, s->sealed + 1);
        s->uploaded = MIN(s->uploaded, s->sealed);
        computed += common;
        if (common == PAGE_TOKENS) {
            s->sealed++;
            s->serial = p->pages[id].serial;
        } else {
            uncache(p, id);
        }
    }
    return computed;
}

static void list_partial(page_pool *p, int32_t id) {
    int place = (int)(p->partial_count++ % MOST_PARTIAL_PAGES);
    int32_t old = p->partials[place];
    if (old != id && p->pages[old].cached % PAGE_TOKENS && p->pages[old].place == place) {
        discard(p, old);
    }
    p->partials[place] = id;
    p->pages[id].place = place;
}

void pages_release(page_pool *p, int slot, const int32_t *tokens, int computed) {
    page_slot *s = &p->slots[slot];
    pages_seal(p, slot, tokens, computed);
    int rest = computed % PAGE_TOKENS;
    if (p->caches && rest) {
        cache(p, s->table[s->sealed], s->serial, tokens + computed - rest, rest);
        list_partial(p, s->table[s->sealed]);
    }
    /* The last page first: it is of no use without the ones before it. */
    while (s->held > 0) {
        let_go(p, s->table[--s->held]);
    }
    *s = (page_slot){.table = s->table};
}

void pages_forget(page_pool *p) {
    for (int32_t id = 0; id < p->count; id++) {
        uncache(p, id);
    }
}
