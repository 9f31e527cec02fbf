/* Random graphs on the CPU back end, and the harness itself. */
#include "checks.h"

#include <math.h>

#include "backend/cpu/cpu.h"
#include "base/util.h"
#include "sample_random.h"
#include "trial_judge.h"

enum { FIRST_SEED = 100, SEEDS = 240, CALLED_SEEDS = 96 };

TEST(random_graphs_cover_every_operator_and_match_the_reference) {
    int uses[OP_COUNT] = {0};
    for (int seed = FIRST_SEED; seed < FIRST_SEED + SEEDS; seed++) {
        fata_error err;
        sample *s = sample_random((uint64_t)seed);
        if (trial_run_cpu(s, seed / ROUTINE_SETS % CPU_SETUPS, (uint64_t)seed, &err) != FATA_OK) {
            fail_msg("seed %d: %s", seed, err.message);
        }
        for (node_id id = 1; id < s->graph->nodes.count; id++) {
            uses[graph_node(s->graph, id)->op]++;
        }
        sample_free(s);
    }
    for (int op = 0; op < OP_INDEX; op++) {
        if (!uses[op]) {
            fail_msg("no graph has %s", op_table[op].name);
        }
    }
}

TEST(random_graphs_match_the_reference_when_they_are_called) {
    for (int seed = FIRST_SEED; seed < FIRST_SEED + CALLED_SEEDS; seed++) {
        fata_error err;
        sample *s = sample_random((uint64_t)seed);
        if (trial_call_cpu(s, (uint64_t)seed, &err) != FATA_OK) {
            fail_msg("seed %d: %s", seed, err.message);
        }
        sample_free(s);
    }
}

static void assert_one_step_matches(sample *s) {
    fata_error err;
    LIST_PUSH(&s->arena, s->runs, idle_step(0));
    assert_ok(trial_run_cpu(s, 0, 0, &err), &err);
    sample_free(s);
}

TEST(an_integer_made_from_a_product_can_index_a_table) {
    sample *s = sample_new(0);
    graph *g = s->graph;
    node_id x = sample_fill(s, graph_input(g, ROLE_INPUT, "x", DTYPE_I32, SHAPE(3, 5)), 0, 2);
    node_id w = sample_fill(s, graph_input(g, ROLE_WEIGHT, "w", DTYPE_I32, SHAPE(5, 40)), 0, 2);
    node_id table = sample_fill(s, graph_input(g, ROLE_WEIGHT, "t", DTYPE_F32, SHAPE(9)), 0, 1);
    x = graph_cast(g, x, DTYPE_F32);
    node_id places = graph_cast(g, graph_matmul(g, x, graph_cast(g, w, DTYPE_F32)), DTYPE_I32);
    graph_mark_output(g, graph_gather(g, table, 0, places), "y");
    assert_one_step_matches(s);
}

/* Each sum has an extent, and so an index, of its own. */
TEST(a_total_of_many_sums_is_cut_into_kernels) {
    sample *s = sample_new(0);
    graph *g = s->graph;
    node_id x = sample_fill(s, graph_input(g, ROLE_INPUT, "x", DTYPE_F32, SHAPE(3, 200)), 1, 1);
    node_id total = graph_real(g, 0);
    for (int count = 2; count < 200; count++) {
        node_id sum = graph_reduce(g, OP_SUM, graph_slice(g, x, 1, 0, count), 1);
        total = graph_binary(g, OP_ADD, total, sum);
    }
    graph_mark_output(g, total, "y");
    assert_one_step_matches(s);
}

/* Nested in one kernel, these loops would never end. */
TEST(a_chain_of_sums_is_cut_into_kernels) {
    sample *s = sample_new(0);
    graph *g = s->graph;
    node_id w = sample_fill(s, graph_input(g, ROLE_WEIGHT, "w", DTYPE_F32, SHAPE(30, 30)), 0, 0.2);
    node_id x = sample_fill(s, graph_input(g, ROLE_INPUT, "x", DTYPE_F32, SHAPE(30)), 0, 1);
    for (int i = 0; i < 12; i++) {
        x = graph_reshape(g, graph_reduce(g, OP_SUM, graph_binary(g, OP_MUL, w, x), 1), SHAPE(30));
    }
    graph_mark_output(g, x, "y");
    assert_one_step_matches(s);
}

