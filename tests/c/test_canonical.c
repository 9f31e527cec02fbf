/* The canonical form. Each spelling must reach the expected graph, and keep its values by the
 * verifier and by the float64 reference. */
#include "checks.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "compile/compile.h"
#include "ir/precision.h"
#include "ir/text/parse.h"
#include "model/model.h"
#include "passes/canonical/canonical.h"
#include "reference_run.h"
#include "sample_random.h"
#include "trial.h"
#include "verify/verify.h"

enum { FIRST_SEED = 7000, SEEDS = 150, SPELLINGS = 600, MOST_ELEMENTS = 20000 };

static char *printed(const graph *g, arena *a) {
    strbuf text = {0};
    graph_print(g, &text);
    char *copy = arena_strndup(a, text.text, text.length);
    strbuf_free(&text);
    return copy;
}

/* A node as one expression, so that the order of a graph's nodes does not matter. */
static void spell(const graph *g, node_id id, strbuf *out) {
    const node *n = graph_node(g, id);
    if (n->op == OP_INPUT) {
        strbuf_puts(out, n->name);
        return;
    }
    strbuf_printf(out, "%s<%d %g ", op_table[n->op].name, n->axis,
                  n->value + (double)(n->start + n->number));
    for (int i = 0; i < n->shape.rank && n->op == OP_TRANSPOSE; i++) {
        strbuf_printf(out, "%d", n->order[i]);
    }
    shape_print(n->type, &n->shape, out);
    for (int i = 0; i < op_table[n->op].arity; i++) {
        strbuf_puts(out, i ? ", " : ">(");
        spell(g, n->args[i], out);
    }
    strbuf_puts(out, ")");
}

static bool are_alike(const graph *a, const graph *b) {
    strbuf texts[2] = {0};
    for (int i = 0; i < a->outputs.count; i++) {
        spell(a, a->outputs.at[i].node, &texts[0]);
        spell(b, b->outputs.at[i].node, &texts[1]);
    }
    bool alike = texts[0].text && texts[1].text && strcmp(texts[0].text, texts[1].text) == 0;
    strbuf_free(&texts[0]);
    strbuf_free(&texts[1]);
    return alike;
}

/* The values of every node of `g`, which has the sample's inputs in their order. */
static double **evaluate(sample *s, const graph *g) {
    fata_error err;
    double **values = ARENA_NEW(&s->arena, double *, g->nodes.count);
    node_id source = 0;
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (n->op != OP_INPUT) {
            continue;
        }
        while (graph_node(s->graph, ++source)->op != OP_INPUT) {
        }
        assert_string_equal(graph_node(s->graph, source)->name, n->name);
        values[id] = n->role == ROLE_STEP ? ARENA_NEW(&s->arena, double, n->shape.dims[0])
                                          : s->values.at[source];
        for (int row = 0; n->role == ROLE_STEP && row < n->shape.dims[0]; row++) {
            values[id][row] = s->runs.at[0].fields[n->field][row];
        }
    }
    assert_ok(reference_run(g, values, &err), &err);
    return values;
}

static void free_values(const graph *g, double **values) {
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (graph_node(g, id)->op != OP_INPUT) {
            free(values[id]);
        }
    }
}

static void assert_same_outputs(sample *s, const graph *c) {
    const graph *g = s->graph;
    double **expected = evaluate(s, g);
    double **found = evaluate(s, c);
    const node_precision *before = precision_infer(g, &s->arena);
    const node_precision *after = precision_infer(c, &s->arena);
    assert_int_equal(c->outputs.count, g->outputs.count);
    for (int i = 0; i < g->outputs.count; i++) {
        node_id ids[] = {g->outputs.at[i].node, c->outputs.at[i].node};
        const node *n = graph_node(g, ids[0]);
        assert_string_equal(c->outputs.at[i].name, g->outputs.at[i].name);
        assert_int_equal(graph_node(c, ids[1])->type, n->type);
        assert_true(shape_equal(&graph_node(c, ids[1])->shape, &n->shape));
        assert_true(after[ids[1]].type == before[ids[0]].type || after[ids[1]].type == n->type);
        for (int64_t at = 0; at < shape_elements(&n->shape); at++) {
            double x = expected[ids[0]][at];
            double y = found[ids[1]][at];
            if (x != y && !(isnan(x) && isnan(y)) && !(fabs(x - y) <= 1e-9 * (1 + fabs(x)))) {
                fail_msg("%g became %g, from\n%s to\n%s", x, y, printed(g, &s->arena),
                         printed(c, &s->arena));
            }
        }
    }
    free_values(g, expected);
    free_values(c, found);
}

