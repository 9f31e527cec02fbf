/* src/engine and the families: what the public interface does not show. */
#include "checks.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "backend/cpu/cpu.h"
#include "backend/cpu/program.h"
#include "base/util.h"
#include "compile/compile.h"
#include "config_file.h"
#include "engine/measure.h"
#include "engine/runner.h"
#include "engine/scheduler/queue.h"
#include "ir/forms.h"

#ifndef __has_feature
#define __has_feature(name) 0
#endif

static atomic_long allocations, allocated_bytes;

/* AddressSanitizer has its own allocator, so there the count stays 0. */
#if !defined(__SANITIZE_ADDRESS__) && !__has_feature(address_sanitizer)
void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);

void *malloc(size_t size) {
    allocations++;
    allocated_bytes += (long)size;
    return __libc_malloc(size);
}

void *calloc(size_t count, size_t size) {
    allocations++;
    allocated_bytes += (long)(count * size);
    return __libc_calloc(count, size);
}

void *realloc(void *old, size_t size) {
    allocations++;
    allocated_bytes += (long)size;
    return __libc_realloc(old, size);
}
#endif

static fata_model *open_small_model(void) {
    static const char text[] =
        "{\"model_type\": \"qwen3\", \"hidden_size\": 44, \"intermediate_size\": 50, "
        "\"num_hidden_layers\": 2, \"num_attention_heads\": 6, \"num_key_value_heads\": 2, "
        "\"head_dim\": 10, \"vocab_size\": 301, \"max_position_embeddings\": 200}";
    config_file file = config_file_new(text);
    fata_error err;
    fata_model *model;
    fata_model_options options = {sizeof options, "cpu", .threads = 2, .kv_tokens = 1000};
    assert_ok(fata_model_open(file.name, &options, &model, &err), &err);
    config_file_remove(&file);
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

/* Also keeps each run to one step. */
static bool allow_all(void *model, uint32_t *allowed) {
    fata_interrupt(model);
    allowed[0] = ~0U;
    return false;
}

/* A queue that is walked for each cancellation would take minutes here. */
TEST(waiting_requests_hold_only_what_they_were_given) {
    enum { COUNT = 50000, STOP_BYTES = 500, SLACK_BYTES = 300 };
    fata_error err;
    fata_model *model = open_small_model();
    fata_tokenizer *bytes;
    assert_ok(fata_tokenizer_open("random:gpt2", NULL, NULL, &bytes, &err), &err);
    char stop[STOP_BYTES] = {0};
    const char *stops[] = {memset(stop, 'x', STOP_BYTES - 1)};
    static const int32_t prompt[] = {7};
    fata_request *requests = xcalloc(COUNT, sizeof *requests);
    long before = allocated_bytes;
    for (int i = 0; i < COUNT; i++) {
        requests[i] = (fata_request){sizeof *requests,   prompt,         1,
                                     .tokenizer = bytes, .stops = stops, .stop_count = 1,
                                     .speculate = true,  .user = model,  .on_mask = allow_all};
        assert_ok(fata_submit(model, &requests[i], &err), &err);
    }
    assert_in_range((allocated_bytes - before) / COUNT, 0,
                    sizeof(sequence) + STOP_BYTES + SLACK_BYTES);
    size_t unfinished = COUNT;
    for (int i = COUNT - 1; i > 0; i--) {
        fata_cancel(model, &requests[i]);
        fata_cancel(model, &requests[i]);
        if (i % 1000 == 0) {
            assert_ok(fata_advance(model, &unfinished, &err), &err);
            assert_int_equal(unfinished, i);
        }
    }
    while (unfinished > 0) {
        assert_ok(fata_advance(model, &unfinished, &err), &err);
    }
    for (int i = 0; i < COUNT; i++) {
        assert_int_equal(requests[i].finish, i ? FATA_FINISH_CANCELLED : FATA_FINISH_LENGTH);
    }
    free(requests);
    fata_tokenizer_close(bytes);
    fata_model_close(model);
}

static fata_status fail_to_run(program *p, step_state *state, step_fn on_step, void *user,
                               fata_error *err) {
    (void)p, (void)state, (void)on_step, (void)user;
    return FAIL(err, FATA_DEVICE, "a test's fault");
}

TEST(a_device_error_ends_the_running_requests_only) {
    fata_error err;
    fata_model *model = open_small_model();
    static const int32_t prompt[] = {7};
    fata_request requests[LEAST_BATCH + 1];
    fata_request *all[COUNT_OF(requests)];
    for (int i = 0; i < COUNT_OF(requests); i++) {
        requests[i] = (fata_request){sizeof *requests, prompt, 1, .max_tokens = 3};
        all[i] = &requests[i];
        assert_ok(fata_submit(model, all[i], &err), &err);
    }
    const backend_calls *sound = model->backend->calls;
    backend_calls broken = *sound;
    broken.run = fail_to_run;
    size_t left;
    model->backend->calls = &broken;
    assert_int_equal(fata_advance(model, &left, &err), FATA_DEVICE);
    assert_int_equal(left, 1);
    assert_int_equal(requests[0].finish, FATA_FINISH_FAILED);
    model->backend->calls = sound;
    while (left > 0) {
        assert_ok(fata_advance(model, &left, &err), &err);
    }
    assert_int_equal(requests[LEAST_BATCH].token_count, 3);

    model->backend->calls = &broken;
    assert_int_equal(fata_generate(model, all, COUNT_OF(all), &err), FATA_DEVICE);
    assert_int_equal(requests[LEAST_BATCH].finish, FATA_FINISH_FAILED);
    assert_int_equal(model->queue->count, 0);
    assert_true(kv_cache_is_idle(&model->kv));
    model->backend->calls = sound;
    fata_model_close(model);
}

typedef struct {
    fata_model *model;
    fata_request requests[100];
    atomic_int ended;
} client;

static void count_end(void *user) {
    ((client *)user)->ended++;
}

static void *submit_and_cancel(void *user) {
    static const int32_t prompt[] = {7, 300, 0};
    client *c = user;
    for (int i = 0; i < COUNT_OF(c->requests); i++) {
        c->requests[i] =
            (fata_request){sizeof *c->requests, prompt,   COUNT_OF(prompt), .max_tokens = 4,
                           .on_end = count_end, .user = c};
        c->ended += fata_submit(c->model, &c->requests[i], NULL) != FATA_OK;
        if (i % 3 == 2) {
            usleep(100);
            fata_cancel(c->model, &c->requests[i - 1]);
        }
    }
    return NULL;
}

TEST(another_thread_submits_and_cancels) {
    fata_error err;
    client c = {.model = open_small_model()};
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, submit_and_cancel, &c), 0);
    while (c.ended < COUNT_OF(c.requests)) {
        assert_ok(fata_advance(c.model, NULL, &err), &err);
    }
    pthread_join(thread, NULL);
    for (int i = 0; i < COUNT_OF(c.requests); i++) {
        bool cancelled = i % 3 == 1 && c.requests[i].finish == FATA_FINISH_CANCELLED;
        assert_true(cancelled || c.requests[i].token_count == 4);
    }
    fata_model_close(c.model);
}