TEST(attention_reads_values_that_are_appended_from_its_keys) {
    sample *s = sample_new(0);
    graph *g = s->graph;
    node_id places = graph_iota(g, 2);
    node_id x = sample_fill(s, graph_input(g, ROLE_INPUT, "x", DTYPE_F32, SHAPE(2, 4)), 0, 1);
    node_id k = sample_fill(s, graph_input(g, ROLE_STATE, "k", DTYPE_F32, SHAPE(2, 9, 4)), 0, 1);
    node_id v = sample_fill(s, graph_input(g, ROLE_STATE, "v", DTYPE_F32, SHAPE(2, 9, 4)), 0, 1);
    k = graph_append(g, k, places, places, x);
    v = graph_append(g, v, places, places, graph_gather(g, k, 1, graph_integer(g, 1)));
    x = graph_reshape(g, x, SHAPE(2, 1, 4));
    node_id e = graph_unary(g, OP_EXP, graph_matmul(g, x, graph_transpose(g, k, SHAPE(0, 2, 1))));
    node_id weights = graph_binary(g, OP_DIV, e, graph_reduce(g, OP_SUM, e, -1));
    graph_mark_output(g, graph_matmul(g, weights, v), "y");
    assert_one_step_matches(s);
}

TEST(a_plan_for_other_threads_is_refused) {
    sample *s = sample_random(FIRST_SEED);
    fata_error err;
    trial_options options = {.target = &gpu_like_target};
    assert_ok(cpu_open(&(cpu_options){.threads = 2}, &options.backend, &err), &err);
    assert_refused(trial_run(s, &options, &err), &err, "132 workers, but there are 2 threads");
    options.backend->calls->close(options.backend);
    sample_free(s);
}

static bool passes(dtype type, precision p, double found) {
    comparison c = {"y", type, p, 2, (double[]){100, found}, (bool[2]){0}, 2e-2};
    return judge_values(&c, (double[]){100, 100}, NULL) == FATA_OK;
}

TEST(the_judge_notices_errors) {
    assert_true(passes(DTYPE_F32, PRECISION_FLOAT, 100.01));
    assert_false(passes(DTYPE_F32, PRECISION_FLOAT, 100.03));
    assert_true(passes(DTYPE_BF16, PRECISION_FLOAT, 100.25));
    assert_false(passes(DTYPE_BF16, PRECISION_FLOAT, 100.5));
    assert_true(passes(DTYPE_F32, PRECISION_TENSOR_CORE, 102.7));
    assert_false(passes(DTYPE_F32, PRECISION_TENSOR_CORE, 102.9));
    for (precision p = PRECISION_FLOAT; p <= PRECISION_TENSOR_CORE; p++) {
        assert_false(passes(DTYPE_F32, p, NAN));
        assert_false(passes(DTYPE_I32, p, 101));
        for (int found = -1; found <= 3; found++) {
            comparison c = {"y", DTYPE_I32, p, 1, (double[]){found}, (bool[1]){0}, 1e-3};
            bool accepted = judge_argmax(&c, &SHAPE(3), 0, (double[]){4, 5, 4.99}, NULL) == FATA_OK;
            assert_int_equal(accepted, found == 1 || (found == 2 && p == PRECISION_TENSOR_CORE));
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(random_graphs_cover_every_operator_and_match_the_reference),
        cmocka_unit_test(random_graphs_match_the_reference_when_they_are_called),
        cmocka_unit_test(an_integer_made_from_a_product_can_index_a_table),
        cmocka_unit_test(a_total_of_many_sums_is_cut_into_kernels),
        cmocka_unit_test(a_chain_of_sums_is_cut_into_kernels),
        cmocka_unit_test(attention_reads_values_that_are_appended_from_its_keys),
        cmocka_unit_test(a_plan_for_other_threads_is_refused),
        cmocka_unit_test(the_judge_notices_errors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
