/* A manifest's text and checks, and the passes that make a step from it. */
#include "checks.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/util.h"
#include "ir/text/manifest_text.h"
#include "model/instance.h"
#include "model/model.h"
#include "model/random_shapes.h"

static const weight_store RANDOM_WEIGHTS = {.config = &(config){.source = "config"}};

static step_graph instantiate(const manifest *m, const weight_store *store, int rows, arena *a) {
    bound_module bound;
    step_graph step;
    fata_error err;
    assert_ok(module_bind(m, manifest_decoder(m), store, a, &bound, &err), &err);
    assert_ok(module_instantiate(&bound, decode_shape(rows), a, &step, &err), &err);
    return step;
}

static void assert_same_weights(const step_graph *a, const step_graph *b) {
    assert_int_equal(a->weights.count, b->weights.count);
    for (int i = 0; i < a->weights.count; i++) {
        const weight_source *x = &a->weights.at[i];
        const weight_source *y = &b->weights.at[i];
        assert_true(x->node == y->node && x->kind == y->kind && x->part_count == y->part_count);
        assert_true(x->mean == y->mean && x->deviation == y->deviation);
        if (x->kind == WEIGHT_TABLE) {
            size_t count = (size_t)shape_elements(&graph_node(a->graph, x->node)->shape);
            assert_memory_equal(x->parts->bytes, y->parts->bytes, count * sizeof(float));
        }
    }
}

static void assert_same_steps(const step_graph *a, const step_graph *b) {
    strbuf texts[2] = {0};
    graph_print(a->graph, &texts[0]);
    graph_print(b->graph, &texts[1]);
    assert_string_equal(texts[0].text, texts[1].text);
    for (node_id id = 1; id < a->graph->nodes.count; id++) {
        assert_int_equal(graph_node(a->graph, id)->window, graph_node(b->graph, id)->window);
    }
    assert_same_weights(a, b);
    strbuf_free(&texts[0]);
    strbuf_free(&texts[1]);
}

TEST(each_built_in_shape_gives_the_same_step_from_its_text) {
    strbuf names = {0};
    char *rest;
    int count = 0;
    random_shape_names(&names);
    for (char *name = strtok_r(names.text, ", ", &rest); name; name = strtok_r(NULL, ", ", &rest)) {
        arena a = {0};
        model_source source;
        fata_error err;
        model_request request = {.lora = count % 2 ? "random:4" : NULL};
        int rows = (int[]){1, 16, MOST_STEP_OUTPUTS}[count++ % 3];
        assert_ok(model_open(arena_printf(&a, "random:%s", name), &request, &source, &err), &err);
        strbuf text = {0};
        manifest parsed;
        step_graph own;
        manifest_print(&source.manifest, &text);
        assert_ok(manifest_parse(text.text, text.length, &a, &parsed, &err), &err);
        assert_ok(model_build_step(&source, rows, &a, &own, &err), &err);
        step_graph again = instantiate(&parsed, &source.store, rows, &a);
        assert_same_steps(&own, &again);
        assert_int_equal(parsed.end_id, source.manifest.end_id);
        strbuf_free(&text);
        model_close(&source);
        arena_free(&a);
    }
    assert_true(count > 10);
    strbuf_free(&names);
}

/* Parses the example, with the first `old` in it replaced. */
static fata_status parse_changed(const char *old, const char *new, arena *a, manifest *out,
                                 fata_error *err) {
    char *text;
    size_t length;
    assert_ok(file_read_text("examples/small.manifest", 1 << 16, &text, &length, err), err);
    const char *at = strstr(text, old);
    assert_non_null(at);
    const char *changed =
        arena_printf(a, "%.*s%s%s", (int)(at - text), text, new, at + strlen(old));
    free(text);
    return manifest_parse(changed, strlen(changed), a, out, err);
}

