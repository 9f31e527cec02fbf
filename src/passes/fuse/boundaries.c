/* Chooses where kernels end: which nodes are stored in memory, and which are recomputed by each
 * kernel that uses them. */
#include "base/util.h"
#include "passes/fuse/fuser.h"

enum {
    /* A node with several users is stored once recomputing it costs this much. */
    SHARED_COST_LIMIT = 64,
    /* Any node is stored at this cost, which bounds the size of a kernel. */
    COST_LIMIT = 1024,
    /* Views and constants cost nothing, but lowering recurses through each of them. */
    VISIT_LIMIT = 4 * COST_LIMIT,
    REDUCER_COST = 4,
    /* A node with this many reducers is stored, since each may need an index of its own. */
    REDUCER_LIMIT = MAX_INDICES / 4,
};

static void count_users(fuser *f) {
    const graph *g = f->graph;
    for (node_id id = 1; id < g->nodes.count; id++) {
        f->choices[id].users = 0;
    }
    for (int i = 0; i < g->outputs.count; i++) {
        f->choices[g->outputs.at[i].node].output = true;
    }
    for (node_id id = g->nodes.count - 1; id > 0; id--) {
        const node *n = graph_node(g, id);
        node_choice *c = &f->choices[id];
        c->live = c->users > 0 || c->output || n->op == OP_APPEND;
        for (int i = 0; i < op_table[n->op].arity && c->live; i++) {
            node_id used = i == 0 && c->scores ? c->scores : n->args[i];
            f->choices[used].users += i == 0 || n->args[i] != n->args[i - 1];
            const node *arg = graph_node(g, n->args[i]);
            if (arg->owner != n->owner && arg->op != OP_INPUT) {
                f->choices[n->args[i]].shared = f->choices[n->args[i]].pinned = true;
            }
        }
        if (n->op == OP_APPEND) {
            f->choices[n->args[0]].append = id;
        }
    }
}

/* Whether the node is this operator and has exactly this many users. A reducer must be over the
 * last axis. The launch fuser computes a softmax again for its other users. */
static bool is_private(const fuser *f, node_id id, op_kind op, int users) {
    const node *n = graph_node(f->graph, id);
    bool alone = f->choices[id].users == users && !f->choices[id].output;
    return n->op == op && (alone || fuses_launches(f)) &&
           (op_table[op].kind != CLASS_REDUCER || n->axis == n->shape.rank - 1);
}

static node_id operand_of(const fuser *f, node_id id, int which) {
    return graph_node(f->graph, id)->args[which];
}

/* Whether the node is total + exp(sink - top), with no wider shape than the total's. */
static bool adds_sink(const fuser *f, node_id id, node_id top) {
    node_id weight = operand_of(f, id, 1);
    node_id exponent = operand_of(f, weight, 0);
    return is_private(f, id, OP_ADD, 1) && is_private(f, weight, OP_EXP, 1) &&
           is_private(f, exponent, OP_SUB, 1) && operand_of(f, exponent, 1) == top &&
           shape_equal(&graph_node(f->graph, id)->shape,
                       &graph_node(f->graph, operand_of(f, id, 0))->shape);
}

/* Recognises a softmax in the matmul's left operand: e / sum(e), where e is exp(s) or exp(s -
 * max(s)). With the second, the denominator may also have an attention sink. */
static void match_softmax(fuser *f, node_id matmul) {
    node_choice *c = f->choices;
    node_id weights = operand_of(f, matmul, 0);
    node_id e = operand_of(f, weights, 0);
    node_id exponent = operand_of(f, e, 0);
    node_id scores = operand_of(f, exponent, 0);
    node_id top = operand_of(f, exponent, 1);
    node_id denominator = operand_of(f, weights, 1);
    bool sinks = adds_sink(f, denominator, top);
    bool shifts = is_private(f, exponent, OP_SUB, 1) && is_private(f, top, OP_MAX, 1 + sinks) &&
                  operand_of(f, top, 0) == scores;
    node_id total = sinks && shifts ? operand_of(f, denominator, 0) : denominator;
    if (!is_private(f, weights, OP_DIV, 1) || !is_private(f, e, OP_EXP, 2) ||
        !is_private(f, total, OP_SUM, 1) || operand_of(f, total, 0) != e) {
        return;
    }
    /* OP_SOFTMAX replaces these nodes. */
    c[weights].live = c[e].live = c[total].live = c[denominator].live = false;
    c[matmul].scores = shifts ? scores : exponent;
    if (shifts) {
        c[exponent].live = c[top].live = false;
        c[scores].users--;
    }
    if (sinks) {
        node_id weight = operand_of(f, denominator, 1);
        c[weight].live = c[operand_of(f, weight, 0)].live = false;
        c[matmul].sink = operand_of(f, operand_of(f, weight, 0), 0);
    }
}

