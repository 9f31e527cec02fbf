#include "ir/graph.h"

#include <stdlib.h>

#include "base/util.h"
#include "ir/infer.h"

graph *graph_new(arena *a) {
    graph *g = ARENA_NEW(a, graph, 1);
    g->arena = a;
    g->scope = "";
    g->ranks = 1;
    LIST_PUSH(a, g->nodes, (node){.op = OP_CONSTANT, .name = ""});
    return g;
}

void graph_scope(graph *g, const char *format, ...) {
    strbuf text = {0};
    va_list args;
    va_start(args, format);
    strbuf_vprintf(&text, format, args);
    va_end(args);
    g->scope = arena_strndup(g->arena, text.text, text.length);
    strbuf_free(&text);
}

node_id graph_add(graph *g, node n) {
    node_id id = g->nodes.count;
    n.name = n.name ? arena_printf(g->arena, "%s", n.name) : g->scope;
    n.owner = g->owner;
    if (g->status == FATA_OK) {
        g->status = infer_node(g, id, &n, &g->error);
    }
    if (g->status != FATA_OK) {
        return 0;
    }
    LIST_PUSH(g->arena, g->nodes, n);
    return id;
}

/* Reads an invalid handle as the unused node 0. infer_node reports it later. */
static const node *peek(const graph *g, node_id id) {
    return graph_node(g, id > 0 && id < g->nodes.count ? id : 0);
}

node_id graph_input(graph *g, tensor_role role, const char *name, dtype type, shape s) {
    return graph_add(g,
                     (node){.op = OP_INPUT, .role = role, .name = name, .type = type, .shape = s});
}

node_id graph_step_input(graph *g, step_field field, int64_t rows) {
    node_id id = graph_input(g, ROLE_STEP, step_field_names[field], DTYPE_I32, SHAPE(rows));
    g->nodes.at[id].field = field;
    return id;
}

node_id graph_paged_state(graph *g, const char *name, dtype type, shape s, node_id table,
                          int64_t page_length) {
    return graph_add(g, (node){.op = OP_INPUT,
                               .role = ROLE_STATE,
                               .name = name,
                               .type = type,
                               .shape = s,
                               .page_table = table,
                               .page_length = page_length});
}

node_id graph_strided_input(graph *g, tensor_role role, const char *name, dtype type, shape s,
                            const input_stride strides[MAX_RANK]) {
    node n = {.op = OP_INPUT, .role = role, .name = name, .type = type, .shape = s};
    n.strides = arena_copy(g->arena, strides, MAX_RANK * sizeof *strides);
    return graph_add(g, n);
}

void graph_mark_output(graph *g, node_id x, const char *name) {
    LIST_PUSH(g->arena, g->outputs, (graph_output){x, arena_printf(g->arena, "%s", name)});
}

node_id graph_real(graph *g, double value) {
    return graph_add(g, (node){.op = OP_CONSTANT, .type = DTYPE_F32, .value = value});
}

node_id graph_integer(graph *g, int64_t value) {
    dtype type = value == (int32_t)value ? DTYPE_I32 : DTYPE_I64;
    return graph_add(g, (node){.op = OP_CONSTANT, .type = type, .number = value});
}

node_id graph_iota(graph *g, int64_t count) {
    return graph_add(g, (node){.op = OP_IOTA, .type = DTYPE_I32, .shape = SHAPE(count)});
}

node_id graph_cast(graph *g, node_id x, dtype type) {
    return graph_add(g, (node){.op = OP_CAST, .type = type, .args = {x}});
}

node_id graph_allreduce(graph *g, node_id x) {
    return graph_add(
        g, (node){.op = OP_CAST, .type = peek(g, x)->type, .args = {x}, .allreduces = true});
}

node_id graph_ternary(graph *g, op_kind op, node_id a, node_id b, node_id c) {
    node n = {.op = op, .args = {a, b, c}};
    bool reals = !op_table[op].takes_integers;
    for (int i = 0; i < 3; i++) {
        reals |= n.args[i] && !dtype_is_integer(peek(g, n.args[i])->type);
    }
    for (int i = 0; i < 3 && reals; i++) {
        if (dtype_is_integer(peek(g, n.args[i])->type)) {
            n.args[i] = graph_cast(g, n.args[i], DTYPE_F32);
        }
    }
    return graph_add(g, n);
}

