#include "model/builder.h"

#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"
#include "checkpoint/quantized/matrix.h"
#include "hub/hub.h"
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

stored_tensor builder_find_tensor(builder *b, const char *name, const shape *s) {
    stored_tensor stored = {.type = b->type};
    if (b->checkpoint && b->g->status == FATA_OK) {
        b->g->status =
            checkpoint_get(b->checkpoint, name, (int)s->rank, s->dims, &stored, &b->g->error);
    }
    return stored;
}

static node_id named_weight(builder *b, weight_kind kind, const char *name, shape s) {
    stored_tensor stored = builder_find_tensor(b, name, &s);
    return add_weight(
        b, kind, name, stored.type, s,
        (weight_part){.bytes = stored.bytes, .external = stored.external, .file = stored.file});
}

node_id builder_weight(builder *b, weight_kind kind, const char *module, const char *name,
                       shape s) {
    if (kind == WEIGHT_LINEAR && b->quantization->method) {
        config_fail(b->config, FATA_UNSUPPORTED,
                    "quantization_config is set, but Fata reads no quantised checkpoint of a "
                    "family that stores its matrices as [inputs, outputs]");
    }
    return named_weight(b, kind, BUILDER_NAME(b, "%s%s.%s", b->prefix, module, name), s);
}

/* If `bytes` is NULL, the values are random. */
static node_id builder_values(builder *b, const char *name, dtype type, shape s,
                              const void *bytes) {
    return add_weight(b, WEIGHT_PLAIN, name, type, s, (weight_part){.bytes = bytes});
}

node_id builder_table(builder *b, const char *name, const float *values, int64_t count) {
    return builder_values(b, name, DTYPE_F32, SHAPE(count), values);
}

node_id builder_stack(builder *b, const char *name, dtype type, weight_format format, shape s,
                      const weight_part *parts) {
    node_id id = add_weight(b, WEIGHT_LINEAR, name, type, s, *parts);
    weight_source *source = &b->step.weights.at[b->step.weights.count - 1];
    source->stored_format = format;
    source->parts = parts;
    source->part_count = s.dims[0];
    return id;
}

static bool is_stored(const builder *b, const char *name) {
    return b->checkpoint && checkpoint_has(b->checkpoint, name);
}

bool builder_has(const builder *b, const char *module, const char *name) {
    return is_stored(b, BUILDER_NAME(b, "%s%s.%s", b->prefix, module, name));
}

/* Finds how a linear layer is quantised, or NULL if it is not. The checkpoint's tensors win over
 * the config's lists of modules, which tools interpret differently. If the config lists the layer
 * and the checkpoint has no plain weight either, the scheme is returned only if `required`. */
static const quantized_scheme *find_scheme(builder *b, const char *path, bool required) {
    const quantized_scheme *listed = quantization_find(b->quantization, path, "Linear");
    const quantized_scheme *scheme = listed ? listed : b->quantization->only;
    if (scheme && b->checkpoint && quantized_is_stored(b->checkpoint, scheme, path, b->g->arena)) {
        return scheme;
    }
    return listed && required && !is_stored(b, BUILDER_NAME(b, "%s.weight", path)) ? listed : NULL;
}

/* A column order for a random model with desc_act. There is one for each input width, because in
 * real checkpoints the layers that share an input also share an order. */
static const int32_t *random_order(builder *b, int64_t inputs) {
    for (int i = 0; i < b->column_orders.count; i++) {
        if (graph_node(b->g, b->column_orders.at[i].node)->shape.dims[0] == inputs) {
            return b->column_orders.at[i].values;
        }
    }
    int32_t *order = ARENA_NEW(b->g->arena, int32_t, inputs);
    for (uint32_t i = 0; i < inputs; i++) {
        uint64_t other = random_bits(0, i) % (i + 1);
        order[i] = order[other];
        order[other] = (int32_t)i;
    }
    return order;
}

/* `path` is the module's whole name. */
static stored_matrix find_matrix(builder *b, const char *path, int64_t outputs, int64_t inputs) {
    graph *g = b->g;
    const quantized_scheme *scheme = g->status == FATA_OK ? find_scheme(b, path, true) : NULL;
    if (!scheme) {
        shape s = SHAPE(outputs, inputs);
        stored_tensor plain = builder_find_tensor(b, BUILDER_NAME(b, "%s.weight", path), &s);
        return (stored_matrix){
            .type = plain.type,
            .part = {.bytes = plain.bytes, .external = plain.external, .file = plain.file}};
    }
    stored_matrix found = {.format = quantized_format(scheme), .type = DTYPE_BF16};
    if (!b->checkpoint) {
        bool reorders = scheme->reorders && scheme->block_columns < inputs;
        found.order = reorders && inputs <= CONFIG_MAX_SIZE ? random_order(b, inputs) : NULL;
        return found;
    }
    quantized_matrix *m = ARENA_NEW(g->arena, quantized_matrix, 1);
    *m = (quantized_matrix){.outputs = outputs, .inputs = inputs};
    g->status = quantized_find(b->checkpoint, scheme, path, g->arena, m, &g->error);
    found.part = (weight_part){.read_tiles = quantized_read_tiles, .context = m};
    found.order = m->order;
    return found;
}

