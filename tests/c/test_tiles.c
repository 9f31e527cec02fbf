/* Tile programs print as stored, parse back with nothing lost, and are refused when broken. */
#include "checks.h"

#include "backend/cpu/cpu.h"
#include "backend/cuda/codegen/launches.h"
#include "backend/cuda/codegen/wide/jobs.h"
#include "base/util.h"
#include "compile/compile.h"
#include "golden.h"
#include "ir/text/block_parse.h"
#include "ir/text/parse.h"
#include "model/model.h"
#include "same_blocks.h"
#include "sample_random.h"
#include "tile/check.h"
#include "tile/lower.h"
#include "tile/normalize.h"
#include "tile/text/text.h"

#define R(count) \
    { (count), IN_REGISTERS }
#define AXIS(kind, ...)                                                                 \
    {                                                                                   \
        AXIS_##kind, COUNT_OF(((tile_digit[]){__VA_ARGS__})), .digits = { __VA_ARGS__ } \
    }
#define ROWS(warps) AXIS(GRID, {8, 2}, R(2), {(warps), 5})
#define COLUMNS(kind, count) AXIS(kind, R(2), {4, 0}, R((count) / 8))

static const tile_machine hopper = {132, 90, 227 * 1024, .tma = true};
static const tile_machine ampere = {108, 80, .shared_bytes = 99 * 1024};

static const char GEMM[] = "p0 : input bf16[1000,512]\n"
                           "p1 : weight bf16[512,768]\n"
                           "p2 : output bf16[1000,768]\n"
                           "i0 < 1000\ni1 < 768\ni2 < 512\n"
                           "p2[i0, i1] = relu(sum{i2}(mul(p0[i0, i2], p1[i2, i1])))\n";

static const char ATTENTION[] = "p0 : input bf16[1000,64]\n"
                                "p1 : input bf16[1000,64]\n"
                                "p2 : input bf16[1000,64]\n"
                                "p3 : output bf16[1000,64]\n"
                                "i0 < 1000\ni1 < 64\ni2 < 1000\ni3 < 64\n"
                                "v1 = mul(sum{i3}(mul(p0[i0, i3], p1[i2, i3])), 0.125)\n"
                                "v2 = select(cast(less_equal(i2, i0)), v1, -inf)\n"
                                "p3[i0, i1] = softmax{i2}(v2, p2[i2, i1])\n";

static const char NORM[] = "p0 : input f32[100,5000]\n"
                           "p1 : output f32[100,5000]\n"
                           "p2 : output f32[100]\n"
                           "i0 < 100\ni1 < 5000\n"
                           "v1 = rsqrt(sum{i1}(mul(p0[i0, i1], p0[i0, i1])))\n"
                           "p1[i0, i1] = mul(p0[i0, i1], v1)\n"
                           "p2[i0] = v1\n";

static tile_entry lowered(const char *name, const char *text, const tile_machine *machine,
                          tile_schedule schedule, arena *a) {
    fata_error err;
    block_reader r = {{.lexer = lexer_start(text, strlen(text)), .err = &err}, .arena = a};
    assert_ok(parser_advance(&r.parser), &err);
    assert_ok(parse_block(&r), &err);
    arena_free(&r.parser.scratch);
    tile_source source = tile_survey(tile_normalize(r.block, machine, a), schedule.rows, a);
    return (tile_entry){0, name, tile_lower(&source, machine, &schedule, a)};
}

/* ---- The text */

/* Whole structs are compared, so that a member which the text lacks is noticed. Only GCC can. */
#if __has_builtin(__builtin_clear_padding)
#define ASSERT_SAME_MEMBERS(x, y)  \
    __builtin_clear_padding(&(x)); \
    __builtin_clear_padding(&(y)); \
    assert_memory_equal(&(x), &(y), sizeof(x))
#else
#define ASSERT_SAME_MEMBERS(x, y) ((void)(x), (void)(y))
#endif

static void forget_same_node(expr_id *x, expr_id *y, const uint64_t *const of[2]) {
    assert_true(of[0][*x] == of[1][*y]);
    *x = *y = 0;
}

static void forget_same_tiles(tile_list *x, tile_list *y) {
    assert_int_equal(x->count, y->count);
    assert_memory_equal(x->at, y->at, sizeof(tile_id) * (size_t)x->count);
    *x = *y = (tile_list){0};
}

