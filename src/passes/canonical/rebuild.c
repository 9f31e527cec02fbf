/* Copies a graph with its replacements. Equal nodes become one (hash-consing), and dead ones go. */
#include <assert.h>

#include "base/hash.h"
#include "ir/infer.h"
#include "passes/canonical/rewriter.h"

enum { COSTLY = 64 };

typedef struct {
    const rewriter *from;
    graph *to;
    node_id *moved_to;
    merging mode;
    node_id *table; /* Open addressing, over the new graph's nodes. */
    size_t mask;
    bool *rounds; /* By new node. */
} rebuild;

void rewriter_begin(rewriter *r, graph *g) {
    r->graph = g;
    r->count = g->nodes.count;
    r->precisions = precision_infer(g, &r->arena);
    r->users = ARENA_NEW(&r->arena, int, r->count);
    r->sealed = ARENA_NEW(&r->arena, bool, r->count);
    r->replacements = ARENA_NEW(&r->arena, node_id, r->count);
    for (node_id id = 1; id < r->count; id++) {
        const node *n = graph_node(g, id);
        r->is_step |= n->op == OP_INPUT && n->role == ROLE_STEP;
        r->sealed[id] = n->allreduces;
        for (int i = 0; i < op_table[n->op].arity; i++) {
            r->users[n->args[i]] += i == 0 || n->args[i] != n->args[i - 1];
            if (graph_node(g, n->args[i])->owner != n->owner) {
                r->sealed[id] = r->sealed[n->args[i]] = true;
            }
        }
    }
    for (int i = 0; i < g->outputs.count; i++) {
        r->users[g->outputs.at[i].node]++;
    }
}

node_id rewriter_copy(rewriter *r, node_id id, const node_id args[MAX_OPERANDS], int back) {
    node n = *node_at(r, id);
    memcpy(n.args, args, sizeof n.args);
    if (op_table[n.op].kind == CLASS_REDUCER) {
        n.axis = (int)shape_at(r, args[0])->rank - back;
    }
    /* graph_add would copy the name into this rewriter's arena, which the result outlives. */
    const char *scope = r->graph->scope;
    r->graph->scope = n.name;
    n.name = NULL;
    node_id copy = graph_add(r->graph, n);
    r->graph->scope = scope;
    while (r->count + r->originals.count <= copy) {
        LIST_PUSH(&r->arena, r->originals, r->count + r->originals.count == copy ? id : (node_id)0);
    }
    return copy;
}

node_id rewriter_original(const rewriter *r, node_id id) {
    int added = id - r->count;
    return added < 0 ? id : added < r->originals.count ? r->originals.at[added] : 0;
}

/* The fuser stores a costly node that has several users. So a gather or a sine that is written
 * twice is meant to be computed twice: the gather may be of a whole matrix. So is a step's
 * product, as LoRA's first one is beside each part of a fused layer. */
static bool may_merge(const rewriter *r, const node *n) {
    return n->op != OP_INPUT && n->op != OP_GATHER && !n->allreduces &&
           op_table[n->op].cost < COSTLY && !(n->op == OP_MATMUL && r->is_step);
}

/* All that tells two computed nodes apart, other than their scopes. It has no padding bytes. */
typedef struct {
    shape shape;
    int64_t start, number;
    double value;
    node_id args[MAX_OPERANDS];
    int order[MAX_RANK];
    int op, type, axis, owner, rounds, unused;
} node_key;

static node_key key_of(const node *n, bool rounds) {
    node_key key = {n->shape,        n->start,          n->number,
                    n->value,        .op = (int)n->op,  .type = (int)n->type,
                    .axis = n->axis, .owner = n->owner, .rounds = rounds};
    memcpy(key.args, n->args, sizeof key.args);
    memcpy(key.order, n->order, sizeof *key.order * (size_t)n->shape.rank);
    return key;
}

static bool keys_match(node_key a, node_key b) {
    return memcmp((const char *)&a, (const char *)&b, sizeof a) == 0;
}

bool rewriter_repeats(const rewriter *r, node_id replacement, node_id id) {
    if (replacement < r->count || !id) {
        return replacement == id;
    }
    node n = *node_at(r, replacement);
    memcpy(n.args, node_at(r, id)->args, sizeof n.args);
    bool repeats = keys_match(key_of(&n, false), key_of(node_at(r, id), false));
    for (int i = 0; i < MAX_OPERANDS && repeats; i++) {
        repeats = rewriter_repeats(r, arg_at(r, replacement, i), n.args[i]);
    }
    return repeats;
}

