/* A model on external weights, which its caller owns. The tests on a GPU are skipped where there is
 * none. */
#include "checks.h"

#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/util.h"
#include "compile/compile.h"
#include "config_file.h"
#include "engine/engine.h"
#include "gpu.h"

enum { VOCABULARY = 43, MOST_WEIGHTS = 32, TOKENS = 3 };

/* The rows of down_proj are not a multiple of 16 bytes. */
static const char QWEN[] =
    "{\"model_type\": \"qwen2\", \"hidden_size\": 32, \"intermediate_size\": 21, "
    "\"num_hidden_layers\": 1, \"num_attention_heads\": 2, \"num_key_value_heads\": 1, "
    "\"vocab_size\": 43, \"max_position_embeddings\": 16, \"tie_word_embeddings\": true}";
static const char GPT2[] =
    "{\"model_type\": \"gpt2\", \"n_embd\": 32, \"n_inner\": 24, "
    "\"n_layer\": 1, \"n_head\": 2, \"vocab_size\": 43, \"n_positions\": 16}";

/* Random bf16 weights in host memory. */
typedef struct {
    model_source source;
    fata_weight weights[MOST_WEIGHTS];
    fata_model_options options;
} external_weights;

static int64_t bytes_of(const fata_weight *w) {
    return 2 * w->dims[0] * (w->rank == 2 ? w->dims[1] : 1);
}

static void external_weights_open(external_weights *e, const char *config_json) {
    config_file file = config_file_new(config_json);
    fata_error err;
    step_graph step;
    assert_ok(model_open(file.name, &(model_request){0}, &e->source, &err), &err);
    config_file_remove(&file);
    assert_ok(model_build_step(&e->source, 1, &e->source.arena, &step, &err), &err);
    e->options = (fata_model_options){sizeof e->options, "cpu", .threads = 1,
                                      .config_json = config_json, .weights = e->weights};
    for (int i = 0; i < step.weights.count; i++) {
        const weight_source *source = &step.weights.at[i];
        if (source->parts->bytes) {
            continue;
        }
        const node *n = graph_node(step.graph, source->node);
        int64_t count = shape_elements(&n->shape);
        uint16_t *values = ARENA_NEW(&e->source.arena, uint16_t, count);
        for (int64_t at = 0; at < count; at++) {
            values[at] = bf16_from_float(
                source->mean + 0.2F * random_normal((unsigned)source->node, (unsigned)at));
        }
        e->weights[e->options.weight_count++] =
            (fata_weight){n->name, "bf16", (int32_t)n->shape.rank, n->shape.dims, values};
    }
}

static fata_weight *weight_named(external_weights *e, const char *part) {
    size_t i = 0;
    while (!strstr(e->weights[i].name, part)) {
        assert_true(++i < e->options.weight_count);
    }
    return &e->weights[i];
}

static fata_weight *add_alias(external_weights *e, const char *part, const char *name) {
    fata_weight *alias = &e->weights[e->options.weight_count];
    *alias = *weight_named(e, part);
    alias->name = name;
    e->options.weight_count++;
    return alias;
}

static fata_model *open_external(const external_weights *e) {
    fata_error err;
    fata_model *model;
    assert_ok(fata_model_open("label", &e->options, &model, &err), &err);
    return model;
}

static void check_refused(const fata_model_options *options, const char *message) {
    fata_error err;
    fata_model *model;
    assert_refused(fata_model_open("label", options, &model, &err), &err, message);
}