static void assert_same_op(tile_op x, tile_op y, const uint64_t *const of[2]) {
    forget_same_node(&x.node, &y.node, of);
    forget_same_node(&x.value, &y.value, of);
    forget_same_node(&x.bounds.start, &y.bounds.start, of);
    forget_same_node(&x.bounds.limit, &y.bounds.limit, of);
    forget_same_node(&x.bounds.cutoff, &y.bounds.cutoff, of);
    assert_int_equal(x.bounds.masks.count, y.bounds.masks.count);
    for (int i = 0; i < x.bounds.masks.count; i++) {
        assert_true(of[0][x.bounds.masks.at[i]] == of[1][y.bounds.masks.at[i]]);
    }
    x.bounds.masks = y.bounds.masks;
    x.inner = tile_is_shared(&x) ? y.inner : x.inner; /* Such a tile has its ring's. */
    forget_same_tiles(&x.uses, &y.uses);
    forget_same_tiles(&x.frees, &y.frees);
    ASSERT_SAME_MEMBERS(x, y);
}

static void assert_same_program(tile_program x, tile_program y, arena *a) {
    const uint64_t *const of[] = {fingerprints(x.block, a), fingerprints(y.block, a)};
    assert_same_block(x.block, y.block, a);
    assert_int_equal(x.ops.count, y.ops.count);
    for (tile_id id = 1; id < x.ops.count; id++) {
        assert_same_op(x.ops.at[id], y.ops.at[id], of);
    }
    assert_true(x.estimate_ns - y.estimate_ns <= 0.5 && y.estimate_ns - x.estimate_ns <= 0.5);
    x.block = y.block;
    x.ops = y.ops;
    x.estimate_ns = y.estimate_ns;
    ASSERT_SAME_MEMBERS(x, y);
}

static void assert_parses_back(const tile_listing *listing, arena *a) {
    fata_error err;
    strbuf text = {0};
    tile_listing parsed;
    tile_print(listing, &text);
    if (tile_parse(text.text, text.length, a, &parsed, &err) != FATA_OK) {
        fail_msg("%s\n%s", err.message, text.text);
    }
    strbuf_free(&text);
    assert_int_equal(parsed.count, listing->count);
    for (int i = 0; i < listing->count; i++) {
        assert_int_equal(parsed.at[i].code, listing->at[i].code);
        assert_string_equal(parsed.at[i].name, listing->at[i].name);
        assert_true(!parsed.at[i].program == !listing->at[i].program);
        if (parsed.at[i].program && listing->at[i].program) {
            assert_same_program(*parsed.at[i].program, *listing->at[i].program, a);
        }
    }
}

TEST(stated_schedules_print_as_stored) {
    arena a = {0};
    tile_schedule gemm = {256,
                          {ROWS(8), COLUMNS(GRID, 256), COLUMNS(LOOP, 64)},
                          .atom_warps = 4,
                          .swept = 1,
                          .group = 8};
    tile_schedule small = {
        128, {ROWS(4), COLUMNS(GRID, 64), COLUMNS(LOOP, 64)}, .atom_warps = 1, .swept = NO_INDEX};
    tile_schedule flash = {256,
                           {ROWS(8), COLUMNS(WHOLE, 64), COLUMNS(LOOP, 128), COLUMNS(WHOLE, 64)},
                           .atom_warps = 4,
                           .overlaps = true,
                           .group = 1,
                           .backwards = true};
    tile_schedule norm = {
        256, {AXIS(GRID, {2, 7}), AXIS(LOOP, R(4), {128, 0})}, .rows = NO_INDEX, .swept = NO_INDEX};
    tile_entry entries[] = {
        lowered("gemm", GEMM, &hopper, gemm, &a),
        lowered("attention", ATTENTION, &hopper, flash, &a),
        lowered("norm", NORM, &hopper, norm, &a),
        lowered("gemm on sm_80", GEMM, &ampere, small, &a),
        {0, "a library's", NULL},
    };
    for (int i = 0; i < COUNT_OF(entries); i++) {
        entries[i].code = i;
    }
    tile_listing listing = {entries, COUNT_OF(entries), 0};
    strbuf text = {0};
    tile_print(&listing, &text);
    assert_golden("tests/golden/lowered.tiles", &text);
    assert_parses_back(&listing, &a);
    arena_free(&a);
}

