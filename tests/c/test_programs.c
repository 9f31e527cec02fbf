/* The text format: what it means, that it reads back what it prints, and how it refuses. */
#include "golden.h"

#include <glob.h>
#include <math.h>

#include "base/util.h"
#include "ir/text/parse.h"
#include "model/model.h"
#include "sample_decoder.h"
#include "sample_operators.h"
#include "sample_random.h"

#define PRELUDE "fata 1\ninput x: f32[2, 3]\ninput n: i32[2]\n"

/* From a copy of the exact size, so that ASan sees a read past the end. */
static fata_status parse(const char *text, size_t length, arena *a, graph **g, fata_error *err) {
    char *exact = memcpy(xcalloc(length, 1), text, length);
    fata_status status = program_parse(exact, length, a, g, err);
    free(exact);
    return status;
}

static graph *parsed(arena *a, const char *text) {
    graph *g;
    fata_error err;
    assert_ok(parse(text, strlen(text), a, &g, &err), &err);
    return g;
}

static void assert_same_node(const node *a, const node *b) {
    assert_true(a->op == b->op && a->type == b->type && shape_equal(&a->shape, &b->shape));
    assert_memory_equal(a->args, b->args, sizeof a->args);
    assert_memory_equal(a->order, b->order, sizeof a->order);
    assert_memory_equal(&a->value, &b->value, sizeof a->value);
    assert_true(a->axis == b->axis && a->start == b->start);
    assert_true(a->role == b->role && a->field == b->field);
    assert_true(a->page_table == b->page_table && a->page_length == b->page_length);
    assert_true(!a->strides == !b->strides);
    for (int i = 0; i < a->shape.rank && a->strides && b->strides; i++) {
        assert_int_equal(a->strides[i].unit, b->strides[i].unit);
        assert_int_equal(a->strides[i].scalar, b->strides[i].scalar);
    }
    assert_string_equal(a->name, b->name);
}

static void assert_same_graph(const graph *a, const graph *b) {
    assert_int_equal(a->nodes.count, b->nodes.count);
    for (node_id id = 1; id < a->nodes.count; id++) {
        assert_same_node(graph_node(a, id), graph_node(b, id));
    }
    assert_int_equal(a->outputs.count, b->outputs.count);
    for (int i = 0; i < a->outputs.count; i++) {
        assert_int_equal(a->outputs.at[i].node, b->outputs.at[i].node);
        assert_string_equal(a->outputs.at[i].name, b->outputs.at[i].name);
    }
}

static void assert_reads_back(const graph *g) {
    arena a = {0};
    strbuf first = {0};
    strbuf second = {0};
    graph_print(g, &first);
    const graph *again = parsed(&a, first.text);
    assert_same_graph(g, again);
    graph_print(again, &second);
    assert_string_equal(first.text, second.text);
    strbuf_free(&first);
    strbuf_free(&second);
    arena_free(&a);
}

static void assert_sample_reads_back(sample *s) {
    assert_reads_back(s->graph);
    sample_free(s);
}

TEST(samples_read_back) {
    assert_sample_reads_back(sample_operators(0));
    assert_sample_reads_back(sample_decoder(&small_decoder, 0));
    for (uint64_t seed = 0; seed < 300; seed++) {
        assert_sample_reads_back(sample_random(seed));
    }
}

TEST(every_family_reads_back) {
    static const char *const names[] = {"random:llama-3.2-1b", "random:qwen2.5-0.5b",
                                        "random:qwen3-0.6b", "random:gpt2"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        fata_error err;
        model_source source;
        step_graph step;
        assert_ok(model_open(names[i], &(model_request){0}, &source, &err), &err);
        assert_ok(model_build_step(&source, 1 << i, &source.arena, &step, &err), &err);
        assert_reads_back(step.graph);
        model_close(&source);
    }
}

