/* Chooses where a graph is cut, and makes each rank's shares. */
#include <inttypes.h>

#include "base/util.h"
#include "passes/shard/sharder.h"

/* The weight that a matmul's right side is, or is picked from; or 0. */
static node_id weight_of(const graph *g, const node *matmul) {
    node_id id = matmul->args[1];
    while (op_table[graph_node(g, id)->op].kind == CLASS_VIEW) {
        id = graph_node(g, id)->args[0];
    }
    return graph_node(g, id)->op == OP_INPUT && graph_node(g, id)->role == ROLE_WEIGHT ? id : 0;
}

/* Whether the matmul has a matrix for each head. It then keeps the heads' cut, as attention does.
 */
static bool is_by_head(const graph *g, const node *matmul) {
    const node *right = graph_node(g, matmul->args[1]);
    right = right->op == OP_TRANSPOSE ? graph_node(g, right->args[0]) : right;
    return right->op == OP_INPUT && right->shape.rank == 3;
}

/* Divides an extent evenly among the ranks, in multiples of `unit`. Takes a smaller unit if some
 * rank would get nothing. */
static fata_status deal(const node *n, int64_t extent, int64_t unit, int ranks, int64_t *bounds,
                        fata_error *err) {
    if (extent < ranks) {
        return FAIL(err, FATA_UNSUPPORTED, "%s has %" PRId64 " columns, too few for %d ranks",
                    n->name, extent, ranks);
    }
    unit = extent >= unit * ranks ? unit : extent >= (int64_t)QBLOCK_ROWS * ranks ? QBLOCK_ROWS : 1;
    for (int rank = 0; rank <= ranks; rank++) {
        bounds[rank] = MIN(ceil_div(extent, unit) * rank / ranks * unit, extent);
    }
    return FATA_OK;
}

/* Divides attention heads, whose columns are [KV heads, heads in a group, width]. A rank takes
 * whole groups or, if there are fewer groups than ranks, some heads of one group. */
static fata_status deal_heads(const node *n, const int64_t *dims, int ranks, int64_t *bounds,
                              fata_error *err) {
    int64_t groups = dims[0];
    int64_t heads = dims[1];
    if (groups * heads < ranks) {
        return FAIL(err, FATA_UNSUPPORTED, "%s has %" PRId64 " heads, too few for %d ranks",
                    n->name, groups * heads, ranks);
    }
    for (int rank = 0; rank <= ranks; rank++) {
        int64_t group = groups * rank / ranks;
        int64_t first = ceil_div(group * ranks, groups);
        int64_t sharers = ceil_div((group + 1) * ranks, groups) - first;
        int64_t head = groups < ranks ? heads * (rank - first) / sharers : 0;
        bounds[rank] = (group * heads + head) * dims[2];
    }
    return FATA_OK;
}

/* Divides the summed axis of a matmul; all matmuls of one operand divide it alike. Heads stay
 * whole. Other cuts fall between qblocks where they can, so that a quantised matrix keeps its
 * groups. */
static fata_status deal_operand(sharder *s, const node *matmul, fata_error *err) {
    const node *x = graph_node(s->whole, matmul->args[0]);
    const shape *from = &graph_node(s->whole, x->args[0])->shape;
    int64_t *bounds = s->nodes[matmul->args[0]].bounds;
    int64_t extent = x->shape.dims[x->shape.rank - 1];
    if (bounds[s->ranks]) {
        return FATA_OK;
    }
    if (x->op == OP_RESHAPE && from->rank == x->shape.rank + 2 &&
        shape_elements(&SHAPE(from->dims[from->rank - 3], from->dims[from->rank - 2],
                              from->dims[from->rank - 1])) == extent) {
        return deal_heads(x, &from->dims[from->rank - 3], s->ranks, bounds, err);
    }
    weight_format format = graph_node(s->whole, weight_of(s->whole, matmul))->format;
    return deal(x, extent, format_is_lossy(format.kind) ? QBLOCK_COLUMNS : QBLOCK_ROWS, s->ranks,
                bounds, err);
}

static node_id product_share(sharder *s, node_id id) {
    const node *n = graph_node(s->whole, id);
    const int64_t *own = &s->nodes[n->args[0]].bounds[s->out->graph->owner];
    node_id args[MAX_OPERANDS] = {shard_range(s, n->args[0], 1, own[0], own[1])};
    args[1] = shard_range(s, n->args[1], 2, own[0], own[1]);
    return shard_copy(s, id, args);
}

