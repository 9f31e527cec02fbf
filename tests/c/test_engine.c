/* src/engine and the families: what the public interface does not show. */
#include "checks.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/util.h"
#include "compile/compile.h"
#include "cpu/cpu.h"
#include "engine/engine.h"
#include "ir/forms.h"

#ifndef __has_feature
#define __has_feature(name) 0
#endif

static atomic_long allocations;

/* AddressSanitizer has its own allocator, so there the count stays 0. */
#if !defined(__SANITIZE_ADDRESS__) && !__has_feature(address_sanitizer)
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);

void *malloc(size_t size) {
    allocations++;
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size) {
    allocations++;
    return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size) {
    allocations++;
    return __libc_realloc(old, size);
}
#endif

static fata_model *open_small_model(void) {
    static const char text[] =
        "{\"model_type\": \"qwen3\", \"hidden_size\": 44, \"intermediate_size\": 50, "
        "\"num_hidden_layers\": 2, \"num_attention_heads\": 6, \"num_key_value_heads\": 2, "
        "\"head_dim\": 10, \"vocab_size\": 301, \"max_position_embeddings\": 200}";
    char name[] = "random:/tmp/fata-config-XXXXXX";
    char *path = strchr(name, '/');
    close(mkstemp(path));
    fata_error err;
    fata_model *model;
    fata_model_options options = {sizeof options, "cpu", .threads = 2, .kv_tokens = 1000};
    assert_ok(file_write_atomic(path, text, sizeof text - 1, &err), &err);
    assert_ok(fata_model_open(name, &options, &model, &err), &err);
    unlink(path);
    return model;
}

typedef struct {
    long first, last;
    int tokens;
} allocation_marks;

static bool mark_allocations(void *user, int32_t token, const char *text, size_t length) {
    (void)token, (void)text, (void)length;
    allocation_marks *marks = user;
    marks->last = allocations;
    marks->first = marks->tokens++ ? marks->first : marks->last;
    return true;
}

TEST(decoding_allocates_nothing) {
    fata_error err;
    fata_model *model = open_small_model();
    fata_tokenizer *bytes;
    assert_ok(fata_tokenizer_open("random:gpt2", NULL, NULL, &bytes, &err), &err);
    static const int32_t prompt[] = {7, 300, 0, 12};
    allocation_marks marks = {0};
    fata_request requests[3];
    fata_request *batch[3];
    for (int i = 0; i < COUNT_OF(batch); i++) {
        requests[i] = (fata_request){sizeof *requests,
                                     prompt,
                                     (size_t)i + 1,
                                     .tokenizer = bytes,
                                     .on_token = mark_allocations,
                                     .user = &marks,
                                     .speculate = i == 1};
        batch[i] = &requests[i];
    }
    /* The first round loads the buckets. */
    for (int round = 0; round < 2; round++) {
        marks = (allocation_marks){0};
        assert_ok(fata_generate(model, batch, COUNT_OF(batch), &err), &err);
    }
    assert_int_equal(requests[2].token_count, 197);
    assert_int_equal(marks.first, marks.last);
    fata_tokenizer_close(bytes);
    fata_model_close(model);
}

TEST(pages_are_distinct_and_come_back) {
    enum { LENGTH = PAGE_TOKENS + 1, POSITIONS = 1000 };
    fata_error err;
    page_pool p;
    int64_t count = pages_needed(STEP_ROWS * LENGTH, POSITIONS);
    assert_ok(pages_open(&p, count, POSITIONS, false, &err), &err);
    for (int round = 0; round < 2; round++) {
        uint64_t seen = 0;
        for (int request = 0; request < STEP_ROWS; request++) {
            assert_true(pages_reserve(&p, request, LENGTH));
            const int32_t *row = p.slots[request].table;
            /* Code that forgot the table would pass if a request's pages ran upwards. */
            assert_int_not_equal(row[1], row[0] + 1);
            seen |= UINT64_C(1) << row[0] | UINT64_C(1) << row[1];
        }
        assert_int_equal(__builtin_popcountll(seen), 2 * STEP_ROWS);
        for (int request = 0; request < STEP_ROWS; request++) {
            pages_release(&p, request, NULL, 0);
        }
        assert_int_equal(p.free_count, count);
    }
    pages_close(&p);
}