stored_matrix builder_find_matrix(builder *b, const char *module, int64_t outputs, int64_t inputs) {
    return find_matrix(b, BUILDER_NAME(b, "%s%s", b->prefix, module), outputs, inputs);
}

/* The node of a column order, or 0 for NULL. Equal orders share one node, named after the first. */
static node_id order_node(builder *b, const char *name, const int32_t *order, int64_t inputs) {
    if (!order || b->g->status != FATA_OK) {
        return 0;
    }
    for (int i = 0; i < b->column_orders.count; i++) {
        const column_order *known = &b->column_orders.at[i];
        if (graph_node(b->g, known->node)->shape.dims[0] == inputs &&
            (known->values == order ||
             memcmp(known->values, order, (size_t)inputs * sizeof *order) == 0)) {
            return known->node;
        }
    }
    node_id id = builder_values(b, name, DTYPE_I32, SHAPE(inputs), order);
    LIST_PUSH(b->g->arena, b->column_orders, (column_order){order, id});
    return id;
}

static linear add_linear(builder *b, const char *path, int64_t outputs, int64_t inputs) {
    stored_matrix m = find_matrix(b, path, outputs, inputs);
    linear l = {.weight = add_weight(b, WEIGHT_LINEAR, BUILDER_NAME(b, "%s.weight", path), m.type,
                                     SHAPE(outputs, inputs), m.part)};
    b->step.weights.at[b->step.weights.count - 1].stored_format = m.format;
    l.order = order_node(b, BUILDER_NAME(b, "%s.order", path), m.order, inputs);
    return l;
}

linear builder_linear(builder *b, const char *module, int64_t outputs, int64_t inputs) {
    return add_linear(b, BUILDER_NAME(b, "%s%s", b->prefix, module), outputs, inputs);
}

linear builder_linear_as_stored(builder *b, const char *module, int64_t outputs, int64_t inputs) {
    const char *path = BUILDER_NAME(b, "%s%s", b->prefix, module);
    if (!find_scheme(b, path, false)) {
        return (linear){
            .weight = builder_weight(b, WEIGHT_PLAIN, module, "weight", SHAPE(outputs, inputs))};
    }
    int index = b->step.weights.count;
    linear l = add_linear(b, path, outputs, inputs);
    b->step.weights.at[index].kind = WEIGHT_PLAIN;
    return l;
}

/* Permutes the columns of x, reusing an equal gather. The fuser puts matmuls in one kernel only if
 * their operand is the same node. */
static node_id gather_operand(builder *b, node_id x, node_id order) {
    for (int i = 0; i < b->gathers.count; i++) {
        const node *known = graph_node(b->g, b->gathers.at[i]);
        if (known->args[0] == x && known->args[1] == order) {
            return b->gathers.at[i];
        }
    }
    node_id id = graph_gather(b->g, x, -1, order);
    LIST_PUSH(b->g->arena, b->gathers, id);
    return id;
}

node_id builder_multiply(builder *b, linear l, node_id x, int64_t first, int64_t count) {
    graph *g = b->g;
    bool whole = count == graph_node(g, l.weight)->shape.dims[0];
    x = l.order ? gather_operand(b, x, l.order) : x;
    return graph_linear(g, x, whole ? l.weight : graph_slice(g, l.weight, 0, first, count));
}

