#include "model/builder.h"

#include "base/util.h"
#include "ir/compose.h"
#include "plan/step.h"

static node_id add_weight(builder *b, weight_kind kind, const char *name, dtype type, shape s,
                          weight_part part) {
    weight_part *parts = ARENA_NEW(b->g->arena, weight_part, 1);
    *parts = part;
    weight_source source = {.node = graph_input(b->g, ROLE_WEIGHT, name, type, s),
                            .kind = kind,
                            .parts = parts,
                            .part_count = 1,
                            .mean = kind == WEIGHT_GAIN ? 1 : 0,
                            .deviation = kind == WEIGHT_GAIN ? 0.1F : 0.02F};
    LIST_PUSH(b->g->arena, b->step.weights, source);
    return source.node;
}

static stored_tensor find_stored(builder *b, const char *name, const shape *s) {
    stored_tensor stored = {.type = b->type};
    if (b->checkpoint && b->g->status == FATA_OK) {
        b->g->status =
            checkpoint_get(b->checkpoint, name, (int)s->rank, s->dims, &stored, &b->g->error);
    }
    return stored;
}

static node_id named_weight(builder *b, weight_kind kind, const char *name, shape s) {
    stored_tensor stored = find_stored(b, name, &s);
    return add_weight(b, kind, name, stored.type, s,
                      (weight_part){.bytes = stored.bytes, .lent = stored.lent});
}

node_id builder_weight(builder *b, weight_kind kind, const char *module, const char *name,
                       shape s) {
    return named_weight(b, kind, BUILDER_NAME(b, "%s%s.%s", b->prefix, module, name), s);
}

node_id builder_values(builder *b, const char *name, dtype type, shape s, const void *bytes) {
    return add_weight(b, WEIGHT_PLAIN, name, type, s, (weight_part){.bytes = bytes});
}

node_id builder_table(builder *b, const char *name, const float *values, int64_t count) {
    return builder_values(b, name, DTYPE_F32, SHAPE(count), values);
}

linear builder_linear(builder *b, const char *module, int64_t outputs, int64_t inputs) {
    return (linear){.weight =
                        builder_weight(b, WEIGHT_LINEAR, module, "weight", SHAPE(outputs, inputs))};
}

node_id builder_multiply(builder *b, linear l, node_id x, int64_t first, int64_t count) {
    graph *g = b->g;
    bool whole = count == graph_node(g, l.weight)->shape.dims[0];
    return graph_linear(g, l.order ? graph_gather(g, x, -1, l.order) : x,
                        whole ? l.weight : graph_slice(g, l.weight, 0, first, count));
}

static bool is_stored(const builder *b, const char *name) {
    return b->checkpoint && checkpoint_has(b->checkpoint, name);
}

node_id builder_begin(builder *b, const builder_sizes *sizes) {
    graph *g = b->g;
    b->step.vocabulary = sizes->vocabulary;
    b->step.positions = sizes->positions;
    b->token = graph_step_input(g, STEP_TOKEN, b->step.rows);
    b->position = graph_step_input(g, STEP_POSITION, b->step.rows);
    b->request = b->step.rows == CHUNK_ROWS
                     ? graph_repeat(g, graph_step_input(g, STEP_REQUEST, 1), 0, CHUNK_ROWS)
                     : graph_step_input(g, STEP_REQUEST, b->step.rows);
    b->step.page_table = graph_input(g, ROLE_INPUT, "pages", DTYPE_I32,
                                     SHAPE(STEP_ROWS, ceil_div(sizes->positions, PAGE_TOKENS)));

    const char *bare = BUILDER_NAME(b, "%s.weight", sizes->embedding);
    b->prefix = is_stored(b, bare) ? "" : sizes->prefix;
    graph_scope(g, "embed");
    b->embedding = builder_weight(b, WEIGHT_PLAIN, sizes->embedding, "weight",
                                  SHAPE(sizes->vocabulary, sizes->hidden));
    return graph_gather(g, b->embedding, 0, b->token);
}

static head_match compare_head(builder *b, const node *embedding, bool tied) {
    stored_tensor head = find_stored(b, b->head_name, &embedding->shape);
    stored_tensor table = find_stored(b, embedding->name, &embedding->shape);
    if (!head.bytes || !table.bytes || head.type != table.type) {
        return HEAD_OWN;
    }
    /* Lent tensors may be out of the host's reach, and two that are equal now may change. */
    if (head.lent) {
        return head.bytes == table.bytes ? HEAD_COPY : HEAD_OWN;
    }
    int64_t bytes = shape_elements(&embedding->shape) * dtype_table[table.type].bytes;
    return tied && memcmp(head.bytes, table.bytes, (size_t)bytes) == 0 ? HEAD_COPY : HEAD_OWN;
}

/* As in transformers, a stored head that differs from the embedding wins over the config's tie. */
static bool has_own_head(builder *b, const node *embedding, bool tied) {
    if (!is_stored(b, b->head_name)) {
        return !tied;
    }
    if (*b->head == HEAD_UNCOMPARED) {
        *b->head = compare_head(b, embedding, tied);
    }
    return *b->head == HEAD_OWN;
}

void builder_end(builder *b, node_id x, bool tied) {
    graph *g = b->g;
    const node embedding = *graph_node(g, b->embedding);
    graph_scope(g, "head");
    node_id head = has_own_head(b, &embedding, tied)
                       ? named_weight(b, WEIGHT_PLAIN, b->head_name, embedding.shape)
                       : b->embedding;
    for (int i = 0; i < b->step.weights.count; i++) {
        weight_source *source = &b->step.weights.at[i];
        source->kind = source->node == head ? WEIGHT_HEAD : source->kind;
    }
    node_id logits = graph_linear(g, x, head);
    if (b->step.rows == CHUNK_ROWS) {
        return;
    }
    if (graph_node(g, logits)->type != DTYPE_F32) {
        logits = graph_cast(g, logits, DTYPE_F32);
    }
    graph_mark_output(g, logits, STEP_LOGITS);
    graph_scope(g, "argmax");
    graph_mark_output(g, graph_reduce(g, OP_ARGMAX, logits, -1), STEP_NEXT);
}
