/* src/base: errors, arenas, strings, files, JSON, element types and hashing. */
#include "checks.h"

#include <ftw.h>
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/arena.h"
#include "base/dtype.h"
#include "base/file.h"
#include "base/hash.h"
#include "base/json.h"
#include "base/pool.h"
#include "base/util.h"

static void errors_gain_context_and_are_cut_to_fit(void **state) {
    (void)state;
    fata_error err;
    assert_int_equal(FAIL(&err, FATA_IO, "found %d", 3), FATA_IO);
    error_prefix(&err, "file %s", "a");
    assert_string_equal(err.message, "file a: found 3");
    error_prefix(&err, "%2000s", "");
    assert_int_equal(strlen(err.message), sizeof err.message - 1);
    assert_int_equal(FAIL(NULL, FATA_INVALID, "unheard"), FATA_INVALID);
    error_prefix(NULL, "unheard");
}

static void arena_memory_is_zeroed_aligned_and_distinct(void **state) {
    (void)state;
    static const size_t sizes[] = {0, 1, 15, 17, 65536, 3, 200000, 40000, 40000};
    arena a = {0};
    unsigned char *blocks[COUNT_OF(sizes)];
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        blocks[i] = arena_alloc(&a, sizes[i], 1);
        assert_int_equal((uintptr_t)blocks[i] % 16, 0);
        for (size_t j = 0; j < sizes[i]; j++) {
            assert_int_equal(blocks[i][j], 0);
        }
        memset(blocks[i], i + 1, sizes[i]);
    }
    for (int i = 1; i < COUNT_OF(sizes); i++) {
        assert_int_equal(blocks[i][0], i + 1);
        assert_int_equal(blocks[i][sizes[i] - 1], i + 1);
    }
    assert_string_equal(arena_strndup(&a, "abcdef", 3), "abc");
    assert_string_equal(arena_printf(&a, "%s-%d", "x", 12), "x-12");
    assert_memory_equal(arena_copy(&a, "a\0b", 3), "a\0b", 3);
    arena_free(&a);
    arena_free(&a);
}

static void lists_keep_their_items_as_they_grow(void **state) {
    (void)state;
    arena a = {0};
    LIST(int) list = {0};
    for (int i = 0; i < 1000; i++) {
        LIST_PUSH(&a, list, 3 * i);
    }
    assert_int_equal(list.count, 1000);
    for (int i = 0; i < list.count; i++) {
        assert_int_equal(list.at[i], 3 * i);
    }
    arena_free(&a);
}

static void strings_append_truncate_and_hand_over(void **state) {
    (void)state;
    strbuf b = {0};
    strbuf_truncate(&b, 0);
    char *empty = strbuf_take(&b);
    assert_string_equal(empty, "");
    free(empty);
    strbuf_append(&b, "a\0b", 3);
    strbuf_printf(&b, "%500d", 7);
    assert_int_equal(b.length, 503);
    assert_string_equal(b.text + 501, " 7");
    strbuf_truncate(&b, 3);
    strbuf_puts(&b, "c");
    assert_memory_equal(b.text, "a\0bc", 5);
    strbuf_free(&b);
    assert_null(b.text);
}

static void reals_read_back_exactly(void **state) {
    (void)state;
    static const double values[] = {0.1, 1.0 / 3, -2.5e-300, 0x1.fffffffffffffp1023, 0x1p-1074};
    for (int i = 0; i < COUNT_OF(values); i++) {
        strbuf b = {0};
        strbuf_real(&b, values[i]);
        assert_true(strtod(b.text, NULL) == values[i]);
        assert_true(i > 0 || strcmp(b.text, "0.1") == 0);
        strbuf_free(&b);
    }
}

typedef struct {
    arena memory;
    char *folder;
} scratch;

static int make_scratch(void **state) {
    scratch *s = xcalloc(1, sizeof *s);
    s->folder = mkdtemp(arena_printf(&s->memory, "%s/fata tést XXXXXX", P_tmpdir));
    *state = s;
    return s->folder ? 0 : -1;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place) {
    (void)info, (void)kind, (void)place;
    return remove(path);
}