TEST(awkward_names_and_constants_read_back) {
    static const char *const names[] = {"",   "inf",   "%1",      "a.b",    "1",   "as",
                                        "é😀", "scope", "\"\\\n#", "\x01\t", "exp", "output"};
    static const double reals[] = {-0.0, 0.1, 1e15, 1e22, -1e300, 5e-324, -INFINITY, 3};
    arena a = {0};
    graph *g = graph_new(&a);
    for (int i = 0; i < 2 * COUNT_OF(names); i++) {
        const char *name = names[i / 2];
        graph_scope(g, "%s", name);
        node_id x = graph_input(g, ROLE_WEIGHT, name, DTYPE_F16, (shape){0});
        x = graph_binary(g, OP_ADD, x, graph_real(g, reals[i % COUNT_OF(reals)]));
        if (i % 4 == 0) {
            graph_mark_output(g, graph_binary(g, OP_MUL, x, graph_integer(g, -INT32_MAX)), name);
        }
    }
    assert_reads_back(g);
    arena_free(&a);
}

TEST(spellings_give_the_same_graph) {
    static const char *const pairs[][2] = {
        {"x + x * x - x / x", "sub(add(x, mul(x, x)), div(x, x))"},
        {"x - x - x", "sub(sub(x, x), x)"},
        {"x / x * x", "mul(div(x, x), x)"},
        {"-x * (x + x)", "mul(neg(x), add(x, x))"},
        {"x < x + 1", "less(x, add(x, 1.0))"},
        {"(n > 1) * (n >= 2)", "mul(less(1, n), less_equal(2, n))"},
        {"(n == 1) * (n <= 2)", "mul(equal(n, 1), less_equal(n, 2))"},
        {"n != 1", "equal(equal(n, 1), 0)"},
        {"x * (1 / 2 + 2 * -3 + rsqrt(4))", "x * -5."},
        {"x * .5E+1", "x * constant(5.0)"},
        {"reshape(x, [quotient(7, 2), 2,])", "reshape(x, # why\n [3,\n 2])"},
        {"\"\\u0078\"", "x"},
        {"linear(x, x)", "matmul(x, transpose(x, [1, 0]))"},
        {"mean(x, -2)", "sum(x, 0) / 2"},
        {"rms_norm(x, 1e-6)", "x * rsqrt(mean(x * x, -1) + 1e-6)"},
        {"0\nx = softmax(x, 0)", "0\ne = exp(x - max(x, 0))\nx = e / sum(e, 0)"},
    };
    arena a = {0};
    for (int i = 0; i < COUNT_OF(pairs); i++) {
        assert_same_graph(parsed(&a, arena_printf(&a, PRELUDE "output y = %s", pairs[i][0])),
                          parsed(&a, arena_printf(&a, PRELUDE "output y = %s", pairs[i][1])));
    }
    assert_same_graph(parsed(&a, PRELUDE "output y = x"),
                      parsed(&a,
                             "\xef\xbb\xbf# é\r\n\r\n\tfata\t1 \r\ninput\tx:f32[2,\r\n3]\r\n"
                             "input n : i32 [2] as input # CR\routput = x\r\noutput y=output\r\n"));
    arena_free(&a);
}

static const char *const bad_starts[] = {
    "", "input x: f32[2]", "fata", "fata 2", "fata 1.1", "fata 1 beta", "\xff\xfe", "fata 1",
};