/* Finds where a residual connection closes: the first elementwise user of the node whose other
 * operand depends on the node through a matmul. */
static node_id find_rejoin(const fuser *f, node_id id, char *paths) {
    enum { NO_PATH, PLAIN_PATH, THROUGH_MATMUL };
    paths[id] = PLAIN_PATH;
    int users = f->choices[id].users;
    for (node_id later = id + 1; later < f->graph->nodes.count && users > 0; later++) {
        const node *n = graph_node(f->graph, later);
        int path = NO_PATH;
        bool uses = false;
        for (int i = 0; i < op_table[n->op].arity; i++) {
            path = MAX(path, n->args[i] >= id ? paths[n->args[i]] : NO_PATH);
            uses |= n->args[i] == id && f->choices[later].live;
        }
        if (uses && path == THROUGH_MATMUL && op_table[n->op].kind == CLASS_ELEMENTWISE) {
            return later;
        }
        paths[later] = (char)(path && n->op == OP_MATMUL ? THROUGH_MATMUL : path);
        users -= uses;
    }
    return 0;
}

/* The sum that the node is, or that it scales; or 0. A product cannot recompute a sum of several
 * reductions beside its own work, so such a sum is left to the rule for costly nodes. */
static node_id residual_sum(const fuser *f, node_id id, const int *reducers) {
    const node *n = graph_node(f->graph, id);
    bool scales = n->op == OP_MUL && reducers[id] == 1 && is_private(f, n->args[0], OP_ADD, 1);
    return scales ? n->args[0] : n->op == OP_ADD ? id : 0;
}

/* Finds residuals that contain a reduction, such as x + rms_norm(y). Each is stored once:
 * if it were inlined, layer N would recompute the norms of all earlier layers. The model's last
 * residual never closes, and gets a `rejoin` past the last node. */
static void find_residuals(fuser *f, arena *scratch) {
    const graph *g = f->graph;
    int *reducers = ARENA_NEW(scratch, int, g->nodes.count); /* 2 stands for more. */
    char *paths = ARENA_NEW(scratch, char, g->nodes.count);
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        node_choice *c = &f->choices[id];
        int count = op_table[n->op].kind == CLASS_REDUCER;
        for (int i = 0; i < op_table[n->op].arity && op_table[n->op].kind != CLASS_OTHER; i++) {
            count = MIN(count + reducers[n->args[i]], 2);
        }
        bool holds = c->live && !c->pinned && !c->mixes && !c->stored && !dtype_is_integer(n->type);
        reducers[id] = holds ? count : 0;
        node_id sum = residual_sum(f, id, reducers);
        if (reducers[id] && c->users > 1 && sum) {
            bool ends_one = f->choices[operand_of(f, sum, 0)].rejoin == sum ||
                            f->choices[operand_of(f, sum, 1)].rejoin == sum;
            c->rejoin = find_rejoin(f, id, paths);
            c->rejoin = !c->rejoin && ends_one ? g->nodes.count : c->rejoin;
        }
        reducers[id] = c->rejoin ? 0 : reducers[id];
    }
}

/* Whether the node's only use is to be scaled, for several users. That product is then stored. */
static bool is_scaled_for_several(const fuser *f, node_id id) {
    for (node_id later = id + 1; later < f->graph->nodes.count && f->choices[id].users == 1;
         later++) {
        const node *n = graph_node(f->graph, later);
        if (n->args[0] == id) {
            return n->op == OP_MUL && graph_node(f->graph, n->args[1])->op == OP_CONSTANT &&
                   f->choices[later].users > 1;
        }
    }
    return false;
}

/* Stores the nodes that cost too much to recompute, in place of what store_epilogues chose. A node
 * that it had stored counts as one load, and so does a matmul; otherwise the residual's cost would
 * grow with every layer. */
