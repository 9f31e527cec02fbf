#include "engine/state/kv_cache.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/util.h"
#include "model/step_graph.h"

/* The first and the last may be nearly empty. */
static int64_t pages_spanning(int64_t positions) {
    return ceil_div(positions, PAGE_TOKENS) + 1;
}

int64_t kv_window_pages_of_one(const kv_sizes *sizes) {
    return sizes->window ? pages_spanning(sizes->window + sizes->ahead) : 0;
}

/* Each request's last page may be nearly empty. The windows of some idle slots serve the prefix
 * cache. */
page_counts kv_pages_needed(const kv_sizes *sizes, int64_t tokens, int slots) {
    int64_t global = MIN(ceil_div(tokens, PAGE_TOKENS) + SURE_SLOTS - 1,
                         slots * ceil_div(sizes->positions, PAGE_TOKENS));
    int64_t decoding = MAX(slots, SURE_SLOTS) * pages_spanning(sizes->window + 2 * PAGE_TOKENS);
    int64_t window = sizes->window ? MIN(global, decoding + kv_window_pages_of_one(sizes)) : 0;
    return (page_counts){{global, window}};
}

static bool open_kind(kv_cache *kv, kv_kind kind) {
    int32_t count = (int32_t)kv->sizes.pages.of[kind];
    kv->partners[kind] = calloc((size_t)count + 1, sizeof(int32_t));
    for (int32_t page = 0; page < count && kv->partners[kind]; page++) {
        kv->partners[kind][page] = NO_PAGE;
    }
    for (int slot = 0; slot < STEP_REQUESTS; slot++) {
        kv->slots[slot].rows[kind].table =
            kv->tables + ((int)kind * STEP_REQUESTS + slot) * kv->width;
    }
    return kv->partners[kind] && page_pool_open(&kv->pools[kind], count);
}

fata_status kv_cache_open(kv_cache *kv, kv_sizes sizes, bool caches_prefixes, fata_error *err) {
    int64_t count = sizes.pages.of[KV_GLOBAL];
    *kv = (kv_cache){sizes, .width = ceil_div(sizes.positions, PAGE_TOKENS),
                     .caches_prefixes = caches_prefixes};
    kv->tables = calloc((size_t)kv->width * KV_KINDS * STEP_REQUESTS, sizeof *kv->tables);
    return kv->tables && open_kind(kv, KV_GLOBAL) && open_kind(kv, KV_WINDOW) &&
                   prefix_cache_open(&kv->prefixes, (int32_t)count)
               ? FATA_OK
               : FAIL(err, FATA_NO_MEMORY, "no memory for a table of %" PRId64 " KV pages", count);
}

void kv_cache_close(kv_cache *kv) {
    for (kv_kind kind = 0; kind < KV_KINDS; kind++) {
        page_pool_close(&kv->pools[kind]);
        free(kv->partners[kind]);
    }
    prefix_cache_close(&kv->prefixes);
    free(kv->tables);
}

/* ---- Pages */

static void let_go(kv_cache *kv, kv_kind kind, int32_t page) {
    int32_t global = kind == KV_GLOBAL ? page : kv->partners[KV_WINDOW][page];
    page_pool_let_go(&kv->pools[kind], page,
                     global != NO_PAGE && kv->prefixes.entries[global].token_count > 0);
}

/* Takes a free page for new contents. A window page is of no use without its partner. */
static int32_t recycle(kv_cache *kv, kv_kind kind) {
    kv_kind other = kind == KV_GLOBAL ? KV_WINDOW : KV_GLOBAL;
    int32_t page = page_pool_take(&kv->pools[kind]);
    int32_t partner = kv->partners[kind][page];
    if (partner != NO_PAGE) {
        kv->partners[kind][page] = kv->partners[other][partner] = NO_PAGE;
    }
    if (kind == KV_GLOBAL) {
        prefix_cache_remove(&kv->prefixes, page);
        if (partner != NO_PAGE) {
            page_pool_expire(&kv->pools[KV_WINDOW], partner);
        }
    }
    return page;
}

/* Takes a page, unless it is NO_PAGE, out of the prefix cache. */
static void evict(kv_cache *kv, int32_t page) {
    if (page == NO_PAGE) {
        return;
    }
    prefix_cache_remove(&kv->prefixes, page);
    page_pool_expire(&kv->pools[KV_GLOBAL], page);
    if (kv->partners[KV_GLOBAL][page] != NO_PAGE) {
        page_pool_expire(&kv->pools[KV_WINDOW], kv->partners[KV_GLOBAL][page]);
    }
}

