#include "model/bind.h"

#include "ir/compose.h"
#include "model/adapter.h"

/* A matrix whose products must be changed, because it has a column order or an adapter. */
typedef struct {
    const found_weight *weight;
    node_id order;
    node_id lora[2]; /* 0 until the matrix is first used. */
} changed_matrix;

/* A node that is such a matrix, or a slice or a transpose of it. */
typedef struct {
    changed_matrix *matrix;
    int64_t first;   /* The first of the matrix's outputs that it holds. */
    int output_axis; /* 1 if it is [inputs, outputs], as a matmul takes it. */
    bool sliced, transposed;
} matrix_view;

typedef struct {
    const int32_t *values;
    node_id node;
} column_order;

typedef struct {
    const graph *from;
    graph *to;
    bound_module *out;
    arena scratch;
    /* By node of `from`. */
    node_id *copies;
    matrix_view *views;
    LIST(column_order) orders;
    LIST(node_id) gathers; /* The operands that have been permuted by those orders. */
} binder;

static node_id add_weight(binder *b, const char *name, dtype type, shape s, weight_source source) {
    source.node = graph_input(b->to, ROLE_WEIGHT, name, type, s);
    LIST_PUSH(b->to->arena, b->out->weights, source);
    return source.node;
}

static node_id add_plain(binder *b, const char *name, dtype type, shape s, weight_part part) {
    return add_weight(b, name, type, s, stored_plain_source(part, b->to->arena));
}

/* Equal orders share one node, which is named after the first. */
static node_id order_node(binder *b, const found_weight *w) {
    int64_t inputs = w->node->shape.dims[1];
    for (int i = 0; i < b->orders.count; i++) {
        const column_order *known = &b->orders.at[i];
        if (graph_node(b->to, known->node)->shape.dims[0] == inputs &&
            memcmp(known->values, w->order, (size_t)inputs * sizeof *w->order) == 0) {
            return known->node;
        }
    }
    const char *name =
        arena_printf(&b->scratch, "%s.order", stored_module_name(w->node->name, &b->scratch));
    node_id id = add_plain(b, name, DTYPE_I32, SHAPE(inputs), (weight_part){.bytes = w->order});
    LIST_PUSH(&b->scratch, b->orders, (column_order){w->order, id});
    return id;
}

/* The engine loads a weight row by row, so a scalar is given an axis. */
static node_id add_found(binder *b, const found_weight *w) {
    const node *n = w->node;
    node_id id = add_weight(b, n->name, w->type, n->shape.rank ? n->shape : SHAPE(1), w->source);
    return n->shape.rank ? id : graph_reshape(b->to, id, n->shape);
}

static void bind_weight(binder *b, const found_weight *w) {
    node_id id = w->binding->node;
    b->copies[id] = w->same ? b->copies[w->same->binding->node] : add_found(b, w);
    if (w->order || w->lora.names[0]) {
        changed_matrix *matrix = ARENA_NEW(&b->scratch, changed_matrix, 1);
        *matrix = (changed_matrix){w, .order = w->order ? order_node(b, w) : 0};
        b->views[id] = (matrix_view){matrix, .output_axis = w->binding->transposed};
    }
}

static void declare_lora(binder *b, changed_matrix *matrix) {
    const found_weight *w = matrix->weight;
    const found_lora *pair = &w->lora;
    const int64_t *dims = w->node->shape.dims;
    bool transposed = w->binding->transposed;
    shape shapes[] = {SHAPE(pair->rank, dims[!transposed]), SHAPE(dims[transposed], pair->rank)};
    for (int i = 0; i < 2 && pair->names[0] && !matrix->lora[1]; i++) {
        matrix->lora[i] = add_plain(b, pair->names[i], w->type, shapes[i], pair->parts[i]);
    }
}

/* Also copies the views that have been put off until their product. */
static node_id copy(binder *b, node_id id) {
    if (id && !b->copies[id]) {
        node n = *graph_node(b->from, id);
        for (int i = 0; i < MAX_OPERANDS; i++) {
            n.args[i] = copy(b, n.args[i]);
        }
        b->copies[id] = graph_add(b->to, n);
    }
    return b->copies[id];
}

/* Permutes the columns of x, reusing an equal gather. The fuser puts matmuls in one kernel only if
 * their operand is the same node. */
static node_id gather_operand(binder *b, node_id x, node_id order) {
    for (int i = 0; i < b->gathers.count; i++) {
        const node *known = graph_node(b->to, b->gathers.at[i]);
        if (known->args[0] == x && known->args[1] == order) {
            return b->gathers.at[i];
        }
    }
    node_id id = graph_gather(b->to, x, -1, order);
    LIST_PUSH(&b->scratch, b->gathers, id);
    return id;
}