static void store_costly(fuser *f, arena *scratch) {
    const graph *g = f->graph;
    int *costs = ARENA_NEW(scratch, int, g->nodes.count);
    int *visits = ARENA_NEW(scratch, int, g->nodes.count);
    bool *varies = ARENA_NEW(scratch, bool, g->nodes.count);
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        node_choice *c = &f->choices[id];
        int cost = op_table[n->op].kind == CLASS_REDUCER ? REDUCER_COST : op_table[n->op].cost;
        varies[id] = n->op == OP_INPUT && n->role != ROLE_WEIGHT;
        for (int i = 0; i < op_table[n->op].arity; i++) {
            cost += costs[n->args[i]];
            visits[id] += 1 + visits[n->args[i]];
            varies[id] |= varies[n->args[i]];
        }
        /* A table lookup is a memory access that the loader cannot prefetch. */
        if (n->op == OP_GATHER && !varies[n->args[0]] && varies[n->args[1]]) {
            cost += SHARED_COST_LIMIT;
        }
        if (n->op == OP_INPUT || n->op == OP_MATMUL || n->op == OP_APPEND) {
            cost = visits[id] = 1;
        }
        bool shared = c->users > 1 && !dtype_is_integer(n->type);
        bool costly = c->live && (c->rejoin || cost >= (shared ? SHARED_COST_LIMIT : COST_LIMIT));
        /* Decoding one quantised weight takes several memory accesses, so a gathered row is decoded
         * once. A scaled row is stored as a plain table's is, so that packing changes no bit. */
        costly |= c->live && n->op == OP_GATHER && graph_node(g, n->args[0])->format.kind &&
                  graph_node(g, n->args[0])->shape.rank == 2 && !is_scaled_for_several(f, id);
        costly |= c->pinned && n->op != OP_INPUT;
        costly |= c->live && visits[id] >= VISIT_LIMIT;
        visits[id] = costly || c->stored ? 1 : MIN(visits[id], VISIT_LIMIT);
        costs[id] = costly || c->stored ? 1 : MIN(cost, COST_LIMIT);
        c->stored = costly;
        c->anchor = 0;
    }
}

/* The reducers that would be recomputed wherever a node is used. */
typedef struct {
    int count;
    node_id repeated; /* An earlier node that contains reducers and has since been broadcast. */
    unsigned axes;    /* The axes of that broadcast, as bits counted from the last axis. */
} inner_reducers;

static unsigned broadcast_axes(const shape *from, const shape *to) {
    unsigned axes = 0;
    for (int64_t back = 0; back < to->rank; back++) {
        int64_t extent = back < from->rank ? from->dims[from->rank - 1 - back] : 1;
        axes |= (unsigned)(extent != to->dims[to->rank - 1 - back]) << back;
    }
    return axes;
}

static inner_reducers join_operands(const fuser *f, const node *n, const inner_reducers *all) {
    inner_reducers own = {.count = op_table[n->op].kind == CLASS_REDUCER};
    for (int i = 0; i < op_table[n->op].arity && op_table[n->op].kind != CLASS_OTHER; i++) {
        const node *arg = graph_node(f->graph, n->args[i]);
        const inner_reducers *inner = &all[n->args[i]];
        if (!inner->count || f->choices[n->args[i]].stored) {
            continue;
        }
        own.count = MIN(own.count + inner->count, REDUCER_LIMIT);
        unsigned axes = broadcast_axes(&arg->shape, &n->shape);
        if (op_table[n->op].kind == CLASS_ELEMENTWISE && (axes || inner->repeated)) {
            own.repeated = axes ? n->args[i] : inner->repeated;
            own.axes = axes ? axes : inner->axes;
        }
    }
    return own;
}

/* Stores a reducer that is nested in another and also broadcast. It could not be hoisted out of the
 * outer loop, so each outer result would recompute it, and a chain of such nodes would take
 * exponential time. */
static void store_nested(fuser *f, arena *scratch) {
    const graph *g = f->graph;
    inner_reducers *all = ARENA_NEW(scratch, inner_reducers, g->nodes.count);
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (!f->choices[id].live) {
            continue;
        }
        const inner_reducers *term = &all[n->args[0]];
        if (op_table[n->op].kind == CLASS_REDUCER && !f->choices[n->args[0]].stored &&
            term->repeated && !(term->axes >> (n->shape.rank - 1 - n->axis) & 1)) {
            f->choices[term->repeated].stored |=
                !dtype_is_integer(graph_node(g, term->repeated)->type);
        }
        all[id] = f->choices[id].mixes ? (inner_reducers){0} : join_operands(f, n, all);
        f->choices[id].stored |= all[id].count == REDUCER_LIMIT && !dtype_is_integer(n->type);
    }
}

static const node_id MANY_ENDS = -1;

static void offer_end(node_id *ends, node_id id, node_id end) {
    ends[id] = ends[id] == 0 || ends[id] == end ? end : MANY_ENDS;
}

/* What a matmul's right side is a view of, or is picked from. */
static const node *matrix_of(const fuser *f, node_id matmul) {
    const node *n = graph_node(f->graph, operand_of(f, matmul, 1));
    while (op_table[n->op].kind == CLASS_VIEW) {
        n = graph_node(f->graph, n->args[0]);
    }
    return n;
}

/* Two matmuls share a kernel only if they have the same left operand, as gate and up do. A kernel
 * streams one format. */
static bool joins_anchor(const fuser *f, node_id id, node_id anchor) {
    return !f->choices[id].scores && !f->choices[anchor].scores &&
           format_equal(matrix_of(f, id)->format, matrix_of(f, anchor)->format) &&
           graph_node(f->graph, id)->args[0] == graph_node(f->graph, anchor)->args[0];
}

