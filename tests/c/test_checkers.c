/* The graph and µGraph checkers refuse bad input, and say why. */
#include "checks.h"

#include <math.h>

#include "ir/expr.h"
#include "passes/fuse/fuse.h"

static node_id reals(graph *g, shape s) {
    return graph_input(g, ROLE_INPUT, "x", DTYPE_F32, s);
}

static node_id integers(graph *g, shape s) {
    return graph_input(g, ROLE_INPUT, "i", DTYPE_I32, s);
}

static node_id append_to(graph *g, tensor_role role, shape rows, shape values) {
    node_id cache = graph_input(g, role, "cache", DTYPE_F16, SHAPE(2, 8, 4));
    node_id places = integers(g, rows);
    graph_append(g, cache, places, places, reals(g, values));
    return cache;
}

/* Runs the statement on a new graph `g`, whose node `x` is f32[2,3]. */
#define ASSERT_BAD_GRAPH(statement, text)                 \
    do {                                                  \
        arena a = {0};                                    \
        fata_error err;                                   \
        graph *g = graph_new(&a);                         \
        node_id x = reals(g, SHAPE(2, 3));                \
        assert_int_equal(x, 1);                           \
        statement;                                        \
        assert_refused(graph_check(g, &err), &err, text); \
        arena_free(&a);                                   \
    } while (0)

TEST(bad_leaves_are_refused) {
    ASSERT_BAD_GRAPH(reals(g, SHAPE(2, 0)), "x: input: axis 1 has extent 0");
    ASSERT_BAD_GRAPH(reals(g, SHAPE(1 << 20, 1 << 20, 1 << 20)), "more than 2^48 elements");
    ASSERT_BAD_GRAPH(graph_input(g, ROLE_STATE, "s", DTYPE_F32, SHAPE(2, 2)), "rank 3 or more");
    ASSERT_BAD_GRAPH(graph_input(g, ROLE_STEP, "s", DTYPE_F32, SHAPE(2)), "must be i32 [rows]");
    ASSERT_BAD_GRAPH(graph_real(g, NAN), "is not a number");
    ASSERT_BAD_GRAPH(graph_iota(g, -1), "iota: axis 0 has extent -1");
}

TEST(bad_arithmetic_is_refused) {
    ASSERT_BAD_GRAPH(graph_binary(g, OP_ADD, x, reals(g, SHAPE(2))), "3 and 2 do not broadcast");
    ASSERT_BAD_GRAPH(graph_binary(g, OP_QUOTIENT, x, x), "quotient: does not take f32");
    ASSERT_BAD_GRAPH(graph_unary(g, OP_ADD, x), "expected 2 earlier nodes");
    ASSERT_BAD_GRAPH(graph_unary(g, OP_EXP, 99), "expected 1 earlier nodes");
    ASSERT_BAD_GRAPH(graph_unary(g, OP_LOAD, x), "not an operator of the graph level");
    ASSERT_BAD_GRAPH(graph_matmul(g, x, x), "the inner extents are 3 and 2");
    ASSERT_BAD_GRAPH(graph_matmul(g, x, reals(g, SHAPE(3))), "rank 2 or more");
    ASSERT_BAD_GRAPH(graph_reduce(g, OP_SUM, x, 2), "no axis 2 in a tensor of rank 2");
    ASSERT_BAD_GRAPH(graph_reduce(g, OP_MAX, graph_iota(g, 3), 0), "takes only reals");
}

TEST(bad_views_are_refused) {
    ASSERT_BAD_GRAPH(graph_reshape(g, x, SHAPE(7)), "6 elements cannot become 7");
    ASSERT_BAD_GRAPH(graph_transpose(g, x, SHAPE(1, 1)), "not a permutation of 2 axes");
    ASSERT_BAD_GRAPH(graph_transpose(g, x, SHAPE(0)), "not a permutation of 2 axes");
    ASSERT_BAD_GRAPH(graph_slice(g, x, -1, 2, 2), "2 from 2 is outside 3");
    ASSERT_BAD_GRAPH(graph_repeat(g, x, 0, 0), "repeat: axis 0 has extent 0");
    ASSERT_BAD_GRAPH(graph_concat(g, x, reals(g, SHAPE(2, 4)), 0), "differ off axis 0");
    ASSERT_BAD_GRAPH(graph_gather(g, x, 0, x), "the indices are not integers");
    ASSERT_BAD_GRAPH(graph_gather(g, x, 0, integers(g, SHAPE(1, 1, 1, 1, 1, 1))), "rank 7");
}

TEST(bad_state_is_refused) {
    const shape cache = SHAPE(2, 8, 4);
    ASSERT_BAD_GRAPH(graph_paged_state(g, "s", DTYPE_F16, cache, x, 3), "the page table must be");
    ASSERT_BAD_GRAPH(graph_paged_state(g, "s", DTYPE_F16, cache, -9, 3), "the page table must be");
    ASSERT_BAD_GRAPH(graph_paged_state(g, "s", DTYPE_F16, cache, x, 0), "a page has 0 positions");
    ASSERT_BAD_GRAPH(append_to(g, ROLE_INPUT, SHAPE(3), SHAPE(3, 4)), "not a state input");
    ASSERT_BAD_GRAPH(append_to(g, ROLE_STATE, SHAPE(3, 1), SHAPE(3, 4)), "must be integers [rows]");
    ASSERT_BAD_GRAPH(append_to(g, ROLE_STATE, SHAPE(3), SHAPE(3, 5)), "the values do not fit");
    ASSERT_BAD_GRAPH(graph_unary(g, OP_NEG, append_to(g, ROLE_STATE, SHAPE(3), SHAPE(3, 4))),
                     "cache is appended to, so its old version has no other use");
}