/* An embedding lookup's share: the row if this rank has it, and else zeros. */
static node_id lookup_share(sharder *s, node_id id) {
    graph *g = s->out->graph;
    const node *n = graph_node(s->whole, id);
    const int64_t *bounds = s->nodes[n->args[0]].bounds;
    const int64_t *own = &bounds[g->owner];
    node_id table = shard_range(s, n->args[0], 2, own[0], own[1]);
    node_id at = shard_whole(s, n->args[1]);
    graph_scope(g, "%s", n->name);
    node_id zero = graph_integer(g, 0);
    at = graph_ternary(g, OP_CLAMP, at, zero, graph_integer(g, bounds[s->ranks] - 1));
    at = graph_binary(g, OP_SUB, at, graph_integer(g, own[0]));
    node_id near = graph_ternary(g, OP_CLAMP, at, zero, graph_integer(g, own[1] - own[0] - 1));
    node_id here =
        graph_reshape(g, graph_binary(g, OP_EQUAL, at, near), SHAPE(n->shape.dims[0], 1));
    node_id row = graph_gather(g, table, 0, near);
    return graph_ternary(g, OP_SELECT, here, row, graph_real(g, 0));
}

static bool passes_shares(const sharder *s, node_id id) {
    return s->nodes[id].partial && s->nodes[id].users == 1;
}

/* A linear operator is applied to each rank's share, which puts off the all-reduce so that one
 * serves a whole expression. */
static bool is_linear(const sharder *s, const node *n) {
    const node_sharding *other = &s->nodes[n->args[1]];
    bool scales = (n->op == OP_MUL || n->op == OP_MATMUL) && !other->partial && !other->wide;
    return passes_shares(s, n->args[0]) && (scales || n->op == OP_SUM || n->op == OP_RESHAPE ||
                                            (n->op == OP_ADD && passes_shares(s, n->args[1])));
}

static node_id linear_share(sharder *s, node_id id) {
    const node *n = graph_node(s->whole, id);
    node_id args[MAX_OPERANDS] = {0};
    for (int i = 0; i < op_table[n->op].arity; i++) {
        args[i] = s->nodes[n->args[i]].partial ? s->nodes[n->args[i]].shares[s->out->graph->owner]
                                               : shard_whole(s, n->args[i]);
    }
    return shard_copy(s, id, args);
}

static void make_shares(sharder *s, node_id id, node_id (*share)(sharder *, node_id)) {
    for (int rank = 0; rank < s->ranks; rank++) {
        s->out->graph->owner = rank;
        s->nodes[id].shares[rank] = share(s, id);
    }
}

static node_id column_share(sharder *s, node_id id) {
    const int64_t *own = &s->nodes[id].bounds[s->out->graph->owner];
    return shard_range(s, id, 1, own[0], own[1]);
}

static fata_status cut_columns(sharder *s, node_id id, fata_error *err) {
    const node *n = graph_node(s->whole, id);
    node_sharding *own = &s->nodes[id];
    graph *g = s->out->graph;
    TRY(deal(n, n->shape.dims[1], QBLOCK_ROWS, s->ranks, own->bounds, err));
    make_shares(s, id, column_share);
    own->cut = true;
    g->owner = 0;
    graph_scope(g, "%s.join", n->name);
    node_id joined = own->shares[0];
    for (int rank = 1; rank < s->ranks; rank++) {
        joined = graph_concat(g, joined, own->shares[rank], 1);
    }
    shard_record(s, id, box_whole(&n->shape), joined);
    return FATA_OK;
}

/* As op_tops, in graph operators. */
static node_id tops(graph *g, node_id term, node_id top) {
    return graph_binary(g, OP_LESS, graph_binary(g, OP_LESS_EQUAL, term, top),
                        graph_binary(g, OP_EQUAL, top, top));
}

