#include "engine/state/kv_cache.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/util.h"
#include "model/step_graph.h"

struct kv_page {
    int32_t holders;      /* The slots that hold it. */
    int32_t older, newer; /* Its neighbours in the free list, while it has no holder. */
};

int64_t kv_cache_pages_needed(int64_t tokens, int64_t positions, int slots) {
    /* Each request's last page may be nearly empty. */
    int64_t pages = ceil_div(tokens, PAGE_TOKENS) + SURE_SLOTS - 1;
    return MIN(pages, slots * ceil_div(positions, PAGE_TOKENS));
}

/* A page that is in the prefix cache joins at the back, and any other at the front, where it is
 * taken first. */
static void add_to_free_list(kv_cache *kv, int32_t id) {
    kv_page *pages = kv->pages;
    int32_t older = kv->prefixes.entries[id].token_count ? pages[kv->count].older : kv->count;
    pages[id].older = older;
    pages[id].newer = pages[older].newer;
    pages[pages[id].newer].older = id;
    pages[older].newer = id;
    kv->free_count++;
}

static void hold(kv_cache *kv, int32_t id) {
    kv_page *pages = kv->pages;
    if (pages[id].holders++ == 0) {
        pages[pages[id].older].newer = pages[id].newer;
        pages[pages[id].newer].older = pages[id].older;
        kv->free_count--;
    }
}

static void let_go(kv_cache *kv, int32_t id) {
    if (--kv->pages[id].holders == 0) {
        add_to_free_list(kv, id);
    }
}

fata_status kv_cache_open(kv_cache *kv, int64_t count, int64_t positions, bool caches_prefixes,
                          fata_error *err) {
    *kv = (kv_cache){.count = (int32_t)count,
                     .width = ceil_div(positions, PAGE_TOKENS),
                     .caches_prefixes = caches_prefixes};
    kv->pages = calloc((size_t)count + 1, sizeof *kv->pages);
    kv->tables = calloc((size_t)(STEP_REQUESTS * kv->width), sizeof *kv->tables);
    if (!kv->pages || !kv->tables || !prefix_cache_open(&kv->prefixes, kv->count)) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for a table of %" PRId64 " KV pages", count);
    }
    kv->pages[count].older = kv->pages[count].newer = kv->count;
    for (int32_t id = 0; id < count; id++) {
        add_to_free_list(kv, id);
    }
    for (int slot = 0; slot < STEP_REQUESTS; slot++) {
        kv->slots[slot].table = kv->tables + slot * kv->width;
    }
    return FATA_OK;
}

void kv_cache_close(kv_cache *kv) {
    free(kv->pages);
    prefix_cache_close(&kv->prefixes);
    free(kv->tables);
}

/* Takes a page, unless it is NO_PAGE, out of the prefix cache. Holding it for a moment moves a free
 * page to the front of the free list. */
static void evict(kv_cache *kv, int32_t id) {
    if (id != NO_PAGE) {
        hold(kv, id);
        prefix_cache_remove(&kv->prefixes, id);
        let_go(kv, id);
    }
}

void kv_cache_begin(kv_cache *kv, int slot, uint64_t salt) {
    assert(kv->slots[slot].held == 0);
    kv->slots[slot].serial = salt;
    kv->slots_end = MAX(kv->slots_end, slot + 1);
}

int kv_cache_pages_lacking(const kv_cache *kv, int slot, int tokens) {
    return MAX((int)ceil_div(tokens, PAGE_TOKENS) - kv->slots[slot].held, 0);
}

bool kv_cache_reserve(kv_cache *kv, int slot, int tokens) {
    kv_slot *s = &kv->slots[slot];
    int count = kv_cache_pages_lacking(kv, slot, tokens);
    assert(s->held + count <= kv->width);
    if (count > kv->free_count) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        int32_t id = kv->pages[kv->count].newer;
        hold(kv, id);
        prefix_cache_remove(&kv->prefixes, id);
        s->table[s->held++] = id;
    }
    kv->slots_end = MAX(kv->slots_end, slot + 1);
    return true;
}

int kv_cache_take_changes(kv_cache *kv, int32_t *words, int most) {
    int count = 0;
    for (kv_slot *s = kv->slots; s < kv->slots + kv->slots_end; s++) {
        for (; s->uploaded < s->held && count < most; s->uploaded++) {
            words[count++] = (int32_t)(s->table - kv->tables) + s->uploaded;
            words[count++] = s->table[s->uploaded];
        }
    }
    return count;
}

void kv_cache_share(kv_cache *kv, int slot, const int32_t *tokens, int computed) {
    kv_slot *s = &kv->slots[slot];
    for (; kv->caches_prefixes && s->shared < computed / PAGE_TOKENS; s->shared++) {
        const int32_t *own = tokens + (ptrdiff_t)s->shared * PAGE_TOKENS;
        int32_t id = s->table[s->shared];
        evict(kv, prefix_cache_add_full(&kv->prefixes, id, s->serial, own));
        s->serial = kv->prefixes.entries[id].serial;
    }
}

int kv_cache_reuse_prefix(kv_cache *kv, int slot, const int32_t *tokens, int computed, int most) {
    kv_slot *s = &kv->slots[slot];
    while (kv->caches_prefixes && computed < most && computed == s->shared * PAGE_TOKENS) {
        int matched;
        int32_t id = prefix_cache_find(&kv->prefixes, s->serial, tokens + computed, most - computed,
                                       &matched);
        if (id == NO_PAGE) {
            break;
        }
        hold(kv, id);
        if (s->shared < s->held) {
            let_go(kv, s->table[s->shared]);
        }
        s->table[s->shared] = id;
        s->held = MAX(s->held, s->shared + 1);
        s->uploaded = MIN(s->uploaded, s->shared);
        computed += matched;
        if (matched == PAGE_TOKENS) {
            s->shared++;
            s->serial = kv->prefixes.entries[id].serial;
        } else {
            prefix_cache_remove(&kv->prefixes, id);
        }
    }
    return computed;
}

void kv_cache_release(kv_cache *kv, int slot, const int32_t *tokens, int computed) {
    kv_slot *s = &kv->slots[slot];
    kv_cache_share(kv, slot, tokens, computed);
    int rest = computed % PAGE_TOKENS;
    if (kv->caches_prefixes && rest) {
        evict(kv, prefix_cache_add_partial(&kv->prefixes, s->table[s->shared], s->serial,
                                           tokens + computed - rest, rest));
    }
    /* The last page is freed first, and so recycled first: it is of no use without those before
     * it. */
    while (s->held > 0) {
        let_go(kv, s->table[--s->held]);
    }
    *s = (kv_slot){.table = s->table};
    while (kv->slots_end > 0 && !kv->slots[kv->slots_end - 1].held) {
        kv->slots_end--;
    }
}