/* The last page is freed first, and so recycled first: it is of no use without those before it. */
static void empty_row(kv_cache *kv, kv_kind kind, kv_row *row) {
    while (row->end > row->first) {
        let_go(kv, kind, row->table[--row->end]);
    }
    *row = (kv_row){.table = row->table};
}

/* ---- Slots */

int kv_cache_free_slot(const kv_cache *kv) {
    int slot = 0;
    while (kv->slots[slot].rows[KV_GLOBAL].end) {
        slot++;
    }
    return slot;
}

void kv_cache_begin(kv_cache *kv, int slot, uint64_t salt) {
    assert(kv->slots[slot].rows[KV_GLOBAL].end == 0);
    kv->slots[slot].serial = salt;
}

static int lacking_pages(const kv_cache *kv, const kv_slot *s, kv_kind kind, int tokens) {
    if (kind == KV_WINDOW) {
        tokens = kv->sizes.window ? MIN(tokens, s->computed + kv->sizes.ahead) : 0;
    }
    return MAX((int)ceil_div(tokens, PAGE_TOKENS) - s->rows[kind].end, 0);
}

void kv_cache_add_lacking(const kv_cache *kv, int slot, int tokens, page_counts *lacking) {
    for (kv_kind kind = 0; kind < KV_KINDS; kind++) {
        lacking->of[kind] += lacking_pages(kv, &kv->slots[slot], kind, tokens);
    }
}

bool kv_cache_has_free(const kv_cache *kv, page_counts wanted, int spare) {
    return wanted.of[KV_GLOBAL] + spare <= kv->pools[KV_GLOBAL].free_count &&
           (!kv->sizes.window || wanted.of[KV_WINDOW] + spare <= kv->pools[KV_WINDOW].free_count);
}

bool kv_cache_reserve(kv_cache *kv, int slot, int tokens) {
    kv_row *global = &kv->slots[slot].rows[KV_GLOBAL];
    kv_row *window = &kv->slots[slot].rows[KV_WINDOW];
    page_counts lacking = {0};
    kv_cache_add_lacking(kv, slot, tokens, &lacking);
    assert(global->end + lacking.of[KV_GLOBAL] <= kv->width);
    if (!kv_cache_has_free(kv, lacking, 0)) {
        return false;
    }
    for (int i = 0; i < lacking.of[KV_GLOBAL]; i++) {
        global->table[global->end++] = recycle(kv, KV_GLOBAL);
    }
    for (int i = 0; i < lacking.of[KV_WINDOW]; i++, window->end++) {
        int32_t page = window->table[window->end] = recycle(kv, KV_WINDOW);
        int32_t partner = kv->partners[KV_WINDOW][page] = global->table[window->end];
        assert(kv->partners[KV_GLOBAL][partner] == NO_PAGE);
        kv->partners[KV_GLOBAL][partner] = page;
    }
    kv->slots_end = MAX(kv->slots_end, slot + 1);
    return true;
}

bool kv_cache_is_idle(const kv_cache *kv) {
    return kv_cache_has_free(kv, kv->sizes.pages, 0);
}

int kv_cache_take_changes(kv_cache *kv, int32_t *words, int most) {
    int count = 0;
    for (kv_slot *s = kv->slots; s < kv->slots + kv->slots_end; s++) {
        for (kv_row *row = s->rows; row < s->rows + KV_KINDS; row++) {
            row->uploaded = MAX(row->uploaded, row->first);
            for (; row->uploaded < row->end && count < most; row->uploaded++) {
                words[count++] = (int32_t)(row->table - kv->tables) + row->uploaded;
                words[count++] = row->table[row->uploaded];
            }
        }
    }
    return count;
}

/* The first page that the row at this position reads in a layer with a window. */
static int window_start(const kv_cache *kv, int position) {
    return kv->sizes.window ? (int)(MAX(position + 1 - kv->sizes.window, 0) / PAGE_TOKENS) : 0;
}

void kv_cache_advance(kv_cache *kv, int slot, const int32_t *tokens, int computed) {
    kv_slot *s = &kv->slots[slot];
    for (; kv->caches_prefixes && tokens && s->shared < computed / PAGE_TOKENS; s->shared++) {
        const int32_t *own = tokens + (ptrdiff_t)s->shared * PAGE_TOKENS;
        int32_t page = s->rows[KV_GLOBAL].table[s->shared];
        evict(kv, prefix_cache_add_full(&kv->prefixes, page, s->serial, own));
        s->serial = kv->prefixes.entries[page].serial;
    }
    kv_row *window = &s->rows[KV_WINDOW];
    for (; window->first < window_start(kv, computed); window->first++) {
        if (window->first < window->end) {
            let_go(kv, KV_WINDOW, window->table[window->first]);
        }
    }
    window->end = MAX(window->end, window->first);
    s->computed = computed;
}