/* The table's entry that has this node, or is free for it. */
static node_id *find_entry(const rebuild *b, const node *n, bool rounds) {
    node_key key = key_of(n, rounds);
    size_t at = hash_bytes(&key, sizeof key, hash_bytes(n->name, strlen(n->name), 0));
    for (;; at++) {
        node_id *entry = &b->table[at & b->mask];
        if (!*entry) {
            return entry;
        }
        const node *other = graph_node(b->to, *entry);
        if (keys_match(key, key_of(other, b->rounds[*entry])) &&
            strcmp(n->name, other->name) == 0) {
            return entry;
        }
    }
}

/* Adds a node whose operands are in the new graph, or finds its equal. */
static node_id add(rebuild *b, node n, bool rounds) {
    node_id id = b->to->nodes.count;
    /* A replaced operand may have another type, though it has the same precision. */
    fata_status status = infer_node(b->to, id, &n, NULL);
    assert(status == FATA_OK);
    (void)status;
    if (b->mode == MERGE_EQUAL && may_merge(b->from, &n)) {
        node_id *entry = find_entry(b, &n, rounds);
        if (*entry) {
            return *entry;
        }
        *entry = id;
    }
    b->rounds[id] = rounds;
    LIST_PUSH(b->to->arena, b->to->nodes, n);
    return id;
}

static node_id copy(rebuild *b, node_id id) {
    const rewriter *r = b->from;
    if (!id || b->moved_to[id]) {
        return b->moved_to[id];
    }
    if (id < r->count && r->replacements[id]) {
        return b->moved_to[id] = copy(b, r->replacements[id]);
    }
    node n = *node_at(r, id);
    for (int i = 0; i < MAX_OPERANDS; i++) {
        n.args[i] = copy(b, n.args[i]);
    }
    n.page_table = b->moved_to[n.page_table];
    if (n.strides) {
        input_stride *strides = arena_copy(b->to->arena, n.strides, MAX_RANK * sizeof *strides);
        for (int i = 0; i < n.shape.rank; i++) {
            strides[i].scalar = b->moved_to[strides[i].scalar];
        }
        n.strides = strides;
    }
    return b->moved_to[id] = add(b, n, r->precisions[rewriter_original(r, id)].rounds);
}

/* Marks a node, and of one that a rule added, also its operands. */
static void mark(const rewriter *r, node_id id, bool *live) {
    bool follows = id >= r->count && !live[id];
    live[id] = true;
    for (int i = 0; i < MAX_OPERANDS && follows; i++) {
        mark(r, arg_at(r, id, i), live);
    }
}

static bool *find_live(const rewriter *r, arena *scratch) {
    const graph *g = r->graph;
    bool *live = ARENA_NEW(scratch, bool, g->nodes.count);
    for (int i = 0; i < g->outputs.count; i++) {
        live[g->outputs.at[i].node] = true;
    }
    for (node_id id = r->count - 1; id > 0; id--) {
        const node *n = graph_node(g, id);
        live[id] |= n->op == OP_INPUT || n->op == OP_APPEND;
        if (live[id] && r->replacements[id]) {
            mark(r, r->replacements[id], live);
        }
        for (int i = 0; i < MAX_OPERANDS && live[id] && !r->replacements[id]; i++) {
            live[n->args[i]] = true;
        }
    }
    return live;
}

/* An output's type is how the caller stores it, so it stays. */
static void copy_outputs(rebuild *b) {
    const graph *g = b->from->graph;
    for (int i = 0; i < g->outputs.count; i++) {
        graph_output output = g->outputs.at[i];
        const node *n = graph_node(g, output.node);
        output.node = b->moved_to[output.node];
        if (graph_node(b->to, output.node)->type != n->type) {
            node cast = {OP_CAST, n->type, .args = {output.node}, .owner = n->owner,
                         .name = n->name};
            output.node = add(b, cast, false);
        }
        LIST_PUSH(b->to->arena, b->to->outputs, output);
    }
}

graph *rewriter_rebuild(const rewriter *r, merging mode, arena *a, node_id *moved_to) {
    const graph *g = r->graph;
    arena scratch = {0};
    int most = g->nodes.count + g->outputs.count;
    rebuild b = {r, graph_new(a), moved_to, mode, .mask = 1};
    while (b.mask < 2 * (size_t)most) {
        b.mask = 2 * b.mask + 1;
    }
    b.table = ARENA_NEW(&scratch, node_id, b.mask + 1);
    b.rounds = ARENA_NEW(&scratch, bool, most);
    b.to->ranks = g->ranks;
    b.to->nodes.at = memcpy(ARENA_NEW(a, node, most), b.to->nodes.at, sizeof(node));
    b.to->nodes.capacity = most;
    const bool *live = find_live(r, &scratch);
    for (node_id id = 1; id < r->count; id++) {
        if (live[id]) {
            copy(&b, id);
        }
    }
    copy_outputs(&b);
    arena_free(&scratch);
    return b.to;
}