TEST(a_chunks_rows_are_no_vectors) {
    static const char text[] = "p0 : input f32[512]\np1 : output f32[512]\ni0 < 512\n"
                               "p1[i0] = relu(p0[i0])\n";
    tile_schedule schedule = {
        128, {AXIS(GRID, R(4), {128, 0})}, .rows = NO_INDEX, .swept = NO_INDEX};
    arena a = {0};
    fata_error err;
    tile_machine chunks = hopper;
    chunks.dynamic_rows = true;
    assert_ok(tile_check(lowered("", text, &chunks, schedule, &a).program, NULL, &err), &err);
    tile_program in_vectors = *lowered("", text, &hopper, schedule, &a).program;
    in_vectors.machine = chunks;
    assert_refused(tile_check(&in_vectors, NULL, &err), &err, "may end inside its vectors");
    arena_free(&a);
}

/* cp.async fills the rest of a step with zeros, and TMA with the next block's terms. */
TEST(tma_reads_no_terms_past_a_share) {
    static const char text[] = "p0 : input bf16[64,72]\np1 : input bf16[72,32]\n"
                               "p2 : edge f32[2,64,32]\ni0 < 64\ni1 < 32\ni2 < 72\ni3 < 2\n"
                               "cut i2 parts=2 tile=8 part=i3\n"
                               "p2[i3, i0, i1] = sum{i2}(mul(tanh(p0[i0, i2]), p1[i2, i1]))\n";
    tile_schedule schedule = {
        128, {ROWS(4), COLUMNS(GRID, 32), COLUMNS(WHOLE, 64)}, .atom_warps = 1, .swept = NO_INDEX};
    arena a = {0};
    assert_non_null(lowered("", text, &ampere, schedule, &a).program);
    assert_null(lowered("", text, &hopper, schedule, &a).program);
    arena_free(&a);
}

static void assert_drawn_kernels_parse_back(const graph *g, int draw, arena *a) {
    fata_error err;
    cuda_device device;
    plan p;
    assert_ok(cuda_describe(draw % 3 ? "sm_90" : "sm_86", &device, &err), &err);
    device.draw = draw;
    device.calls = CALLS_SEPARATE;
    compile_target target = target_for_calls(cuda_target(&device));
    assert_ok(compile_graph(g, &target, COMPILE_UNVERIFIED, a, &p, &err), &err);
    const mugraph *m = p.mugraph;
    assert_true(m->launch.separate);
    tile_listing listing = {0};
    for (int code = 0; code < m->codes.count; code++) {
        launch_code own = {m->codes.at[code], .name = "drawn"};
        launch_compile(&device, a, &own);
        for (int pass = 0; pass < own.pass_count; pass++) {
            LIST_PUSH(a, listing, (tile_entry){code, own.name, own.passes[pass]});
        }
    }
    assert_parses_back(&listing, a);
}

TEST(drawn_schedules_parse_back) {
    static const char *const examples[] = {"gated_mlp", "gqa_speculative", "qknorm_attention",
                                           "layer"};
    for (int draw = 1; draw <= 60; draw++) {
        sample *s = sample_random((uint64_t)draw);
        assert_drawn_kernels_parse_back(s->graph, draw, &s->arena);
        sample_free(s);
    }
    for (int draw = 1; draw <= 3 * COUNT_OF(examples); draw++) {
        arena a = {0};
        fata_error err;
        graph *g;
        const char *path =
            arena_printf(&a, "examples/%s.fata", examples[draw % COUNT_OF(examples)]);
        assert_ok(program_read(path, &a, &g, &err), &err);
        assert_drawn_kernels_parse_back(g, draw, &a);
        arena_free(&a);
    }
}