/* Gives each matmul its epilogue. That ends at the last node which all uses of the matmul reach
 * through elementwise operators of the same shape, since up to there each product is needed only
 * once. It also ends before a cast to an integer, because an edge cannot hold every integer. */
static void store_epilogues(fuser *f, arena *scratch) {
    const graph *g = f->graph;
    node_id *ends = ARENA_NEW(scratch, node_id, g->nodes.count);
    bool *in_softmax = ARENA_NEW(scratch, bool, g->nodes.count);
    for (node_id id = g->nodes.count - 1; id > 0; id--) {
        const node *n = graph_node(g, id);
        node_choice *c = &f->choices[id];
        if (!c->live) {
            continue;
        }
        if (ends[id] <= 0 || c->stored || c->output) {
            ends[id] = id;
        }
        node_choice *end = &f->choices[ends[id]];
        /* An all-reduce gets an epilogue too. */
        if (n->op == OP_ADD && f->choices[n->args[1]].shared) {
            end->stored = true;
            end->anchor = end->anchor ? end->anchor : id;
        }
        bool streams_matrix = n->op == OP_MATMUL && !c->thin;
        if (streams_matrix && !end->anchor && !(c->scores && in_softmax[ends[id]])) {
            end->anchor = id;
            end->stored |= !in_softmax[ends[id]];
        } else if (streams_matrix && (c->scores || !joins_anchor(f, id, end->anchor))) {
            c->anchor = id;
            c->stored = true;
        }
        if (c->scores) {
            const node_choice *scores = &f->choices[c->scores];
            in_softmax[c->scores] = scores->users == 1 && !scores->output && !scores->stored;
            offer_end(ends, c->scores, MANY_ENDS);
            offer_end(ends, c->sink, MANY_ENDS);
        }
        for (int i = 0; i < op_table[n->op].arity; i++) {
            bool flows = op_table[n->op].kind == CLASS_ELEMENTWISE && !dtype_is_integer(n->type) &&
                         shape_equal(&n->shape, &graph_node(g, n->args[i])->shape);
            offer_end(ends, n->args[i], flows || (c->mixes && i == 0) ? ends[id] : MANY_ENDS);
        }
    }
}

/* For prefill. With many rows a matmul is compute-bound, so its operand is stored beforehand and it
 * gets no epilogue. Attention's partial results are merged by the kernel that uses them. */
static void store_around_products(fuser *f) {
    for (node_id id = 1; id < f->graph->nodes.count; id++) {
        const node *n = graph_node(f->graph, id);
        node_choice *c = &f->choices[id];
        if (c->live && n->op == OP_MATMUL) {
            c->stored = n->shape.rank == 2 || c->routed;
            f->choices[n->args[0]].stored |= !c->scores;
        }
    }
}

static bool is_argmax_of_product(const fuser *f, const node *n) {
    const node_choice *x = &f->choices[n->args[0]];
    return n->op == OP_ARGMAX && n->axis == n->shape.rank - 1 && x->stored && x->anchor &&
           !f->choices[x->anchor].scores && !x->argmax &&
           graph_node(f->graph, n->args[0])->shape.dims[n->axis] > 1;
}

void find_attention(fuser *f) {
    const graph *g = f->graph;
    count_users(f);
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        /* The partial results need one more axis. */
        if (f->choices[id].live && n->op == OP_MATMUL && n->shape.rank < MAX_RANK) {
            match_softmax(f, id);
        }
    }
    if (fuses_launches(f)) {
        count_users(f);
    }
}

void choose_boundaries(fuser *f) {
    const graph *g = f->graph;
    arena scratch = {0};
    find_attention(f);
    match_routes(f);
    match_thin_products(f);
    /* The costs depend on where epilogues end, and a costly node ends an epilogue, so this pass
     * runs twice. */
    store_epilogues(f, &scratch);
    find_residuals(f, &scratch);
    store_costly(f, &scratch);
    store_nested(f, &scratch);
    store_epilogues(f, &scratch);
    if (f->target->prefill_rows) {
        store_around_products(f);
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        node_choice *c = &f->choices[id];
        if (c->live && is_argmax_of_product(f, n)) {
            f->choices[n->args[0]].argmax = id;
            f->choices[n->args[0]].users--;
            /* With tensor parallelism, each rank's argmax is then compared with the others'. */
            c->stored |= g->ranks > 1;
        }
        c->reads_state = n->op == OP_INPUT && n->role == ROLE_STATE;
        for (int i = 0; i < op_table[n->op].arity && !c->stored; i++) {
            c->reads_state |= f->choices[n->args[i]].reads_state;
        }
    }
    arena_free(&scratch);
}
