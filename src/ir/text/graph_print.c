/* A graph as a program, one node a line, which parses back to the same nodes in the same order.
 * It leaves out their formats, owners and windows, which change no value. */
#include "ir/text/graph_print.h"

#include <inttypes.h>

#include "base/json.h"
#include "base/name_table.h"
#include "ir/symbols.h"
#include "ir/text/lexer.h"
#include "ir/text/parse.h"

typedef struct {
    const graph *g;
    bool *named; /* By node: an input whose name no symbol, output or other input has. */
    strbuf *out;
} printer;

static bool *find_named(const graph *g, arena *a) {
    name_table uses = {0};
    bool *named = ARENA_NEW(a, bool, g->nodes.count);
    for (int i = 0; i < SYMBOL_COUNT && g->symbolic; i++) {
        ++*name_slot(&uses, a, symbol_names[i]);
    }
    for (int i = 0; i < g->outputs.count; i++) {
        ++*name_slot(&uses, a, g->outputs.at[i].name);
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        named[id] = n->op == OP_INPUT && ++*name_slot(&uses, a, n->name) == 1;
    }
    return named;
}

void name_print(const char *name, strbuf *out) {
    if (name_is_word(name)) {
        strbuf_puts(out, name);
    } else {
        json_write_string(out, name, strlen(name));
    }
}

static void print_operand(const printer *p, node_id id) {
    if (id > 0 && id < p->g->nodes.count && p->named[id]) {
        name_print(graph_node(p->g, id)->name, p->out);
    } else {
        strbuf_printf(p->out, "%%%d", id);
    }
}

static void print_strides(const printer *p, const node *n) {
    strbuf_puts(p->out, " strides(");
    for (int i = 0; i < n->shape.rank; i++) {
        strbuf_puts(p->out, i ? ", " : "");
        if (n->strides[i].scalar) {
            print_operand(p, n->strides[i].scalar);
            strbuf_puts(p->out, " * ");
        }
        strbuf_printf(p->out, "%" PRId64, n->strides[i].unit);
    }
    strbuf_puts(p->out, ")");
}

static void print_input(const printer *p, node_id id) {
    const node *n = graph_node(p->g, id);
    strbuf_printf(p->out, "%s ", role_names[n->role]);
    name_print(n->name, p->out);
    strbuf_puts(p->out, ": ");
    shape_print(n->type, &n->shape, p->out);
    if (n->page_table) {
        strbuf_puts(p->out, " paged(");
        print_operand(p, n->page_table);
        strbuf_printf(p->out, ", %" PRId64 ")", n->page_length);
    }
    if (n->strides) {
        print_strides(p, n);
    }
    if (!p->named[id]) {
        strbuf_printf(p->out, " as %%%d", id);
    }
}

static void print_constant(const node *n, strbuf *out) {
    if (dtype_is_integer(n->type)) {
        print_integer_literal(n->number, out);
    } else {
        print_real_literal(n->value, out);
    }
}

/* What follows the operands. */
static void print_attributes(const graph *g, const node *n, strbuf *out) {
    int64_t extent = n->shape.dims[n->axis];
    if (n->op == OP_CONSTANT) {
        print_constant(n, out);
    } else if (n->op == OP_IOTA) {
        strbuf_puts(out, extent_spell(extent).text);
    } else if (n->op == OP_RESHAPE || n->op == OP_TRANSPOSE) {
        strbuf_puts(out, ", [");
        for (int i = 0; i < n->shape.rank; i++) {
            strbuf_printf(out, "%s%s", i ? "," : "",
                          extent_spell(n->op == OP_RESHAPE ? n->shape.dims[i] : n->order[i]).text);
        }
        strbuf_puts(out, "]");
    } else if (n->op == OP_SLICE) {
        strbuf_printf(out, ", %d, %" PRId64 ", %" PRId64, n->axis, n->start, extent);
    } else if (n->op == OP_REPEAT) {
        strbuf_printf(out, ", %d, %" PRId64, n->axis,
                      extent / graph_node(g, n->args[0])->shape.dims[n->axis]);
    } else if (n->op == OP_CONCAT || op_table[n->op].kind == CLASS_REDUCER) {
        strbuf_printf(out, ", %d", n->axis);
    }
}

static void print_operator(const printer *p, node_id id) {
    const node *n = graph_node(p->g, id);
    strbuf_printf(p->out, "%%%d = %s(", id,
                  n->allreduces      ? "allreduce"
                  : n->op == OP_CAST ? dtype_table[n->type].name
                                     : op_table[n->op].name);
    for (int i = 0; i < op_table[n->op].arity; i++) {
        strbuf_puts(p->out, i ? ", " : "");
        if (i == 1 && n->op == OP_GATHER) {
            strbuf_printf(p->out, "%d, ", n->axis);
        }
        print_operand(p, n->args[i]);
    }
    print_attributes(p->g, n, p->out);
    strbuf_puts(p->out, ")  # ");
    shape_print(n->type, &n->shape, p->out);
    strbuf_puts(p->out, "\n");
}

void graph_print_statements(const graph *g, input_annotator annotate, void *user, strbuf *out) {
    arena scratch = {0};
    printer p = {g, find_named(g, &scratch), out};
    const char *scope = "";
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (n->op == OP_INPUT) {
            print_input(&p, id);
            if (annotate) {
                annotate(user, id, out);
            }
            strbuf_puts(out, "\n");
            continue;
        }
        if (strcmp(n->name, scope) != 0) {
            scope = n->name;
            strbuf_puts(out, "\nscope ");
            name_print(scope, out);
            strbuf_puts(out, "\n");
        }
        print_operator(&p, id);
    }
    strbuf_puts(out, "\n");
    for (int i = 0; i < g->outputs.count; i++) {
        strbuf_puts(out, "output ");
        name_print(g->outputs.at[i].name, out);
        strbuf_puts(out, " = ");
        print_operand(&p, g->outputs.at[i].node);
        strbuf_puts(out, "\n");
    }
    arena_free(&scratch);
}

void graph_print(const graph *g, strbuf *out) {
    strbuf_printf(out, "fata %d\n", PROGRAM_VERSION);
    graph_print_statements(g, NULL, NULL, out);
}