enum { PROMPTS = 6, LONGEST_PROMPT = 150, REPLY = 3 };

/* Prompts that all need prefill, and the log-probabilities of their replies. */
typedef struct {
    int32_t tokens[PROMPTS + LONGEST_PROMPT];
    fata_request requests[PROMPTS];
    fata_transcript replies[PROMPTS];
} prompt_set;

static void run_prompts(fata_model *model, int together, prompt_set *s) {
    fata_error err;
    fata_request *all[PROMPTS];
    for (int i = 0; i < COUNT_OF(s->tokens); i++) {
        s->tokens[i] = engine_some_token(model, i);
    }
    for (int i = 0; i < PROMPTS; i++) {
        s->replies[i] = (fata_transcript){0};
        s->requests[i] = (fata_request){sizeof *s->requests,
                                        s->tokens + i,
                                        (size_t)(LONGEST_PROMPT - 23 * i),
                                        .max_tokens = REPLY,
                                        .ignore_eos = true,
                                        .user = &s->replies[i],
                                        .on_logprobs = fata_transcript_on_logprobs};
        all[i] = &s->requests[i];
    }
    prefix_cache_clear(&model->kv.prefixes);
    for (int i = 0; i < PROMPTS; i += together) {
        assert_ok(fata_generate(model, all + i, (size_t)together, &err), &err);
    }
}

static void assert_replies_near(prompt_set *a, prompt_set *b, float tolerance) {
    for (int i = 0; i < PROMPTS; i++) {
        assert_int_equal(a->replies[i].logprob_count, REPLY);
        for (int at = 0; at < (tolerance > 0 ? 1 : REPLY); at++) {
            assert_true(fabsf(a->replies[i].logprobs[at] - b->replies[i].logprobs[at]) <=
                        tolerance);
        }
        fata_transcript_clear(&a->replies[i]);
        fata_transcript_clear(&b->replies[i]);
    }
}

/* The CPU's own bucket holds one request, so this gives it one like a GPU's. */
TEST(prompts_share_a_prefill_step_and_keep_their_bits) {
    fata_model *model = open_small_model();
    bucket *prefill = engine_find_bucket(model, engine_widest(model, true));
    prefill->shape = (step_shape){320, 4, true};
    prompt_set alone;
    prompt_set together;
    run_prompts(model, 1, &alone);
    run_prompts(model, PROMPTS, &together);
    assert_non_null(prefill->program);
    assert_replies_near(&alone, &together, 0);

    fata_model *usual = open_small_model();
    run_prompts(usual, 1, &alone);
    run_prompts(model, PROMPTS, &together);
    assert_replies_near(&alone, &together, 0.01F);
    fata_model_close(usual);
    fata_model_close(model);
}

