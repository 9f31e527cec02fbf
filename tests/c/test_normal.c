/* The normal form of abstract expressions: what it equates, and what it must keep apart. */
#include "checks.h"

#include <ctype.h>
#include <math.h>

#include "base/random.h"
#include "base/util.h"
#include "search/normal.h"

enum { I = 1, J = 2, INDICES = 2, EXTENT = 3 };

static const char LEAF_NAMES[] = "abcxyuvm";
static const index_set LEAVES[] = {0, 0, 0, I, I, J, J, I | J};

/* Holds many formulas in one list of steps. */
typedef struct {
    arena arena;
    normal_table table;
    formula steps;
    uint64_t seed, draws;
} algebra;

static void algebra_open(algebra *w, uint64_t seed) {
    *w = (algebra){.seed = seed};
    w->table = normal_new(&w->arena);
    LIST_PUSH(&w->arena, w->steps, (formula_step){0});
}

static int push(algebra *w, formula_step s) {
    LIST_PUSH(&w->arena, w->steps, s);
    return w->steps.count - 1;
}

static int apply(algebra *w, op_kind op, int index, int x, int y) {
    return push(w, (formula_step){op, index, {x, y}});
}

static const char *next_word(algebra *w, const char **text) {
    *text += strspn(*text, " ,(){}");
    const char *begin = *text;
    while (isalpha(**text)) {
        ++*text;
    }
    return arena_strndup(&w->arena, begin, (size_t)(*text - begin));
}

/* Reads the notation of a printed µGraph, as "sum{i}(mul(a, x))". */
static int parse(algebra *w, const char **text) {
    const char *word = next_word(w, text);
    if (strlen(word) == 1) {
        return apply(w, OP_LOAD, (int)(strchr(LEAF_NAMES, *word) - LEAF_NAMES), 0, 0);
    }
    formula_step s = {0};
    while (s.op < OP_COUNT - 1 && strcmp(op_table[s.op].name, word) != 0) {
        s.op++;
    }
    assert_string_equal(op_table[s.op].name, word);
    s.index = step_reduces(&s) ? *next_word(w, text) - 'i' : 0;
    for (int i = 0; i < step_arity(&s); i++) {
        s.args[i] = parse(w, text);
    }
    return push(w, s);
}

/* By step. */
static const poly_id *forms(algebra *w) {
    poly_id *ids = ARENA_NEW(&w->arena, poly_id, w->steps.count);
    normal_of_formula(&w->table, &w->steps, LEAVES, ids);
    return ids;
}

static poly_id form_of(algebra *w, const char *text) {
    int step = parse(w, &text);
    return forms(w)[step];
}

static double evaluate(const algebra *w, int id, const int *point) {
    const formula_step *s = &w->steps.at[id];
    if (!id) {
        return 0;
    }
    if (s->op == OP_LOAD) {
        int at = s->index;
        for (int i = 0; i < INDICES; i++) {
            at = at * EXTENT + (LEAVES[s->index] & index_bit(i) ? point[i] : 0);
        }
        return 0.5 + (double)(random_bits(0, (unsigned)at) % 1000003) / 1000003;
    }
    if (!step_reduces(s)) {
        return op_apply_real(s->op, evaluate(w, s->args[0], point), evaluate(w, s->args[1], point),
                             0);
    }
    int inner[INDICES] = {point[0], point[1]};
    double sum = 0;
    double largest = -INFINITY;
    double weights = 0;
    double weighted = 0;
    for (inner[s->index] = 0; inner[s->index] < EXTENT; inner[s->index]++) {
        double term = evaluate(w, s->args[ARG_TERM], inner);
        sum += term;
        largest = fmax(largest, term);
        weights += exp(term);
        weighted += exp(term) * evaluate(w, s->args[ARG_VALUE], inner);
    }
    return s->op == OP_SUM         ? sum
           : s->op == OP_MAX       ? largest
           : s->op == OP_LOGSUMEXP ? log(weights)
                                   : weighted / weights;
}

/* Values that overflow, or that come of dividing by a rounding error, decide nothing. */
static bool values_differ(const algebra *w, int x, int y) {
    static const int point[INDICES] = {1, 2};
    double a = evaluate(w, x, point);
    double b = evaluate(w, y, point);
    return fabs(a) < 1e6 && fabs(b) < 1e6 && fabs(a - b) > 1e-7 * (1 + fabs(a));
}

