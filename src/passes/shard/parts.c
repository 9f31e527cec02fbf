/* Makes one rank's part of a node, from the parts of its operands that it needs. */
#include "base/util.h"
#include "passes/shard/sharder.h"

box box_whole(const shape *s) {
    box all = {0};
    memcpy(all.count, s->dims, sizeof all.count);
    return all;
}

static const shape *shape_of(const sharder *s, node_id id) {
    return &graph_node(s->whole, id)->shape;
}

static void take_axis(box *to, int64_t axis, const box *from, int64_t from_axis) {
    to->begin[axis] = from->begin[from_axis];
    to->count[axis] = from->count[from_axis];
}

static box with_axis(box b, int64_t axis, int64_t begin, int64_t count) {
    b.begin[axis] = begin;
    b.count[axis] = count;
    return b;
}

static shape box_shape(const box *b, int64_t rank) {
    shape s = {.rank = rank};
    memcpy(s.dims, b->count, sizeof s.dims);
    return s;
}

static node_id shard_part(sharder *s, node_id id, box wanted);

node_id shard_whole(sharder *s, node_id id) {
    return shard_part(s, id, box_whole(shape_of(s, id)));
}

node_id shard_range(sharder *s, node_id id, int back, int64_t begin, int64_t end) {
    const shape *all = shape_of(s, id);
    return shard_part(s, id, with_axis(box_whole(all), all->rank - back, begin, end - begin));
}

node_id shard_copy(sharder *s, node_id id, const node_id *args) {
    node n = *graph_node(s->whole, id);
    memcpy(n.args, args, sizeof n.args);
    return graph_add(s->out->graph, n);
}

void shard_record(sharder *s, node_id id, box part, node_id made) {
    arena *a = s->out->graph->arena;
    made_part *known = ARENA_NEW(a, made_part, 1);
    *known = (made_part){s->nodes[id].parts, s->out->graph->owner, part, made};
    s->nodes[id].parts = known;
    while (s->out->origins.count <= made) {
        LIST_PUSH(a, s->out->origins, (node_origin){0});
    }
    const node *n = graph_node(s->whole, id);
    bool cuts =
        n->op == OP_INPUT || n->op == OP_MATMUL || (n->op == OP_ADD && !dtype_is_integer(n->type));
    /* A cut node's origin goes either to its parts or to their join, never to both. */
    bool is_sum = s->nodes[id].partial && graph_node(s->out->graph, made)->op != OP_SLICE;
    if (s->nodes[id].partial ? is_sum : cuts != s->nodes[id].cut) {
        s->out->origins.at[made].node = id;
        memcpy(s->out->origins.at[made].begin, part.begin, sizeof part.begin);
    }
}

/* The part of a broadcast operand that this part of its user needs. The axis `summed` stays
 * whole. */
static node_id broadcast_part(sharder *s, node_id id, const box *wanted, int64_t rank,
                              int64_t summed) {
    const shape *own = shape_of(s, id);
    box needed = box_whole(own);
    for (int64_t i = 0; i < own->rank; i++) {
        if (own->dims[i] > 1 && i - own->rank != summed) {
            take_axis(&needed, i, wanted, rank - own->rank + i);
        }
    }
    return shard_part(s, id, needed);
}

/* Where no rule gives the part directly, slices it from a larger one. */
static node_id slice_of(sharder *s, node_id id, box larger, const box *wanted) {
    node_id x = shard_part(s, id, larger);
    for (int i = 0; i < MAX_RANK; i++) {
        if (wanted->count[i] != larger.count[i]) {
            x = graph_slice(s->out->graph, x, i, wanted->begin[i] - larger.begin[i],
                            wanted->count[i]);
        }
    }
    return x;
}

typedef struct {
    int64_t first, end;
} axes;

/* Flattens a box over neighbouring axes. Fails unless its elements are contiguous there. */
static bool flatten(const shape *s, axes group, const box *b, int64_t *begin, int64_t *count) {
    *begin = 0;
    *count = 1;
    for (int64_t i = group.first; i < group.end; i++) {
        if (*count > 1 && b->count[i] != s->dims[i]) {
            return false;
        }
        *begin = *begin * s->dims[i] + b->begin[i];
        *count *= b->count[i];
    }
    return true;
}