/* The pair that is among the external weights, if any; see fata_weight. */
static lora_weights external_lora(builder *b, const char *module, dtype type, int64_t outputs,
                                  int64_t inputs) {
    if (!b->checkpoint || checkpoint_file(b->checkpoint)) {
        return (lora_weights){0};
    }
    const char *prefix = strcmp(module, LORA_HEAD) == 0 ? "" : b->prefix;
    const char *a_name = BUILDER_NAME(b, "%s%s.lora_A.weight", prefix, module);
    const char *b_name = BUILDER_NAME(b, "%s%s.lora_B.weight", prefix, module);
    const safetensors_entry *a = checkpoint_entry(b->checkpoint, a_name);
    if (!a) {
        return (lora_weights){0};
    }
    int64_t rank = a->rank == 2 ? a->shape[0] : 1;
    lora_weights pair = {.scale = 1};
    pair.a = named_weight(b, WEIGHT_PLAIN, a_name, SHAPE(rank, inputs));
    pair.b = named_weight(b, WEIGHT_PLAIN, b_name, SHAPE(outputs, rank));
    if (graph_node(b->g, pair.a)->type != type || graph_node(b->g, pair.b)->type != type) {
        config_fail(b->config, FATA_INVALID, "%s and %s must have the type of their layer's weight",
                    a_name, b_name);
    }
    return pair;
}

lora_weights builder_lora(builder *b, const char *module, node_id weight, int64_t outputs,
                          int64_t inputs) {
    graph *g = b->g;
    dtype type = graph_node(g, weight)->type;
    lora_weights external = external_lora(b, module, type, outputs, inputs);
    if (external.a) {
        return external;
    }
    lora_pair pair = {0};
    if (b->adapter && g->status == FATA_OK) {
        g->status = lora_get(b->adapter, module, outputs, inputs, type, &pair, &g->error);
    }
    lora_weights adapter = {.scale = pair.scale};
    if (pair.rank) {
        adapter.a = builder_values(b, BUILDER_NAME(b, "%s%s.lora_A", b->prefix, module), type,
                                   SHAPE(pair.rank, inputs), pair.a);
        adapter.b = builder_values(b, BUILDER_NAME(b, "%s%s.lora_B", b->prefix, module), type,
                                   SHAPE(outputs, pair.rank), pair.b);
    }
    return adapter;
}

/* Each part of a fused layer gets its own x Aᵀ, so that the part's kernel can compute it alongside
 * the main matmul. */
node_id builder_add_lora(builder *b, lora_weights adapter, node_id x, node_id y, int64_t first) {
    graph *g = b->g;
    if (!adapter.a) {
        return y;
    }
    const shape *s = &graph_node(g, y)->shape;
    int64_t count = s->rank ? s->dims[s->rank - 1] : 1;
    bool whole = count == graph_node(g, adapter.b)->shape.dims[0];
    node_id low = graph_linear(g, x, adapter.a);
    node_id change =
        graph_linear(g, low, whole ? adapter.b : graph_slice(g, adapter.b, 0, first, count));
    return graph_binary(g, OP_ADD, y,
                        graph_binary(g, OP_MUL, change, graph_real(g, adapter.scale)));
}

/* Refuses two cases in which transformers would use other weights than the checkpoint that Fata
 * reads: a config that names another file, and an adapter in the model's folder. */
static void refuse_other_weights(builder *b) {
    const char *file = b->checkpoint ? checkpoint_file(b->checkpoint) : NULL;
    if (!file) {
        return;
    }
    const char *name = strrchr(file, '/') + 1;
    const char *named = json_string(json_get(b->config->root, "transformers_weights"), NULL);
    if (named && strcmp(named, name) != 0) {
        config_fail(b->config, FATA_UNSUPPORTED,
                    "transformers_weights is \"%s\", but Fata reads %s", named, name);
    }
    if (!b->adapter && checkpoint_has_adapter(b->checkpoint)) {
        config_fail(b->config, FATA_INVALID,
                    "the folder also has " LORA_CONFIG_FILE
                    ", which transformers would apply; give "
                    "the folder as --lora too, or remove that file if the weights are merged");
    }
}

node_id builder_begin(builder *b, const builder_sizes *sizes) {
    graph *g = b->g;
    refuse_other_weights(b);
    b->step.vocabulary = sizes->vocabulary;
    b->step.positions = sizes->positions;
    b->token = graph_step_input(g, STEP_TOKEN, b->step.rows);
    b->position = graph_step_input(g, STEP_POSITION, b->step.rows);
    b->request = b->step.rows == PREFILL_ROWS
                     ? graph_repeat(g, graph_step_input(g, STEP_REQUEST, 1), 0, PREFILL_ROWS)
                     : graph_step_input(g, STEP_REQUEST, b->step.rows);
    b->step.page_table = graph_input(g, ROLE_INPUT, "pages", DTYPE_I32,
                                     SHAPE(STEP_ROWS, ceil_div(sizes->positions, PAGE_TOKENS)));

    const char *bare = BUILDER_NAME(b, "%s.weight", sizes->embedding);
    b->prefix = is_stored(b, bare) ? "" : sizes->prefix;
    b->embedding_module = sizes->embedding;
    const char *path = BUILDER_NAME(b, "%s%s", b->prefix, sizes->embedding);
    if (quantization_find(b->quantization, path, "Embedding")) {
        config_fail(b->config, FATA_UNSUPPORTED,
                    "quantization_config targets %s, but Fata supports no quantised embedding",
                    path);
    }
    graph_scope(g, "embed");
    b->step.embedding = builder_weight(b, WEIGHT_PLAIN, sizes->embedding, "weight",
                                       SHAPE(sizes->vocabulary, sizes->hidden));
    return graph_gather(g, b->step.embedding, 0, b->token);
}