typedef struct {
    const char *left, *right;
} pair;

static void assert_pairs(const pair *pairs, int count, bool same_form, bool same_value) {
    for (const pair *p = pairs; p < pairs + count; p++) {
        algebra w;
        pair rest = *p;
        algebra_open(&w, 0);
        int left = parse(&w, &rest.left);
        int right = parse(&w, &rest.right);
        const poly_id *ids = forms(&w);
        if ((ids[left] == ids[right]) != same_form) {
            fail_msg("%s and %s have %s", p->left, p->right, same_form ? "two forms" : "one form");
        }
        if (values_differ(&w, left, right) == same_value) {
            fail_msg("%s and %s have %s", p->left, p->right,
                     same_value ? "two values" : "one value");
        }
        arena_free(&w.arena);
    }
}

TEST(the_stated_equalities_hold) {
    static const pair pairs[] = {
        {"add(a, b)", "add(b, a)"},
        {"mul(a, x)", "mul(x, a)"},
        {"add(add(a, b), c)", "add(a, add(b, c))"},
        {"mul(mul(a, b), c)", "mul(a, mul(b, c))"},
        {"mul(a, add(x, y))", "add(mul(a, x), mul(y, a))"},
        {"sub(a, b)", "add(neg(b), a)"},
        {"sum{i}(sum{j}(m))", "sum{j}(sum{i}(m))"},
        {"sum{i}(add(x, m))", "add(sum{i}(m), sum{i}(x))"},
        {"sum{i}(mul(u, m))", "mul(u, sum{i}(m))"},
        {"sum{j}(mul(u, sum{i}(mul(x, m))))", "sum{i}(mul(x, sum{j}(mul(m, u))))"},
        {"mul(div(x, a), y)", "div(mul(x, y), a)"},
        {"sum{i}(div(m, u))", "div(sum{i}(m), u)"},
        {"sum{i}(mul(mul(x, rsqrt(sum{i}(mul(x, x)))), m))",
         "mul(sum{i}(mul(m, x)), rsqrt(sum{i}(mul(x, x))))"},
        {"silu(mul(a, add(b, c)))", "silu(add(mul(c, a), mul(a, b)))"},
        {"div(exp(x), sum{i}(exp(x)))", "exp(sub(x, logsumexp{i}(x)))"},
        {"softmax{i}(x, m)", "sum{i}(mul(div(exp(x), sum{i}(exp(x))), m))"},
        {"softmax{i}(x, m)", "div(sum{i}(mul(exp(x), m)), sum{i}(exp(x)))"},
        {"softmax{i}(x, m)",
         "div(sum{i}(mul(exp(sub(x, max{i}(x))), m)), sum{i}(exp(sub(x, max{i}(x)))))"},
    };
    assert_pairs(pairs, COUNT_OF(pairs), true, true);
}

TEST(differences_and_squares_stay_whole) {
    static const pair pairs[] = {
        {"mul(a, sub(x, y))", "sub(mul(a, x), mul(a, y))"},
        {"sum{i}(sub(x, y))", "sub(sum{i}(x), sum{i}(y))"},
        {"mul(add(a, b), add(x, y))", "add(mul(a, add(x, y)), mul(b, add(x, y)))"},
    };
    assert_pairs(pairs, COUNT_OF(pairs), false, true);
}

TEST(near_misses_have_other_forms) {
    static const pair pairs[] = {
        {"sub(a, b)", "sub(b, a)"},
        {"div(a, b)", "div(b, a)"},
        {"add(a, a)", "a"},
        {"mul(a, a)", "a"},
        {"div(a, add(b, c))", "add(div(a, b), div(a, c))"},
        {"sqrt(sum{i}(x))", "sum{i}(sqrt(x))"},
        /* Other sums. */
        {"sum{i}(m)", "sum{j}(m)"},
        {"sum{i}(x)", "max{i}(x)"},
        {"sum{i}(add(x, a))", "add(sum{i}(x), a)"},
        {"sum{i}(sum{i}(x))", "sum{i}(x)"},
        {"max{i}(neg(x))", "neg(max{i}(x))"},
        /* A sum must not capture a factor's index. */
        {"mul(y, sum{i}(x))", "sum{i}(mul(y, x))"},
        {"mul(sum{i}(x), sum{i}(y))", "sum{i}(mul(x, y))"},
        {"div(sum{i}(x), y)", "sum{i}(div(x, y))"},
        {"div(sum{j}(exp(m)), sum{i}(exp(m)))", "sum{j}(div(exp(m), sum{i}(exp(m))))"},
        /* Nearly a softmax. */
        {"softmax{i}(x, y)", "softmax{i}(y, x)"},
        {"softmax{i}(m, y)", "div(sum{i}(mul(exp(m), y)), sum{j}(exp(m)))"},
        {"softmax{i}(x, m)", "div(sum{i}(mul(exp(x), m)), sum{i}(exp(y)))"},
        {"softmax{i}(x, m)", "div(sum{i}(mul(exp(sub(x, max{i}(x))), m)), sum{i}(exp(x)))"},
        {"softmax{i}(m, y)",
         "div(sum{i}(mul(exp(sub(m, max{j}(m))), y)), sum{i}(exp(sub(m, max{j}(m)))))"},
    };
    assert_pairs(pairs, COUNT_OF(pairs), false, false);
}