static const char *const bad_lines[] = {
    "y = z",
    "y x",
    "y",
    "= x",
    "y = x +",
    "y = x x",
    "y = (x",
    "y = exp(x x)",
    "y = x @ x",
    "y = x × x",
    "\t\"é\" = x + ?",
    "y = \"x",
    "y = \"\\u0000\"",
    "y = 2x",
    "y = 0x10",
    "y = 1,5",
    "y = 1e999",
    "y = 9223372036854775808",
    "y = 4294967296 * 4294967296",
    "y = 0 / 0",
    "y = 0 < x < 1",
    "y = x + [1]",
    "y = x + n",
    "y = swish(x)",
    "y = cast(x)",
    "y = logsumexp(x, 0)",
    "y = exp(x, x)",
    "y = max(x, x)",
    "y = sum(x)",
    "y = sum(x, 2)",
    "y = mean(x, -3)",
    "y = slice(x, 0, 0, 1, 1, 1)",
    "y = slice(x, 1, 2, 2)",
    "y = repeat(x, 0, 0)",
    "y = reshape(x, 6)",
    "y = reshape(x, [4])",
    "y = reshape(x, [6 / 2, 2])",
    "y = transpose(x, [0, 0])",
    "y = transpose(n)",
    "y = quotient(x, 2)",
    "y = gather(x, 0, x)",
    "y = rms_norm(x, x)",
    "scope \"layer.0\"\ny = exp(\n  matmul(x, x))",
    "input x: f32[2]",
    "input inf: f32[2]",
    "input y: f64[2]",
    "input y f32[2]",
    "input y: f32[0]",
    "input y: f32[1, 1, 1, 1, 1, 1, 1]",
    "input y: f32[1000000, 1000000, 1000000]",
    "input y: f32[2] paged(n, 2)",
    "step time: i32[2]",
    "step token: f32[2]",
    "state c: f32[2]",
    "state c: f32[2, 4, 3] paged(n, 2)",
    "scalar s: i32[2]",
    "scalar s: i32[] strides()",
    "input y: f32[2, 3] strides(1)",
    "input y: f32[2] strides(-1)",
    "input y: f32[2] strides(n * 4)",
    "state c: f32[2, 4, 3] strides(3, 3, 1)",
    "state c: f32[2, 4, 3]\nd = append(c, n, n, x)\noutput y = c",
    "y = append(x, n, n, x)",
    "output y = x\noutput y = n",
    "output %1 = x",
};

static void describe_refusal(const char *prelude, const char *text, strbuf *out) {
    arena a = {0};
    graph *g;
    fata_error err;
    const char *program = arena_printf(&a, "%s%s", prelude, text);
    assert_int_not_equal(parse(program, strlen(program), &a, &g, NULL), FATA_OK);
    assert_refused(parse(program, strlen(program), &a, &g, &err), &err, "line ");
    assert_null(g);
    strbuf_printf(out, "%s\n    => %s\n", *text == '\xff' ? "(UTF-16)" : text, err.message);
    arena_free(&a);
}

TEST(errors_have_their_golden_text) {
    strbuf text = {0};
    for (int i = 0; i < COUNT_OF(bad_starts); i++) {
        describe_refusal("", bad_starts[i], &text);
    }
    strbuf_puts(&text, "\nEach of the rest follows these lines:\n" PRELUDE "\n");
    for (int i = 0; i < COUNT_OF(bad_lines); i++) {
        describe_refusal(PRELUDE, bad_lines[i], &text);
    }
    assert_golden("tests/golden/program_errors.txt", &text);
}

static void assert_repetition_refused(const char *piece, int times, const char *cause) {
    arena a = {0};
    graph *g;
    fata_error err;
    strbuf text = {0};
    strbuf_puts(&text, PRELUDE "output y = ");
    for (int i = 0; i < times; i++) {
        strbuf_puts(&text, piece);
    }
    assert_refused(parse(text.text, text.length, &a, &g, &err), &err, cause);
    strbuf_free(&text);
    arena_free(&a);
}

TEST(size_and_nesting_are_limited) {
    static const char *const openers[] = {"(", "[", "-", "exp(", "1+("};
    for (int i = 0; i < COUNT_OF(openers); i++) {
        assert_repetition_refused(openers[i], 100000, "nested more than 64 deep");
    }
    assert_repetition_refused("x+", PROGRAM_LIMIT_NODES, "more than 262144 operators");
    assert_repetition_refused("x", PROGRAM_LIMIT_NAME_BYTES + 1, "a name of more than");
    assert_repetition_refused("1", 1000, "a number of more than");
    assert_repetition_refused("                ", PROGRAM_LIMIT_BYTES / 16, "the limit is");
}