/* Gives the canonical form, and what the verifier says of it. */
static const graph *checked_form(sample *s, fata_verdict *result) {
    fata_error err;
    verdict found;
    const graph *c = canonical_form(s->graph, &s->arena);
    assert_ok(graph_check(c, &err), &err);
    const char *again = printed(canonical_form(c, &s->arena), &s->arena);
    if (strcmp(again, printed(c, &s->arena)) != 0) {
        fail_msg("the form\n%s has the form\n%s", printed(c, &s->arena), again);
    }
    assert_same_outputs(s, c);
    assert_ok(verify_programs(s->graph, c, 1, &found, &err), &err);
    if (found.verdict == FATA_DIFFERENT) {
        fail_msg("%s, from\n%s to\n%s", found.detail, printed(s->graph, &s->arena),
                 printed(c, &s->arena));
    }
    *result = found.verdict;
    return c;
}

static graph *parse(const char *inputs, const char *body, arena *a) {
    fata_error err;
    graph *g;
    const char *text = arena_printf(a, "fata 1\n%s\n%s\n", inputs, body);
    if (program_parse(text, strlen(text), a, &g, &err) != FATA_OK) {
        fail_msg("%s in\n%s", err.message, text);
    }
    return g;
}

static sample *sample_of(const char *inputs, const char *body) {
    sample *s = sample_new(1);
    s->graph = parse(inputs, body, &s->arena);
    for (node_id id = 1; id < s->graph->nodes.count; id++) {
        const node *n = graph_node(s->graph, id);
        if (n->op == OP_INPUT) {
            sample_fill(s, id, dtype_is_integer(n->type) ? 4 : 0, 1);
        }
    }
    return s;
}

typedef struct {
    const char *written;
    const char *canonical; /* NULL if it stays as written. */
    bool unproved;         /* The verifier cannot follow it, so only the reference checks it. */
} spelling;

static void check_spellings(const char *inputs, const spelling *all, int count) {
    for (const spelling *own = all; own < all + count; own++) {
        sample *s = sample_of(inputs, own->written);
        fata_verdict result;
        const graph *c = checked_form(s, &result);
        const char *expected = own->canonical ? own->canonical : own->written;
        if (!are_alike(c, parse(inputs, expected, &s->arena))) {
            fail_msg("%s\nbecame\n%s", own->written, printed(c, &s->arena));
        }
        if (result != FATA_EQUAL && !own->unproved) {
            fail_msg("not proved: %s", own->written);
        }
        sample_free(s);
    }
}

#define CHECK_SPELLINGS(inputs, ...)                 \
    do {                                             \
        static const spelling all[] = {__VA_ARGS__}; \
        check_spellings(inputs, all, COUNT_OF(all)); \
    } while (0)
#define BECOMES(from, to) \
    { from, to, false }
#define STAYS(text) \
    { text, NULL, false }

static int count_in_form(const char *inputs, const char *body, op_kind op) {
    sample *s = sample_of(inputs, body);
    fata_verdict result;
    const graph *c = checked_form(s, &result);
    int count = 0;
    for (node_id id = 1; id < c->nodes.count; id++) {
        count += graph_node(c, id)->op == op;
    }
    sample_free(s);
    return count;
}

TEST(equal_nodes_become_one_and_dead_nodes_go) {
    const char *inputs = "input x: bf16[4, 4]\ninput unused: f32[2]\ninput i: i32[2]";
    assert_int_equal(count_in_form(inputs, "output y = exp(x * 2) + exp(x * 2)", OP_EXP), 1);
    assert_int_equal(count_in_form(inputs, "output y = exp(x * 2) + exp(x * 3)", OP_EXP), 2);
    assert_int_equal(count_in_form(inputs, "output y = sum(x, 0) + sum(x, 1)", OP_SUM), 2);
    assert_int_equal(count_in_form(inputs, "z = exp(x)\noutput y = -x", OP_EXP), 0);
    assert_int_equal(count_in_form(inputs, "output y = -x", OP_INPUT), 3);
    assert_int_equal(
        count_in_form(inputs, "z = exp(x)\nscope other\noutput y = exp(x) + z", OP_EXP), 2);
    assert_int_equal(
        count_in_form(inputs, "output y = gather(x, 0, i) * gather(x, 0, i)", OP_GATHER), 2);
}