/* Each slice of a fused matrix gets its own x Aᵀ, so that the slice's kernel can compute it
 * alongside the main matmul. */
static node_id add_lora_term(graph *g, const matrix_view *view, int64_t count, node_id x,
                             node_id y) {
    const node_id *pair = view->matrix->lora;
    bool whole = count == graph_node(g, pair[1])->shape.dims[0];
    node_id low = graph_linear(g, x, pair[0]);
    node_id change =
        graph_linear(g, low, whole ? pair[1] : graph_slice(g, pair[1], 0, view->first, count));
    node_id scale = graph_real(g, view->matrix->weight->lora.scale);
    return graph_binary(g, OP_ADD, y, graph_binary(g, OP_MUL, change, scale));
}

static node_id change_product(binder *b, const node *product) {
    const matrix_view *view = &b->views[product->args[1]];
    node_id x = b->copies[product->args[0]];
    b->to->scope = product->name;
    node_id operand = view->matrix->order ? gather_operand(b, x, view->matrix->order) : x;
    node_id y = graph_matmul(b->to, operand, copy(b, product->args[1]));
    int64_t count = graph_node(b->from, product->args[1])->shape.dims[1];
    return view->matrix->lora[1] ? add_lora_term(b->to, view, count, x, y) : y;
}

/* Returns false if `n` is no view that a product can be traced through. */
static bool follow_view(const node *n, matrix_view *view) {
    if (n->op == OP_SLICE && n->axis == view->output_axis && !view->sliced) {
        view->first = n->start;
        return view->sliced = true;
    }
    if (n->op == OP_TRANSPOSE && n->order[0] == 1 && !view->transposed) {
        view->output_axis = !view->output_axis;
        return view->transposed = true;
    }
    return false;
}

static fata_status bind_operator(binder *b, node_id id, fata_error *err) {
    const node *n = graph_node(b->from, id);
    bool is_product = false;
    for (int i = 0; i < MAX_OPERANDS; i++) {
        matrix_view view = b->views[n->args[i]];
        if (!view.matrix) {
            continue;
        }
        declare_lora(b, view.matrix);
        is_product = n->op == OP_MATMUL && i == 1 && view.output_axis == 1;
        if (!is_product && !follow_view(n, &view)) {
            return FAIL(err, FATA_UNSUPPORTED,
                        "%s has %s, so it can be used only as linear(x, matrix), whole or sliced "
                        "by outputs; but %s reads it",
                        view.matrix->weight->node->name,
                        view.matrix->order ? "a column order" : "an adapter", op_table[n->op].name);
        }
        b->views[id] = is_product ? b->views[id] : view;
    }
    if (is_product) {
        b->copies[id] = change_product(b, n);
    } else if (!b->views[id].matrix || !b->views[id].matrix->order) {
        copy(b, id);
    }
    return FATA_OK;
}

static fata_status bind_nodes(binder *b, const manifest_module *module, const found_weight *weight,
                              fata_error *err) {
    for (node_id id = 1; id < b->from->nodes.count && b->to->status == FATA_OK; id++) {
        const node *n = graph_node(b->from, id);
        if (n->op == OP_INPUT && n->role == ROLE_WEIGHT) {
            bind_weight(b, weight++);
        } else {
            TRY(bind_operator(b, id, err));
        }
    }
    for (int i = 0; i < b->from->outputs.count; i++) {
        const graph_output *output = &b->from->outputs.at[i];
        graph_mark_output(b->to, b->copies[output->node], output->name);
    }
    for (int i = 0; i < module->states.count; i++) {
        state_declaration state = module->states.at[i];
        state.node = b->copies[state.node];
        LIST_PUSH(b->to->arena, b->out->states, state);
    }
    return graph_check(b->to, err);
}

fata_status module_bind(const manifest *m, const manifest_module *module, const weight_store *store,
                        arena *a, bound_module *out, fata_error *err) {
    found_weight *weights;
    TRY(stored_find(store, module, a, &weights, err));
    for (int i = 0; i < module->weights.count; i++) {
        TRY(adapter_find(store, m->prefix, &weights[i], a, err));
    }
    *out = (bound_module){graph_new(a), .positions = m->positions};
    out->graph->symbolic = true;
    binder b = {module->graph, out->graph, .out = out};
    b.copies = ARENA_NEW(&b.scratch, node_id, b.from->nodes.count);
    b.views = ARENA_NEW(&b.scratch, matrix_view, b.from->nodes.count);
    fata_status status = bind_nodes(&b, module, weights, err);
    arena_free(&b.scratch);
    return status;
}