static bool unflatten(const shape *s, axes group, int64_t begin, int64_t count, box *b) {
    for (int64_t i = group.end - 1; i >= group.first; i--) {
        int64_t extent = s->dims[i];
        bool wraps = begin % extent + count > extent;
        if (wraps && (begin % extent || count % extent)) {
            return false;
        }
        *b = with_axis(*b, i, begin % extent, wraps ? extent : count);
        begin /= extent;
        count = wraps ? count / extent : 1;
    }
    return true;
}

/* Maps a box through a reshape, by pairing groups of axes that have equally many elements. */
static bool reshape_box(const shape *to, const box *wanted, const shape *from, box *needed) {
    *needed = box_whole(from);
    for (axes a = {0}, b = {0}; a.end < to->rank && b.end < from->rank;) {
        a.first = a.end;
        b.first = b.end;
        int64_t left = to->dims[a.end++];
        int64_t right = from->dims[b.end++];
        while (left != right) {
            if (left < right) {
                left *= to->dims[a.end++];
            } else {
                right *= from->dims[b.end++];
            }
        }
        int64_t begin;
        int64_t count;
        if (!flatten(to, a, wanted, &begin, &count) || !unflatten(from, b, begin, count, needed)) {
            return false;
        }
    }
    return true;
}

static node_id input_part(sharder *s, node_id id, const box *wanted) {
    graph *g = s->out->graph;
    node n = *graph_node(s->whole, id);
    int earlier = 0;
    for (const made_part *p = s->nodes[id].parts; p; p = p->next) {
        earlier += p->owner == g->owner;
    }
    if (n.role != ROLE_STEP) {
        n.name = arena_printf(g->arena, "%s" SHARD_MARK "%d%s", n.name, g->owner,
                              earlier ? arena_printf(g->arena, ".%d", earlier) : "");
    }
    n.shape = box_shape(wanted, n.shape.rank);
    n.page_table = n.page_table ? shard_whole(s, n.page_table) : 0;
    return graph_add(g, n);
}

static node_id gather_part(sharder *s, node_id id, const box *wanted) {
    const node *n = graph_node(s->whole, id);
    box table = box_whole(shape_of(s, n->args[0]));
    box indices = {0};
    int64_t inner = shape_of(s, n->args[1])->rank;
    for (int64_t i = 0; i < n->shape.rank; i++) {
        if (i >= n->axis && i < n->axis + inner) {
            take_axis(&indices, i - n->axis, wanted, i);
        } else {
            take_axis(&table, i < n->axis ? i : i + 1 - inner, wanted, i);
        }
    }
    node_id args[MAX_OPERANDS] = {shard_part(s, n->args[0], table)};
    args[1] = shard_part(s, n->args[1], indices);
    return shard_copy(s, id, args);
}

static node_id append_part(sharder *s, node_id id, const box *wanted) {
    const node *n = graph_node(s->whole, id);
    box values = box_whole(shape_of(s, n->args[3]));
    for (int64_t i = 2; i < n->shape.rank; i++) {
        take_axis(&values, i - 1, wanted, i);
    }
    node_id args[MAX_OPERANDS] = {shard_part(s, n->args[0], *wanted)};
    args[1] = shard_whole(s, n->args[1]);
    args[2] = shard_whole(s, n->args[2]);
    args[3] = shard_part(s, n->args[3], values);
    return shard_copy(s, id, args);
}

/* A part of a concat, a repeat or a reducer. The operator's own axis stays whole. */
static node_id part_across(sharder *s, node_id id, const box *wanted) {
    node n = *graph_node(s->whole, id);
    if (wanted->count[n.axis] != n.shape.dims[n.axis]) {
        return slice_of(s, id, with_axis(*wanted, n.axis, 0, n.shape.dims[n.axis]), wanted);
    }
    for (int i = 0; i < op_table[n.op].arity; i++) {
        int64_t extent = shape_of(s, n.args[i])->dims[n.axis];
        n.args[i] = shard_part(s, n.args[i], with_axis(*wanted, n.axis, 0, extent));
    }
    return graph_add(s->out->graph, n);
}

/* What every rank computes alike is made once, and not again for each slice of it. So is a cache,
 * whose keys and values may be slices of one row. */
