#include "model/builder.h"

#include "ir/compose.h"

static node_id add_weight(builder *b, const char *name, dtype type, shape s, weight_binding w) {
    w.node = graph_input(b->g, ROLE_WEIGHT, name, type, s);
    LIST_PUSH(b->g->arena, b->module.weights, w);
    return w.node;
}

node_id builder_weight(builder *b, weight_kind kind, const char *module, const char *name,
                       shape s) {
    return add_weight(b, BUILDER_NAME(b, "%s%s.%s", b->prefix, module, name), b->type, s,
                      (weight_binding){.kind = kind});
}

node_id builder_table(builder *b, const char *name, const float *values, int64_t count) {
    return add_weight(b, name, DTYPE_F32, SHAPE(count),
                      (weight_binding){.kind = WEIGHT_TABLE, .values = values});
}

weight_binding *builder_binding(builder *b, node_id weight) {
    weight_binding *w = &b->module.weights.at[b->module.weights.count - 1];
    while (w->node != weight) {
        w--;
    }
    return w;
}

node_id builder_cache(builder *b, const char *name, shape entry, int64_t window) {
    shape s = {entry.rank + 2, {SLOTS_EXTENT, b->manifest->positions}};
    memcpy(s.dims + 2, entry.dims, (MAX_RANK - 2) * sizeof *s.dims);
    state_declaration state = {graph_input(b->g, ROLE_STATE, name, b->type, s),
                               window ? STATE_WINDOW : STATE_PAGED, window};
    LIST_PUSH(b->g->arena, b->module.states, state);
    return state.node;
}

static bool is_stored(const builder *b, const char *name) {
    return b->checkpoint && checkpoint_has(b->checkpoint, name);
}

bool builder_has(const builder *b, const char *module, const char *name) {
    return is_stored(b, BUILDER_NAME(b, "%s%s.%s", b->prefix, module, name));
}

void builder_ignore(builder *b, const char *module) {
    LIST_PUSH(b->g->arena, b->manifest->ignored, BUILDER_NAME(b, "%s%s.", b->prefix, module));
}

void builder_defaults(builder *b, const char *text) {
    json_parse(text, strlen(text), &b->config->defaults, NULL);
}

node_id builder_begin(builder *b, const builder_sizes *sizes) {
    graph *g = b->g;
    b->token = graph_step_input(g, STEP_TOKEN, ROWS_EXTENT);
    b->position = graph_step_input(g, STEP_POSITION, ROWS_EXTENT);
    b->request = graph_step_input(g, STEP_REQUEST, ROWS_EXTENT);

    const char *bare = BUILDER_NAME(b, "%s.weight", sizes->embedding);
    b->manifest->prefix = b->prefix = is_stored(b, bare) ? "" : sizes->prefix;
    b->manifest->positions = sizes->positions;
    /* The model takes the type of its embedding. Binding reports a fault in that tensor. */
    shape s = SHAPE(sizes->vocabulary, sizes->hidden);
    stored_tensor stored;
    if (b->checkpoint && checkpoint_get(b->checkpoint, BUILDER_NAME(b, "%s%s", b->prefix, bare), 2,
                                        s.dims, &stored, NULL) == FATA_OK) {
        b->type = stored.type;
    }
    graph_scope(g, "embed");
    b->embedding = builder_weight(b, WEIGHT_EMBEDDING, sizes->embedding, "weight", s);
    return graph_gather(g, b->embedding, 0, b->token);
}

void builder_end(builder *b, node_id x, bool tied, double cap) {
    graph *g = b->g;
    graph_scope(g, "head");
    weight_binding binding = {.kind = WEIGHT_HEAD, .tied_to = tied ? b->embedding : 0};
    node_id head =
        add_weight(b, b->head_name, b->type, graph_node(g, b->embedding)->shape, binding);
    x = graph_linear(g, x, head);
    if (cap != 0) {
        node_id limit = graph_real(g, cap);
        x = graph_binary(g, OP_MUL, graph_unary(g, OP_TANH, graph_binary(g, OP_DIV, x, limit)),
                         limit);
    }
    graph_mark_output(g, x, STEP_LOGITS);
}