TEST(wrong_weights_are_named) {
    external_weights e;
    external_weights_open(&e, QWEN);
    fata_weight *norm = weight_named(&e, "model.norm");
    const fata_weight good = *norm;
    const char *name = good.name;
    const struct {
        fata_weight weight;
        const char *message;
    } cases[] = {
        {{"other", "bf16", 1, good.dims, good.address}, "label has no tensor model.norm.weight"},
        {e.weights[0], "tensor model.embed_tokens.weight is given twice"},
        {{name, "bf16", 1, (int64_t[]){31}, good.address}, "norm.weight has shape [31], expected"},
        {{name, "bf16", 0, NULL, good.address}, "norm.weight has shape [], expected [32]"},
        {{name, "i32", 1, good.dims, good.address}, "norm.weight has type i32, expected bf16"},
        {{name, "bf16", -1, good.dims, good.address}, "norm.weight has rank -1"},
        {{NULL, "bf16", 1, good.dims, good.address}, "has no name"},
        {{name, NULL, 1, good.dims, good.address}, "norm.weight has no type"},
        {{name, "bf16", 1, NULL, good.address}, "norm.weight has no dims"},
        {{name, "bf16", 1, good.dims, NULL}, "norm.weight has no address"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        *norm = cases[i].weight;
        check_refused(&e.options, cases[i].message);
    }
    *norm = good;
    add_alias(&e, "model.norm", "lm_head.bias");
    check_refused(&e.options, "tensor lm_head.bias has no place in this qwen2 model");
    model_close(&e.source);
}

TEST(wrong_options_are_named) {
    const size_t size = sizeof(fata_model_options);
    check_refused(&(fata_model_options){size, .config_json = QWEN}, "the device is auto");
    check_refused(&(fata_model_options){size, "cpu", .weight_count = 1}, "config_json is NULL");
    check_refused(&(fata_model_options){size, "cpu", .config_json = "{"}, "label: config_json");
    check_refused(&(fata_model_options){size, "cpu", .config_json = "[]"}, "model_type is missing");
    check_refused(&(fata_model_options){size, "cpu", .config_json = QWEN}, "has no tensor");
    check_refused(&(fata_model_options){size, "cpu", .config_json = QWEN, .weight_count = 1},
                  "weights is NULL");
}

static int64_t weight_bytes(const external_weights *e) {
    fata_model *model = open_external(e);
    int64_t bytes = fata_info(model)->weight_bytes;
    fata_model_close(model);
    return bytes;
}

TEST(a_head_is_tied_by_its_address) {
    external_weights e;
    external_weights_open(&e, QWEN);
    int64_t tied_bytes = weight_bytes(&e);
    fata_weight *head = add_alias(&e, "embed_tokens", "lm_head.weight");
    assert_int_equal(weight_bytes(&e), tied_bytes);
    head->address = arena_copy(&e.source.arena, head->address, (size_t)bytes_of(head));
    assert_int_equal(weight_bytes(&e), tied_bytes + bytes_of(head));
    model_close(&e.source);
}

TEST(an_update_that_needs_other_kernels_is_refused) {
    fata_error err;
    external_weights e;
    external_weights_open(&e, QWEN);
    fata_model *model = open_external(&e);
    size_t count = e.options.weight_count;
    assert_refused(fata_update_weights(model, e.weights, count - 1, &err), &err, "has no tensor");
    assert_refused(fata_update_weights(model, NULL, count, &err), &err, "weights is NULL");
    e.weights[0].type = "f16";
    assert_refused(fata_update_weights(model, e.weights, count, &err), &err, "other types or ties");
    e.weights[0].type = "bf16";
    assert_ok(fata_update_weights(model, e.weights, count, &err), &err);
    assert_refused(fata_update_generation_config(model, "[]", &err), &err, "is not an object");
    fata_model_close(model);
    model_close(&e.source);
}

static fata_status download_zeros(backend *b, void *to, const void *from, int64_t bytes,
                                  fata_error *err) {
    (void)b, (void)from, (void)err;
    memset(to, 0, (size_t)bytes);
    return FATA_OK;
}

/* The emulated GPU's memory is the host's, so it would not show a stray read. */
TEST(the_host_touches_no_external_weight) {
    enum { SPACING_BYTES = 4096, SEALED_BYTES = MOST_WEIGHTS * SPACING_BYTES };
    external_weights e;
    external_weights_open(&e, QWEN);
    add_alias(&e, "embed_tokens", "lm_head.weight");
    char *sealed = mmap(NULL, SEALED_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    for (size_t i = 0; i < e.options.weight_count; i++) {
        e.weights[i].address = sealed + i * SPACING_BYTES;
    }
    fata_error err;
    opened_device device;
    assert_ok(device_open("cpu", 1, &device, &err), &err);
    backend *b = device.backend;
    backend_calls calls = *b->calls;
    calls.download = download_zeros;
    b->calls = &calls;
    b->target.fuse.copies_weights = true;

    model_source source;
    step_graph step;
    plan p;
    model_tensors t;
    assert_ok(model_open_external("label", &e.options, &source, &err), &err);
    assert_ok(model_build_step(&source, 1, &source.arena, &step, &err), &err);
    assert_ok(compile_graph(step.graph, &b->target, COMPILE_UNVERIFIED, &source.arena, &p, &err),
              &err);
    assert_ok(tensors_open(b, &step, p.mugraph, (page_counts){{1}}, &t, &err), &err);
    tensors_close(&t);
    b->calls->close(b);
    model_close(&source);
    model_close(&e.source);
    munmap(sealed, SEALED_BYTES);
}

/* Leaves the CPU's logits in `expected`. */
static void compare_logits(fata_model *cpu, fata_model *gpu, float *expected) {
    static const int32_t tokens[TOKENS] = {7, VOCABULARY - 1, 0};
    float found[TOKENS * VOCABULARY];
    fata_error err;
    assert_ok(fata_logits(cpu, tokens, TOKENS, expected, &err), &err);
    assert_ok(fata_logits(gpu, tokens, TOKENS, found, &err), &err);
    for (int i = 0; i < COUNT_OF(found); i++) {
        assert_true(fabsf(found[i] - expected[i]) < 0.05F);
    }
}

static void negate(void *values, int64_t bytes) {
    for (int64_t i = 0; i < bytes / 2; i++) {
        dtype_store(DTYPE_BF16, values, i, -dtype_load(DTYPE_BF16, values, i));
    }
}

/* The weight `shifted` lies at an odd address, and only it and those with `copied` in their names
 * must be copied. Each has an allocation of its own, so that the emulator sees a read past it. */
static void check_on_gpu(const char *config_json, const char *shifted, const char *copied) {
    fata_error err;
    opened_device device;
    if (device_open("cuda", 0, &device, &err) != FATA_OK) {
        assert_int_equal(gpu_failure_status(), 77);
        skip();
    }
    backend *b = device.backend;
    external_weights host;
    external_weights_open(&host, config_json);
    external_weights e = host;
    e.options.device = "cuda";
    e.options.weights = e.weights;
    check_refused(&e.options, "tensor ");

    void *memory[MOST_WEIGHTS] = {0};
    for (size_t i = 0; i < e.options.weight_count; i++) {
        fata_weight *w = &e.weights[i];
        int shift = strstr(w->name, shifted) ? 2 : 0;
        assert_ok(b->calls->allocate(b, shift + bytes_of(w), &memory[i], &err), &err);
        char *address = (char *)memory[i] + shift;
        assert_ok(b->calls->upload(b, address, w->address, bytes_of(w), &err), &err);
        w->address = address;
    }
    fata_model *cpu = open_external(&host);
    fata_model *gpu = open_external(&e);
    for (size_t i = 0; i < e.options.weight_count; i++) {
        const fata_weight *w = &e.weights[i];
        void *used = gpu->tensors.addresses[mugraph_find_tensor(gpu->tensors.mugraph, w->name)];
        bool is_copied = strstr(w->name, shifted) || (w->rank == 2 && strstr(w->name, copied));
        assert_int_equal(used != w->address, is_copied);
    }
    float before[TOKENS * VOCABULARY];
    float after[TOKENS * VOCABULARY];
    compare_logits(cpu, gpu, before);
    /* The embedding is the head too. */
    void *table = (void *)host.weights[0].address;
    int64_t bytes = bytes_of(&host.weights[0]);
    negate(table, bytes);
    assert_ok(b->calls->upload(b, memory[0], table, bytes, &err), &err);
    compare_logits(cpu, gpu, after);
    float change = 0;
    for (int i = 0; i < COUNT_OF(after); i++) {
        change = fmaxf(change, fabsf(after[i] - before[i]));
    }
    assert_true(change > 0.5F);

    /* Each weight moves and changes, whether it is copied or not. */
    assert_true(fata_info(gpu)->copied_bytes > 0);
    for (size_t i = 0; i < e.options.weight_count; i++) {
        fata_weight *w = &e.weights[i];
        void *values = (void *)host.weights[i].address;
        void *old = memory[i];
        negate(values, bytes_of(w));
        assert_ok(b->calls->allocate(b, bytes_of(w), &memory[i], &err), &err);
        assert_ok(b->calls->upload(b, memory[i], values, bytes_of(w), &err), &err);
        b->calls->release(b, old);
        w->address = memory[i];
    }
    assert_ok(fata_update_weights(gpu, e.weights, e.options.weight_count, &err), &err);
    compare_logits(cpu, gpu, after);
    e.weights[0].address = (char *)memory[0] + 2;
    assert_refused(fata_update_weights(gpu, e.weights, e.options.weight_count, &err), &err,
                   "is no longer aligned");
    e.weights[0].address = memory[0];

    fata_model_close(gpu);
    fata_model_close(cpu);
    for (size_t i = 0; i < e.options.weight_count; i++) {
        const fata_weight *w = &e.weights[i];
        void *kept = arena_alloc(&host.source.arena, 1, (size_t)bytes_of(w));
        assert_ok(b->calls->download(b, kept, w->address, bytes_of(w), &err), &err);
        assert_memory_equal(kept, host.weights[i].address, (size_t)bytes_of(w));
        b->calls->release(b, memory[i]);
    }
    b->calls->close(b);
    model_close(&host.source);
}

TEST(a_gpu_reads_in_place_what_is_aligned) {
    check_on_gpu(QWEN, "k_proj.weight", "down_proj");
}

TEST(a_gpu_copies_transposed_matrices) {
    check_on_gpu(GPT2, "ln_f.bias", ".c_");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(wrong_weights_are_named),
        cmocka_unit_test(wrong_options_are_named),
        cmocka_unit_test(a_head_is_tied_by_its_address),
        cmocka_unit_test(an_update_that_needs_other_kernels_is_refused),
        cmocka_unit_test(the_host_touches_no_external_weight),
        cmocka_unit_test(a_gpu_reads_in_place_what_is_aligned),
        cmocka_unit_test(a_gpu_copies_transposed_matrices),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
