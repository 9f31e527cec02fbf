/* The reference interpreter, against values that come from the operators' definitions. */
#include "checks.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "ir/compose.h"
#include "reference_run.h"
#include "sample.h"

#define VALUES(...) (double[]){__VA_ARGS__}, COUNT_OF(((double[]){__VA_ARGS__}))

static node_id given(sample *s, tensor_role role, dtype type, shape extents, const double *values,
                     int count) {
    node_id x = graph_input(s->graph, role, "x", type, extents);
    assert_int_equal(shape_elements(&extents), count);
    memcpy(sample_values(s, x), values, sizeof(double) * (size_t)count);
    return x;
}

#define REALS(s, extents, ...) given(s, ROLE_INPUT, DTYPE_F32, extents, VALUES(__VA_ARGS__))
#define INTEGERS(s, extents, ...) given(s, ROLE_INPUT, DTYPE_I32, extents, VALUES(__VA_ARGS__))

static void assert_node(sample *s, node_id x, shape extents, const double *expected, int count) {
    const graph *g = s->graph;
    fata_error err;
    assert_ok(graph_check(g, &err), &err);
    double **values = ARENA_NEW(&s->arena, double *, g->nodes.count);
    memcpy(values, s->values.at, sizeof *values * (size_t)s->values.count);
    assert_ok(reference_run(g, values, &err), &err);
    assert_true(shape_equal(&graph_node(g, x)->shape, &extents));
    assert_int_equal(shape_elements(&extents), count);
    for (int i = 0; i < count; i++) {
        if (!(fabs(values[x][i] - expected[i]) <= 1e-14 * fmax(1, fabs(expected[i])))) {
            fail_msg("%s[%d] is %.17g, expected %.17g", op_table[graph_node(g, x)->op].name, i,
                     values[x][i], expected[i]);
        }
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (graph_node(g, id)->op != OP_INPUT) {
            free(values[id]);
        }
    }
}