TEST(a_cast_that_rounds_stays_apart_from_one_that_does_not) {
    const char *body = "output y = x - f16(x)\noutput z = f16(x)";
    assert_int_equal(count_in_form("input x: f32[8]", body, OP_CAST), 2);
}

TEST(views_are_joined) {
    CHECK_SPELLINGS(
        "input x: bf16[2, 3, 8]",
        BECOMES("output y = -reshape(reshape(x, [6, 8]), [48])", "output y = -reshape(x, [48])"),
        BECOMES("output y = -reshape(reshape(x, [48]), [2, 3, 8])", "output y = -x"),
        BECOMES("output y = -transpose(transpose(x))", "output y = -x"),
        BECOMES("output y = -transpose(transpose(x, [1, 0, 2]), [0, 2, 1])",
                "output y = -transpose(x, [1, 2, 0])"),
        BECOMES("output y = -slice(slice(x, 2, 1, 6), 2, 2, 3)", "output y = -slice(x, 2, 3, 3)"),
        STAYS("output y = -slice(slice(x, 1, 1, 2), 2, 2, 3)"),
        BECOMES("output y = -repeat(slice(x, 1, 0, 3), 0, 1)", "output y = -x"));
}

TEST(only_idle_casts_go) {
    CHECK_SPELLINGS("input x: bf16[4]\ninput z: f32[4]\ninput i: i32[4]",
                    BECOMES("output y = bf16(x * x) + x", "output y = x * x + x"),
                    BECOMES("output y = f32(z) + z", "output y = z + z"),
                    BECOMES("output y = i32(i) + i", "output y = i + i"),
                    STAYS("output y = bf16(x * x) - z"), STAYS("output y = f32(x * 0.5) * x"),
                    STAYS("output y = f32(i * 0.5) * x"), STAYS("output y = bf16(x * 0.5)"));
}

TEST(each_attention_has_a_softmax_of_its_own) {
    const char *inputs = "input s: f32[2, 8]\ninput v: f32[8, 4]\ninput w: f32[8, 4]";
    const char *shared = "p = softmax(s, -1)\noutput y = matmul(p, v)\noutput z = matmul(p, w)";
    assert_int_equal(count_in_form(inputs, shared, OP_EXP), 2);
    const char *beside = "output m = max(s, -1)\noutput y = matmul(softmax(s, -1), v)";
    assert_int_equal(count_in_form(inputs, beside, OP_MAX), 2);
}

#define QKV                                                                                        \
    "input q: bf16[2, 3, 4]\ninput k: bf16[2, 8, 4]\ninput v: bf16[2, 8, 5]\ninput i: i32[3, 1]\n" \
    "input z: f32[2, 1, 1]\ns = matmul(q, transpose(k))\nt = iota(8)\nn = reshape(iota(3), [3, "   \
    "1]) + 3"
#define ATTEND(scores) "output y = matmul(softmax(" scores ", -1), v)"
#define EXPS "e = exp(s - max(s, -1))\n"

TEST(attention_has_one_spelling) {
    CHECK_SPELLINGS(
        QKV, STAYS(ATTEND("s")), BECOMES(EXPS "output y = matmul(e, v) / sum(e, -1)", ATTEND("s")),
        BECOMES(EXPS "output y = bf16(1 / sum(e, -1) * matmul(e, v))",
                "output y = matmul(softmax(s, -1), v)"),
        BECOMES("e = exp(s)\noutput y = matmul(e, v) / sum(e, -1)",
                "e = exp(s)\noutput y = matmul(e / sum(e, -1), v)"),
        {EXPS "output y = matmul(exp(s - (max(s, -1) + log(sum(e, -1)))), v)", ATTEND("s"), true},
        {EXPS "output y = matmul(exp(s - max(s, -1) - log(sum(e, -1))), v)", ATTEND("s"), true},
        BECOMES("output y = matmul(bf16(softmax(f32(s) * z, -1)), v)", ATTEND("bf16(f32(s) * z)")),
        BECOMES("p = softmax(matmul(k, transpose(q)) * 2, 1)\n"
                "output y = bf16(transpose(matmul(transpose(v), bf16(p))))",
                "output y = bf16(matmul(softmax(s * 2, -1), v))"),
        BECOMES("e = exp(matmul(k, transpose(q)))\n"
                "output y = transpose(matmul(transpose(v), e) / sum(e, 1))",
                "e = exp(s)\noutput y = matmul(e / sum(e, -1), v)"),
        BECOMES("output y = matmul(softmax(s, -1) - 0.5 * softmax(-s, -1), v)",
                "output y = matmul(softmax(s, -1), v) - 0.5 * matmul(softmax(-s, -1), v)"),
        STAYS("output y = matmul(bf16(softmax(s * z, -1) - softmax(-s * z, -1)), v)"),
        STAYS("output y = matmul(softmax(s, 1), v)"),
        STAYS("output y = matmul(exp(s), v) / sum(exp(-s), -1)"));
}