TEST(a_fault_is_named_with_its_place) {
    static const char *const cases[][3] = {
        {"manifest 1", "manifest 2", "line 4, column 10: unknown format version 2"},
        {"manifest 1", "fata 1", "line 4, column 1: expected 'manifest 1' to start the manifest"},
        {"positions 256", "positions 0", "line 7, column 11: 0 is not from 1 to"},
        {"positions 256", "positions 99",
         "line 21, column 7: the state keys must be reals [slots,99"},
        {"token: i32[rows]", "token: i32[2 * rows]",
         "line 27, column 5: qkv: reshape: 128 elements"},
        {"\nscope qkv", "input extra: f32[2]", "line 23, column 7: extra is declared as input"},
        {"\nscope qkv", "weight w: f32[rows]", "line 23, column 8: the weight w needs a real type"},
        {"\nscope qkv", "weight slopes: f32[1] as w",
         "line 23, column 8: slopes is declared twice"},
        {"\nscope qkv", "weight w: f32[2, 2] linear", "line 23, column 8: a matrix's name ends in"},
        {"\nscope qkv", "weight w: f32[2] router", "line 23, column 8: w has rank 1, expected 2"},
        {"\nscope qkv", "weight w: f32[5000, 1, 1] linear", "w has 5000 matrices; the limit is"},
        {"\nscope qkv", "weight w: f32[2] strides(1)", "line 23, column 18: expected plain, table"},
        {"deviation(1)", "deviation(0)", "line 13, column 64: a deviation must be positive"},
        {"tied(\"model.embed.", "tied(\"model.q.", "line 19, column 8: lm_head.weight can be tied"},
        {"tied(\"model.embed.", "tied(\"", "line 19, column 50: \"weight\" is not an earlier"},
        {"0.25, ", "", "line 20, column 34: the table has 3 values, expected 4"},
        {"0.25, ", "1e39, ", "line 20, column 35: this number is too large for f32"},
        {"0.25, ", "token, ", "line 20, column 35: expected a number, found a tensor"},
        {"slopes: f32", "slopes: f16", "line 20, column 8: the table slopes is not f32"},
        {" window(40)", "", "line 21, column 36: expected the state's kind, paged or window"},
        {"[rows, 64]", "[1, 64]", "line 37, column 9: attention: reshape: the new shape must have"},
        {"[rows, 64]", "[-2, 64]", "line 37, column 50: a list takes no negative number"},
        {"[rows, 64]", "[rows + 1, 64]", "expected a tensor, found a symbolic size"},
        {"[rows, 64]", "[rows * rows, 64]", "a symbol can be multiplied only by integers"},
        {"x + linear", "sum(x, 0) + linear",
         "line 40, column 5: o: sum: axis 0 has the extent rows"},
        {"x + linear", "allreduce(x) + linear", "line 40, column 5: a manifest has no allreduce"},
        {"request, position, k", "request, token, k", "line 32, column 22: expected append(state,"},
        {"k), 0, request", "k), 0, token", "line 32, column 15: a state can be read only by"},
        {"output logits", "output y", "line 45, column 1: to decode, module step needs one output"},
        {"decode step", "decode other", "line 45, column 14: there is no module other"},
        {"decode step", "draft step", "line 45, column 7: expected 'decode', found 'draft'"},
        {"decode step", "decode step\nphase decode step", "runs one module in one phase"},
        {"phase decode step", "", "expected 'phase', found the end of the text"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        arena a = {0};
        manifest m;
        fata_error err;
        assert_refused(parse_changed(cases[i][0], cases[i][1], &a, &m, &err), &err, cases[i][2]);
        arena_free(&a);
    }
}

TEST(a_multiple_of_a_symbol_follows_it) {
    arena a = {0};
    manifest m;
    fata_error err;
    assert_ok(parse_changed("x + linear",
                            "reshape(reshape(x, [2 * rows * 4, 8]), [rows, 64]) + linear", &a, &m,
                            &err),
              &err);
    step_graph step = instantiate(&m, &RANDOM_WEIGHTS, 4, &a);
    strbuf texts[2] = {0};
    manifest_print(&m, &texts[0]);
    graph_print(step.graph, &texts[1]);
    assert_non_null(strstr(texts[0].text, ", [8*rows,8])"));
    assert_non_null(strstr(texts[1].text, ", [32,8])"));
    strbuf_free(&texts[0]);
    strbuf_free(&texts[1]);
    arena_free(&a);
}

TEST(an_adapter_is_not_left_out_of_a_product_that_it_cannot_follow) {
    arena a = {0};
    manifest m;
    fata_error err;
    weight_store store = RANDOM_WEIGHTS;
    assert_ok(parse_changed("n, \"model.k.weight\"", "n, 2 * \"model.k.weight\"", &a, &m, &err),
              &err);
    instantiate(&m, &store, 1, &a);
    assert_ok(lora_open("random:2", &store.adapter, &err), &err);
    assert_refused(module_bind(&m, manifest_decoder(&m), &store, &a, &(bound_module){0}, &err),
                   &err,
                   "model.k.weight has an adapter, so it can be used only as linear(x, matrix)");
    lora_close(store.adapter);
    arena_free(&a);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_built_in_shape_gives_the_same_step_from_its_text),
        cmocka_unit_test(a_fault_is_named_with_its_place),
        cmocka_unit_test(a_multiple_of_a_symbol_follows_it),
        cmocka_unit_test(an_adapter_is_not_left_out_of_a_product_that_it_cannot_follow),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