static fata_status compare_stored(stored_tensor a, stored_tensor b, size_t size, bool *equal,
                                  fata_error *err) {
    enum { BUFFER_BYTES = 64 << 10 };
    char *buffers = xcalloc(2, BUFFER_BYTES);
    fata_status status = FATA_OK;
    *equal = true;
    for (size_t at = 0; at < size && *equal; at += BUFFER_BYTES) {
        size_t count = MIN(size - at, BUFFER_BYTES);
        TRY_OR_DONE(file_image_copy(a.file, (const char *)a.bytes + at, count, buffers, NULL, err));
        TRY_OR_DONE(
            file_image_copy(b.file, (const char *)b.bytes + at, count, buffers + count, NULL, err));
        *equal = memcmp(buffers, buffers + count, count) == 0;
    }
done:
    free(buffers);
    return status;
}

static head_match compare_head(builder *b, const node *embedding, bool tied) {
    stored_tensor head = builder_find_tensor(b, b->head_name, &embedding->shape);
    stored_tensor table = builder_find_tensor(b, embedding->name, &embedding->shape);
    if (!head.bytes || !table.bytes || head.type != table.type) {
        return HEAD_OWN;
    }
    /* External weights are compared by address. The host may be unable to read them, and two that
     * are equal now may be updated separately. */
    if (head.external) {
        return head.bytes == table.bytes ? HEAD_COPY : HEAD_OWN;
    }
    int64_t bytes = shape_elements(&embedding->shape) * dtype_table[table.type].bytes;
    bool equal = false;
    if (tied) {
        b->g->status = compare_stored(head, table, (size_t)bytes, &equal, &b->g->error);
    }
    return equal ? HEAD_COPY : HEAD_OWN;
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

static weight_source *source_of(builder *b, node_id weight) {
    weight_source *source = b->step.weights.at;
    while (source->node != weight) {
        source++;
    }
    return source;
}

/* Replaces a weight by the copy that the adapter saved, if there is one, as peft does. Replacing a
 * tied head also replaces the embedding. */
static void take_saved_weight(builder *b, const char *module, node_id weight) {
    graph *g = b->g;
    if (!b->adapter || g->status != FATA_OK || source_of(b, weight)->stored_format.kind) {
        return;
    }
    const node *n = graph_node(g, weight);
    weight_part *part = ARENA_NEW(g->arena, weight_part, 1);
    g->status =
        lora_get_weight(b->adapter, module, n->shape.dims, n->type, &part->bytes, &g->error);
    if (part->bytes) {
        source_of(b, weight)->parts = part;
    }
}

void builder_end(builder *b, node_id x, bool tied) {
    graph *g = b->g;
    const node embedding = *graph_node(g, b->step.embedding);
    graph_scope(g, "head");
    const char *path =
        arena_strndup(g->arena, b->head_name, strlen(b->head_name) - strlen(".weight"));
    const int64_t *dims = embedding.shape.dims;
    linear head = find_scheme(b, path, false) || has_own_head(b, &embedding, tied)
                      ? add_linear(b, path, dims[0], dims[1])
                      : (linear){.weight = b->step.embedding};
    source_of(b, head.weight)->kind = WEIGHT_HEAD;
    take_saved_weight(b, b->embedding_module, b->step.embedding);
    take_saved_weight(b, LORA_HEAD, head.weight);
    lora_weights adapter = builder_lora(b, LORA_HEAD, head.weight, dims[0], dims[1]);
    node_id logits = builder_add_lora(b, adapter, x, builder_multiply(b, head, x, 0, dims[0]), 0);
    if (b->step.rows == PREFILL_ROWS) {
        return;
    }
    if (graph_node(g, logits)->type != DTYPE_F32) {
        logits = graph_cast(g, logits, DTYPE_F32);
    }
    graph_mark_output(g, logits, STEP_LOGITS);
    graph_scope(g, "argmax");
    graph_mark_output(g, graph_reduce(g, OP_ARGMAX, logits, -1), STEP_NEXT);
}