/* Uploads an fp16 matrix to a back end that, like a GPU, wants padded rows along the inner axis. */
static void check_upload(int64_t rows, int64_t columns, bool transposed) {
    arena a = {0};
    graph *g = graph_new(&a);
    uint16_t *values = ARENA_NEW(&a, uint16_t, rows * columns);
    for (int64_t i = 0; i < rows * columns; i++) {
        values[i] = (uint16_t)(1 + i % 65521);
    }
    node_id w = graph_input(g, ROLE_WEIGHT, "w", DTYPE_F16, SHAPE(rows, columns));
    node_id x = graph_input(g, ROLE_INPUT, "x", DTYPE_F32, SHAPE(1, transposed ? columns : rows));
    graph_mark_output(g, graph_matmul(g, x, transposed ? graph_transpose(g, w, SHAPE(1, 0)) : w),
                      "y");
    step_graph step = {.graph = g, .rows = 1};
    LIST_PUSH(&a, step.weights, (weight_source){.node = w, .bytes = values});

    fata_error err;
    backend *b;
    plan p;
    model_tensors t;
    assert_ok(cpu_open(&(cpu_options){.threads = 1}, &b, &err), &err);
    b->target.fuse.copies_weights = true;
    assert_ok(compile_graph(g, &b->target, &a, &p, &err), &err);
    assert_ok(tensors_open(b, &step, p.mugraph, 1, &t, &err), &err);

    const tensor_layout *layout = &p.mugraph->tensors.at[0].layout;
    uint16_t *expected = ARENA_NEW(&a, uint16_t, layout_elements(layout));
    for (int64_t i = 0; i < rows * columns; i++) {
        expected[i / columns * layout->strides[0] + i % columns * layout->strides[1]] = values[i];
    }
    assert_int_equal(layout->strides[transposed], 1);
    assert_true(memcmp(t.addresses[0], expected, (size_t)layout_elements(layout) * 2) == 0);
    tensors_close(&t);
    b->calls->close(b);
    arena_free(&a);
}

TEST(weights_take_the_layout_that_the_device_wants) {
    /* The last two need more than one pass through the staging buffer. */
    static const int64_t sizes[][2] = {{1, 5},    {5, 1},       {16, 24},
                                       {67, 131}, {1027, 8201}, {8201, 1027}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        check_upload(sizes[i][0], sizes[i][1], false);
        check_upload(sizes[i][0], sizes[i][1], true);
    }
}

static void check_structure(const char *name, int layers, int rows) {
    const compile_target target = {.fuse = {.workers = 132,
                                            .output_tile = 8,
                                            .position_tile = 64,
                                            .position_bytes = 16384,
                                            .copies_weights = true}};
    fata_error err;
    model_source source;
    step_graph step;
    plan p;
    assert_ok(model_open(name, false, NULL, NULL, &source, &err), &err);
    assert_ok(model_build_step(&source, rows, &source.arena, &step, &err), &err);
    assert_ok(compile_graph(step.graph, &target, &source.arena, &p, &err), &err);
    const mugraph *m = p.mugraph;
    int contractions = 0;
    int attentions = 0;
    for (int k = 0; k < m->kernels.count; k++) {
        const block_graph *code = m->codes.at[m->kernels.at[k].code];
        contractions += form_contraction(code, &(contraction_form){0});
        attentions += form_attention(code, &(attention_form){0});
    }
    /* The embedding, the head and the argmax are the other three stages. */
    assert_int_equal(m->stage_count, 6 * layers + 3);
    assert_in_range(m->codes.count, 1, 12);
    assert_int_equal(contractions, 6 * layers + 1);
    assert_int_equal(attentions, layers);
    model_close(&source);
}

TEST(layers_are_six_stages_of_shared_tuned_code) {
    for (int rows = 1; rows <= STEP_ROWS; rows *= STEP_ROWS) {
        check_structure("random:llama-3.2-1b", 16, rows);
        check_structure("random:qwen2.5-0.5b", 24, rows);
        check_structure("random:qwen3-8b", 36, rows);
        check_structure("random:gpt2", 12, rows);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decoding_allocates_nothing),
        cmocka_unit_test(pages_are_distinct_and_come_back),
        cmocka_unit_test(weights_take_the_layout_that_the_device_wants),
        cmocka_unit_test(layers_are_six_stages_of_shared_tuned_code),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
