#include "ir/manifest.h"

#include <inttypes.h>
#include <math.h>

#include "base/name_table.h"

manifest_module manifest_module_new(const char *name, arena *a) {
    manifest_module module = {.name = name, .graph = graph_new(a)};
    module.graph->symbolic = true;
    return module;
}

const manifest_module *manifest_decoder(const manifest *m) {
    return &m->modules.at[m->phases.at[0].module];
}

static bool is_fixed(shape s, int first_axis) {
    bool fixed = true;
    for (int i = first_axis; i < s.rank; i++) {
        fixed &= !extent_is_symbolic(s.dims[i]);
    }
    return fixed;
}

static bool is_field(const graph *g, node_id id, step_field field) {
    const node *n = graph_node(g, id);
    return n->op == OP_INPUT && n->role == ROLE_STEP && n->field == field;
}

static fata_status check_table(const node *n, const float *values, fata_error *err) {
    for (int64_t i = 0; i < shape_elements(&n->shape); i++) {
        if (isnan(values[i])) {
            return FAIL(err, FATA_INVALID, "value %" PRId64 " of %s is not a number", i, n->name);
        }
    }
    return n->type == DTYPE_F32 ? FATA_OK
                                : FAIL(err, FATA_INVALID, "the table %s is not f32", n->name);
}

static bool ends_in_weight(const char *name) {
    const char *last = strrchr(name, '.');
    return last && strcmp(last, ".weight") == 0;
}

static fata_status check_excerpt(const node *n, const weight_excerpt *e, fata_error *err) {
    enum { MOST_INTERLEAVED = 64 };
    if (e->kind == EXCERPT_COLUMNS && e->step > MOST_INTERLEAVED) {
        return FAIL(err, FATA_UNSUPPORTED, "%s takes one column of %" PRId64 "; the limit is %d",
                    n->name, e->step, MOST_INTERLEAVED);
    }
    int64_t taken = e->kind == EXCERPT_BANDS ? n->shape.dims[1] : 1;
    return e->first + taken <= e->step
               ? FATA_OK
               : FAIL(err, FATA_INVALID,
                      "%s takes %" PRId64 " from %" PRId64 " on, of every %" PRId64, n->name, taken,
                      e->first, e->step);
}

static fata_status check_matrix(const node *n, const weight_binding *w, fata_error *err) {
    bool is_stack = w->kind == WEIGHT_LINEAR && n->shape.rank == 3 && !w->transposed;
    bool needs_stack = w->before_index || w->excerpt.kind;
    if (!is_stack && (n->shape.rank != 2 || needs_stack)) {
        return FAIL(err, FATA_INVALID, "%s has rank %" PRId64 ", expected %d", n->name,
                    n->shape.rank, needs_stack ? 3 : 2);
    }
    if (is_stack && n->shape.dims[0] > MAX_STACKED) {
        return FAIL(err, FATA_UNSUPPORTED, "%s has %" PRId64 " matrices; the limit is %d", n->name,
                    n->shape.dims[0], MAX_STACKED);
    }
    /* Quantised checkpoints and adapters name their tensors after the module. */
    const char *tensor = is_stack ? w->after_index : n->name;
    tensor = w->excerpt.kind == EXCERPT_BANDS ? w->excerpt.tensor : tensor;
    if (tensor && !ends_in_weight(tensor)) {
        return FAIL(err, FATA_INVALID, "a matrix's name ends in .weight, but %s does not", tensor);
    }
    return w->excerpt.kind ? check_excerpt(n, &w->excerpt, err) : FATA_OK;
}

static fata_status check_tie(const manifest_module *module, const weight_binding *head,
                             fata_error *err) {
    const node *n = graph_node(module->graph, head->node);
    for (const weight_binding *w = module->weights.at; w < head; w++) {
        if (w->node == head->tied_to && w->kind == WEIGHT_EMBEDDING &&
            shape_equal(&graph_node(module->graph, w->node)->shape, &n->shape)) {
            return FATA_OK;
        }
    }
    return FAIL(err, FATA_INVALID, "%s can be tied only to an earlier embedding of its shape",
                n->name);
}

static fata_status check_weight(const manifest_module *module, const weight_binding *w,
                                fata_error *err) {
    const node *n = graph_node(module->graph, w->node);
    if (!is_fixed(n->shape, 0) || dtype_is_integer(n->type)) {
        return FAIL(err, FATA_INVALID, "the weight %s needs a real type and a fixed shape",
                    n->name);
    }
    TRY(w->kind == WEIGHT_TABLE ? check_table(n, w->values, err) : FATA_OK);
    TRY(w->kind >= WEIGHT_EMBEDDING ? check_matrix(n, w, err) : FATA_OK);
    return w->tied_to ? check_tie(module, w, err) : FATA_OK;
}