TEST(views_leave_the_way_from_the_scores_to_the_values) {
    CHECK_SPELLINGS("input q: bf16[6, 2, 4]\ninput k: bf16[6, 4, 8]\ninput v: bf16[6, 8, 5]\n"
                    "input b: bf16[2, 1, 1, 8]\ns = reshape(matmul(q, k), [2, 3, 2, 8])",
                    BECOMES("output y = matmul(reshape(softmax(tanh(s), -1), [6, 2, 8]), v)",
                            ATTEND("tanh(matmul(q, k))")),
                    BECOMES("output y = matmul(reshape(softmax(s + b, -1), [6, 2, 8]), v)",
                            ATTEND("matmul(q, k) + reshape(repeat(b, 1, 3), [6, 1, 8])")),
                    BECOMES("output y = matmul(softmax(s + b, -1), reshape(v, [2, 3, 8, 5]))",
                            "s = matmul(reshape(q, [2, 3, 2, 4]), reshape(k, [2, 3, 4, 8]))\n"
                            "output y = matmul(softmax(s + b, -1), reshape(v, [2, 3, 8, 5]))"));
}

#define CAUSAL ATTEND("select(t <= n, s, -inf)")
#define WINDOW ATTEND("select(t <= n, select(n - 3 < t, s, -inf), -inf)")

TEST(masks_are_outermost_and_solved_for_the_position) {
    CHECK_SPELLINGS(
        QKV, STAYS(CAUSAL), STAYS(WINDOW), BECOMES(ATTEND("select(n < t, -inf, s)"), CAUSAL),
        BECOMES(ATTEND("s + select(t <= n, 0.0, -inf)"), CAUSAL),
        BECOMES(ATTEND("select(n < t, -inf, 0.0) + s"), CAUSAL),
        BECOMES(ATTEND("select((t <= n) == 0, -inf, s)"), CAUSAL),
        {ATTEND("select(t <= n, s, -inf) * 0.5"), ATTEND("select(t <= n, s * 0.5, -inf)"), true},
        {ATTEND("minimum(select(t <= n, s, -inf), 0.5)"),
         ATTEND("select(t <= n, minimum(s, 0.5), -inf)"), true},
        BECOMES(ATTEND("select(n - 3 < t, select(t <= n, s, -inf), -inf)"), WINDOW),
        BECOMES(ATTEND("select((n - 3 < t) * (t <= n), s, -inf)"), WINDOW),
        BECOMES(ATTEND("select(maximum(t <= n - 3, n < t), -inf, s)"), WINDOW),
        BECOMES(ATTEND("select(0 <= i64(n) - t, s, -inf)"), ATTEND("select(t <= i64(n), s, -inf)")),
        BECOMES(ATTEND("select(n - 3 <= t, s, -inf)"),
                ATTEND("select(i64(n - 3) + -1 < t, s, -inf)")),
        BECOMES("e = exp(s) * (t <= n)\noutput y = matmul(e, v) / sum(e, -1)",
                "e = exp(select(t <= n, s, -inf))\noutput y = matmul(e / sum(e, -1), v)"));
}

TEST(what_only_looks_like_a_mask_stays) {
    CHECK_SPELLINGS(QKV, {ATTEND("tanh(select(t <= n, s, -inf))"), NULL, true},
                    {ATTEND("select(t <= n, s, -inf) * -1"), NULL, true},
                    {ATTEND("select(t <= n, s, -inf) * z"), NULL, true},
                    STAYS(ATTEND("select(0 <= i - t, s, -inf)")),
                    STAYS(ATTEND("s + select(t <= n, 0.0, -1e9)")),
                    STAYS("e = exp(s) * (t + n)\noutput y = matmul(e / sum(e, -1), v)"));
}

#define XW                                                                                   \
    "input x: bf16[3, 8]\nweight w: bf16[20, 8]\nweight g: bf16[8]\nweight c: bf16[20, 1]\n" \
    "input f: f32[3, 8]\ninput tall: bf16[4, 5, 8]"