static bool serves_all_slices(const sharder *s, node_id id) {
    const node *n = graph_node(s->whole, id);
    if (n->op == OP_GATHER) {
        return graph_node(s->whole, n->args[0])->op == OP_APPEND;
    }
    return n->op == OP_RESHAPE ? serves_all_slices(s, n->args[0])
                               : !s->nodes[id].wide && (n->op == OP_MATMUL ||
                                                        op_table[n->op].kind == CLASS_ELEMENTWISE);
}

static node_id view_part(sharder *s, node_id id, const box *wanted) {
    node n = *graph_node(s->whole, id);
    box needed = *wanted;
    if (n.op == OP_SLICE && serves_all_slices(s, n.args[0])) {
        n.start += wanted->begin[n.axis];
        needed = with_axis(needed, n.axis, 0, shape_of(s, n.args[0])->dims[n.axis]);
    } else if (n.op == OP_SLICE) {
        needed.begin[n.axis] += n.start;
        n.start = 0;
    } else if (n.op == OP_TRANSPOSE) {
        for (int i = 0; i < n.shape.rank; i++) {
            take_axis(&needed, n.order[i], wanted, i);
        }
    } else if (!reshape_box(&n.shape, wanted, shape_of(s, n.args[0]), &needed)) {
        /* Some columns of some heads are sliced from those heads, and not from all. */
        int64_t last = n.shape.rank - 1;
        box heads = with_axis(*wanted, last, 0, n.shape.dims[last]);
        bool is_partial = wanted->count[last] < n.shape.dims[last];
        return slice_of(s, id, is_partial ? heads : box_whole(&n.shape), wanted);
    }
    n.args[0] = shard_part(s, n.args[0], needed);
    n.shape = box_shape(wanted, n.shape.rank);
    return graph_add(s->out->graph, n);
}

/* Every rank adds the shares in one order, and so gets the same bits. */
node_id shard_sum(graph *g, const node_id *shares) {
    node_id total = shares[0];
    for (int rank = 1; rank < g->ranks; rank++) {
        total = graph_binary(g, OP_ADD, total, shares[rank]);
    }
    return total;
}

static node_id make_part(sharder *s, node_id id, const box *wanted) {
    const node *n = graph_node(s->whole, id);
    box all = box_whole(&n->shape);
    bool is_whole = memcmp(wanted, &all, sizeof all) == 0;
    bool is_one = s->nodes[id].partial || n->op == OP_IOTA || n->role == ROLE_STEP;
    if (is_one && !is_whole) {
        return slice_of(s, id, all, wanted);
    }
    if (s->nodes[id].partial) {
        graph_scope(s->out->graph, "%s.sum", n->name);
        return shard_sum(s->out->graph, s->nodes[id].shares);
    }
    switch (n->op) {
    case OP_INPUT:
        return input_part(s, id, wanted);
    case OP_SLICE:
    case OP_TRANSPOSE:
    case OP_RESHAPE:
        return view_part(s, id, wanted);
    case OP_GATHER:
        return gather_part(s, id, wanted);
    case OP_APPEND:
        return append_part(s, id, wanted);
    default:
        break;
    }
    if (op_table[n->op].kind == CLASS_VIEW || op_table[n->op].kind == CLASS_REDUCER) {
        return part_across(s, id, wanted);
    }
    node_id args[MAX_OPERANDS] = {0};
    for (int i = 0; i < op_table[n->op].arity; i++) {
        args[i] =
            broadcast_part(s, n->args[i], wanted, n->shape.rank, n->op == OP_MATMUL ? -1 - i : 0);
    }
    return shard_copy(s, id, args);
}

/* The step's descriptor is one for all ranks. */
static node_id shard_part(sharder *s, node_id id, box wanted) {
    const node *n = graph_node(s->whole, id);
    bool common = n->op == OP_INPUT && n->role == ROLE_STEP;
    for (const made_part *p = s->nodes[id].parts; p; p = p->next) {
        if ((common || p->owner == s->out->graph->owner) &&
            memcmp(&p->box, &wanted, sizeof wanted) == 0) {
            return p->node;
        }
    }
    node_id made = make_part(s, id, &wanted);
    shard_record(s, id, wanted, made);
    return made;
}