static fata_status check_input(const manifest *m, const node *n, fata_error *err) {
    switch (n->role) {
    case ROLE_WEIGHT:
        return FATA_OK;
    case ROLE_STEP:
        return n->shape.dims[0] == ROWS_EXTENT
                   ? FATA_OK
                   : FAIL(err, FATA_INVALID, "the step's %s must be i32[rows]", n->name);
    case ROLE_STATE:
        if (n->shape.dims[0] != SLOTS_EXTENT || n->shape.dims[1] != m->positions ||
            !is_fixed(n->shape, 1) || dtype_is_integer(n->type)) {
            return FAIL(err, FATA_INVALID,
                        "the state %s must be reals [slots,%" PRId64 ",...], with fixed extents "
                        "after the first",
                        n->name, m->positions);
        }
        return FATA_OK;
    default:
        return FAIL(err, FATA_INVALID, "%s is declared as %s; expected step, weight or state",
                    n->name, role_names[n->role]);
    }
}

/* A row may touch only its own request's state, since the other slots hold other users' text. */
static fata_status check_operator(const graph *g, const node *n, fata_error *err) {
    if (n->allreduces) {
        return FAIL(err, FATA_INVALID, "a manifest has no allreduce, since it is not yet sharded");
    }
    if (n->op == OP_APPEND) {
        return is_field(g, n->args[1], STEP_REQUEST) && is_field(g, n->args[2], STEP_POSITION)
                   ? FATA_OK
                   : FAIL(err, FATA_INVALID, "expected append(state, request, position, values)");
    }
    for (int i = 0; i < op_table[n->op].arity; i++) {
        const node *arg = graph_node(g, n->args[i]);
        bool is_state = arg->op == OP_APPEND || (arg->op == OP_INPUT && arg->role == ROLE_STATE);
        if (is_state && (n->op != OP_GATHER || n->axis || !is_field(g, n->args[1], STEP_REQUEST))) {
            return FAIL(err, FATA_INVALID, "a state can be read only by gather(state, 0, request)");
        }
    }
    return FATA_OK;
}

static fata_status check_nodes(const manifest *m, const graph *g, arena *scratch, node_id *id,
                               fata_error *err) {
    name_table names = {0};
    for (*id = 1; *id < g->nodes.count; ++*id) {
        const node *n = graph_node(g, *id);
        if (n->op == OP_INPUT && (*name_slot(&names, scratch, n->name))++) {
            return FAIL(err, FATA_INVALID, "%s is declared twice", n->name);
        }
        TRY(n->op == OP_INPUT ? check_input(m, n, err) : check_operator(g, n, err));
    }
    return FATA_OK;
}

fata_status manifest_check_module(const manifest *m, const manifest_module *module,
                                  node_id *culprit, fata_error *err) {
    TRY(graph_find_fault(module->graph, culprit, err));
    arena scratch = {0};
    fata_status status = check_nodes(m, module->graph, &scratch, culprit, err);
    arena_free(&scratch);
    for (int i = 0; i < module->weights.count && status == FATA_OK; i++) {
        *culprit = module->weights.at[i].node;
        status = check_weight(module, &module->weights.at[i], err);
    }
    return status;
}

static fata_status check_decoder(const manifest_module *module, fata_error *err) {
    const graph *g = module->graph;
    const node *logits = graph_node(g, g->outputs.count == 1 ? g->outputs.at[0].node : 0);
    if (logits->shape.rank != 2 || logits->shape.dims[0] != ROWS_EXTENT ||
        !is_fixed(logits->shape, 1) || dtype_is_integer(logits->type) ||
        strcmp(g->outputs.at[0].name, STEP_LOGITS) != 0) {
        return FAIL(err, FATA_INVALID,
                    "to decode, module %s needs one output, " STEP_LOGITS
                    ", of reals [rows,vocabulary]",
                    module->name);
    }
    return module->states.count
               ? FATA_OK
               : FAIL(err, FATA_INVALID, "to decode, module %s needs a state", module->name);
}

fata_status manifest_check_phases(const manifest *m, fata_error *err) {
    if (m->phases.count != 1 || m->modules.count != 1) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "this Fata runs one module in one phase, but the manifest has %d and %d",
                    m->modules.count, m->phases.count);
    }
    return check_decoder(manifest_decoder(m), err);
}

fata_status manifest_check(const manifest *m, fata_error *err) {
    for (int i = 0; i < m->modules.count; i++) {
        TRY(manifest_check_module(m, &m->modules.at[i], &(node_id){0}, err));
    }
    return manifest_check_phases(m, err);
}
