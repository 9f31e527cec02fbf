#include "model/instance.h"

#include <stdlib.h>

#include "base/util.h"

typedef struct {
    const bound_module *module;
    graph *g;
    step_shape step;
    int64_t sizes[SYMBOL_COUNT];
    node_id *copies; /* By node of the module. */
    node_id page_tables[STATE_KIND_COUNT];
    const state_declaration *next_state;
} instance;

/* With one request, attention's rows share their keys. */
static node_id copy_step_input(const instance *in, const node *n) {
    graph *g = in->g;
    int64_t rows = in->sizes[SYMBOL_ROWS];
    return in->step.is_prefill && in->step.outputs == 1 && n->field == STEP_REQUEST
               ? graph_repeat(g, graph_step_input(g, STEP_REQUEST, 1), 0, rows)
               : graph_step_input(g, n->field, rows);
}

/* Each kind of state has pages of its own. */
static void add_page_tables(instance *in) {
    const bound_module *module = in->module;
    shape sizes = SHAPE(in->sizes[SYMBOL_SLOTS], ceil_div(module->positions, PAGE_TOKENS));
    const char *name = "pages";
    for (int i = 0; i < module->states.count; i++) {
        node_id *table = &in->page_tables[module->states.at[i].kind];
        if (!*table) {
            *table = graph_input(in->g, ROLE_INPUT, name, DTYPE_I32, sizes);
            name = "other_pages";
        }
    }
}

static node_id copy_node(instance *in, node n) {
    if (n.op == OP_INPUT && n.role == ROLE_STEP) {
        return copy_step_input(in, &n);
    }
    if (!in->page_tables[in->module->states.at[0].kind]) {
        add_page_tables(in);
    }
    if (n.op == OP_INPUT && n.role == ROLE_STATE) {
        n.page_table = in->page_tables[in->next_state->kind];
        n.page_length = PAGE_TOKENS;
        n.window = in->next_state++->window;
    }
    n.shape = shape_instantiate(n.shape, in->sizes);
    for (int i = 0; i < MAX_OPERANDS; i++) {
        n.args[i] = in->copies[n.args[i]];
    }
    return graph_add(in->g, n);
}

static bool has_symbols(const shape *s, int first) {
    bool found = false;
    for (int i = first; i < s->rank; i++) {
        found |= extent_is_symbolic(s->dims[i]);
    }
    return found;
}

static bool is_used_after(const graph *g, node_id id, node_id cut) {
    bool used = g->outputs.at[0].node == id;
    for (const node *n = g->nodes.at + cut + 1; n < g->nodes.at + g->nodes.count; n++) {
        for (int i = 0; i < MAX_OPERANDS; i++) {
            used |= n->args[i] == id;
        }
    }
    return used;
}

/* Whether all that follows this node can be computed from some rows of what comes before. */
static bool may_gather_after(const graph *g, node_id cut) {
    bool may = true;
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (id > cut) {
            may &= n->op != OP_INPUT || n->role == ROLE_WEIGHT;
        } else if (has_symbols(&n->shape, 0) && is_used_after(g, id, cut)) {
            may &= n->shape.dims[0] == ROWS_EXTENT && !has_symbols(&n->shape, 1);
        }
    }
    return may;
}

/* The last node that a prefill step computes for all rows: the head's operand, or else the logits.
 */
static node_id last_by_row(const bound_module *module) {
    const graph *g = module->graph;
    node_id head = 0;
    for (int i = 0; i < module->weights.count; i++) {
        head = module->weights.at[i].kind == WEIGHT_HEAD ? module->weights.at[i].node : head;
    }
    for (const node *n = g->nodes.at + 1; n < g->nodes.at + g->nodes.count; n++) {
        const node *right = graph_node(g, n->args[1]);
        if (n->op == OP_MATMUL && right->op == OP_TRANSPOSE && right->args[0] == head &&
            may_gather_after(g, n->args[0])) {
            return n->args[0];
        }
    }
    return g->outputs.at[0].node;
}

/* From here on, the rows are the step's outputs. */
static void gather_outputs(instance *in, node_id cut) {
    const graph *from = in->module->graph;
    in->g->scope = graph_node(from, cut)->name;
    node_id rows = graph_step_input(in->g, STEP_OUTPUT_ROW, in->step.outputs);
    for (node_id id = 1; id <= cut; id++) {
        if (has_symbols(&graph_node(from, id)->shape, 0) && is_used_after(from, id, cut)) {
            in->copies[id] = graph_gather(in->g, in->copies[id], 0, rows);
        }
    }
    in->sizes[SYMBOL_ROWS] = in->step.outputs;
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

fata_status module_instantiate(const bound_module *module, step_shape sizes, arena *a,
                               step_graph *out, fata_error *err) {
    const graph *from = module->graph;
    instance in = {module,
                   graph_new(a),
                   sizes,
                   {[SYMBOL_ROWS] = sizes.rows, [SYMBOL_SLOTS] = STEP_REQUESTS},
                   .copies = xcalloc((size_t)from->nodes.count, sizeof(node_id)),
                   .next_state = module->states.at};
    node_id logits = from->outputs.at[0].node;
    node_id cut = sizes.is_prefill ? last_by_row(module) : 0;
    for (node_id id = 1; id < from->nodes.count; id++) {
        in.copies[id] = copy_node(&in, *graph_node(from, id));
        if (id == cut) {
            gather_outputs(&in, cut);
        }
    }
    *out = (step_graph){in.g, .rows = sizes.rows,
                        .vocabulary = graph_node(from, logits)->shape.dims[1],
                        .positions = module->positions};
    for (int i = 0; i < module->weights.count; i++) {
        weight_source source = module->weights.at[i];
        source.node = in.copies[source.node];
        LIST_PUSH(a, out->weights, source);
    }
    mark_outputs(in.g, in.copies[logits]);
    free(in.copies);
    return graph_check(in.g, err);
}
