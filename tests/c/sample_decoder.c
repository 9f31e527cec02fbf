#include "sample_decoder.h"

#include <math.h>

#include "base/util.h"

enum { LONGEST_RUN = 3 };

const decoder_sizes small_decoder = {
    .rows = 3,
    .layers = 2,
    .width = 37,
    .hidden = 53,
    .vocabulary = 101,
    .kv_heads = 2,
    .group = 3,
    .head_size = 10,
    .requests = 4,
    .positions = 45,
    .page_length = 16,
    .weights = DTYPE_BF16,
    .head_norms = true,
};

typedef struct {
    sample *sample;
    graph *graph;
    decoder_sizes sizes;
    node_id position, request, pages, cosines, sines;
} builder;

static node_id weight(const builder *b, const char *name, shape s, double mean, double deviation) {
    name = arena_printf(&b->sample->arena, "%s.%s", b->graph->scope, name);
    return sample_fill(b->sample, graph_input(b->graph, ROLE_WEIGHT, name, b->sizes.weights, s),
                       mean, deviation);
}

static int64_t last_extent(const graph *g, node_id x) {
    const shape *s = &graph_node(g, x)->shape;
    return s->dims[s->rank - 1];
}

static node_id with_real(graph *g, op_kind op, node_id x, double value) {
    return graph_binary(g, op, x, graph_real(g, value));
}

static node_id mean(graph *g, node_id x) {
    return with_real(g, OP_DIV, graph_reduce(g, OP_SUM, x, -1), (double)last_extent(g, x));
}

static node_id add_bias(const builder *b, node_id x, const char *name) {
    if (!b->sizes.layer_norm) {
        return x;
    }
    name = arena_printf(&b->sample->arena, "%s.bias", name);
    return graph_binary(b->graph, OP_ADD, x,
                        weight(b, name, SHAPE(last_extent(b->graph, x)), 0, 0.1));
}

static node_id rms_norm(const builder *b, node_id x, const char *name) {
    graph *g = b->graph;
    node_id variance = with_real(g, OP_ADD, mean(g, graph_binary(g, OP_MUL, x, x)), 1e-5);
    x = graph_binary(g, OP_MUL, x, graph_unary(g, OP_RSQRT, variance));
    return graph_binary(g, OP_MUL, x, weight(b, name, SHAPE(last_extent(g, x)), 1, 0.1));
}

static node_id norm(const builder *b, node_id x) {
    if (b->sizes.layer_norm) {
        x = graph_binary(b->graph, OP_SUB, x, mean(b->graph, x));
    }
    return add_bias(b, rms_norm(b, x, "norm"), "norm");
}

static node_id linear(const builder *b, node_id x, const char *name, int64_t outputs) {
    graph *g = b->graph;
    int64_t inputs = last_extent(g, x);
    shape s = b->sizes.inner_first ? SHAPE(inputs, outputs) : SHAPE(outputs, inputs);
    node_id w = weight(b, name, s, 0, 1 / sqrt((double)inputs));
    w = b->sizes.inner_first ? w : graph_transpose(g, w, SHAPE(1, 0));
    return add_bias(b, graph_matmul(g, x, w), name);
}

/* x is [rows, heads, head_size]. */
static node_id rotate(const builder *b, node_id x) {
    graph *g = b->graph;
    int half = b->sizes.head_size / 2;
    node_id upper = graph_unary(g, OP_NEG, graph_slice(g, x, -1, half, half));
    node_id turned = graph_concat(g, upper, graph_slice(g, x, -1, 0, half), -1);
    node_id along = graph_binary(g, OP_MUL, x, b->cosines);
    return graph_binary(g, OP_ADD, along, graph_binary(g, OP_MUL, turned, b->sines));
}

static node_id project_heads(const builder *b, node_id x, const char *name, int heads, bool turns) {
    const decoder_sizes *z = &b->sizes;
    x = linear(b, x, name, heads * z->head_size);
    x = graph_reshape(b->graph, x, SHAPE(z->rows, heads, z->head_size));
    if (turns && z->head_norms) {
        x = rms_norm(b, x, arena_printf(&b->sample->arena, "%s.norm", name));
    }
    return turns ? rotate(b, x) : x;
}

