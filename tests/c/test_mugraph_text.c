/* A µGraph parses back from its text with nothing lost, and bad text is refused. */
#include "checks.h"

#include "backend/cpu/cpu.h"
#include "base/util.h"
#include "compile/compile.h"
#include "ir/text/mugraph_parse.h"
#include "ir/text/parse.h"
#include "passes/shard/merge.h"
#include "same_blocks.h"
#include "sample_decoder.h"
#include "sample_random.h"
#include "trial.h"
#include "verify/verify.h"

static void assert_parses_back(const graph *g, compile_target target, arena *a) {
    fata_error err;
    plan p;
    mugraph parsed;
    strbuf text = {0};
    assert_ok(compile_graph(g, &target, COMPILE_UNVERIFIED, a, &p, &err), &err);
    const mugraph *m = p.mugraph;
    mugraph_print(m, &text);
    assert_ok(mugraph_parse(text.text, text.length, a, &parsed, &err), &err);
    strbuf_free(&text);

    assert_true(mugraph_ranks(&parsed) == mugraph_ranks(m) && parsed.stage_count == m->stage_count);
    assert_true(parsed.launch.called == m->launch.called);
    assert_int_equal(parsed.launch.prefill_rows, m->launch.prefill_rows);
    assert_int_equal(parsed.codes.count, m->codes.count);
    for (int i = 0; i < m->codes.count; i++) {
        assert_same_block(parsed.codes.at[i], m->codes.at[i], a);
    }
    assert_int_equal(parsed.tensors.count, m->tensors.count);
    for (int i = 0; i < m->tensors.count; i++) {
        const mu_tensor *x = &parsed.tensors.at[i];
        const mu_tensor *y = &m->tensors.at[i];
        assert_string_equal(x->name, y->name);
        assert_memory_equal(&x->layout, &y->layout, sizeof x->layout);
        assert_true(x->node == y->node && x->writer == y->writer && x->owner == y->owner);
    }
    assert_int_equal(parsed.kernels.count, m->kernels.count);
    for (int i = 0; i < m->kernels.count; i++) {
        const mu_kernel *x = &parsed.kernels.at[i];
        const mu_kernel *y = &m->kernels.at[i];
        assert_string_equal(x->name, y->name);
        assert_true(x->code == y->code && x->stage == y->stage);
        assert_true(x->owner == y->owner && x->aside == y->aside);
        assert_memory_equal(x->args, y->args,
                            (size_t)m->codes.at[y->code]->params.count * sizeof(int));
    }
}

static graph *parse(const char *text, arena *a) {
    fata_error err;
    graph *g;
    assert_ok(program_parse(text, strlen(text), a, &g, &err), &err);
    return g;
}

TEST(random_graphs_parse_back) {
    for (uint64_t seed = 0; seed < 200; seed++) {
        sample *s = sample_random(seed);
        assert_parses_back(s->graph, seed % 2 ? gpu_like_target : cpu_target(3), &s->arena);
        sample_free(s);
    }
}

TEST(decoders_parse_back) {
    for (uint64_t seed = 0; seed < 12; seed++) {
        decoder_sizes sizes = decoder_sizes_of(seed);
        sample *s = sample_decoder(&sizes, seed);
        assert_parses_back(s->graph, gpu_like_target, &s->arena);
        sample_free(s);
    }
}

TEST(calls_and_ranks_parse_back) {
    arena a = {0};
    fata_error err;
    graph *g = parse("fata 1\ninput x: i64[3]\noutput y = maximum(x, -9223372036854775807 - 1)\n"
                     "output \"z\\n\" = f32(x) * -2 - 1e300",
                     &a);
    assert_parses_back(g, target_for_calls(gpu_like_target), &a);
    g = parse("fata 1\ninput x: f32[2, 8]\noutput y = allreduce(x * 2) + x", &a);
    assert_ok(merge_graphs((graph *[]){g, g, g}, 3, &a, &g, &err), &err);
    assert_parses_back(g, cpu_target(2), &a);
    arena_free(&a);
}