TEST(a_sum_of_products_is_a_matmul) {
    CHECK_SPELLINGS(
        XW,
        BECOMES("output y = reshape(sum(reshape(x, [3, 1, 8]) * w, 2), [3, 20])",
                "output y = linear(x, w)"),
        BECOMES("output y = reshape(sum(reshape(f, [3, 1, 8]) * w * g, 2), [3, 20])",
                "output y = linear(reshape(reshape(f, [3, 1, 8]) * f32(g), [3, 8]), f32(w))"),
        BECOMES("output y = reshape(sum(w * g, 1), [1, 20])",
                "output y = linear(reshape(g, [1, 8]), w)"),
        BECOMES("output y = sum(w * c, 0)", "output y = matmul(reshape(c, [1, 20]), w)"),
        STAYS("output y = sum(x * x, 1)"), STAYS("output y = sum(exp(w) * g, 1)"),
        STAYS("output y = w - sum(w * g, 1)"));
}

TEST(factors_leave_the_larger_operand) {
    CHECK_SPELLINGS(
        XW, BECOMES("output y = linear(x, w * 0.5)", "output y = linear(x, w) * 0.5"),
        BECOMES("output y = linear(x, w / c)", "output y = linear(x, w) / transpose(c)"),
        BECOMES("output y = linear(x, w * g * c)",
                "output y = linear(x * reshape(g, [1, 8]), w) * transpose(c)"),
        STAYS("output y = linear(x * g, w)"), STAYS("output y = linear(x, rms_norm(w, 1e-6))"));
    CHECK_SPELLINGS(
        "input x: f16[3, 8]\nweight w: f16[20, 8]\nweight g: f16[8]\ninput c: f32[20, 1]",
        STAYS("output y = linear(x, w * g)"),
        BECOMES("output y = linear(f32(x), w * c)",
                "output y = matmul(f32(x), f32(transpose(w))) * transpose(c)"));
}

TEST(a_product_has_its_matrix_on_the_right_and_its_rows_in_one_axis) {
    CHECK_SPELLINGS(
        XW,
        BECOMES("output y = transpose(relu(linear(w, x) + c))",
                "output y = relu(linear(x, w) + transpose(c))"),
        BECOMES("output y = relu(linear(w, x))", "output y = transpose(relu(linear(x, w)))"),
        BECOMES("output y = transpose(linear(w, -w))", "output y = linear(-w, w)"),
        BECOMES("output y = relu(linear(tall * g, w))",
                "output y = reshape(relu(linear(reshape(tall, [20, 8]) * g, w)), [4, 5, 20])"),
        STAYS("output y = linear(slice(tall, 0, 0, 2), w)"),
        STAYS("output y = matmul(softmax(linear(tall, w), -1), w)"));
}

TEST(axes_that_are_reduced_together_become_one) {
    CHECK_SPELLINGS(
        "input x: f32[2, 3, 4, 5]\nweight g: f32[3, 4, 5]\nweight c: f32[3, 1, 1]\n"
        "m = reshape(x, [2, 60])",
        BECOMES("output y = (x - sum(sum(sum(x, 3), 2), 1)) * g",
                "output y = reshape((m - sum(m, 1)) * reshape(g, [60]), [2, 3, 4, 5])"),
        {"output y = (x - max(max(max(x, 1), 3), 2)) * c",
         "output y = reshape(m - max(m, 1), [2, 3, 4, 5]) * c", true},
        BECOMES("output y = mean(reshape(mean(x, 3), [2, 3, 4]), 2)",
                "output y = sum(reshape(x, [2, 3, 20]), 2) / 5.0 / 4.0"),
        BECOMES("output y = sum(sum(sum(x, 3), 2), 0)",
                "output y = reshape(sum(sum(reshape(x, [2, 3, 20]), 2), 0), [1, 3, 1, 1])"),
        STAYS("output y = sum(sum(x, 3), 1)"), STAYS("output y = max(sum(x, 3), 2)"));
}

TEST(a_long_region_overruns_no_stack) {
    arena a = {0};
    fata_error err;
    graph *g = graph_new(&a);
    node_id x = graph_input(g, ROLE_INPUT, "x", DTYPE_F32, SHAPE(2, 3));
    x = graph_binary(g, OP_SUB, x, graph_reduce(g, OP_SUM, graph_reduce(g, OP_SUM, x, 1), 0));
    for (int i = 0; i < 50000; i++) {
        x = graph_unary(g, OP_TANH, x);
    }
    graph_mark_output(g, x, "y");
    const graph *c = canonical_form(g, &a);
    assert_ok(graph_check(c, &err), &err);
    assert_int_equal(c->nodes.count, g->nodes.count + 1);
    arena_free(&a);
}

