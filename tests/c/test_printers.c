/* The text of each level for one small graph. */
#include "golden.h"

#include <math.h>

#include "compile/compile.h"

/* Attention of one head over a paged cache, and a ranked product. */
static graph *small_graph(arena *a) {
    graph *g = graph_new(a);
    node_id position = graph_step_input(g, STEP_POSITION, 2);
    node_id request = graph_step_input(g, STEP_REQUEST, 2);
    node_id pages = graph_input(g, ROLE_INPUT, "pages", DTYPE_I32, SHAPE(3, 2));
    node_id cache = graph_paged_state(g, "cache", DTYPE_BF16, SHAPE(3, 8, 6), pages, 4);
    node_id x = graph_input(g, ROLE_INPUT, "x", DTYPE_F32, SHAPE(2, 6));
    node_id w = graph_input(g, ROLE_WEIGHT, "w", DTYPE_F16, SHAPE(10, 6));
    graph_scope(g, "attention");
    node_id context = graph_gather(g, graph_append(g, cache, request, position, x), 0, request);
    node_id query = graph_reshape(g, x, SHAPE(2, 1, 6));
    node_id scores = graph_matmul(g, query, graph_transpose(g, context, SHAPE(0, 2, 1)));
    node_id last = graph_reshape(g, position, SHAPE(2, 1, 1));
    node_id seen = graph_binary(g, OP_LESS_EQUAL, graph_iota(g, 8), last);
    scores = graph_ternary(g, OP_SELECT, seen, scores, graph_real(g, -INFINITY));
    node_id e = graph_unary(g, OP_EXP, scores);
    x = graph_matmul(g, graph_binary(g, OP_DIV, e, graph_reduce(g, OP_SUM, e, -1)), context);
    graph_scope(g, "head");
    x = graph_reshape(g, x, SHAPE(2, 6));
    w = graph_transpose(g, graph_slice(g, w, 0, 1, 9), SHAPE(1, 0));
    graph_mark_output(g, graph_reduce(g, OP_ARGMAX, graph_matmul(g, x, w), -1), "next");
    return g;
}

TEST(each_level_prints_its_golden_text) {
    arena a = {0};
    fata_error err;
    plan p;
    strbuf text = {0};
    const graph *g = small_graph(&a);
    compile_target target = {
        .fuse = {.workers = 2, .output_tile = 4, .position_tile = 4, .position_bytes = 2048}};
    assert_ok(compile_graph(g, &target, COMPILE_UNVERIFIED, &a, &p, &err), &err);
    graph_print(g, &text);
    assert_golden("tests/golden/small.fata", &text);
    mugraph_print(p.mugraph, &text);
    assert_golden("tests/golden/small.mugraph", &text);
    mugraph_print_dot(p.mugraph, &text);
    assert_golden("tests/golden/small.dot", &text);
    plan_print(&p, &text);
    assert_golden("tests/golden/small.plan", &text);
    arena_free(&a);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_level_prints_its_golden_text)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