/* Returns each row's whole context: [rows, positions, kv_heads, head_size]. */
static node_id remember(const builder *b, node_id x, const char *name) {
    graph *g = b->graph;
    const decoder_sizes *z = &b->sizes;
    name = arena_printf(&b->sample->arena, "%s.%s", g->scope, name);
    shape s = SHAPE(z->requests, z->positions, z->kv_heads, z->head_size);
    node_id cache = b->pages ? graph_paged_state(g, name, z->weights, s, b->pages, z->page_length)
                             : graph_input(g, ROLE_STATE, name, z->weights, s);
    sample_fill(b->sample, cache, 0, 1);
    return graph_gather(g, graph_append(g, cache, b->request, b->position, x), 0, b->request);
}

static node_id causal_softmax(const builder *b, node_id scores) {
    graph *g = b->graph;
    node_id last = graph_reshape(g, b->position, SHAPE(b->sizes.rows, 1, 1, 1));
    node_id seen = graph_binary(g, OP_LESS_EQUAL, graph_iota(g, b->sizes.positions), last);
    scores = graph_ternary(g, OP_SELECT, seen, scores, graph_real(g, -INFINITY));
    node_id shifted = graph_binary(g, OP_SUB, scores, graph_reduce(g, OP_MAX, scores, -1));
    node_id e = graph_unary(g, OP_EXP, shifted);
    return graph_binary(g, OP_DIV, e, graph_reduce(g, OP_SUM, e, -1));
}

static node_id attention(const builder *b, node_id x) {
    graph *g = b->graph;
    const decoder_sizes *z = &b->sizes;
    node_id q = project_heads(b, x, "q", z->kv_heads * z->group, true);
    node_id keys = remember(b, project_heads(b, x, "k", z->kv_heads, true), "keys");
    node_id values = remember(b, project_heads(b, x, "v", z->kv_heads, false), "values");
    q = graph_reshape(g, q, SHAPE(z->rows, z->kv_heads, z->group, z->head_size));
    node_id scores = graph_matmul(g, q, graph_transpose(g, keys, SHAPE(0, 2, 3, 1)));
    node_id weights = causal_softmax(b, with_real(g, OP_MUL, scores, 1 / sqrt(z->head_size)));
    node_id mixed = graph_matmul(g, weights, graph_transpose(g, values, SHAPE(0, 2, 1, 3)));
    mixed = graph_reshape(g, mixed, SHAPE(z->rows, z->kv_heads * z->group * z->head_size));
    return linear(b, mixed, "o", z->width);
}

static node_id gated_mlp(const builder *b, node_id x) {
    node_id gate = graph_unary(b->graph, OP_SILU, linear(b, x, "gate", b->sizes.hidden));
    node_id hidden = graph_binary(b->graph, OP_MUL, gate, linear(b, x, "up", b->sizes.hidden));
    return linear(b, hidden, "down", b->sizes.width);
}

static node_id angles(const builder *b, const char *name) {
    const decoder_sizes *z = &b->sizes;
    node_id table = weight(b, name, SHAPE(z->positions, z->head_size), 0, sqrt(0.5));
    return graph_reshape(b->graph, graph_gather(b->graph, table, 0, b->position),
                         SHAPE(z->rows, 1, z->head_size));
}

static void build(builder *b) {
    graph *g = b->graph;
    const decoder_sizes *z = &b->sizes;
    graph_scope(g, "embed");
    node_id token = graph_step_input(g, STEP_TOKEN, z->rows);
    b->position = graph_step_input(g, STEP_POSITION, z->rows);
    b->request = graph_step_input(g, STEP_REQUEST, z->rows);
    if (z->page_length) {
        b->pages = sample_page_table(b->sample, "pages", z->requests,
                                     (int)ceil_div(z->positions, z->page_length));
    }
    b->cosines = angles(b, "cosines");
    b->sines = angles(b, "sines");
    node_id x = graph_gather(g, weight(b, "table", SHAPE(z->vocabulary, z->width), 0, 1), 0, token);
    x = graph_cast(g, x, DTYPE_F32);
    for (int layer = 0; layer < z->layers; layer++) {
        graph_scope(g, "layer%d.attention", layer);
        x = graph_binary(g, OP_ADD, x, attention(b, norm(b, x)));
        graph_scope(g, "layer%d.mlp", layer);
        x = graph_binary(g, OP_ADD, x, gated_mlp(b, norm(b, x)));
    }
    graph_scope(g, "head");
    node_id logits = linear(b, norm(b, x), "out", z->vocabulary);
    graph_mark_output(g, graph_reduce(g, OP_ARGMAX, logits, -1), "next");
    graph_mark_output(g, logits, "logits");
}