TEST(random_graphs_keep_their_values) {
    int checked = 0;
    int smaller = 0;
    for (uint64_t seed = FIRST_SEED; seed < FIRST_SEED + SEEDS; seed++) {
        sample *s = sample_random_within(seed, MOST_ELEMENTS);
        if (s) {
            fata_verdict result;
            smaller += checked_form(s, &result)->nodes.count < s->graph->nodes.count;
            checked++;
            sample_free(s);
        }
    }
    assert_true(checked > SEEDS / 4 && smaller > checked / 4);
}

/* The program grows by one statement at a time, and `x` is always its latest value. */
typedef struct {
    sample *draws;
    strbuf inputs, body;
    shape x;
    int operands;
    const char *type;
} composer;

static const char *dims_text(composer *c, const shape *s) {
    strbuf text = {0};
    shape_print(DTYPE_F32, s, &text);
    const char *dims = arena_printf(&c->draws->arena, "%s", strchr(text.text, '['));
    strbuf_free(&text);
    return dims;
}

/* A new input that broadcasts to `s`, and has its last `whole` axes. */
static const char *draw_operand(composer *c, shape s, int whole) {
    shape own = {0};
    for (int64_t i = sample_draw(c->draws, 0, (int)s.rank - whole); i < s.rank; i++) {
        own.dims[own.rank++] = i >= s.rank - whole || sample_draw(c->draws, 0, 1) ? s.dims[i] : 1;
    }
    const char *type = sample_draw(c->draws, 0, 5) ? c->type : "f32";
    strbuf_printf(&c->inputs, "input a%d: %s%s\n", c->operands, type, dims_text(c, &own));
    return arena_printf(&c->draws->arena, "a%d", c->operands++);
}

/* Appends one of the statements, with each $ replaced. */
static void say_one_of(composer *c, const char *const *statements, int count, const char *operand) {
    for (const char *p = statements[sample_draw(c->draws, 0, count - 1)]; *p; p++) {
        strbuf_append(&c->body, *p == '$' ? operand : p, *p == '$' ? strlen(operand) : 1);
    }
    strbuf_puts(&c->body, "\n");
}

#define SAY(c, operand, ...)                     \
    say_one_of(c, (const char *[]){__VA_ARGS__}, \
               (int)(sizeof((const char *[]){__VA_ARGS__}) / sizeof(char *)), operand)

static void compose_view(composer *c) {
    shape *x = &c->x;
    int i = sample_draw(c->draws, 0, (int)x->rank - 1);
    int j = sample_draw(c->draws, 0, (int)x->rank - 1);
    shape s = *x;
    if (sample_draw(c->draws, 0, 1)) {
        shape order = {.rank = x->rank};
        for (int k = 0; k < x->rank; k++) {
            order.dims[k] = k == i ? j : k == j ? i : k;
            x->dims[k] = s.dims[order.dims[k]];
        }
        SAY(c, dims_text(c, &order), "x = transpose(x, $)");
        return;
    }
    bool merges = i > 0 && x->rank > 2 && (j % 2 || x->rank == 4);
    int64_t part = s.dims[i] % 2 ? 1 : 2;
    *x = (shape){0};
    for (int k = 0; k < s.rank; k++) {
        if (k == i && merges) {
            x->dims[x->rank - 1] *= s.dims[k];
        } else if (k == i && s.rank < 4) {
            x->dims[x->rank++] = part;
            x->dims[x->rank++] = s.dims[k] / part;
        } else {
            x->dims[x->rank++] = s.dims[k];
        }
    }
    SAY(c, dims_text(c, x), "x = reshape(x, $)");
}

static void compose_elementwise(composer *c) {
    SAY(c, draw_operand(c, c->x, 0), "x = x * $", "x = $ + x", "x = tanh(x)", "x = f32(x)",
        "x = x * 0.5", "x = x / (2 + abs($))", "x = bf16(x)");
}

/* The shape of a right operand for `x`. */
static shape draw_matrices(composer *c) {
    shape s = c->x;
    s.dims[s.rank - 2] = s.dims[s.rank - 1];
    s.dims[s.rank - 1] = c->x.dims[s.rank - 1] = SAMPLE_PICK(c->draws, 1, 3, 4, 18);
    return s;
}

