/* A graph as text, one node a line. */
#include <inttypes.h>

#include "base/json.h"
#include "ir/graph.h"

static void print_attributes(const node *n, strbuf *out) {
    if (n->op == OP_CONSTANT) {
        strbuf_puts(out, " ");
        strbuf_real(out, n->value);
    } else if (n->op == OP_TRANSPOSE) {
        for (int i = 0; i < n->shape.rank; i++) {
            strbuf_printf(out, "%s%d", i ? "," : " order=", n->order[i]);
        }
    } else if (n->op != OP_RESHAPE &&
               (op_table[n->op].kind == CLASS_VIEW || op_table[n->op].kind == CLASS_REDUCER)) {
        strbuf_printf(out, " axis=%d", n->axis);
    }
    if (n->op == OP_SLICE) {
        strbuf_printf(out, " start=%" PRId64, n->start);
    }
    if (n->page_table) {
        strbuf_printf(out, " pages=%%%d page_length=%" PRId64, n->page_table, n->page_length);
    }
}

void graph_print(const graph *g, strbuf *out) {
    const char *scope = "";
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (n->op != OP_INPUT && strcmp(n->name, scope) != 0) {
            scope = n->name;
            strbuf_puts(out, "scope ");
            json_write_string(out, scope, strlen(scope));
            strbuf_puts(out, "\n");
        }
        strbuf_printf(out, "  %%%d = ", id);
        if (n->op == OP_INPUT) {
            strbuf_printf(out, "%s ", role_names[n->role]);
            json_write_string(out, n->name, strlen(n->name));
        } else {
            strbuf_puts(out, op_table[n->op].name);
        }
        for (int i = 0; i < op_table[n->op].arity; i++) {
            strbuf_printf(out, "%s %%%d", i ? "," : "", n->args[i]);
        }
        print_attributes(n, out);
        strbuf_puts(out, " : ");
        shape_print(n->type, &n->shape, out);
        strbuf_puts(out, "\n");
    }
    for (int i = 0; i < g->outputs.count; i++) {
        const graph_output *output = &g->outputs.at[i];
        strbuf_puts(out, "output ");
        json_write_string(out, output->name, strlen(output->name));
        strbuf_printf(out, " = %%%d\n", output->node);
    }
}