/* Each rank takes the argmax of its own columns, and rank 0 picks the first largest of those. */
static void argmax_over_ranks(sharder *s, node_id id) {
    const node *n = graph_node(s->whole, id);
    const node_sharding *x = &s->nodes[n->args[0]];
    graph *g = s->out->graph;
    int64_t rows = n->shape.dims[0];
    node_id best_index = 0;
    node_id best_term = 0;
    graph_scope(g, "%s", n->name);
    for (int rank = 0; rank < s->ranks; rank++) {
        int64_t width = x->bounds[rank + 1] - x->bounds[rank];
        g->owner = rank;
        node_id index = graph_reduce(g, OP_ARGMAX, x->shares[rank], 1);
        node_id row = graph_reshape(g, graph_iota(g, rows), n->shape);
        row = graph_binary(g, OP_MUL, row, graph_integer(g, width));
        node_id flat = graph_reshape(g, x->shares[rank], SHAPE(rows * width));
        node_id term = graph_gather(g, flat, 0, graph_binary(g, OP_ADD, row, index));
        /* The clamp changes nothing, but proves that the index fits in an edge. */
        index = graph_ternary(g, OP_CLAMP, index, graph_integer(g, 0), graph_integer(g, width - 1));
        index = graph_binary(g, OP_ADD, index, graph_integer(g, x->bounds[rank]));
        g->owner = 0;
        node_id better = rank ? tops(g, term, best_term) : 0;
        best_index =
            rank ? graph_ternary(g, OP_SELECT, graph_cast(g, better, DTYPE_I32), index, best_index)
                 : index;
        best_term = rank ? graph_ternary(g, OP_SELECT, better, term, best_term) : term;
    }
    shard_record(s, id, box_whole(&n->shape), best_index);
}

static bool is_output(const graph *g, node_id id) {
    bool found = false;
    for (int i = 0; i < g->outputs.count; i++) {
        found |= g->outputs.at[i].node == id;
    }
    return found;
}

/* Unused nodes are cut too, so that prefill has the same inputs as a step. */
static fata_status visit(sharder *s, const bool *cuttable, node_id id, fata_error *err) {
    const node *n = graph_node(s->whole, id);
    const node *first = graph_node(s->whole, n->args[0]);
    node_sharding *own = &s->nodes[id];
    node_id weight = n->op == OP_MATMUL ? weight_of(s->whole, n) : 0;
    if (is_linear(s, n)) {
        make_shares(s, id, linear_share);
    } else if (weight && s->nodes[n->args[0]].wide && !is_by_head(s->whole, n)) {
        TRY(deal_operand(s, n, err));
        make_shares(s, id, product_share);
    } else if (n->op == OP_GATHER && cuttable[n->args[0]] && n->axis == 0 &&
               first->shape.rank == 2 && n->shape.rank == 2) {
        TRY(deal(first, first->shape.dims[0], QBLOCK_ROWS, s->ranks, s->nodes[n->args[0]].bounds,
                 err));
        make_shares(s, id, lookup_share);
    } else if (n->op == OP_ARGMAX && s->nodes[n->args[0]].cut && n->axis == 1) {
        argmax_over_ranks(s, id);
        return FATA_OK;
    } else {
        own->wide = cuttable[weight];
        for (int i = 0; i < op_table[n->op].arity; i++) {
            own->wide |= s->nodes[n->args[i]].wide;
        }
        bool ends = own->users == 0 || is_output(s->whole, id);
        return own->wide && ends && n->shape.rank == 2 ? cut_columns(s, id, err) : FATA_OK;
    }
    own->partial = true;
    return FATA_OK;
}

fata_status shard_graph(const graph *g, const bool *cuttable, int ranks, arena *a,
                        sharded_graph *out, fata_error *err) {
    *out = (sharded_graph){.graph = graph_new(a)};
    out->graph->ranks = ranks;
    sharder s = {g, out, ARENA_NEW(a, node_sharding, g->nodes.count), ranks};
    for (node_id id = 1; id < g->nodes.count; id++) {
        for (int i = 0; i < op_table[graph_node(g, id)->op].arity; i++) {
            s.nodes[graph_node(g, id)->args[i]].users++;
        }
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        TRY(visit(&s, cuttable, id, err));
    }
    out->graph->owner = 0;
    for (int i = 0; i < g->outputs.count; i++) {
        graph_mark_output(out->graph, shard_whole(&s, g->outputs.at[i].node),
                          g->outputs.at[i].name);
    }
    while (out->origins.count < out->graph->nodes.count) {
        LIST_PUSH(a, out->origins, (node_origin){0});
    }
    return graph_check(out->graph, err);
}