static void compose_product(composer *c) {
    shape left = c->x;
    shape s = draw_matrices(c);
    SAY(c, draw_operand(c, s, 2), "w = $");
    s.dims[s.rank - sample_draw(c->draws, 1, 2)] = 1;
    s = SHAPE(s.dims[s.rank - 2], s.dims[s.rank - 1]);
    SAY(c, draw_operand(c, s, 0), "", "w = w * $", "w = $ * w * 2", "w = w / (2 + abs($))");
    if (sample_draw(c->draws, 0, 2) || c->x.rank > 2) {
        SAY(c, "", "x = matmul(x, w)", "x = transpose(matmul(transpose(w), transpose(x)))");
        return;
    }
    left.dims[left.rank++] = 1;
    SAY(c, dims_text(c, &left), "x = sum(reshape(x, $) * w, -2)");
    SAY(c, dims_text(c, &c->x), "x = reshape(x, $)");
}

static void compose_attention(composer *c) {
    compose_product(c);
    if (sample_draw(c->draws, 0, 2) == 0) {
        compose_view(c);
    }
    int64_t rows = c->x.dims[c->x.rank - 2];
    strbuf_printf(&c->body, "t = iota(%d)\nn = reshape(iota(%d), [%d, 1])\nx = tanh(x)\n",
                  (int)c->x.dims[c->x.rank - 1], (int)rows, (int)rows);
    for (int masks = sample_draw(c->draws, 0, 2); masks > 0; masks--) {
        SAY(c, "", "m = t <= n", "m = 0 <= n - t", "m = 1 - (n + 1 < t)", "m = t - 2 < n - 1",
            "m = (n - t < 99) * (t <= n)", "m = remainder(t, 2) == 0", "m = -n <= t");
        SAY(c, "", "x = select(m, x, -inf)", "x = select(m == 0, -inf, x) * 2",
            "x = x + select(m, 0.0, -inf)", "x = f32(select(m, x, -inf))");
    }
    SAY(c, "", "e = exp(x - max(x, -1))", "e = exp(x)", "e = exp(x) * (t <= n)");
    SAY(c, "", "p = e / sum(e, -1)", "p = bf16(1 / sum(e, -1) * e)",
        "p = softmax(x, -1) - softmax(x * 2, -1) / 2", "p = transpose(softmax(transpose(x), -2))");
    if (sample_draw(c->draws, 0, 2) == 0) {
        SAY(c, "", "x = p");
        compose_view(c);
        SAY(c, draw_operand(c, draw_matrices(c), 2), "x = matmul(x, $)");
        return;
    }
    SAY(c, draw_operand(c, draw_matrices(c), 2), "x = matmul(p, $)",
        "x = matmul(e, $) / sum(e, -1)", "x = transpose(matmul(transpose($), transpose(p)))");
}

static void compose_norm(composer *c) {
    const char *op = sample_draw(c->draws, 0, 2) ? "mean" : "max";
    SAY(c, "", "m = x", "m = x * x");
    for (int count = sample_draw(c->draws, 2, 3); count > 0; count--) {
        strbuf_printf(&c->body, "m = %s(m, %d)\n", op,
                      sample_draw(c->draws, 0, (int)c->x.rank - 1));
    }
    SAY(c, "", "x = x - m", "x = x * sigmoid(m)");
}

static sample *compose_program(uint64_t seed) {
    static void (*const moves[])(composer *) = {compose_view, compose_elementwise, compose_product,
                                                compose_attention, compose_norm};
    composer c = {sample_new(seed), .type = seed % 3 ? "bf16" : "f32"};
    for (int rank = sample_draw(c.draws, 2, 3); c.x.rank < rank;) {
        c.x.dims[c.x.rank++] = SAMPLE_PICK(c.draws, 1, 2, 3, 4, 6, 18);
    }
    SAY(&c, draw_operand(&c, c.x, (int)c.x.rank), "x = $");
    for (int count = sample_draw(c.draws, 1, 4); count > 0; count--) {
        moves[sample_draw(c.draws, 0, COUNT_OF(moves) - 1)](&c);
        if (sample_draw(c.draws, 0, 9) == 0) {
            strbuf_printf(&c.body, "output y%d = x\n", count);
        }
    }
    SAY(&c, c.type, "output y = x", "output y = $(x)");
    sample *s = sample_of(c.inputs.text, c.body.text);
    strbuf_free(&c.inputs);
    strbuf_free(&c.body);
    sample_free(c.draws);
    return s;
}