TEST(nothing_cancels) {
    static const pair pairs[] = {
        {"sub(add(a, b), b)", "a"},
        {"div(mul(a, b), b)", "a"},
        {"neg(neg(a))", "a"},
        {"log(exp(a))", "a"},
    };
    assert_pairs(pairs, COUNT_OF(pairs), false, true);
}

TEST(only_what_can_grow_into_a_form_occurs_in_it) {
    static const char whole[] = "add(sum{i}(mul(mul(x, m), a)), mul(b, a))";
    static const struct {
        const char *part;
        bool occurs;
    } cases[] = {
        {whole, true},
        {"x", true},
        {"mul(a, m)", true},
        {"sum{i}(mul(x, m))", true},
        {"add(sum{i}(mul(x, m)), b)", true},
        {"y", false},
        {"mul(x, x)", false},
        {"mul(b, x)", false},
        {"add(a, b)", false},
        {"sum{i}(x)", false},
        {"sum{j}(m)", false},
        {"add(mul(x, m), b)", false},
    };
    algebra w;
    algebra_open(&w, 0);
    poly_id goal = form_of(&w, whole);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        poly_id part = form_of(&w, cases[i].part);
        if (normal_occurs(&w.table, &w.table.polys.at[part], &w.table.polys.at[goal]) !=
            cases[i].occurs) {
            fail_msg("%s %s", cases[i].part, cases[i].occurs ? "does not occur" : "occurs");
        }
    }
    arena_free(&w.arena);
}

TEST(a_frozen_table_only_finds) {
    algebra w;
    algebra_open(&w, 0);
    poly_id power = form_of(&w, "exp(x)");
    poly_id x = form_of(&w, "x");
    normal_table before = w.table;
    w.table.frozen = true;
    polynomial p;
    assert_true(normal_apply(&w.table, &(formula_step){OP_EXP, 0, {x}}, &p));
    assert_int_equal(normal_intern(&w.table, &p), power);
    assert_false(normal_apply(&w.table, &(formula_step){OP_SQRT, 0, {x}}, &p));
    assert_true(normal_apply(&w.table, &(formula_step){OP_MUL, 0, {x, power}}, &p));
    assert_int_equal(normal_intern(&w.table, &p), 0);
    assert_int_equal(w.table.atoms.count, before.atoms.count);
    assert_int_equal(w.table.polys.count, before.polys.count);
    arena_free(&w.arena);
}

static int draw(algebra *w, int count) {
    return (int)(random_bits(w->seed, w->draws++) % (unsigned)count);
}

static int random_formula(algebra *w, int depth) {
    static const op_kind ops[] = {OP_ADD, OP_ADD, OP_SUB, OP_MUL, OP_MUL, OP_MUL,    OP_DIV,
                                  OP_NEG, OP_SUM, OP_SUM, OP_SUM, OP_MAX, OP_SIGMOID};
    if (depth == 0 || draw(w, 6) == 0) {
        return apply(w, OP_LOAD, draw(w, COUNT_OF(LEAVES)), 0, 0);
    }
    formula_step s = {.op = ops[draw(w, COUNT_OF(ops))]};
    s.index = step_reduces(&s) ? draw(w, INDICES) : 0;
    for (int i = 0; i < step_arity(&s); i++) {
        s.args[i] = random_formula(w, depth - 1);
    }
    return push(w, s);
}

