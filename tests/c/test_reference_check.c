/* The reference check: right programs pass every round, and each kind of fault shows in its round.
 */
#include "checks.h"

#include <math.h>

#include "backend/cpu/cpu.h"
#include "base/util.h"
#include "compile/compile.h"
#include "compile/reference_inputs.h"
#include "ir/text/parse.h"
#include "sample_random.h"

/* A wrong program's error is above this. */
static const double WRONG = 0.1;

static bool is_right(check_error error) {
    return reference_check_accepts(error, (check_error){0});
}

#define ATTENTION                                                                     \
    "input q: bf16[2, 3, 16]\ninput k: bf16[2, 200, 16]\ninput v: bf16[2, 200, 16]\n" \
    "s = matmul(q, transpose(k)) / 4\n"

/* The pages have gaps behind each row, and the last page of a request is not full. */
#define CACHE(paging)                                                               \
    "step position: i32[5]\nstep request: i32[5]\ninput table: i32[3, 7]\n"         \
    "input x: bf16[5, 24]\nweight w: bf16[12, 24]\nstate c: f32[3, 100, 12]" paging \
    "\nh = linear(x, w)\nnow = reshape(position, [5, 1, 1])\n"
#define PAGED CACHE(" paged(table, 16)")
#define ATTEND(position, mask)                                      \
    "k = gather(append(c, request, " position ", h), 0, request)\n" \
    "s = matmul(reshape(h, [5, 1, 12]), transpose(k)) / 4\n"        \
    "output y = matmul(softmax(select(" mask ", s, -inf), -1), k)\n"
#define CAUSAL "iota(100) <= now"

static graph *parse(const char *body, arena *a) {
    const char *text = arena_printf(a, "fata 1\n%s\n", body);
    graph *g;
    fata_error err;
    assert_ok(program_parse(text, strlen(text), a, &g, &err), &err);
    return g;
}

/* Checks `candidate` against the reference of `g`, before and after it is timed. */
static void check_graphs(const graph *g, const graph *candidate, check_error *errors) {
    arena a = {0};
    fata_error err;
    backend *b;
    plan plans[2];
    program *p;
    assert_ok(cpu_open(&(cpu_options){.threads = 3, .shuffle_seed = 1}, &b, &err), &err);
    compile_target target = target_for_calls(b->target);
    assert_ok(compile_graph(g, &target, COMPILE_UNVERIFIED, &a, &plans[0], &err), &err);
    assert_ok(compile_graph(candidate, &target, COMPILE_UNVERIFIED, &a, &plans[1], &err), &err);
    assert_ok(b->calls->load(b, &plans[1], NULL, &(program_options){.next_tokens = -1}, &p, &err),
              &err);
    reference_check *r = reference_check_new(g, plans[0].mugraph, b, 1);
    check_error again[ROUND_COUNT];
    double ns = 0;
    assert_ok(reference_check_run(r, p, errors, &err), &err);
    assert_ok(reference_check_time(r, p, &ns, &err), &err);
    assert_ok(reference_check_run(r, p, again, &err), &err);
    assert_true(ns > 0);
    assert_memory_equal(errors, again, sizeof again);
    reference_check_free(r);
    b->calls->unload(p);
    b->calls->close(b);
    arena_free(&a);
}

static void check_programs(const char *text, const char *candidate, check_error *errors) {
    arena a = {0};
    check_graphs(parse(text, &a), parse(candidate, &a), errors);
    arena_free(&a);
}

TEST(right_programs_pass_the_rounds_that_they_have) {
    static const struct {
        const char *text;
        bool large, brief;
    } programs[] = {
        {ATTENTION "output y = bf16(matmul(softmax(s, -1), v))", true, false},
        {PAGED ATTEND("position", CAUSAL), true, true},
        {CACHE("") ATTEND("position", CAUSAL), true, true},
        {"input n: i32[4]\nweight e: f16[50, 9]\nweight w: f16[9, 7]\n"
         "s = matmul(gather(e, 0, n), w)\noutput y = s\noutput best = argmax(s, 1)",
         false, false},
        {"input x: f32[4, 9]\ninput n: i32[4, 1]\n"
         "output y = sum(select(iota(9) < n, log(x), 0), 1)",
         true, true},
        /* The large round's results do not fit their type. */
        {"input x: f16[64]\noutput y = x * x * x", true, false},
    };
    for (int i = 0; i < COUNT_OF(programs); i++) {
        check_error errors[ROUND_COUNT];
        const bool played[ROUND_COUNT] = {true, programs[i].large, programs[i].brief};
        check_programs(programs[i].text, programs[i].text, errors);
        for (int round = 0; round < ROUND_COUNT; round++) {
            if (!is_right(errors[round]) || (errors[round].norm > 0) != played[round]) {
                fail_msg("program %d has the error %g in round %d", i, errors[round].norm, round);
            }
        }
    }
}

TEST(random_graphs_pass) {
    enum { SEEDS = 60 };
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        sample *s = sample_random(seed);
        check_error errors[ROUND_COUNT];
        check_graphs(s->graph, s->graph, errors);
        if (!is_right(errors[ROUND_PLAIN])) {
            fail_msg("seed %d has the error %g", (int)seed, errors[ROUND_PLAIN].norm);
        }
        sample_free(s);
    }
}