node_id graph_binary(graph *g, op_kind op, node_id a, node_id b) {
    return graph_ternary(g, op, a, b, 0);
}

node_id graph_unary(graph *g, op_kind op, node_id a) {
    return graph_ternary(g, op, a, 0, 0);
}

node_id graph_reshape(graph *g, node_id x, shape s) {
    return graph_add(g, (node){.op = OP_RESHAPE, .shape = s, .args = {x}});
}

node_id graph_transpose(graph *g, node_id x, shape order) {
    node n = {.op = OP_TRANSPOSE, .args = {x}};
    for (int i = 0; i < MAX_RANK; i++) {
        n.order[i] = order.rank == peek(g, x)->shape.rank ? (int)order.dims[i] : -1;
    }
    return graph_add(g, n);
}

static node along_axis(const graph *g, op_kind op, node_id x, int axis, int64_t extent) {
    node n = {.op = op, .args = {x}, .axis = axis < 0 ? axis + (int)peek(g, x)->shape.rank : axis};
    if (n.axis >= 0 && n.axis < MAX_RANK) {
        n.shape.dims[n.axis] = extent;
    }
    return n;
}

node_id graph_slice(graph *g, node_id x, int axis, int64_t start, int64_t count) {
    node n = along_axis(g, OP_SLICE, x, axis, count);
    n.start = start;
    return graph_add(g, n);
}

node_id graph_repeat(graph *g, node_id x, int axis, int64_t times) {
    node n = along_axis(g, OP_REPEAT, x, axis, MAX(0, MIN(times, INT32_MAX)));
    for (int i = 0; i < MAX_RANK; i++) {
        n.shape.dims[i] *= peek(g, x)->shape.dims[i];
    }
    return graph_add(g, n);
}

node_id graph_concat(graph *g, node_id a, node_id b, int axis) {
    node n = along_axis(g, OP_CONCAT, a, axis, 0);
    n.args[1] = b;
    return graph_add(g, n);
}

node_id graph_gather(graph *g, node_id x, int axis, node_id indices) {
    node n = along_axis(g, OP_GATHER, x, axis, 0);
    n.args[1] = indices;
    return graph_add(g, n);
}

node_id graph_matmul(graph *g, node_id a, node_id b) {
    return graph_add(g, (node){.op = OP_MATMUL, .args = {a, b}});
}

node_id graph_reduce(graph *g, op_kind op, node_id x, int axis) {
    return graph_add(g, along_axis(g, op, x, axis, 1));
}

node_id graph_append(graph *g, node_id cache, node_id requests, node_id positions, node_id values) {
    return graph_add(g, (node){.op = OP_APPEND, .args = {cache, requests, positions, values}});
}

/* An append updates its state in place, so no other node may read the old version. */
static fata_status check_state(const graph *g, const int *uses, node_id *culprit, fata_error *err) {
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (n->op == OP_APPEND && uses[n->args[0]] > 1) {
            *culprit = id;
            return FAIL(err, FATA_INVALID, "%s is appended to, so its old version has no other use",
                        graph_node(g, n->args[0])->name);
        }
    }
    return FATA_OK;
}

fata_status graph_find_fault(const graph *g, node_id *culprit, fata_error *err) {
    *culprit = 0;
    if (g->status != FATA_OK) {
        return FAIL(err, g->status, "%s", g->error.message);
    }
    fata_status status = FATA_OK;
    int *uses = xcalloc((size_t)g->nodes.count, sizeof *uses);
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        node derived = *n;
        TRY_OR_DONE(infer_node(g, id, &derived, err));
        if (derived.type != n->type || !shape_equal(&derived.shape, &n->shape)) {
            status = FAIL(err, FATA_INVALID, "%%%d does not have the shape of its operands", id);
            goto done;
        }
        for (int i = 0; i < MAX_OPERANDS; i++) {
            uses[n->args[i]]++;
        }
    }
    for (int i = 0; i < g->outputs.count; i++) {
        const graph_output *output = &g->outputs.at[i];
        if (peek(g, output->node) == g->nodes.at) {
            status = FAIL(err, FATA_INVALID, "output %s is not in this graph", output->name);
            goto done;
        }
        uses[output->node]++;
    }
    status = check_state(g, uses, culprit, err);
done:
    free(uses);
    return status;
}

fata_status graph_check(const graph *g, fata_error *err) {
    node_id culprit;
    return graph_find_fault(g, &culprit, err);
}