/* Each request that takes part gets up to `most_rows` rows, each for up to `steps` steps. */
static void add_run(sample *s, const decoder_sizes *z, int most_rows, int steps, bool idles) {
    step_state run = idle_step(z->rows);
    const int *requests = sample_permutation(s, z->requests);
    const int *rows = sample_permutation(s, z->rows);
    int busy = idles ? sample_draw(s, 1, MAX(1, z->rows - 1)) : z->rows;
    for (int i = 0, taken = 0; i < z->requests && taken < busy; i++) {
        int count = sample_draw(s, (most_rows + 1) / 2, most_rows);
        int last_start = z->positions - MAX(count, steps);
        int position = sample_draw(s, -last_start / 8, last_start + last_start / 8);
        position = MAX(0, MIN(position, last_start));
        for (; count > 0 && taken < busy; count--, taken++) {
            run.fields[STEP_TOKEN][rows[taken]] = sample_draw(s, 0, z->vocabulary - 1);
            run.fields[STEP_POSITION][rows[taken]] = position++;
            run.fields[STEP_REQUEST][rows[taken]] = requests[i];
            run.remaining[rows[taken]] = taken ? sample_draw(s, 1, steps) : steps;
        }
    }
    run.steps_left = steps;
    LIST_PUSH(&s->arena, s->runs, run);
}

sample *sample_decoder(const decoder_sizes *sizes, uint64_t seed) {
    sample *s = sample_new(seed);
    s->decodes = true;
    build(&(builder){.sample = s, .graph = s->graph, .sizes = *sizes});
    add_run(s, sizes, sizes->rows, 1, false);
    add_run(s, sizes, 1, 1, true);
    add_run(s, sizes, 1, LONGEST_RUN, false);
    return s;
}

/* Keeps the reference to a few tenths of a second. */
static bool is_slow(const decoder_sizes *z) {
    int64_t heads = (int64_t)z->kv_heads * (z->group + 2) * z->head_size;
    int64_t layer = 2 * heads * (z->width + z->positions) + 3 * (int64_t)z->width * z->hidden;
    return layer * z->layers * z->rows > 12000000;
}

decoder_sizes decoder_sizes_of(uint64_t seed) {
    enum { SMALL, WIDE, LONG } kind = (seed + seed / 3) % 3;
    sample *s = sample_new(~seed);
    decoder_sizes z = {
        .head_size = (int[]){20, 64, 128, 256}[seed % 4],
        .group = (int[]){1, 7, 20}[seed % 3],
        .weights = (dtype[]){DTYPE_BF16, DTYPE_F16, DTYPE_BF16, DTYPE_F32, DTYPE_BF16}[seed % 5],
        .layers = 2,
    };
    z.rows = SAMPLE_PICK(s, 1, 2, 3, 4, 8, 11, 16, 16);
    z.kv_heads = sample_draw(s, 1, 3);
    z.width = kind == WIDE ? sample_draw(s, 128, 270) * 8 + 3 : sample_draw(s, 33, 96);
    z.hidden = kind == SMALL ? sample_draw(s, 1025, 1400) : sample_draw(s, 33, 96);
    z.vocabulary = sample_draw(s, 50, kind == WIDE ? 200 : 2500);
    z.positions = kind == LONG ? sample_draw(s, 300, 700) : sample_draw(s, MOST_LOOP_ROWS, 70);
    z.page_length = SAMPLE_PICK(s, 8, 16, 64);
    z.layer_norm = sample_draw(s, 0, 2) == 0;
    z.head_norms = sample_draw(s, 0, 1);
    z.inner_first = sample_draw(s, 0, 3) == 0;
    sample_free(s);
    z.layers -= is_slow(&z);
    z.kv_heads = is_slow(&z) ? 1 : z.kv_heads;
    while (is_slow(&z) && z.rows > 1) {
        z.rows /= 2;
    }
    z.requests = z.rows + 1;
    return z;
}
