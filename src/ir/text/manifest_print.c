#include <float.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "ir/text/graph_print.h"
#include "ir/text/lexer.h"
#include "ir/text/manifest_text.h"

enum { VALUES_IN_A_LINE = 6 };

const char *const weight_kind_names[WEIGHT_KIND_COUNT] = {
    [WEIGHT_PLAIN] = "plain",         [WEIGHT_TABLE] = "table",   [WEIGHT_GAIN] = "gain",
    [WEIGHT_EMBEDDING] = "embedding", [WEIGHT_ROUTER] = "router", [WEIGHT_LINEAR] = "linear",
    [WEIGHT_HEAD] = "head",
};
const char *const excerpt_kind_names[EXCERPT_KIND_COUNT] = {
    [EXCERPT_BANDS] = "bands", [EXCERPT_COLUMNS] = "columns"};
const char *const state_kind_names[STATE_KIND_COUNT] = {
    [STATE_PAGED] = "paged", [STATE_WINDOW] = "window"};
const char *const phase_kind_names[PHASE_KIND_COUNT] = {[PHASE_DECODE] = "decode"};

typedef struct {
    const graph *graph;
    const weight_binding *weight; /* The next of each. */
    const state_declaration *state;
} annotations;

/* With few digits, which read back as the same float. */
static void print_float(float value, strbuf *out) {
    double shortest = value;
    for (int digits = FLT_DECIMAL_DIG; digits >= FLT_DIG; digits--) {
        char text[32];
        snprintf(text, sizeof text, "%.*g", digits, value);
        double rounded = strtod(text, NULL);
        shortest = (float)rounded == value ? rounded : shortest;
    }
    print_real_literal(shortest, out);
}

static void print_values(const float *values, int64_t count, strbuf *out) {
    strbuf_puts(out, "(");
    for (int64_t i = 0; i < count; i++) {
        strbuf_puts(out, i ? "," : "");
        strbuf_puts(out, i % VALUES_IN_A_LINE ? " " : "\n    ");
        print_float(values[i], out);
    }
    strbuf_puts(out, ")");
}

static void print_binding(const graph *g, const weight_binding *w, strbuf *out) {
    if (w->kind != WEIGHT_PLAIN) {
        strbuf_printf(out, " %s", weight_kind_names[w->kind]);
    }
    if (w->kind == WEIGHT_TABLE) {
        print_values(w->values, shape_elements(&graph_node(g, w->node)->shape), out);
    }
    strbuf_puts(out, w->transposed ? " transposed" : "");
    if (w->before_index) {
        strbuf_puts(out, " stack(");
        name_print(w->before_index, out);
        strbuf_puts(out, ", ");
        name_print(w->after_index, out);
        strbuf_puts(out, ")");
    }
    if (w->excerpt.kind) {
        strbuf_printf(out, " %s(", excerpt_kind_names[w->excerpt.kind]);
        name_print(w->excerpt.tensor, out);
        strbuf_printf(out, ", %" PRId64 ", %" PRId64 ")", w->excerpt.first, w->excerpt.step);
    }
    strbuf_puts(out, w->replicated ? " replicated" : "");
    if (w->tied_to) {
        strbuf_puts(out, " tied(");
        name_print(graph_node(g, w->tied_to)->name, out);
        strbuf_puts(out, ")");
    }
    if (w->deviation != 0) {
        strbuf_puts(out, " deviation(");
        print_float(w->deviation, out);
        strbuf_puts(out, ")");
    }
}

static void annotate(void *user, node_id input, strbuf *out) {
    annotations *next = user;
    tensor_role role = graph_node(next->graph, input)->role;
    if (role == ROLE_WEIGHT) {
        print_binding(next->graph, next->weight++, out);
    } else if (role == ROLE_STATE) {
        const state_declaration *state = next->state++;
        strbuf_printf(out, " %s", state_kind_names[state->kind]);
        if (state->kind == STATE_WINDOW) {
            strbuf_printf(out, "(%" PRId64 ")", state->window);
        }
    }
}

static void print_named_line(const char *word, const char *name, strbuf *out) {
    strbuf_printf(out, "%s ", word);
    name_print(name, out);
    strbuf_puts(out, "\n");
}

void manifest_print(const manifest *m, strbuf *out) {
    strbuf_printf(out, "manifest %d\n", MANIFEST_VERSION);
    print_named_line("model_type", m->model_type, out);
    print_named_line("prefix", m->prefix, out);
    for (int i = 0; i < m->ignored.count; i++) {
        print_named_line("ignore", m->ignored.at[i], out);
    }
    strbuf_printf(out, "positions %" PRId64 "\n", m->positions);
    if (m->end_id != NO_TOKEN) {
        strbuf_printf(out, "end_id %d\n", m->end_id);
    }
    for (int i = 0; i < m->modules.count; i++) {
        const manifest_module *module = &m->modules.at[i];
        strbuf_puts(out, "\n");
        print_named_line("module", module->name, out);
        annotations first = {module->graph, module->weights.at, module->states.at};
        graph_print_statements(module->graph, annotate, &first, out);
    }
    strbuf_puts(out, "\n");
    for (int i = 0; i < m->phases.count; i++) {
        const manifest_phase *phase = &m->phases.at[i];
        strbuf_puts(out, "phase ");
        print_named_line(phase_kind_names[phase->kind], m->modules.at[phase->module].name, out);
    }
}