/* Replaces a few bytes by a random byte, a troublesome word, or another part of the text. */
static void mutate(sample *random, strbuf *text) {
    static const char *const words[] = {"",   "0",  "-1", "2147483647", "1e308",  "inf", "\"",
                                        "\\", "%1", "[]", "\n",         " as x ", "(",   "i32"};
    int length = (int)text->length;
    int at = sample_draw(random, 0, length);
    int end = sample_draw(random, at, MIN(length, at + 3));
    int from = sample_draw(random, 0, length);
    int kind = sample_draw(random, 0, 2);
    strbuf changed = {0};
    strbuf_append(&changed, text->text, (size_t)at);
    if (kind == 0) {
        strbuf_append(&changed, &(char){(char)sample_draw(random, 0, 255)}, 1);
    } else if (kind == 1) {
        strbuf_puts(&changed, words[sample_draw(random, 0, COUNT_OF(words) - 1)]);
    } else {
        strbuf_append(&changed, text->text + from,
                      (size_t)sample_draw(random, 0, MIN(length - from, 40)));
    }
    strbuf_append(&changed, text->text + end,
                  sample_draw(random, 0, 9) ? (size_t)(length - end) : 0);
    strbuf_free(text);
    *text = changed;
}

/* Returns whether the mutant is a program. */
static bool try_mutant(sample *random, const char *original) {
    arena a = {0};
    graph *g;
    fata_error err;
    strbuf text = {0};
    strbuf_puts(&text, original);
    for (int i = sample_draw(random, 1, 2); i > 0; i--) {
        mutate(random, &text);
    }
    bool accepted = parse(text.text, text.length, &a, &g, &err) == FATA_OK;
    if (accepted) {
        assert_reads_back(g);
    } else {
        assert_memory_equal(err.message, "line ", 5);
    }
    strbuf_free(&text);
    arena_free(&a);
    return accepted;
}

TEST(mutants_read_back_or_are_refused_with_a_place) {
    enum { MUTANTS = 1500 };
    sample *random = sample_new(1);
    glob_t files;
    assert_int_equal(glob("{examples,tests/golden}/*.fata", GLOB_BRACE, NULL, &files), 0);
    for (size_t i = 0; i < files.gl_pathc; i++) {
        char *text;
        size_t length;
        fata_error err;
        int accepted = 0;
        assert_ok(file_read_text(files.gl_pathv[i], PROGRAM_LIMIT_BYTES, &text, &length, &err),
                  &err);
        for (int mutant = 0; mutant < MUTANTS; mutant++) {
            accepted += try_mutant(random, text);
        }
        assert_in_range(accepted, 1, MUTANTS / 2);
        free(text);
    }
    globfree(&files);
    sample_free(random);
}

TEST(scalars_and_strides_read_back) {
    arena a = {0};
    const graph *g = parsed(&a, "fata 1\nscalar n: i32[]\n"
                                "input x: f32[2, 3, 4] strides(n * 8, n, 0)\noutput y = x * n");
    const input_stride *strides = graph_node(g, 2)->strides;
    assert_true(strides[0].unit == 8 && strides[1].unit == 1 && strides[2].unit == 0);
    assert_true(strides[0].scalar == 1 && strides[1].scalar == 1 && !strides[2].scalar);
    assert_reads_back(g);
    arena_free(&a);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(scalars_and_strides_read_back),
        cmocka_unit_test(samples_read_back),
        cmocka_unit_test(every_family_reads_back),
        cmocka_unit_test(awkward_names_and_constants_read_back),
        cmocka_unit_test(spellings_give_the_same_graph),
        cmocka_unit_test(errors_have_their_golden_text),
        cmocka_unit_test(size_and_nesting_are_limited),
        cmocka_unit_test(mutants_read_back_or_are_refused_with_a_place),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