static void assert_jobs_parse_back(const char *name, const char *weights, const char *arch,
                                   step_shape bucket) {
    fata_error err;
    cuda_device device;
    model_source source;
    step_graph step;
    plan p;
    wide_step wide;
    assert_ok(cuda_describe(arch, &device, &err), &err);
    assert_ok(model_open(name, &(model_request){0}, &source, &err), &err);
    assert_ok(formats_read(weights, &source.formats, &err), &err);
    arena *a = &source.arena;
    compile_target target = target_for_bucket(cuda_target(&device), bucket);
    assert_ok(model_build_bucket(&source, bucket, NULL, a, &step, &err), &err);
    assert_ok(compile_graph(step.graph, &target, COMPILE_UNVERIFIED, a, &p, &err), &err);
    assert_ok(wide_step_choose(&device, &p, a, &wide, &err), &err);
    tile_listing listing = {0};
    for (const wide_code *code = wide.codes.at; code < wide.codes.at + wide.codes.count; code++) {
        LIST_PUSH(a, listing, (tile_entry){code->source, code->name, code->tiles});
    }
    assert_parses_back(&listing, a);
    model_close(&source);
}

TEST(the_tiles_of_wide_steps_parse_back) {
    assert_jobs_parse_back("random:smollm2-135m", "packed", "sm_90", decode_shape(16));
    assert_jobs_parse_back("random:deepseek-v3", "stored", "sm_86", decode_shape(16));
    assert_jobs_parse_back("random:gpt2", "stored", "sm_86", decode_shape(256));
    assert_jobs_parse_back("random:gpt-oss-20b", "int4", "sm_90", decode_shape(32));
    assert_jobs_parse_back("random:gpt-oss-20b", "stored", "sm_80", (step_shape){512, 32, true});
}

TEST(the_cpus_tiles_parse_and_pass_the_check) {
    static const char source[] = "fata 1\ninput q: bf16[300, 64]\ninput k: bf16[300, 64]\n"
                                 "output y = matmul(softmax(linear(q, k), -1), k)\n"
                                 "output z = rms_norm(linear(y, q), 0.1)";
    arena a = {0};
    fata_error err;
    graph *g;
    plan p;
    strbuf text = {0};
    tile_listing parsed;
    compile_target target = target_for_calls(cpu_target(2));
    target.calls = CALLS_SEPARATE;
    assert_ok(program_parse(source, strlen(source), &a, &g, &err), &err);
    assert_ok(compile_graph(g, &target, COMPILE_UNVERIFIED, &a, &p, &err), &err);
    cpu_print_tiles(&target, p.mugraph, &text);
    assert_non_null(strstr(text.text, "atom=\"cpu."));
    assert_ok(tile_parse(text.text, text.length, &a, &parsed, &err), &err);
    strbuf_free(&text);
    arena_free(&a);
}

/* ---- Refusals */

/* The stored text of version 1, which no command rewrites. */
static char *read_written(arena *a) {
    fata_error err;
    char *text;
    size_t length;
    assert_ok(
        file_read_text("tests/golden/written.tiles", GOLDEN_LIMIT_BYTES, &text, &length, &err),
        &err);
    char *own = arena_strndup(a, text, length);
    free(text);
    return own;
}

/* Each case replaces the first match of its first text by its second, and expects the third. */
static void assert_each_refused(const char *const cases[][3], int count) {
    arena a = {0};
    fata_error err;
    tile_listing listing;
    const char *good = read_written(&a);
    assert_ok(tile_parse(good, strlen(good), &a, &listing, &err), &err);
    for (int i = 0; i < count; i++) {
        const char *at = strstr(good, cases[i][0]);
        assert_string_equal(at ? cases[i][0] : "", cases[i][0]);
        const char *text = arena_printf(&a, "%.*s%s%s", (int)(at - good), good, cases[i][1],
                                        at + strlen(cases[i][0]));
        assert_refused(tile_parse(text, strlen(text), &a, &listing, &err), &err, cases[i][2]);
    }
    arena_free(&a);
}

