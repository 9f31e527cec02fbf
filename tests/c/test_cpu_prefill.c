/* What the CPU's prefill steps leave in the KV cache depends on neither the threads nor where they
 * end. */
#include "checks.h"

#include "base/util.h"
#include "config_file.h"
#include "engine/measure.h"
#include "engine/runner.h"

/* More than one run of keys. */
enum { TOKENS = 301 };

static fata_model *read_prompt(const char *name, int threads, const int *ends) {
    fata_error err;
    fata_model *m;
    fata_model_options options = {sizeof options, "cpu", .threads = threads, .kv_tokens = 400};
    assert_ok(fata_model_open(name, &options, &m, &err), &err);
    int32_t tokens[TOKENS];
    for (int i = 0; i < TOKENS; i++) {
        tokens[i] = engine_some_token(m, i);
    }
    bucket *b = engine_find_bucket(m, engine_widest(m, true));
    assert_true(kv_cache_reserve(&m->kv, 0, TOKENS));
    assert_ok(engine_upload_page_table(m, &err), &err);
    assert_ok(engine_load_bucket(m, b, &err), &err);
    assert_non_null(b->program);
    for (int first = 0; first < TOKENS; first = *ends++) {
        step_clear(&m->step);
        for (int at = first; at < *ends; at++) {
            step_add_row(&m->step, 0, at, tokens[at]);
        }
        assert_ok(engine_run(m, b, 1, NULL, NULL, &err), &err);
    }
    return m;
}

static void assert_same_caches(const fata_model *a, const fata_model *b) {
    const model_tensors *t = &a->tensors;
    for (int i = 0; i < mugraph_outer_count(t->mugraph); i++) {
        const tensor_layout *layout = &t->mugraph->tensors.at[i].layout;
        if (layout->role == ROLE_STATE) {
            int64_t first = a->kv.slots[0].rows[KV_GLOBAL].table[0] * layout_elements(layout);
            int64_t bytes = t->pages.of[KV_GLOBAL] * layout_bytes(layout);
            assert_true(dtype_load(layout->type, t->addresses[i], first) != 0);
            assert_memory_equal(t->addresses[i], b->tensors.addresses[i], (size_t)bytes);
        }
    }
}

TEST(caches_depend_on_neither_threads_nor_ends) {
    static const char text[] =
        "{\"model_type\": \"qwen3\", \"hidden_size\": 76, \"intermediate_size\": 270, "
        "\"num_hidden_layers\": 3, \"num_attention_heads\": 10, \"num_key_value_heads\": 2, "
        "\"head_dim\": 10, \"vocab_size\": 301, \"max_position_embeddings\": 400}";
    config_file file = config_file_new(text);
    fata_model *whole = read_prompt(file.name, 1, (const int[]){TOKENS});
    for (int threads = 2; threads <= 7; threads += 5) {
        fata_model *parts = read_prompt(file.name, threads, (const int[]){1, 8, 65, 257, TOKENS});
        assert_same_caches(whole, parts);
        fata_model_close(parts);
    }
    fata_model_close(whole);
    config_file_remove(&file);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(caches_depend_on_neither_threads_nor_ends)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
