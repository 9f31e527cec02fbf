#include "engine/state/prefix_cache.h"

#include <sha2.h>
#include <stdlib.h>

#include "base/hash.h"
#include "base/util.h"
#include "model/step_graph.h"

bool prefix_cache_open(prefix_cache *c, int32_t page_count) {
    *c = (prefix_cache){.page_count = page_count};
    c->entries = calloc((size_t)page_count, sizeof *c->entries);
    c->tokens = calloc((size_t)page_count * PAGE_TOKENS, sizeof *c->tokens);
    c->chains = calloc((size_t)page_count, sizeof *c->chains);
    if (!c->entries || !c->tokens || !c->chains) {
        return false;
    }
    for (int32_t i = 0; i < page_count; i++) {
        c->chains[i] = NO_PAGE;
    }
    return true;
}

void prefix_cache_close(prefix_cache *c) {
    free(c->entries);
    free(c->tokens);
    free(c->chains);
}

/* Clients choose their salts, so the hash must be one for which they cannot find a collision. */
uint64_t prefix_cache_salt(const char *salt) {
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

static int32_t *tokens_of(const prefix_cache *c, int32_t page) {
    return c->tokens + (int64_t)page * PAGE_TOKENS;
}

/* A partly filled page serves any prompt that begins as it does, so only its first token is hashed.
 */
static int32_t *chain_of(const prefix_cache *c, uint64_t parent, const int32_t *tokens, bool full) {
    size_t bytes = (full ? PAGE_TOKENS : 1) * sizeof *tokens;
    return &c->chains[hash_bytes(tokens, bytes, parent) % (uint64_t)c->page_count];
}

/* As prefix_cache_find, among either the full pages or the partly filled ones. */
static int32_t find(const prefix_cache *c, uint64_t parent, const int32_t *tokens, int count,
                    bool full, int *matched) {
    int32_t best = NO_PAGE;
    *matched = 0;
    for (int32_t page = *chain_of(c, parent, tokens, full); page != NO_PAGE;
         page = c->entries[page].next) {
        const prefix_entry *e = &c->entries[page];
        if (e->parent != parent || (e->token_count == PAGE_TOKENS) != full) {
            continue;
        }
        int same = 0;
        while (same < MIN(count, e->token_count) && tokens_of(c, page)[same] == tokens[same]) {
            same++;
        }
        if (full ? same == PAGE_TOKENS : same > *matched) {
            best = page;
            *matched = same;
        }
    }
    return best;
}

int32_t prefix_cache_find(const prefix_cache *c, uint64_t parent, const int32_t *tokens, int count,
                          int *matched) {
    int32_t page = count >= PAGE_TOKENS ? find(c, parent, tokens, count, true, matched) : NO_PAGE;
    return page == NO_PAGE ? find(c, parent, tokens, count, false, matched) : page;
}

static void add(prefix_cache *c, int32_t page, uint64_t parent, const int32_t *tokens, int count) {
    int32_t *chain = chain_of(c, parent, tokens, count == PAGE_TOKENS);
    memcpy(tokens_of(c, page), tokens, (size_t)count * sizeof *tokens);
    c->entries[page] = (prefix_entry){.token_count = count, .next = *chain, .parent = parent};
    *chain = page;
}

/* Two requests may have computed the same page side by side. The later page then inherits the
 * serial of the earlier, so that the children of both are still found. */
int32_t prefix_cache_add_full(prefix_cache *c, int32_t page, uint64_t parent,
                              const int32_t *tokens) {
    int32_t same = find(c, parent, tokens, PAGE_TOKENS, true, &(int){0});
    add(c, page, parent, tokens, PAGE_TOKENS);
    c->entries[page].serial = same == NO_PAGE ? ++c->last_serial : c->entries[same].serial;
    return same;
}

int32_t prefix_cache_add_partial(prefix_cache *c, int32_t page, uint64_t parent,
                                 const int32_t *tokens, int count) {
    add(c, page, parent, tokens, count);
    int index = (int)(c->partial_count++ % MOST_PARTIAL_PAGES);
    int32_t oldest = c->partials[index];
    c->partials[index] = page;
    c->entries[page].partial_index = index;
    const prefix_entry *e = &c->entries[oldest];
    bool is_still_listed = e->token_count % PAGE_TOKENS && e->partial_index == index;
    return oldest != page && is_still_listed ? oldest : NO_PAGE;
}

void prefix_cache_remove(prefix_cache *c, int32_t page) {
    prefix_entry *e = &c->entries[page];
    if (e->token_count) {
        int32_t *link = chain_of(c, e->parent, tokens_of(c, page), e->token_count == PAGE_TOKENS);
        while (*link != page) {
            link = &c->entries[*link].next;
        }
        *link = e->next;
        e->token_count = 0;
    }
}

void prefix_cache_clear(prefix_cache *c) {
    for (int32_t page = 0; page < c->page_count; page++) {
        prefix_cache_remove(c, page);
    }
}