TEST(bad_text_is_refused) {
    static const char *const cases[][3] = {
        {"tiles 1", "tiles 2", "line 1, column 7: expected '1', found '2'"},
        {"block b1", "block 1", "expected 'b' and a number"},
        {"p0 at add(mul(i0, 512), i2)", "p0[i0, i2]", "line 10, column 10: expected 'at'"},
        {"  machine", "  engine", "expected 'machine'"},
        {" threads=256", "", "expected 'threads='"},
        {"i0 < 1000 grid", "i0 < 999 grid", "999 is not from 1000 to 1000"},
        {"grid tile=128", "grid tile=64", "the layout holds 128 points, not 64"},
        {"8 threads by 4", "8 threads by 3", "powers of two"},
        {"8 threads by 4", "8 lanes", "expected 'registers' or 'threads'"},
        {"among=[4 threads]", "among=[4 registers]", "expected only threads"},
        {"by=tma", "by=post", "expected a value of 'by'"},
        {"wgmma.bf16", "wgmma.fp8", "expected an atom's name"},
        {"pending=1", "pending=1 pending=1", "expected another field of 'await'"},
        {"pending=1", "slots=1", "expected another field of 'await', found 'slots'"},
        {"t4 = stream", "t3 = stream", "a tile that is not defined yet"},
        {"t4 = stream", "stream", "expected a tile's name"},
        {"    mma", "    t5 = mma", "expected an operator that makes a tile"},
        {"a=t3", "a=t30", "line 28, column 27: t30 is not defined"},
        {"a=t3", "a=v6", "expected a tile"},
        {"of=v6", "of=v7", "a node that is defined above"},
    };
    assert_each_refused(cases, COUNT_OF(cases));
}

TEST(broken_layouts_and_memory_are_refused) {
    static const char *const cases[][3] = {
        {"threads=256", "threads=192", "192 threads are no power of two"},
        {"threads=256", "threads=128", "the layout of i0 needs more than 128 threads"},
        {"128 [8 threads by 4, 2 registers, 8 threads by 32]",
         "64 [8 threads by 4, 2 registers, 8 threads by 16]", "reads a thread's bit twice"},
        {"[2 threads by 128]", "[2 threads by 64]", "i1 lies on the same threads"},
        {"whole tile=64 [2 registers, 4 threads, 8 registers]",
         "whole tile=32 [2 registers, 4 threads, 4 registers]", "holds 32 of 64 points"},
        {"i2 < 512 loop", "i2 < 512 grid", "i2 is no loop's axis"},
        {"i3 < 64 whole", "i3 < 64 grid", "it reduces i3, which is dealt to the blocks"},
        {"width=4", "width=8", "a thread holds no vectors of 8"},
        {"arch=90", "arch=89", "sm_89 has no wgmma.bf16"},
        {" tma\n", "\n", "TMA cannot fill it"},
        {" loaders=128", "", "there are no loaders"},
        {"panels=4", "panels=3", "a slot does not hold its tile"},
        {"offset_bytes=65536", "offset_bytes=64512",
         "line 27, column 5: operator 4 (stream): its ring overlaps"},
        {"offset_bytes=65536", "offset_bytes=65408", "not aligned to 1024 bytes"},
        {"offset_bytes=65536", "offset_bytes=66560", "it ends past the rings'"},
        {"shared_bytes=197632", "shared_bytes=196736", "it needs 196740 bytes of shared memory"},
        {"shared_bytes=232448", "shared_bytes=101376", "and the machine has 101376"},
        {"scratch_bytes=32", "scratch_bytes=16", "it needs 32 bytes of scratch"},
        {"scratch_bytes=32", "scratch_bytes=28", "barriers are not aligned"},
    };
    assert_each_refused(cases, COUNT_OF(cases));
}

TEST(broken_data_flow_is_refused) {
    static const char *const cases[][3] = {
        {"a=t3", "a=t1", "an operand is a carry"},
        {" b=t4", "", "an operand is missing"},
        {"uses=t9,t7", "uses=t3,t7", "its load is not in scope"},
        {"uses=t9,t7", "uses=t7", "it evaluates a load that none of its uses holds"},
        {"uses=t9,t7", "uses=t9", "it evaluates a sum that none of its uses holds"},
        {"t3 = load[i0, i1]", "t3 = load[i1]", "it evaluates a node over other indices"},
        {"  t7 = result[i0]", "  t7 = result[i0, i1]", "no loop over i1 is open"},
        {"    reduce[i0, i1] of=v7 into=t1 along=i1 uses=t3\n",
         "loop over=i1\nreduce[i0, i1] of=v7 into=t1 along=i1 uses=t3\nend\n",
         "its load is from outside this loop over i1"},
        {"  join[i0] into=t1 among=[128 threads]\n", "", "its carry has not been joined"},
        {"among=[128 threads]", "among=[256 threads]", "it joins copies"},
        {"  end\n", "", "a loop has no end"},
        {"  end\n", "end\nend\n", "no loop is open"},
        {"  store[i0] number=1 of=v9 type=f32 along=i0 uses=t7\n", "", "store 1 is never done"},
        {"number=1", "number=0", "store 0 is out of turn"},
        {"number=1 of=v9", "number=1 of=v8", "it differs from store 1"},
        {"uses=t9,t7\n  end\n", "uses=t9,t7\nstore[i0] number=1 of=v9 type=f32 uses=t7\nend\n",
         "each step over i1 would do it again"},
    };
    assert_each_refused(cases, COUNT_OF(cases));
}