TEST(a_wrong_result_is_caught) {
    check_error errors[ROUND_COUNT];
    check_programs(ATTENTION "output y = matmul(softmax(s, -1), v)",
                   ATTENTION "output y = matmul(softmax(s * 2, -1), v)", errors);
    assert_true(errors[ROUND_PLAIN].norm > WRONG);
    check_programs(ATTENTION "output y = argmax(s, -1)", ATTENTION "output y = argmax(-s, -1)",
                   errors);
    assert_true(errors[ROUND_PLAIN].norm > WRONG);
}

TEST(an_overflow_shows_in_the_large_round) {
    check_error errors[ROUND_COUNT];
    check_programs(ATTENTION "output y = softmax(s, -1)",
                   ATTENTION "output y = exp(s) / sum(exp(s), -1)", errors);
    assert_true(is_right(errors[ROUND_PLAIN]));
    assert_true(errors[ROUND_LARGE].spoilt > 0);
}

TEST(an_overflow_is_refused_however_inexact_the_default_is) {
    check_error inexact = {.norm = 0.5, .excess = 100};
    assert_true(reference_check_accepts(inexact, inexact));
    assert_false(reference_check_accepts((check_error){.spoilt = 1}, inexact));
    assert_false(reference_check_accepts((check_error){.spoilt = 9}, (check_error){.spoilt = 2}));
}

TEST(each_type_has_its_own_tolerance) {
    static const struct {
        const char *type, *factor;
        bool right;
    } cases[] = {{"bf16", "1.001", true}, {"bf16", "1.01", false},    {"f16", "1.0001", true},
                 {"f16", "1.001", false}, {"f32", "1.0000001", true}, {"f32", "1.00001", false}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        arena a = {0};
        const char *type = cases[i].type;
        const char *start =
            arena_printf(&a, "input x: %s[4, 64]\nweight w: %s[32, 64]\noutput y = %s(linear(x, w)",
                         type, type, type);
        check_error errors[ROUND_COUNT];
        check_programs(arena_printf(&a, "%s)", start),
                       arena_printf(&a, "%s * %s)", start, cases[i].factor), errors);
        assert_int_equal(is_right(errors[ROUND_PLAIN]), cases[i].right);
        arena_free(&a);
    }
}

TEST(a_fault_at_short_contexts_shows_in_the_short_round) {
    check_error errors[ROUND_COUNT];
    check_programs(PAGED ATTEND("position", CAUSAL),
                   PAGED ATTEND("position", "iota(100) <= maximum(now, 30)"), errors);
    assert_true(is_right(errors[ROUND_PLAIN]));
    assert_true(errors[ROUND_SHORT].norm > WRONG);
}

TEST(wrong_appends_are_caught) {
    static const char right[] = PAGED "d = append(c, request, position, h)\noutput y = h";
    check_error errors[ROUND_COUNT];
    check_programs(right, PAGED "d = append(c, request, position, h * 1.5)\noutput y = h", errors);
    assert_true(fabs(errors[ROUND_PLAIN].norm - 0.5) < 0.01);
    check_programs(right, PAGED "d = append(c, request, position - 1, h)\noutput y = h", errors);
    assert_true(errors[ROUND_PLAIN].spoilt > 0);
}

static const draw_rule *rule_of(const graph *g, const draw_rule *rules, const char *name) {
    node_id id = 1;
    while (graph_node(g, id)->op != OP_INPUT || strcmp(graph_node(g, id)->name, name) != 0) {
        id++;
    }
    return &rules[id];
}

TEST(a_layers_inputs_are_drawn_by_their_uses) {
    arena a = {0};
    graph *g;
    fata_error err;
    assert_ok(program_read("examples/layer.fata", &a, &g, &err), &err);
    const draw_rule *rules = draw_rules(g, &a);
    assert_true(rule_of(g, rules, "down")->deviation == 1 / sqrt(8192));
    assert_true(rule_of(g, rules, "ffn_gain")->mean == 1);
    /* Queries are normalised, so the keys alone must make the scores large. */
    assert_true(rule_of(g, rules, "keys")->large == 64);
    assert_int_equal(rule_of(g, rules, "position")->kind, DRAW_POSITION);
    assert_int_equal(rule_of(g, rules, "request")->bound, 8);
    arena_free(&a);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(right_programs_pass_the_rounds_that_they_have),
        cmocka_unit_test(random_graphs_pass),
        cmocka_unit_test(a_wrong_result_is_caught),
        cmocka_unit_test(an_overflow_shows_in_the_large_round),
        cmocka_unit_test(an_overflow_is_refused_however_inexact_the_default_is),
        cmocka_unit_test(each_type_has_its_own_tolerance),
        cmocka_unit_test(a_fault_at_short_contexts_shows_in_the_short_round),
        cmocka_unit_test(wrong_appends_are_caught),
        cmocka_unit_test(a_layers_inputs_are_drawn_by_their_uses),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
