#include "model/instance.h"

#include <stdlib.h>

#include "base/util.h"
#include "plan/step.h"

typedef struct {
    const bound_module *module;
    graph *g;
    int64_t sizes[SYMBOL_COUNT];
    node_id *copies; /* By node of the module. */
    node_id page_table;
    const state_declaration *next_state;
} instance;

static node_id copy_step_input(const instance *in, const node *n) {
    graph *g = in->g;
    int64_t rows = in->sizes[SYMBOL_ROWS];
    return rows == PREFILL_ROWS && n->field == STEP_REQUEST
               ? graph_repeat(g, graph_step_input(g, STEP_REQUEST, 1), 0, rows)
               : graph_step_input(g, n->field, rows);
}

static node_id copy_node(instance *in, node n) {
    if (n.op == OP_INPUT && n.role == ROLE_STEP) {
        return copy_step_input(in, &n);
    }
    if (!in->page_table) {
        int64_t pages = ceil_div(in->module->positions, PAGE_TOKENS);
        in->page_table = graph_input(in->g, ROLE_INPUT, "pages", DTYPE_I32,
                                     SHAPE(in->sizes[SYMBOL_SLOTS], pages));
    }
    if (n.op == OP_INPUT && n.role == ROLE_STATE) {
        n.page_table = in->page_table;
        n.page_length = PAGE_TOKENS;
        n.window = in->next_state++->window;
    }
    n.shape = shape_instantiate(n.shape, in->sizes);
    for (int i = 0; i < MAX_OPERANDS; i++) {
        n.args[i] = in->copies[n.args[i]];
    }
    return graph_add(in->g, n);
}

static void mark_outputs(graph *g, node_id logits) {
    g->scope = graph_node(g, logits)->name;
    if (graph_node(g, logits)->type != DTYPE_F32) {
        logits = graph_cast(g, logits, DTYPE_F32);
    }
    graph_mark_output(g, logits, STEP_LOGITS);
    graph_scope(g, "argmax");
    graph_mark_output(g, graph_reduce(g, OP_ARGMAX, logits, -1), STEP_NEXT);
}

fata_status module_instantiate(const bound_module *module, int rows, arena *a, step_graph *out,
                               fata_error *err) {
    const graph *from = module->graph;
    instance in = {module,
                   graph_new(a),
                   {[SYMBOL_ROWS] = rows, [SYMBOL_SLOTS] = STEP_ROWS},
                   xcalloc((size_t)from->nodes.count, sizeof(node_id)),
                   .next_state = module->states.at};
    for (node_id id = 1; id < from->nodes.count; id++) {
        in.copies[id] = copy_node(&in, *graph_node(from, id));
    }
    node_id logits = from->outputs.at[0].node;
    *out = (step_graph){in.g, .rows = rows, .vocabulary = graph_node(from, logits)->shape.dims[1],
                        .positions = module->positions};
    for (int i = 0; i < module->weights.count; i++) {
        weight_source source = module->weights.at[i];
        source.node = in.copies[source.node];
        LIST_PUSH(a, out->weights, source);
    }
    if (rows != PREFILL_ROWS) {
        mark_outputs(in.g, in.copies[logits]);
    }
    free(in.copies);
    return graph_check(in.g, err);
}