static double gelu_by_tanh(double x) {
    return 0.5 * x * (1 + tanh(sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
}

TEST(real_functions_have_their_known_values) {
    const double ln3 = 1.0986122886681098;
    /* Of the normal distribution, below 1. */
    const double mass = 0.8413447460685429;
    const struct {
        op_kind op;
        double at[2], is[2];
    } cases[] = {
        {OP_NEG, {2, -3}, {-2, 3}},
        {OP_SQRT, {6.25, 2}, {2.5, M_SQRT2}},
        {OP_RSQRT, {16, 2}, {0.25, M_SQRT1_2}},
        {OP_EXP, {1, -INFINITY}, {M_E, 0}},
        {OP_LOG, {2, 10}, {M_LN2, M_LN10}},
        {OP_TANH, {M_LN2, -ln3}, {0.6, -0.8}},
        {OP_SIN, {M_PI / 6, -M_PI / 2}, {0.5, -1}},
        {OP_COS, {M_PI / 3, M_PI}, {0.5, -1}},
        {OP_RELU, {-2, 3}, {0, 3}},
        {OP_SIGMOID, {ln3, -1000}, {0.75, 0}},
        {OP_SILU, {ln3, -ln3}, {0.75 * ln3, -0.25 * ln3}},
        {OP_GELU, {1, -1}, {mass, mass - 1}},
        {OP_GELU_TANH, {0.7, -2}, {gelu_by_tanh(0.7), gelu_by_tanh(-2)}},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        sample *s = sample_new(0);
        node_id x = given(s, ROLE_INPUT, DTYPE_F32, SHAPE(2), cases[i].at, 2);
        assert_node(s, graph_unary(s->graph, cases[i].op, x), SHAPE(2), cases[i].is, 2);
        sample_free(s);
    }
}

TEST(binary_operators_broadcast) {
    static const struct {
        op_kind op;
        double is[6];
    } cases[] = {
        {OP_ADD, {-5, -9, -3, 4, 0, 6}},          {OP_SUB, {-9, -5, -11, 0, 4, -2}},
        {OP_MUL, {-14, 14, -28, 4, -4, 8}},       {OP_MINIMUM, {-7, -7, -7, 2, -2, 2}},
        {OP_MAXIMUM, {2, -2, 4, 2, 2, 4}},        {OP_LESS, {1, 1, 1, 0, 0, 1}},
        {OP_LESS_EQUAL, {1, 1, 1, 1, 0, 1}},      {OP_EQUAL, {0, 0, 0, 1, 0, 0}},
        {OP_QUOTIENT, {-3, 0, -1, 1, 0, 0}},      {OP_REMAINDER, {-1, 0, -3, 0, 0, 2}},
        {OP_DIV, {-3.5, 3.5, -1.75, 1, -1, 0.5}},
    };
    for (int i = 0; i < 2 * COUNT_OF(cases); i++) {
        op_kind op = cases[i / 2].op;
        dtype type = i % 2 && op_table[op].takes_reals ? DTYPE_F32 : DTYPE_I32;
        sample *s = sample_new(0);
        node_id a = given(s, ROLE_INPUT, type, SHAPE(2, 1), VALUES(-7, 2));
        node_id b = INTEGERS(s, SHAPE(3), 2, -2, 4);
        assert_node(s, graph_binary(s->graph, op, a, b), SHAPE(2, 3), cases[i / 2].is, 6);
        sample_free(s);
    }
}

TEST(choices_casts_and_leaves) {
    sample *s = sample_new(0);
    graph *g = s->graph;
    node_id x = REALS(s, SHAPE(4), -2.7, 0, 0.9, 1e12);
    node_id low = graph_real(g, -1);
    node_id high = graph_integer(g, 5);
    assert_node(s, graph_ternary(g, OP_CLAMP, x, low, high), SHAPE(4), VALUES(-1, 0, 0.9, 5));
    assert_node(s, graph_ternary(g, OP_SELECT, x, low, high), SHAPE(4), VALUES(-1, 5, -1, -1));
    assert_node(s, graph_cast(g, x, DTYPE_BF16), SHAPE(4), VALUES(-2.7, 0, 0.9, 1e12));
    node_id whole = graph_cast(g, x, DTYPE_I32);
    assert_node(s, whole, SHAPE(4), VALUES(-2, 0, 0, INT32_MAX));
    assert_node(s, graph_binary(g, OP_ADD, whole, high), SHAPE(4),
                VALUES(3, 5, 5, INT32_MIN + 4.0));
    node_id wide = graph_binary(g, OP_ADD, graph_cast(g, whole, DTYPE_I64), high);
    assert_node(s, wide, SHAPE(4), VALUES(3, 5, 5, INT32_MAX + 5.0));
    assert_node(s, graph_cast(g, REALS(s, SHAPE(1), NAN), DTYPE_I32), SHAPE(1), VALUES(0));
    assert_node(s, graph_iota(g, 3), SHAPE(3), VALUES(0, 1, 2));
    sample_free(s);
}

TEST(views_move_elements) {
    sample *s = sample_new(0);
    graph *g = s->graph;
    node_id x = REALS(s, SHAPE(2, 3), 1, 2, 3, 4, 5, 6);
    assert_node(s, graph_reshape(g, x, SHAPE(3, 2)), SHAPE(3, 2), VALUES(1, 2, 3, 4, 5, 6));
    node_id cube = graph_reshape(g, graph_iota(g, 12), SHAPE(2, 3, 2));
    assert_node(s, graph_transpose(g, cube, SHAPE(1, 2, 0)), SHAPE(3, 2, 2),
                VALUES(0, 6, 1, 7, 2, 8, 3, 9, 4, 10, 5, 11));
    node_id part = graph_slice(g, x, -1, 1, 2);
    assert_node(s, part, SHAPE(2, 2), VALUES(2, 3, 5, 6));
    assert_node(s, graph_repeat(g, part, 0, 2), SHAPE(4, 2), VALUES(2, 3, 2, 3, 5, 6, 5, 6));
    assert_node(s, graph_concat(g, part, x, 1), SHAPE(2, 5), VALUES(2, 3, 1, 2, 3, 5, 6, 4, 5, 6));
    node_id places = INTEGERS(s, SHAPE(2, 2), 1, -5, 99, 0);
    assert_node(s, graph_gather(g, x, 1, places), SHAPE(2, 2, 2), VALUES(2, 1, 3, 1, 5, 4, 6, 4));
    assert_node(s, graph_gather(g, x, 0, graph_integer(g, 1)), SHAPE(3), VALUES(4, 5, 6));
    sample_free(s);
}

TEST(reducers_and_products) {
    sample *s = sample_new(0);
    graph *g = s->graph;
    node_id x = REALS(s, SHAPE(2, 3), -1, 5, 5, -4, -2, -3);
    assert_node(s, graph_reduce(g, OP_SUM, x, 0), SHAPE(1, 3), VALUES(-5, 3, 2));
    assert_node(s, graph_reduce(g, OP_MAX, x, -1), SHAPE(2, 1), VALUES(5, -2));
    assert_node(s, graph_reduce(g, OP_ARGMAX, x, 1), SHAPE(2, 1), VALUES(1, 1));
    node_id w = REALS(s, SHAPE(2, 3, 1), 1, 10, 100, 0, 1, -1);
    assert_node(s, graph_matmul(g, x, w), SHAPE(2, 2, 1), VALUES(549, -324, 0, 1));
    sample_free(s);
}

TEST(an_append_drops_rows_that_are_out_of_range) {
    sample *s = sample_new(0);
    node_id cache = given(s, ROLE_STATE, DTYPE_F32, SHAPE(2, 2, 2), VALUES(1, 2, 3, 4, 5, 6, 7, 8));
    node_id requests = INTEGERS(s, SHAPE(4), 1, -1, 0, 0);
    node_id positions = INTEGERS(s, SHAPE(4), 0, 0, 2, 1);
    node_id rows = REALS(s, SHAPE(4, 2), 10, 11, 20, 21, 30, 31, 40, 41);
    assert_node(s, graph_append(s->graph, cache, requests, positions, rows), SHAPE(2, 2, 2),
                VALUES(1, 2, 40, 41, 10, 11, 7, 8));
    sample_free(s);
}

/* An insertion sort, in which equal values keep their order. */
static void sort_places(const double *values, int count, double *places) {
    for (int i = 0; i < count; i++) {
        int at = i;
        for (; at > 0 && values[(int)places[at - 1]] < values[i]; at--) {
            places[at] = places[at - 1];
        }
        places[at] = i;
    }
}

TEST(top_k_is_the_start_of_a_stable_sort) {
    enum { ROWS = 3, MOST = 40 };
    for (uint64_t seed = 0; seed < 100; seed++) {
        sample *s = sample_new(seed);
        int count = sample_draw(s, 1, MOST);
        int k = sample_draw(s, 1, count);
        int levels = SAMPLE_PICK(s, 0, 2, 1000);
        double x[ROWS * MOST] = {0};
        double places[ROWS * MOST + MOST] = {0};
        double values[ROWS * MOST] = {0};
        for (int i = 0; i < ROWS * count; i++) {
            x[i] = sample_draw(s, -levels, levels);
        }
        for (ptrdiff_t row = 0; row < ROWS; row++) {
            sort_places(x + row * count, count, places + row * k);
            for (ptrdiff_t i = row * k; i < (row + 1) * k; i++) {
                values[i] = x[row * count + (int)places[i]];
            }
        }
        node_id input = given(s, ROLE_INPUT, DTYPE_F32, SHAPE(ROWS, count), x, ROWS * count);
        top_k top = graph_top_k(s->graph, input, k);
        assert_node(s, top.indices, SHAPE(ROWS, k), places, ROWS * k);
        assert_node(s, top.values, SHAPE(ROWS, k), values, ROWS * k);
        sample_free(s);
    }
}

TEST(top_k_orders_infinities_and_keeps_a_nan) {
    sample *s = sample_new(0);
    graph *g = s->graph;
    node_id x =
        REALS(s, SHAPE(3, 4), -INFINITY, 2, -INFINITY, INFINITY, 1, 5, NAN, 3, NAN, NAN, NAN, NAN);
    top_k top = graph_top_k(g, x, 3);
    assert_node(s, top.indices, SHAPE(3, 3), VALUES(3, 1, 0, 1, 3, 0, 0, 0, 0));
    node_id first = graph_slice(g, top.values, 1, 0, 1);
    assert_node(s, graph_binary(g, OP_EQUAL, first, first), SHAPE(3, 1), VALUES(1, 0, 0));
    sample_free(s);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(real_functions_have_their_known_values),
        cmocka_unit_test(binary_operators_broadcast),
        cmocka_unit_test(choices_casts_and_leaves),
        cmocka_unit_test(views_move_elements),
        cmocka_unit_test(reducers_and_products),
        cmocka_unit_test(an_append_drops_rows_that_are_out_of_range),
        cmocka_unit_test(top_k_is_the_start_of_a_stable_sort),
        cmocka_unit_test(top_k_orders_infinities_and_keeps_a_nan),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