TEST(the_first_error_is_kept_with_its_scope) {
    ASSERT_BAD_GRAPH(
        (graph_scope(g, "layer%d", 7), graph_unary(g, OP_EXP, graph_reshape(g, x, SHAPE(5)))),
        "layer7: reshape: 6 elements");
    ASSERT_BAD_GRAPH(graph_mark_output(g, 2, "y"), "output y is not in this graph");
    ASSERT_BAD_GRAPH((graph_unary(g, OP_NEG, x), g->nodes.at[2].shape.dims[0] = 5),
                     "%2 does not have the shape of its operands");
}

enum { INPUT, WEIGHT, OUTPUT, EDGE };

/* Kernel "first" hands its product to kernel "second". */
static mugraph two_products(arena *a) {
    graph *g = graph_new(a);
    node_id x = reals(g, SHAPE(2, 8));
    node_id w = graph_input(g, ROLE_WEIGHT, "w", DTYPE_F32, SHAPE(8, 8));
    graph_scope(g, "first");
    x = graph_matmul(g, x, w);
    graph_scope(g, "second");
    graph_mark_output(g, graph_matmul(g, x, w), "y");
    mugraph m;
    fata_error err;
    assert_ok(graph_check(g, &err), &err);
    fuse_graph(g, &(fuse_target){.workers = 2, .output_tile = 4}, a, &m);
    assert_ok(mugraph_check(&m, &err), &err);
    return m;
}

/* Runs the statement on that µGraph `m`, whose first block graph `b` has the store `s`. */
#define ASSERT_BAD_MUGRAPH(statement, text)                   \
    do {                                                      \
        arena a = {0};                                        \
        fata_error err;                                       \
        mugraph m = two_products(&a);                         \
        block_graph *b = m.codes.at[0];                       \
        store *s = b->stores.at;                              \
        assert_int_equal(m.kernels.at->args[s->param], EDGE); \
        statement;                                            \
        assert_refused(mugraph_check(&m, &err), &err, text);  \
        arena_free(&a);                                       \
    } while (0)

TEST(bad_kernel_graphs_are_refused) {
    ASSERT_BAD_MUGRAPH(m.kernels.at[1].stage = 0,
                       "kernel second: reads first, which no earlier stage hands over");
    ASSERT_BAD_MUGRAPH(m.kernels.at[0].stage = 2, "kernel second: listed after a later stage");
    ASSERT_BAD_MUGRAPH(m.tensors.at[WEIGHT].layout.strides[0]++, "w does not have the layout");
    ASSERT_BAD_MUGRAPH(m.tensors.at[EDGE].writer = 1, "first names the wrong writer");
    ASSERT_BAD_MUGRAPH((m.kernels.count = 1, m.tensors.at[OUTPUT].writer = NO_KERNEL),
                       "no kernel writes y");
}

TEST(bad_block_graphs_are_refused) {
    ASSERT_BAD_MUGRAPH(s->subscripts[1] = expr_with(b, OP_ADD, s->subscripts[1], 1),
                       "kernel first: subscript 1 of p2 can be out of range");
    ASSERT_BAD_MUGRAPH(expr_load(b, INPUT, (expr_id[]){s->subscripts[1], s->subscripts[1]}, 1),
                       "subscript 0 of p0 can be out of range");
    ASSERT_BAD_MUGRAPH(s->subscripts[1] = s->subscripts[0], "does not write each element once");
    ASSERT_BAD_MUGRAPH(s->when = s->subscripts[0], "does not write each element once");
    ASSERT_BAD_MUGRAPH(s->value = block_expr(b, s->value)->args[ARG_TERM], "an unbound index");
    ASSERT_BAD_MUGRAPH(s->value = s->subscripts[0], "mixes integers and reals");
    ASSERT_BAD_MUGRAPH(b->cuts[0].parts = 3, "the cut of i1 does not fit its extent");
    ASSERT_BAD_MUGRAPH(b->cuts[0].index = 2, "the blocks along i2 all write the same part");
    ASSERT_BAD_MUGRAPH(b->exprs.at[s->value].args[0] = s->value, "comes before its operand");
    ASSERT_BAD_MUGRAPH(b->out_of_indices = true, "more than 64 indices");
    ASSERT_BAD_MUGRAPH((m.tensors.at[EDGE].layout.type = b->params.at[s->param].type = DTYPE_I32,
                        s->value = expr_cast(b, s->value, true)),
                       "an integer that passes between kernels can exceed");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bad_leaves_are_refused),
        cmocka_unit_test(bad_arithmetic_is_refused),
        cmocka_unit_test(bad_views_are_refused),
        cmocka_unit_test(bad_state_is_refused),
        cmocka_unit_test(the_first_error_is_kept_with_its_scope),
        cmocka_unit_test(bad_kernel_graphs_are_refused),
        cmocka_unit_test(bad_block_graphs_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