static fata_status load_only_narrow(backend *b, const plan *p, void *const *addresses,
                                    const program_options *options, program **out,
                                    fata_error *err) {
    return step_shape_of(p->mugraph).rows > LEAST_BATCH
               ? FAIL(err, FATA_NO_MEMORY, "a test's fault")
               : cpu_program_load(b, p, addresses, options, out, err);
}

TEST(a_bucket_that_does_not_fit_is_dropped) {
    fata_model *model = open_small_model();
    fata_model *usual = open_small_model();
    backend_calls tight = *model->backend->calls;
    tight.load = load_only_narrow;
    model->backend->calls = &tight;
    prompt_set found;
    prompt_set expected;
    run_prompts(model, PROMPTS, &found);
    run_prompts(usual, PROMPTS, &expected);
    assert_replies_near(&found, &expected, 0.01F);
    assert_int_equal(engine_widest(model, true).rows, 0);
    assert_string_equal(model->info.fallback, "steps hold fewer requests: a test's fault");
    fata_model_close(usual);
    fata_model_close(model);
}

/* Plays a device on which a prefill step of qwen3-8b takes 4 ms, and 27 us for each row's work. */
TEST(prefill_stalls_decoding_for_a_bounded_time) {
    fata_error err;
    model_source source;
    step_graph step;
    assert_ok(model_open("random:qwen3-8b", &(model_request){0}, &source, &err), &err);
    assert_ok(model_build_step(&source, 1, &source.arena, &step, &err), &err);
    pacing p = pacing_new(step.graph);
    /* A row multiplies by 7.57e9 weights, and by 2 x 36 x 4,096 values for each position. */
    assert_in_range((int)(1 / p.work_a_position), 25000, 26000);
    p.decode_ns = 6000000;
    for (int first = 0, steps = 0; first < 32000; steps++) {
        assert_true(pacing_prefills_now(&p, 8, 40000 - first));
        assert_false(pacing_prefills_now(&p, 8, 40000 - first));
        int rows = pacing_rows_within(&p, first, pacing_most_work(&p), true);
        double work = pacing_work(&p, first, rows);
        int64_t ns = 4000000 + (int64_t)(27000 * work);
        assert_in_range(ns + p.decode_ns, steps < 3 ? 0 : 25000000, 35000000);
        pacing_note_prefill(&p, work, ns);
        first += rows;
    }
    model_close(&source);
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
    weight_part part = {.bytes = values};
    LIST_PUSH(&a, step.weights, (weight_source){.node = w, .parts = &part, .part_count = 1});

    fata_error err;
    backend *b;
    plan p;
    model_tensors t;
    assert_ok(cpu_open(&(cpu_options){.threads = 1}, &b, &err), &err);
    b->target.fuse.copies_weights = true;
    assert_ok(compile_graph(g, &b->target, COMPILE_UNVERIFIED, &a, &p, &err), &err);
    assert_ok(tensors_open(b, &step, p.mugraph, (page_counts){{1}}, &t, &err), &err);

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
    /* Rows that need padding, and more of them than one tile of the transposition. */
    static const int64_t sizes[][2] = {{1, 5}, {5, 1}, {16, 24}, {67, 131}, {257, 1027}};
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
    assert_ok(model_open(name, &(model_request){0}, &source, &err), &err);
    assert_ok(model_build_step(&source, rows, &source.arena, &step, &err), &err);
    assert_ok(compile_graph(step.graph, &target, COMPILE_UNVERIFIED, &source.arena, &p, &err),
              &err);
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
    for (int rows = 1; rows <= LEAST_BATCH; rows *= LEAST_BATCH) {
        check_structure("random:llama-3.2-1b", 16, rows);
        check_structure("random:qwen2.5-0.5b", 24, rows);
        check_structure("random:qwen3-8b", 36, rows);
        check_structure("random:gpt2", 12, rows);
    }
}

/* This test is in C so that the sanitizers see the emitter of prefill. */
TEST(prefill_attends_on_tensor_cores) {
    static const char *const names[] = {"random:qwen3-0.6b", "random:gpt2"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        fata_compile_options options = {sizeof options, .rows = 512};
        char *source;
        size_t size;
        fata_error err;
        assert_ok(fata_compile(names[i], &options, &source, &size, NULL, &err), &err);
        assert_non_null(strstr(source, "wgmma.mma_async.sync.aligned.m64n"));
        fata_free(source);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decoding_allocates_nothing),
        cmocka_unit_test(waiting_requests_hold_only_what_they_were_given),
        cmocka_unit_test(a_device_error_ends_the_running_requests_only),
        cmocka_unit_test(another_thread_submits_and_cancels),
        cmocka_unit_test(prompts_share_a_prefill_step_and_keep_their_bits),
        cmocka_unit_test(a_bucket_that_does_not_fit_is_dropped),
        cmocka_unit_test(prefill_stalls_decoding_for_a_bounded_time),
        cmocka_unit_test(weights_take_the_layout_that_the_device_wants),
        cmocka_unit_test(prefill_attends_on_tensor_cores),
        cmocka_unit_test(layers_are_six_stages_of_shared_tuned_code),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