static const char ROW_SUMS[] = "mugraph 1 called\n"
                               "block b0\n"
                               "  p0 : input f32[4,8]\n"
                               "  p1 : output f32[4,1]\n"
                               "  i0 < 4\n"
                               "  i1 < 8\n"
                               "  cut i0 parts=2 tile=2\n"
                               "  v1 = mul(p0[i0, i1], 2.0)\n"
                               "  p1[i0, 0] = sum{i1}(v1)\n"
                               "tensor t0 \"x\" : input f32[4,8] node=1\n"
                               "tensor t1 \"y\" : output f32[4,1] node=4\n"
                               "stage 0 kernel \"y\" b0(t0, t1)\n";

static fata_status parse_changed(const char *old, const char *new, arena *a, mugraph *out,
                                 fata_error *err) {
    const char *at = strstr(ROW_SUMS, old);
    const char *text =
        arena_printf(a, "%.*s%s%s", (int)(at - ROW_SUMS), ROW_SUMS, new, at + strlen(old));
    return mugraph_parse(text, strlen(text), a, out, err);
}

TEST(the_verifier_judges_a_written_mugraph) {
    arena a = {0};
    fata_error err;
    const graph *g = parse("fata 1\ninput x: f32[4, 8]\noutput y = sum(x * 2.0, 1)", &a);
    for (int wrong = 0; wrong < 2; wrong++) {
        mugraph m;
        verdict found;
        assert_ok(parse_changed("2.0", wrong ? "3.0" : "2.0", &a, &m, &err), &err);
        verify_stages(g, &m, 1, &found);
        assert_int_equal(found.verdict, wrong ? FATA_DIFFERENT : FATA_EQUAL);
    }
    arena_free(&a);
}

TEST(bad_text_is_refused) {
    static const char *const cases[][3] = {
        {"mugraph 1", "mugraph 2", "line 1, column 9: expected '1', found '2'"},
        {"b0\n", "b1\n", "expected 'b0'"},
        {"input f32", "inlet f32", "expected a role"},
        {"[4,8]", "[4,0]", "0 is not from 1 to"},
        {"cut i0", "cut i2", "expected 'i' and a number below 2"},
        {"  v1 =", "  cut i0 parts=2 tile=2\n  v1 =", "i0 is cut twice"},
        {"[4,8]", "[4,8] format=int4/48", "a group has 32, 64 or 128 columns"},
        {"parts=2", "parts=3", "the cut of i0 does not fit its extent"},
        {"2.0", "2", "line 8, column 8: mul does not take operands of these types"},
        {"[i0, i1]", "[i0, 0.5]", "expected an integer, found a real"},
        {"[i0, i1]", "[i1, i0]", "subscript 0 of p0 can be out of range"},
        {"(v1)", "(v2)", "expected a node that is defined above"},
        {"sum{i1}(v1)", "v1", "the store to p1 has an unbound index"},
        {"  p1[i0, 0] = sum{i1}(v1)\n", "", "expected a store"},
        {"(t0, t1)", "(t0)", "expected ','"},
        {"(t0, t1)", "(t0, t2)", "expected 't' and a number below 2"},
        {"stage 0", "stage 1", "1 is not from 0 to 0"},
    };
    arena a = {0};
    fata_error err;
    mugraph m;
    for (int i = 0; i < COUNT_OF(cases); i++) {
        assert_refused(parse_changed(cases[i][0], cases[i][1], &a, &m, &err), &err, cases[i][2]);
    }
    for (size_t length = 0; length < sizeof ROW_SUMS - 2; length++) {
        /* A cut text is either refused, or has lost its kernel. */
        assert_true(mugraph_parse(ROW_SUMS, length, &a, &m, &err) != FATA_OK || !m.kernels.count);
    }
    arena_free(&a);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_graphs_parse_back),
        cmocka_unit_test(decoders_parse_back),
        cmocka_unit_test(calls_and_ranks_parse_back),
        cmocka_unit_test(the_verifier_judges_a_written_mugraph),
        cmocka_unit_test(bad_text_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
