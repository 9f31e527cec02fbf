/* The KV cache's bookkeeping, without a device. */
#include "checks.h"

#include "base/random.h"
#include "base/util.h"
#include "engine/state/kv_cache.h"
#include "model/step_graph.h"

enum { POSITIONS = 8 * PAGE_TOKENS, PAGES = 24, SLOTS = 4, AHEAD = 100, TURNS = 10000 };

/* Each position holds a hash of all tokens up to it, in place of keys and values, so a wrong hit in
 * the prefix cache shows as a wrong hash. */
typedef struct {
    kv_cache kv;
    int32_t tables[KV_KINDS][STEP_REQUESTS][POSITIONS / PAGE_TOKENS];
    uint64_t values[KV_KINDS][PAGES][PAGE_TOKENS];
} device;

static void upload(device *d) {
    int32_t words[4];
    for (int count; (count = kv_cache_take_changes(&d->kv, words, COUNT_OF(words)));) {
        for (int i = 0; i < count; i += 2) {
            memcpy((char *)d->tables + (size_t)words[i] * sizeof *words, &words[i + 1],
                   sizeof *words);
        }
    }
}

/* Writes the positions from `first` to `end`, and checks all that their rows would read. */
static void compute(device *d, int slot, const int32_t *tokens, int first, int end) {
    int64_t window = d->kv.sizes.window;
    uint64_t value = 0;
    upload(d);
    for (int at = 0; at < end; at++) {
        value = random_bits(value, (unsigned)tokens[at]);
        for (int kind = 0; kind < (window && at > first - window ? 2 : 1); kind++) {
            int32_t page = d->tables[kind][slot][at / PAGE_TOKENS];
            uint64_t *held = &d->values[kind][page][at % PAGE_TOKENS];
            *held = at < first ? *held : value;
            assert_true(*held == value);
        }
    }
    kv_cache_advance(&d->kv, slot, tokens, end);
    const kv_row *row = &d->kv.slots[slot].rows[KV_WINDOW];
    assert_in_range(row->end - row->first, 0, kv_window_pages_of_one(&d->kv.sizes));
}

static void run_random_traffic(int window, int window_pages) {
    static device d;
    int32_t tokens[SLOTS][POSITIONS] = {0};
    int computed[SLOTS] = {0};
    int reused_past_window = 0;
    fata_error err;
    kv_sizes sizes = {POSITIONS, window, AHEAD, {{PAGES, window_pages}}};
    assert_ok(kv_cache_open(&d.kv, sizes, true, &err), &err);
    for (unsigned turn = 0; turn < TURNS; turn++) {
        uint64_t draw = random_bits(1, turn);
        int slot = (int)(draw % SLOTS);
        int32_t *own = tokens[slot];
        int length = MIN(computed[slot] + 1 + (int)((draw >> 8) % 400), POSITIONS);
        bool goes_on =
            computed[slot] < POSITIONS && (draw >> 20) % 5 && kv_cache_reserve(&d.kv, slot, length);
        if (goes_on && (draw >> 40) % 4) {
            int cached = kv_cache_reuse_prefix(&d.kv, slot, own, computed[slot], length - 1);
            reused_past_window += cached > computed[slot] + window + PAGE_TOKENS;
            computed[slot] = cached;
        }
        if (goes_on && kv_cache_reserve(&d.kv, slot, length)) {
            length = MIN(length, computed[slot] + AHEAD);
            compute(&d, slot, own, computed[slot], length);
            computed[slot] = length;
            continue;
        }
        kv_cache_release(&d.kv, slot, own, computed[slot]);
        computed[slot] = 0;
        memset(own, 0, sizeof tokens[slot]);
        own[(draw >> 24) % 8 * 63] = 1;
    }
    for (int slot = 0; slot < SLOTS; slot++) {
        kv_cache_release(&d.kv, slot, tokens[slot], computed[slot]);
    }
    assert_true(kv_cache_is_idle(&d.kv));
    assert_true(reused_past_window > TURNS / 200);
    kv_cache_close(&d.kv);
}

TEST(cached_pages_hold_what_they_claim) {
    run_random_traffic(0, 0);
    run_random_traffic(1, 9);
    run_random_traffic(PAGE_TOKENS + 1, 12);
    run_random_traffic(100, PAGES);
}

TEST(pages_are_distinct_and_come_back) {
    enum { LENGTH = PAGE_TOKENS + 1 };
    fata_error err;
    kv_cache kv;
    kv_sizes sizes = {.positions = 1000};
    sizes.pages = kv_pages_needed(&sizes, (int64_t)SURE_SLOTS * LENGTH, STEP_REQUESTS);
    assert_ok(kv_cache_open(&kv, sizes, false, &err), &err);
    for (int round = 0; round < 2; round++) {
        uint64_t seen = 0;
        for (int slot = 0; slot < SURE_SLOTS; slot++) {
            assert_true(kv_cache_reserve(&kv, slot, LENGTH));
            const int32_t *row = kv.slots[slot].rows[KV_GLOBAL].table;
            /* Code that forgot the table would pass if a request's pages ran upwards. */
            assert_int_not_equal(row[1], row[0] + 1);
            seen |= UINT64_C(1) << row[0] | UINT64_C(1) << row[1];
        }
        assert_int_equal(__builtin_popcountll(seen), 2 * SURE_SLOTS);
        for (int slot = 0; slot < SURE_SLOTS; slot++) {
            kv_cache_release(&kv, slot, NULL, 0);
        }
        assert_true(kv_cache_is_idle(&kv));
    }
    kv_cache_close(&kv);
}

TEST(tiny_prompts_touch_few_pages) {
    fata_error err;
    kv_cache kv;
    assert_ok(kv_cache_open(&kv, (kv_sizes){PAGE_TOKENS, .pages = {{500}}}, true, &err), &err);
    for (int32_t token = 0; token < 200; token++) {
        assert_true(kv_cache_reserve(&kv, 0, 1));
        assert_true(kv.slots[0].rows[KV_GLOBAL].table[0] >= 500 - MOST_PARTIAL_PAGES - 1);
        kv_cache_release(&kv, 0, &token, 1);
    }
    for (int32_t token = 0; token < 200; token++) {
        assert_int_equal(kv_cache_reuse_prefix(&kv, 0, &token, 0, 1),
                         token >= 200 - MOST_PARTIAL_PAGES);
        kv_cache_release(&kv, 0, &token, 0);
    }
    kv_cache_close(&kv);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cached_pages_hold_what_they_claim),
        cmocka_unit_test(pages_are_distinct_and_come_back),
        cmocka_unit_test(tiny_prompts_touch_few_pages),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
