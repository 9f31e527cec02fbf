/* Intervals and the simplification of integer nodes, against brute force. */
#include "checks.h"

#include "base/util.h"
#include "ir/expr.h"
#include "ir/interval.h"
#include "sample.h"

static void assert_within(int64_t value, interval range) {
    if (value < range.low || value > range.high) {
        fail_msg("%lld is outside %lld to %lld", (long long)value, (long long)range.low,
                 (long long)range.high);
    }
}

static op_kind any_integer_op(sample *s) {
    op_kind op;
    do {
        op = (op_kind)sample_draw(s, 0, OP_INPUT - 1);
    } while (!op_table[op].takes_integers);
    return op;
}

/* A few values near 0, or at the edge of overflow. */
static interval any_interval(sample *s) {
    static const int64_t starts[] = {INT64_MIN, INT64_MAX - 12, INT32_MAX, -(INT64_C(1) << 32)};
    int far = sample_draw(s, 0, 5 * COUNT_OF(starts));
    int64_t low = (far < COUNT_OF(starts) ? starts[far] : -4) + sample_draw(s, 0, 8);
    return (interval){low, low + sample_draw(s, 0, 4)};
}

TEST(intervals_hold_every_result) {
    sample *s = sample_new(0);
    for (int trial = 0; trial < 40000; trial++) {
        op_kind op = any_integer_op(s);
        interval a = any_interval(s);
        interval b = any_interval(s);
        interval c = any_interval(s);
        interval range = interval_apply(op, a, b, c);
        for (int i = 0; i < 5 * 5 * 5; i++) {
            assert_within(op_apply_integer(op, MIN(a.low + i % 5, a.high),
                                           MIN(b.low + i / 5 % 5, b.high),
                                           MIN(c.low + i / 25, c.high)),
                          range);
        }
    }
    sample_free(s);
}

enum { FIRST_EXTENT = 12, SECOND_EXTENT = 5, POINTS = FIRST_EXTENT * SECOND_EXTENT, TERMS = 24 };

/* A node, and the values that it must have. */
typedef struct {
    expr_id id;
    int64_t at[POINTS];
} term;

static int64_t evaluate(const block_graph *b, expr_id id, int point) {
    const expr *e = block_expr(b, id);
    if (e->op == OP_INDEX) {
        return e->index ? point / FIRST_EXTENT : point % FIRST_EXTENT;
    }
    if (!id || e->op == OP_CONSTANT) {
        return e->number;
    }
    return op_apply_integer(e->op, evaluate(b, e->args[0], point), evaluate(b, e->args[1], point),
                            evaluate(b, e->args[2], point));
}

static term leaf(const block_graph *b, expr_id id) {
    term t = {.id = id};
    for (int point = 0; point < POINTS; point++) {
        t.at[point] = evaluate(b, id, point);
    }
    return t;
}

/* Mostly the arithmetic of views, with constants that divide each other. */
static term any_term(sample *s, block_graph *b, const term *earlier, int count) {
    op_kind op = (op_kind)SAMPLE_PICK(s, OP_ADD, OP_ADD, OP_MUL, OP_QUOTIENT, OP_REMAINDER);
    op = sample_draw(s, 0, 2) ? op : any_integer_op(s);
    term args[3] = {0};
    for (int i = 0; i < op_table[op].arity; i++) {
        bool constant = i > 0 && sample_draw(s, 0, 5) < (op == OP_ADD ? 1 : 5);
        args[i] = constant ? leaf(b, expr_integer(b, SAMPLE_PICK(s, -4, -1, 0, 1, 2, 2, 3, 4, 12)))
                           : earlier[sample_draw(s, 0, count - 1)];
    }
    term t = {.id = expr_apply(b, op, args[0].id, args[1].id, args[2].id)};
    for (int i = 0; i < POINTS; i++) {
        t.at[i] = op_apply_integer(op, args[0].at[i], args[1].at[i], args[2].at[i]);
    }
    return t;
}

static void assert_facts(const block_graph *b, const term *t) {
    int64_t stride;
    bool strided = expr_stride(b, t->id, 0, &stride);
    bool even = strided && expr_rest_divisible(b, t->id, 0, 2);
    for (int point = 0; point < POINTS; point++) {
        int first = point % FIRST_EXTENT;
        span spans[MAX_INDICES];
        block_spans(b, first / 4, spans);
        assert_int_equal(evaluate(b, t->id, point), t->at[point]);
        assert_within(t->at[point], block_expr(b, t->id)->range);
        assert_within(t->at[point], expr_interval(b, t->id, spans));
        assert_true(!strided || t->at[point] == t->at[point - first] + stride * first);
        assert_true(!even || t->at[point - first] % 2 == 0);
    }
}

static block_graph *two_indices(arena *a) {
    block_graph *b = block_new(a);
    b->cuts[b->cut_count++] = (cut){block_add_index(b, FIRST_EXTENT), NO_INDEX, 3, 4, false};
    block_add_index(b, SECOND_EXTENT);
    return b;
}

TEST(simplified_nodes_keep_their_values_ranges_and_strides) {
    for (uint64_t seed = 0; seed < 1000; seed++) {
        sample *s = sample_new(seed);
        block_graph *b = two_indices(&s->arena);
        term terms[TERMS] = {leaf(b, expr_index(b, 0))};
        terms[1] = leaf(b, expr_index(b, 1));
        for (int i = 2; i < TERMS; i++) {
            terms[i] = any_term(s, b, terms, i);
            assert_facts(b, &terms[i]);
        }
        sample_free(s);
    }
}

TEST(the_arithmetic_of_views_cancels) {
    arena a = {0};
    block_graph *b = two_indices(&a);
    expr_id i = expr_index(b, 0);
    expr_id j = expr_index(b, 1);
    expr_id flat = expr_apply(b, OP_ADD, expr_with(b, OP_MUL, i, SECOND_EXTENT), j, 0);
    assert_int_equal(expr_with(b, OP_QUOTIENT, flat, SECOND_EXTENT), i);
    assert_int_equal(expr_with(b, OP_REMAINDER, flat, SECOND_EXTENT), j);
    expr_id high = expr_with(b, OP_MUL, expr_with(b, OP_QUOTIENT, flat, 7), 7);
    assert_int_equal(expr_apply(b, OP_ADD, high, expr_with(b, OP_REMAINDER, flat, 7), 0), flat);
    expr_id zero = expr_integer(b, 0);
    assert_int_equal(expr_apply(b, OP_SUB, flat, flat, 0), zero);
    assert_int_equal(expr_apply(b, OP_CLAMP, flat, zero, expr_integer(b, POINTS - 1)), flat);
    assert_int_not_equal(expr_apply(b, OP_CLAMP, flat, zero, expr_integer(b, POINTS - 2)), flat);
    arena_free(&a);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(intervals_hold_every_result),
        cmocka_unit_test(simplified_nodes_keep_their_values_ranges_and_strides),
        cmocka_unit_test(the_arithmetic_of_views_cancels),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