TEST(broken_pipelines_are_refused) {
    static const char *const cases[][3] = {
        {"pending=1 frees=t3,t4 lags", "pending=1 frees=t3,t4", "a slot that a product reads"},
        {"pending=1 frees=t3,t4", "pending=2 frees=t3,t4", "a slot that a product reads"},
        {"frees=t3,t4", "frees=t3", "operator 4 (stream): it is not freed once"},
        {"frees=t3,t4", "frees=t3,t4,t4", "a slot that a product reads"},
        {"    await for=t1 pending=1 frees=t3,t4 lags\n", "", "a product is not awaited"},
        {"slots=4", "slots=1", "it waits for a slot while it holds all 1"},
        {"slots=6 offset_bytes=114688", "slots=1 offset_bytes=114688", "lags has one slot"},
        {"end frees=t1", "end", "operator 1 (stream): it is not freed once"},
        {"end frees=t1", "end frees=t1,t1", "it frees a slot that is not held"},
        {"frees=t6", "frees=t6,t1", "its stream has been freed"},
        {"for=t5 pending=1 frees=t6", "for=t5 pending=2 frees=t6", "a slot that a product reads"},
        {"    await for=t5 pending=1 frees=t6\n", "", "its carry has not been awaited"},
        {"    await for=t3 frees=t8 lags\n", "", "operator 14 (scale): its carry has not been"},
        {"    await for=t3 frees=t8 lags\n    scale[i0, i1] into=t3 by=t13\n", "",
         "it overwrites what a product reads"},
        {"\"wgmma.bf16\" lags", "\"wgmma.bf16\"", "its convert is not in scope"},
        {"offset_bytes=114688 lags", "offset_bytes=114688", "is not"},
        {"uses=t8", "uses=t8 lags", "it lags outside a loop"},
    };
    assert_each_refused(cases, COUNT_OF(cases));
}

/* Under the sanitizers, this shows that the checker trusts nothing that the parser lets through. */
TEST(a_dropped_word_gives_a_located_error_or_none) {
    arena a = {0};
    fata_error err;
    const char *good = read_written(&a);
    int words = 0;
    int refused = 0;
    for (const char *at = strchr(good, ' '); at; at = strchr(at + 1, ' ')) {
        size_t length = strcspn(at + 1, " \n");
        arena own = {0};
        tile_listing listing;
        const char *text = arena_printf(&own, "%.*s%s", (int)(at - good), good, at + 1 + length);
        words += length > 0;
        if (length && tile_parse(text, strlen(text), &own, &listing, &err) != FATA_OK) {
            assert_mentions(&err, "line ");
            refused++;
        }
        arena_free(&own);
    }
    assert_true(refused > words / 2);
    arena_free(&a);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stated_schedules_print_as_stored),
        cmocka_unit_test(a_chunks_rows_are_no_vectors),
        cmocka_unit_test(tma_reads_no_terms_past_a_share),
        cmocka_unit_test(drawn_schedules_parse_back),
        cmocka_unit_test(the_tiles_of_wide_steps_parse_back),
        cmocka_unit_test(the_cpus_tiles_parse_and_pass_the_check),
        cmocka_unit_test(bad_text_is_refused),
        cmocka_unit_test(broken_layouts_and_memory_are_refused),
        cmocka_unit_test(broken_data_flow_is_refused),
        cmocka_unit_test(broken_pipelines_are_refused),
        cmocka_unit_test(a_dropped_word_gives_a_located_error_or_none),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
