#include "passes/shard/merge.h"

#include "passes/shard/shard.h"

typedef struct {
    const graph *graph;
    node_id *copies; /* By node. */
    node_id next;    /* The first node that has no copy yet. */
} rank_cursor;

static const char *marked(const graph *merged, const char *name) {
    return arena_printf(merged->arena, "%s" SHARD_MARK "%d", name, merged->owner);
}

static node_id copy_node(graph *merged, const rank_cursor *c, node_id id) {
    node n = *graph_node(c->graph, id);
    for (int i = 0; i < MAX_OPERANDS; i++) {
        n.args[i] = c->copies[n.args[i]];
    }
    n.name = n.op == OP_INPUT && n.role != ROLE_STEP ? marked(merged, n.name) : n.name;
    n.allreduces = false;
    return graph_add(merged, n);
}

/* Copies nodes up to the next allreduce, and returns that node, or 0 at the graph's end. The
 * allreduce's copy is this rank's share of the sum. */
static node_id copy_stretch(graph *merged, rank_cursor *c) {
    while (c->next < c->graph->nodes.count) {
        node_id id = c->next++;
        c->copies[id] = copy_node(merged, c, id);
        if (graph_node(c->graph, id)->allreduces) {
            return id;
        }
    }
    return 0;
}

static fata_status check_pair(const rank_cursor *cursors, const node_id *sums, int rank,
                              int ordinal, fata_error *err) {
    const node *first = graph_node(cursors[0].graph, sums[0]);
    const node *own = graph_node(cursors[rank].graph, sums[rank]);
    if (!sums[0] != !sums[rank]) {
        return FAIL(err, FATA_INVALID, "rank %d has %d allreduces, but rank %d has more",
                    sums[0] ? rank : 0, ordinal, sums[0] ? 0 : rank);
    }
    if (sums[0] && (first->type != own->type || !shape_equal(&first->shape, &own->shape))) {
        return FAIL(err, FATA_INVALID,
                    "ranks 0 and %d differ in the type or the shape of allreduce %d", rank,
                    ordinal);
    }
    return sums[0] && dtype_is_integer(own->type)
               ? FAIL(err, FATA_UNSUPPORTED, "allreduce %d is of integers", ordinal)
               : FATA_OK;
}

static void add_shares(graph *merged, rank_cursor *cursors, const node_id *sums) {
    node_id shares[MAX_RANKS] = {0};
    for (int rank = 0; rank < merged->ranks; rank++) {
        shares[rank] = cursors[rank].copies[sums[rank]];
    }
    for (int rank = 0; rank < merged->ranks; rank++) {
        merged->owner = rank;
        graph_scope(merged, "%s", graph_node(cursors[rank].graph, sums[rank])->name);
        cursors[rank].copies[sums[rank]] = shard_sum(merged, shares);
    }
}

fata_status merge_graphs(graph *const *graphs, int count, arena *a, graph **out, fata_error *err) {
    graph *merged = *out = graph_new(a);
    merged->ranks = count;
    rank_cursor cursors[MAX_RANKS] = {0};
    for (int rank = 0; rank < count; rank++) {
        cursors[rank] =
            (rank_cursor){graphs[rank], ARENA_NEW(a, node_id, graphs[rank]->nodes.count), 1};
    }
    for (int ordinal = 0;; ordinal++) {
        node_id sums[MAX_RANKS] = {0};
        for (int rank = 0; rank < count; rank++) {
            merged->owner = rank;
            sums[rank] = copy_stretch(merged, &cursors[rank]);
            TRY(check_pair(cursors, sums, rank, ordinal, err));
        }
        if (!sums[0]) {
            break;
        }
        add_shares(merged, cursors, sums);
    }
    for (int rank = 0; rank < count; rank++) {
        merged->owner = rank;
        for (int i = 0; i < graphs[rank]->outputs.count; i++) {
            const graph_output *o = &graphs[rank]->outputs.at[i];
            graph_mark_output(merged, cursors[rank].copies[o->node],
                              rank ? marked(merged, o->name) : o->name);
        }
    }
    return graph_check(merged, err);
}