static index_set free_indices(const algebra *w, int id) {
    const formula_step *s = &w->steps.at[id];
    if (!id || s->op == OP_LOAD) {
        return id ? LEAVES[s->index] : 0;
    }
    return (free_indices(w, s->args[0]) | free_indices(w, s->args[1])) &
           ~(step_reduces(s) ? index_bit(s->index) : 0);
}

/* One of the stated equalities, if it fits the step and its first operand. A careless rewrite lets
 * a sum capture a factor's index, and treats any reducer as a sum. */
static int rewrite_step(algebra *w, formula_step s, bool careless) {
    formula_step in = w->steps.at[s.args[0]];
    int other = s.args[1];
    bool scales = s.op == OP_MUL || s.op == OP_DIV;
    bool sums = s.op == OP_SUM || (careless && step_reduces(&s));
    bool inner_sums = in.op == OP_SUM || (careless && step_reduces(&in));
    if ((scales || sums) && (in.op == OP_ADD || in.op == OP_SUB)) {
        int first = apply(w, s.op, s.index, in.args[0], other);
        return apply(w, in.op, 0, first, apply(w, s.op, s.index, in.args[1], other));
    }
    bool passes = careless || !(free_indices(w, other) & index_bit(in.index));
    if (((scales || sums) && inner_sums && passes) || (s.op == OP_ADD && in.op == OP_ADD) ||
        (scales && (in.op == OP_MUL || in.op == OP_DIV))) {
        return apply(w, in.op, in.index, apply(w, s.op, s.index, in.args[0], other), in.args[1]);
    }
    return s.op == OP_ADD || s.op == OP_MUL ? apply(w, s.op, 0, other, s.args[0]) : push(w, s);
}

static int rewrite(algebra *w, int id, bool careless) {
    formula_step s = w->steps.at[id];
    for (int i = 0; i < step_arity(&s); i++) {
        s.args[i] = rewrite(w, s.args[i], careless);
    }
    return s.op != OP_LOAD && draw(w, 2) ? rewrite_step(w, s, careless) : push(w, s);
}

static bool outgrew_its_limits(const normal_table *t) {
    for (int id = 1; id < t->atoms.count; id++) {
        if (t->atoms.at[id].of.op == OP_CAST) {
            return true;
        }
    }
    return false;
}

enum { SEEDS = 10000, DEPTH = 4 };

TEST(rewrites_keep_the_form) {
    int compared = 0;
    for (int seed = 0; seed < SEEDS; seed++) {
        algebra w;
        algebra_open(&w, (uint64_t)seed);
        int plain = random_formula(&w, 2 + seed % (DEPTH - 1));
        int rewritten = rewrite(&w, rewrite(&w, plain, false), false);
        const poly_id *ids = forms(&w);
        if (!outgrew_its_limits(&w.table)) {
            compared++;
            if (ids[plain] != ids[rewritten]) {
                fail_msg("seed %d: a rewrite has another form", seed);
            }
        }
        arena_free(&w.arena);
    }
    assert_in_range(compared, SEEDS / 2, SEEDS - 1);
}

/* All steps are compared, and not only the results. */
TEST(one_form_has_one_value) {
    int wrong_rewrites = 0;
    for (int seed = 0; seed < SEEDS; seed++) {
        algebra w;
        algebra_open(&w, (uint64_t)seed);
        int plain = random_formula(&w, DEPTH);
        wrong_rewrites += values_differ(&w, plain, rewrite(&w, rewrite(&w, plain, true), true));
        const poly_id *ids = forms(&w);
        int *first = ARENA_NEW(&w.arena, int, w.table.polys.count);
        for (int id = 1; id < w.steps.count; id++) {
            if (!first[ids[id]]) {
                first[ids[id]] = id;
            } else if (values_differ(&w, first[ids[id]], id)) {
                fail_msg("seed %d: steps %d and %d have one form", seed, first[ids[id]], id);
            }
        }
        arena_free(&w.arena);
    }
    assert_in_range(wrong_rewrites, SEEDS / 10, SEEDS);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_stated_equalities_hold),
        cmocka_unit_test(differences_and_squares_stay_whole),
        cmocka_unit_test(near_misses_have_other_forms),
        cmocka_unit_test(nothing_cancels),
        cmocka_unit_test(only_what_can_grow_into_a_form_occurs_in_it),
        cmocka_unit_test(a_frozen_table_only_finds),
        cmocka_unit_test(rewrites_keep_the_form),
        cmocka_unit_test(one_form_has_one_value),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