TEST(random_spellings_keep_their_values) {
    int proved = 0;
    for (uint64_t seed = 0; seed < SPELLINGS; seed++) {
        fata_error err;
        fata_verdict result;
        sample *s = compose_program(seed);
        checked_form(s, &result);
        proved += result == FATA_EQUAL;
        LIST_PUSH(&s->arena, s->runs, idle_step(0));
        if (trial_run_cpu(s, 0, seed, &err) != FATA_OK) {
            fail_msg("%s in\n%s", err.message, printed(s->graph, &s->arena));
        }
        sample_free(s);
    }
    assert_true(proved > SPELLINGS * 3 / 4);
}

static const graph *step_form(model_source *source, int rows) {
    fata_error err;
    step_graph step;
    assert_ok(model_build_step(source, rows, &source->arena, &step, &err), &err);
    return canonical_form(step.graph, &source->arena);
}

TEST(a_models_steps_number_their_nodes_alike) {
    static const char *const names[] = {"random:gemma-3-1b", "random:mixtral-8x7b", "random:gpt2"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        fata_error err;
        model_source source;
        assert_ok(model_open(names[i], &(model_request){0}, &source, &err), &err);
        const graph *first = step_form(&source, 1);
        for (int rows = 2; rows <= MOST_STEP_OUTPUTS; rows *= 4) {
            const graph *g = step_form(&source, rows);
            assert_int_equal(g->nodes.count, first->nodes.count);
            for (node_id id = 1; id < g->nodes.count; id++) {
                const node *n = graph_node(g, id);
                assert_int_equal(n->op, graph_node(first, id)->op);
                assert_memory_equal(n->args, graph_node(first, id)->args, sizeof n->args);
            }
        }
        model_close(&source);
    }
}

TEST(a_prefill_step_lays_its_weights_out_as_a_decode_step_does) {
    fata_error err;
    model_source source;
    plan plans[2];
    assert_ok(model_open("random:gpt2", &(model_request){0}, &source, &err), &err);
    for (int i = 0; i < 2; i++) {
        step_graph step;
        step_shape sizes = i ? (step_shape){512, 32, true} : decode_shape(1);
        compile_target target = gpu_like_target;
        target.least_wide_rows = 16;
        target = target_for_bucket(target, sizes);
        assert_ok(model_build_bucket(&source, sizes, NULL, &source.arena, &step, &err), &err);
        assert_ok(
            compile_graph(step.graph, &target, COMPILE_UNVERIFIED, &source.arena, &plans[i], &err),
            &err);
    }
    for (int t = 0; t < mugraph_outer_count(plans[1].mugraph); t++) {
        const mu_tensor *own = &plans[1].mugraph->tensors.at[t];
        if (own->layout.role == ROLE_WEIGHT) {
            int same = mugraph_find_tensor(plans[0].mugraph, own->name);
            assert_memory_equal(&own->layout, &plans[0].mugraph->tensors.at[same].layout,
                                sizeof own->layout);
        }
    }
    model_close(&source);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(equal_nodes_become_one_and_dead_nodes_go),
        cmocka_unit_test(a_cast_that_rounds_stays_apart_from_one_that_does_not),
        cmocka_unit_test(views_are_joined),
        cmocka_unit_test(only_idle_casts_go),
        cmocka_unit_test(each_attention_has_a_softmax_of_its_own),
        cmocka_unit_test(attention_has_one_spelling),
        cmocka_unit_test(views_leave_the_way_from_the_scores_to_the_values),
        cmocka_unit_test(masks_are_outermost_and_solved_for_the_position),
        cmocka_unit_test(what_only_looks_like_a_mask_stays),
        cmocka_unit_test(a_sum_of_products_is_a_matmul),
        cmocka_unit_test(factors_leave_the_larger_operand),
        cmocka_unit_test(a_product_has_its_matrix_on_the_right_and_its_rows_in_one_axis),
        cmocka_unit_test(axes_that_are_reduced_together_become_one),
        cmocka_unit_test(a_long_region_overruns_no_stack),
        cmocka_unit_test(random_graphs_keep_their_values),
        cmocka_unit_test(random_spellings_keep_their_values),
        cmocka_unit_test(a_models_steps_number_their_nodes_alike),
        cmocka_unit_test(a_prefill_step_lays_its_weights_out_as_a_decode_step_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
