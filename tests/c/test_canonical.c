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

enum { FIRST_SEED = 7000, SEEDS = 150, MOST_ELEMENTS = 20000 };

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
        values[id] =
            n->role == ROLE_STEP ? ARENA_NEW(&s->arena, double, STEP_ROWS) : s->values.at[source];
        for (int row = 0; row < STEP_ROWS && n->role == ROLE_STEP; row++) {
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
                fail_msg("%g became %g in\n%s", x, y, printed(c, &s->arena));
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
    assert_string_equal(printed(canonical_form(c, &s->arena), &s->arena), printed(c, &s->arena));
    assert_same_outputs(s, c);
    assert_ok(verify_programs(s->graph, c, 1, &found, &err), &err);
    if (found.verdict == FATA_DIFFERENT) {
        fail_msg("%s in\n%s", found.detail, printed(c, &s->arena));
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
        assert_ok(model_open(names[i], false, NULL, NULL, &source, &err), &err);
        const graph *first = step_form(&source, 1);
        for (int rows = 2; rows <= STEP_ROWS; rows *= 2) {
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

TEST(a_prefill_chunk_lays_its_weights_out_as_a_step_does) {
    fata_error err;
    model_source source;
    plan plans[2];
    assert_ok(model_open("random:gpt2", false, NULL, NULL, &source, &err), &err);
    for (int i = 0; i < 2; i++) {
        step_graph step;
        compile_target target =
            i ? target_for_prefill(gpu_like_target, PREFILL_ROWS) : gpu_like_target;
        assert_ok(model_build_step(&source, i ? PREFILL_ROWS : 1, &source.arena, &step, &err),
                  &err);
        assert_ok(
            compile_graph(step.graph, &target, COMPILE_UNVERIFIED, &source.arena, &plans[i], &err),
            &err);
    }
    for (int t = 0; t < mugraph_outer_count(plans[1].mugraph); t++) {
        const tensor_layout *layout = &plans[1].mugraph->tensors.at[t].layout;
        if (layout->role == ROLE_WEIGHT) {
            assert_memory_equal(layout, &plans[0].mugraph->tensors.at[t].layout, sizeof *layout);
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
        cmocka_unit_test(random_graphs_keep_their_values),
        cmocka_unit_test(a_models_steps_number_their_nodes_alike),
        cmocka_unit_test(a_prefill_chunk_lays_its_weights_out_as_a_step_does),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