/* ---- The prefix cache */

/* The most tokens that the prefix cache can bring the slot to, with a whole window before them. */
static int resumable(const kv_cache *kv, const kv_slot *s, const int32_t *tokens, int computed,
                     int most) {
    int best = computed;
    int unbroken_from = 0; /* The pages from this one on have their partners. */
    uint64_t serial = s->serial;
    for (int matched = PAGE_TOKENS; computed < most && matched == PAGE_TOKENS;) {
        int32_t page =
            prefix_cache_find(&kv->prefixes, serial, tokens + computed, most - computed, &matched);
        if (page == NO_PAGE) {
            break;
        }
        if (kv->sizes.window && kv->partners[KV_GLOBAL][page] == NO_PAGE) {
            unbroken_from = computed / PAGE_TOKENS + 1;
        }
        serial = kv->prefixes.entries[page].serial;
        computed += matched;
        best = window_start(kv, computed) >= unbroken_from ? computed : best;
    }
    return best;
}

/* Puts the next page of the prefix cache in the slot, and returns its tokens. */
static int take_cached_page(kv_cache *kv, kv_slot *s, const int32_t *tokens, int count) {
    kv_row *row = &s->rows[KV_GLOBAL];
    int matched;
    int32_t page = prefix_cache_find(&kv->prefixes, s->serial, tokens, count, &matched);
    page_pool_hold(&kv->pools[KV_GLOBAL], page);
    if (s->shared < row->end) {
        let_go(kv, KV_GLOBAL, row->table[s->shared]);
    }
    row->table[s->shared] = page;
    row->end = MAX(row->end, s->shared + 1);
    row->uploaded = MIN(row->uploaded, s->shared);
    if (matched == PAGE_TOKENS) {
        s->shared++;
        s->serial = kv->prefixes.entries[page].serial;
    } else {
        prefix_cache_remove(&kv->prefixes, page);
    }
    return matched;
}

/* Replaces the slot's window pages by the partners of its global pages. Those that it had reserved
 * further ahead are given up. */
static void resume_window(kv_cache *kv, kv_slot *s) {
    const kv_row *global = &s->rows[KV_GLOBAL];
    kv_row *window = &s->rows[KV_WINDOW];
    int end = (int)ceil_div(s->computed, PAGE_TOKENS);
    empty_row(kv, KV_WINDOW, window);
    window->first = window->end = window_start(kv, s->computed);
    for (; window->end < end; window->end++) {
        window->table[window->end] = kv->partners[KV_GLOBAL][global->table[window->end]];
        page_pool_hold(&kv->pools[KV_WINDOW], window->table[window->end]);
    }
    for (; end < global->end; end++) {
        int32_t *partner = &kv->partners[KV_GLOBAL][global->table[end]];
        if (*partner != NO_PAGE) {
            kv->partners[KV_WINDOW][*partner] = NO_PAGE;
            *partner = NO_PAGE;
        }
    }
}

int kv_cache_reuse_prefix(kv_cache *kv, int slot, const int32_t *tokens, int computed, int most) {
    kv_slot *s = &kv->slots[slot];
    if (!kv->caches_prefixes || computed != s->shared * PAGE_TOKENS) {
        return computed;
    }
    int reached = resumable(kv, s, tokens, computed, most);
    if (reached == computed) {
        return computed;
    }
    while (computed < reached) {
        computed += take_cached_page(kv, s, tokens + computed, reached - computed);
    }
    s->computed = computed;
    if (kv->sizes.window) {
        resume_window(kv, s);
    }
    kv->slots_end = MAX(kv->slots_end, slot + 1);
    return computed;
}

void kv_cache_release(kv_cache *kv, int slot, const int32_t *tokens, int computed) {
    kv_slot *s = &kv->slots[slot];
    kv_cache_advance(kv, slot, tokens, computed);
    int rest = computed % PAGE_TOKENS;
    if (kv->caches_prefixes && tokens && rest) {
        evict(kv, prefix_cache_add_partial(&kv->prefixes, s->rows[KV_GLOBAL].table[s->shared],
                                           s->serial, tokens + computed - rest, rest));
    }
    for (kv_kind kind = 0; kind < KV_KINDS; kind++) {
        empty_row(kv, kind, &s->rows[kind]);
    }
    s->computed = s->shared = 0;
    s->serial = 0;
    while (kv->slots_end > 0 && !kv->slots[kv->slots_end - 1].rows[KV_GLOBAL].end) {
        kv->slots_end--;
    }
}