static int remove_scratch(void **state) {
    scratch *s = *state;
    int result = nftw(s->folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
    arena_free(&s->memory);
    free(s);
    return result;
}

static const char *scratch_path(void **state, const char *name) {
    scratch *s = *state;
    return arena_printf(&s->memory, "%s/%s", s->folder, name);
}

static const char *scratch_file(void **state, const char *name, const char *text) {
    const char *path = scratch_path(state, name);
    assert_int_equal(file_write_atomic(path, text, strlen(text), NULL), FATA_OK);
    return path;
}

static void text_files_lose_their_mark_and_obey_the_limit(void **state) {
    const char *path = scratch_file(state, "a", "\xEF\xBB\xBFhello");
    fata_error err;
    char *text = NULL;
    size_t length = 0;
    assert_int_equal(file_read_text(path, 8, &text, &length, &err), FATA_OK);
    assert_string_equal(text, "hello");
    assert_int_equal(length, 5);
    free(text);
    assert_int_equal(file_read_text(path, 7, &text, &length, &err), FATA_INVALID);
    assert_mentions(&err, path);
    assert_int_equal(file_read_text(scratch_file(state, "a", ""), 0, &text, &length, &err),
                     FATA_OK);
    assert_string_equal(text, "");
    free(text);
}

static void only_regular_files_are_opened(void **state) {
    assert_int_equal(mkfifo(scratch_path(state, "pipe"), 0600), 0);
    static const char *const names[] = {"pipe", "missing", "."};
    for (int i = 0; i < COUNT_OF(names); i++) {
        const char *path = scratch_path(state, names[i]);
        fata_error err;
        opened_file file;
        assert_false(file_exists(path));
        assert_int_equal(file_open(path, &file, &err), FATA_IO);
        assert_mentions(&err, path);
    }
}

static void folders_are_made_with_their_parents(void **state) {
    fata_error err;
    assert_int_equal(file_write_atomic(scratch_path(state, "a/b/c"), "", 0, &err), FATA_IO);
    assert_mentions(&err, "a/b/c: No such file");
    for (int i = 0; i < 2; i++) {
        assert_int_equal(folder_make(scratch_path(state, "a//b/"), &err), FATA_OK);
    }
    assert_true(folder_exists(scratch_path(state, "a/b")));
    assert_false(folder_exists(scratch_file(state, "a/b/c", "")));
    assert_int_equal(folder_make(scratch_path(state, "a/b/c/d"), &err), FATA_IO);
    assert_mentions(&err, "a/b/c");
}

static void the_cache_folder_follows_the_environment(void **state) {
    (void)state;
    setenv("HOME", "/h", 1);
    setenv("XDG_CACHE_HOME", "/x", 1);
    char *path = user_cache_path("fata");
    assert_string_equal(path, "/x/fata");
    free(path);
    setenv("XDG_CACHE_HOME", "", 1);
    path = user_cache_path("fata");
    assert_string_equal(path, "/h/.cache/fata");
    free(path);
    unsetenv("HOME");
    assert_null(user_cache_path("fata"));
}

static void json_getters_take_anything(void **state) {
    (void)state;
    static const char text[] = "{\"z\": [1, 2.5, \"a\\u0000b\", true], \"none\": null,\r\n"
                               " \"huge\": 1000000000000000019884624838656}  \n";
    json *root = NULL;
    assert_int_equal(json_parse(text, strlen(text), &root, NULL), FATA_OK);
    const json *list = json_get(root, "z");
    assert_int_equal(json_count(list), 4);
    assert_true(json_real(json_at(list, 0), 0) == 1 && json_real(json_at(list, 1), 0) == 2.5);
    assert_int_equal(json_int(json_at(list, 1), 9), 9);
    size_t length = 0;
    assert_memory_equal(json_string(json_at(list, 2), &length), "a\0b", 3);
    assert_int_equal(length, 3);
    assert_true(json_flag(json_at(list, 3), false));
    assert_false(json_flag(json_at(list, 0), false));
    assert_null(json_at(list, 4));
    assert_null(json_string(json_get(json_get(list, "a"), "b"), NULL));
    assert_true(json_has(root, "none") && !json_get(root, "none") && !json_has(list, "none"));
    assert_int_equal(json_int(json_get(root, "huge"), 0), INT64_MAX);

    strbuf keys = {0};
    for (json_member m = {0}; json_next(root, &m);) {
        strbuf_printf(&keys, "%s ", m.key);
    }
    assert_string_equal(keys.text, "z none huge ");
    assert_false(json_next(list, &(json_member){0}));
    strbuf_free(&keys);
    json_free(root);
}

static void whole_reals_serve_as_integers(void **state) {
    static const char text[] = "{\"id\": 151645.0, \"list\": [[-2e3], 0.5, 1e300]}";
    json *roots[2];
    assert_int_equal(json_parse(text, strlen(text), &roots[0], NULL), FATA_OK);
    assert_int_equal(json_read_file(scratch_file(state, "a", text), &roots[1], NULL), FATA_OK);
    for (int is_file = 0; is_file < 2; is_file++) {
        const json *id = json_get(roots[is_file], "id");
        const json *list = json_get(roots[is_file], "list");
        const json *inner = json_at(json_at(list, 0), 0);
        assert_true(json_int(id, 0) == 151645 && json_int(inner, 0) == -2000);
        assert_true(json_int(json_at(list, 1), 9) == 9 && json_int(json_at(list, 2), 9) == 9);
        /* A template prints a request's 1.0 as it is. */
        assert_int_equal(json_kind_of(id), is_file ? JSON_INT : JSON_REAL);
        assert_int_equal(json_kind_of(inner), json_kind_of(id));
        json_free(roots[is_file]);
    }
}

static void bad_json_is_refused_with_its_place(void **state) {
    char deep[401] = {0};
    memset(deep, '[', 200);
    memset(deep + 200, ']', 200);
    const char *texts[] = {"", "{", "[1,]", "{} {}", "3 ", "null ", "[\"\xff\"]", "[/**/]", deep};
    fata_error err;
    json *root = NULL;
    for (int i = 0; i < COUNT_OF(texts); i++) {
        assert_int_equal(json_parse(texts[i], strlen(texts[i]), &root, &err), FATA_INVALID);
        assert_null(root);
    }
    const char *path = scratch_file(state, "a.json", "{\n  \"a\": ?}");
    assert_int_equal(json_read_file(path, &root, &err), FATA_INVALID);
    assert_mentions(&err, "a.json: invalid JSON at line 2, column 8");
    assert_int_equal(json_read_file(scratch_file(state, "b", "[]"), &root, &err), FATA_INVALID);
    assert_mentions(&err, "expected an object");
}

static void json_strings_are_escaped_as_in_python(void **state) {
    (void)state;
    static const char text[] = "é/\"\\\n\t\0\x1f\x7f";
    strbuf b = {0};
    json_write_string(&b, text, sizeof text - 1);
    assert_string_equal(b.text, "\"é/\\\"\\\\\\n\\t\\u0000\\u001f\x7f\"");
    strbuf_free(&b);
}

/* Every finite value survives a round trip, and every midpoint goes to its even neighbour. */
static void check_rounding(float (*widen)(uint16_t), uint16_t (*narrow)(float), uint16_t infinity) {
    for (uint16_t half = 0; half < infinity; half++) {
        float low = widen(half);
        assert_int_equal(narrow(low), half);
        assert_int_equal(narrow(-low), half | 0x8000);
        assert_true(widen(half | 0x8000) == -low);
        float step = half + 1 < infinity ? widen((uint16_t)(half + 1)) - low
                                         : low - widen((uint16_t)(half - 1));
        float middle = low + step / 2;
        assert_int_equal(narrow(nextafterf(middle, 0)), half);
        assert_int_equal(narrow(middle), half + half % 2);
        assert_int_equal(narrow(nextafterf(middle, INFINITY)), half + 1);
    }
    assert_int_equal(narrow(INFINITY), infinity);
    assert_true(widen(infinity) == INFINITY);
    assert_true(isnan(widen(narrow(NAN))));
}

static void halves_round_to_nearest_even(void **state) {
    (void)state;
    assert_true(bf16_to_float(0x3fc0) == 1.5F && f16_to_float(0x3e00) == 1.5F);
    assert_true(f16_to_float(1) == 0x1p-24F && f16_to_float(0x7bff) == 65504.0F);
    check_rounding(bf16_to_float, bf16_from_float, 0x7f80);
    check_rounding(f16_to_float, f16_from_float, 0x7c00);
}

static void elements_need_no_alignment(void **state) {
    (void)state;
    for (int type = 0; type < DTYPE_COUNT; type++) {
        char bytes[32] = {0};
        dtype_store((dtype)type, bytes + 1, 1, -96);
        for (int i = 0; i < 3; i++) {
            assert_true(dtype_load((dtype)type, bytes + 1, i) == (i == 1 ? -96 : 0));
        }
    }
}

static void hashes_are_stable_and_seeded(void **state) {
    (void)state;
    assert_int_equal(hash_bytes("", 0, 0), 0x2d06800538d394c2);
    assert_int_not_equal(hash_bytes("ab", 2, 0), hash_bytes("ab", 2, 1));
    assert_int_not_equal(hash_bytes("ab", 2, 0), hash_bytes("ba", 2, 0));
}

static void division_rounds_up(void **state) {
    (void)state;
    assert_true(ceil_div(0, 4) == 0 && ceil_div(4, 4) == 1 && ceil_div(5, 4) == 2);
    assert_true(round_up(0, 3) == 0 && round_up(7, 3) == 9);
}

enum { POOL_WORKERS = 2, POOL_CALLERS = 4, POOL_JOBS = 50 };

/* As a plan's workers do, each waits for all the others. */
static void meet(void *user, int worker) {
    atomic_int *arrived = user;
    *arrived += 1 << worker;
    for (int64_t turns = 0; *arrived != (1 << POOL_WORKERS) - 1;) {
        pool_pause(&turns);
    }
}

static void *call_pool(void *out) {
    pool **p = out;
    if (pool_share(POOL_WORKERS, p, NULL) == FATA_OK) {
        for (int i = 0; i < POOL_JOBS; i++) {
            atomic_int arrived = 0;
            pool_run(*p, meet, &arrived);
        }
    }
    return NULL;
}

static void callers_share_one_pool(void **state) {
    (void)state;
    pthread_t callers[POOL_CALLERS];
    pool *pools[POOL_CALLERS] = {0};
    for (int i = 0; i < POOL_CALLERS; i++) {
        assert_int_equal(pthread_create(&callers[i], NULL, call_pool, &pools[i]), 0);
    }
    for (int i = 0; i < POOL_CALLERS; i++) {
        pthread_join(callers[i], NULL);
        assert_true(pools[i] && pools[i] == pools[0]);
    }
    for (int i = 0; i < POOL_CALLERS; i++) {
        atomic_int arrived = 0;
        pool_run(pools[i], meet, &arrived);
        pool_free(pools[i]);
    }
}

#define WITH_SCRATCH(test) cmocka_unit_test_setup_teardown(test, make_scratch, remove_scratch)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(errors_gain_context_and_are_cut_to_fit),
        cmocka_unit_test(arena_memory_is_zeroed_aligned_and_distinct),
        cmocka_unit_test(lists_keep_their_items_as_they_grow),
        cmocka_unit_test(strings_append_truncate_and_hand_over),
        cmocka_unit_test(reals_read_back_exactly),
        WITH_SCRATCH(text_files_lose_their_mark_and_obey_the_limit),
        WITH_SCRATCH(only_regular_files_are_opened),
        WITH_SCRATCH(folders_are_made_with_their_parents),
        cmocka_unit_test(the_cache_folder_follows_the_environment),
        cmocka_unit_test(json_getters_take_anything),
        WITH_SCRATCH(whole_reals_serve_as_integers),
        WITH_SCRATCH(bad_json_is_refused_with_its_place),
        cmocka_unit_test(json_strings_are_escaped_as_in_python),
        cmocka_unit_test(halves_round_to_nearest_even),
        cmocka_unit_test(elements_need_no_alignment),
        cmocka_unit_test(hashes_are_stable_and_seeded),
        cmocka_unit_test(division_rounds_up),
        cmocka_unit_test(callers_share_one_pool),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
