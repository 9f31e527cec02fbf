#include "passes/fuse/launches.h"

#include <math.h>

#include "base/util.h"
#include "ir/expr.h"
#include "ir/runs.h"
#include "passes/fuse/launch_kernels.h"

enum {
    /* Of one search. Each is about half a second's work. */
    MOST_ESTIMATES = 1000,
    MOST_LOWERED_NODES = 1 << 19,
    ROUNDS = 3,
    /* A node is stored once lowering it would pass through this many. */
    VISIT_LIMIT = 1024,
    /* A kernel is offered to this many others that could store its node too. */
    NEAREST_LEADERS = 4,
};

/* A change must gain this much, so that noise in the model moves nothing. */
static const double LEAST_GAIN_NS = 50;

typedef enum { NO_CACHE, DENSE_CACHE, PAGED_CACHE } cache_kind;

typedef struct {
    fuser start;        /* It has the inputs and outputs, and the choices so far. */
    cache_kind *caches; /* By node. */
    price_list prices;
    bool *is_open; /* By node: whether it is to be stored is worth a try. */
    bool varies;   /* The program has a scalar. */
    double ns;
    int64_t lowered;
} search;

/* A fuser that builds into `out`, and changes nothing of the search's. */
static fuser branch(const fuser *start, arena *a, mugraph *out) {
    fuser f = *start;
    *out = *start->out;
    out->tensors.at =
        arena_copy(a, out->tensors.at, sizeof(mu_tensor) * (size_t)out->tensors.count);
    out->tensors.capacity = out->tensors.count;
    f.arena = a;
    f.out = out;
    f.choices = arena_copy(a, f.choices, sizeof *f.choices * (size_t)f.graph->nodes.count);
    return f;
}

static bool has_budget(const search *s) {
    return s->prices.estimates < MOST_ESTIMATES && s->lowered < MOST_LOWERED_NODES;
}

/* Whether the choices, as they now are, beat the best so far. */
static bool gains(search *s) {
    arena scratch = {0};
    mugraph kernels;
    fuser f = branch(&s->start, &scratch, &kernels);
    double ns = build_launches(&f, &s->prices);
    s->lowered += f.graph->nodes.count + 16 * f.out->kernels.count;
    arena_free(&scratch);
    bool better = ns < s->ns - LEAST_GAIN_NS;
    s->ns = better ? ns : s->ns;
    return better;
}

/* ---- The first state */

/* What a product's operand is a view of. */
static node_id viewed_by(const graph *g, node_id id) {
    const node *n = graph_node(g, id);
    bool views = op_table[n->op].kind == CLASS_VIEW && n->op != OP_CONCAT && n->op != OP_GATHER;
    return views ? viewed_by(g, n->args[0]) : id;
}

static bool can_store(const graph *g, node_id id) {
    const node *n = graph_node(g, id);
    bool fits =
        n->op == OP_ARGMAX && graph_node(g, n->args[0])->shape.dims[n->axis] <= EDGE_INTEGER_LIMIT;
    return op_table[n->op].kind != CLASS_LEAF && n->op != OP_APPEND &&
           (fits || !dtype_is_integer(n->type));
}

/* Whether only this operand uses the node that it is a view of. */
static bool is_private_view(const fuser *f, node_id operand, node_id base) {
    return f->choices[operand].users == 1 &&
           (operand == base || is_private_view(f, graph_node(f->graph, operand)->args[0], base));
}

/* Finds the caches, and what is computed from their rows. Rows past a request's end may hold
 * anything, and a page there may not exist. Only the kernel with the mask knows where that is. */
static void find_caches(search *s) {
    const graph *g = s->start.graph;
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (n->op == OP_INPUT && n->role == ROLE_STATE) {
            s->caches[id] = n->page_table ? PAGED_CACHE : DENSE_CACHE;
        }
        int count = n->op == OP_APPEND ? 1 : n->op == OP_MATMUL ? 0 : op_table[n->op].arity;
        for (int i = 0; i < count; i++) {
            s->caches[id] = MAX(s->caches[id], s->caches[n->args[i]]);
        }
    }
}

static bool views_gather(const graph *g, node_id id) {
    return graph_node(g, viewed_by(g, id))->op == OP_GATHER;
}

static bool has_scalars(const graph *g) {
    bool found = false;
    for (node_id id = 1; id < g->nodes.count; id++) {
        found |= graph_node(g, id)->op == OP_INPUT && graph_node(g, id)->role == ROLE_SCALAR;
    }
    return found;
}

static void note_operand(search *s, node_id product, node_id operand) {
    const fuser *f = &s->start;
    node_id base = viewed_by(f->graph, operand);
    dtype type = f->precisions[product].type;
    /* Keys whose count is a scalar are gathered, and a copy would have all that could exist. */
    if (s->caches[operand] || (s->varies && views_gather(f->graph, operand))) {
        return;
    }
    const node_id both[] = {base, operand};
    for (int i = 0; i < COUNT_OF(both); i++) {
        node_choice *c = &f->choices[both[i]];
        c->is_operand = true;
        s->is_open[both[i]] = can_store(f->graph, both[i]);
        if (dtype_is_half(type) &&
            (f->precisions[both[i]].type == type || is_private_view(f, operand, both[i]))) {
            c->edge_type = type;
        }
    }
    /* A gather is an address, until a copy proves to be faster. */
    f->choices[base].stored |= s->is_open[base] && graph_node(f->graph, base)->op != OP_GATHER;
}

/* An edge is f32, unless eager PyTorch would have rounded it too: a cast, or a product that is not
 * attention's. */
static void choose_first_state(search *s) {
    const fuser *f = &s->start;
    const graph *g = f->graph;
    int *visits = ARENA_NEW(f->arena, int, g->nodes.count);
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        node_choice *c = &f->choices[id];
        bool rounds = n->op == OP_MATMUL || (n->op == OP_CAST && dtype_is_half(n->type));
        c->edge_type =
            rounds && dtype_is_half(f->precisions[id].type) ? f->precisions[id].type : DTYPE_F32;
        for (int i = 0; i < op_table[n->op].arity; i++) {
            visits[id] += 1 + (f->choices[n->args[i]].stored ? 0 : visits[n->args[i]]);
        }
        visits[id] = MIN(visits[id], VISIT_LIMIT);
        if (!c->live) {
            continue;
        }
        bool reduces = op_table[n->op].kind == CLASS_REDUCER && s->caches[id] != PAGED_CACHE;
        c->stored = (n->op == OP_MATMUL || reduces || visits[id] == VISIT_LIMIT) && c->users &&
                    can_store(g, id);
        s->is_open[id] = c->stored;
        /* Even an integer is stored then, or a long chain would overrun the stack. */
        c->stored |= visits[id] == VISIT_LIMIT && c->users && dtype_is_integer(n->type);
        for (int i = c->scores != 0; i < 2 && n->op == OP_MATMUL; i++) {
            note_operand(s, id, n->args[i]);
        }
    }
}

/* Scores keep every bit, from their product on. Where keys are paged or a scalar may count them,
 * scores stay in their softmax's kernel, since only its mask says which keys exist. */
static void settle_scores(const search *s) {
    const fuser *f = &s->start;
    const graph *g = f->graph;
    bool *scored = ARENA_NEW(f->arena, bool, g->nodes.count);
    for (node_id id = g->nodes.count - 1; id > 0; id--) {
        const node *n = graph_node(g, id);
        node_choice *c = &f->choices[id];
        scored[c->scores] = true;
        c->edge_type = scored[id] && n->op == OP_MATMUL ? DTYPE_F32 : c->edge_type;
        if (scored[id] && n->op == OP_MATMUL && !c->scores &&
            (s->varies || s->caches[n->args[1]] == PAGED_CACHE)) {
            c->stored = s->is_open[id] = false;
        }
        for (int i = 0; i < op_table[n->op].arity && n->op != OP_MATMUL; i++) {
            scored[n->args[i]] |= scored[id] || n->op == OP_EXP;
        }
    }
}

/* ---- The changes */

static bool is_grouped(const fuser *f, node_id id) {
    bool grouped = f->choices[id].leader != 0;
    for (node_id other = 1; other < f->graph->nodes.count; other++) {
        grouped |= f->choices[other].leader == id;
    }
    return grouped;
}

static bool has_ragged_rows(const fuser *f, node_id id) {
    const node *n = graph_node(f->graph, id);
    if (n->op != OP_INPUT || !f->choices[id].is_operand || n->format.kind || n->shape.rank < 2) {
        return false;
    }
    const tensor_layout *layout = &f->out->tensors.at[f->choices[id].tensor].layout;
    bool ragged =
        layout->strides[n->shape.rank - 1] != 1 && layout->strides[n->shape.rank - 2] != 1;
    for (int i = 0; i < n->shape.rank; i++) {
        if (layout->strides[i] == RUN_TIME_STRIDE) {
            return false;
        }
        ragged |= layout->strides[i] > 1 &&
                  layout->strides[i] * dtype_table[n->type].bytes % CACHE_LINE_BYTES;
    }
    return ragged;
}

static bool try_flags(search *s) {
    const fuser *f = &s->start;
    bool changed = false;
    for (node_id id = 1; id < f->graph->nodes.count && has_budget(s); id++) {
        node_choice *c = &f->choices[id];
        bool *flag = s->is_open[id] && !is_grouped(f, id) ? &c->stored
                     : has_ragged_rows(f, id)             ? &c->copied
                                                          : NULL;
        if (flag) {
            *flag = !*flag;
            bool kept = gains(s);
            *flag = kept == *flag;
            changed |= kept;
        }
    }
    return changed;
}

static bool is_root(const search *s, node_id id) {
    const node_choice *c = &s->start.choices[id];
    return ((c->stored && s->is_open[id]) || c->output) && !c->leader;
}

static bool broadcasts_to(const shape *from, const shape *to) {
    bool fits = from->rank <= to->rank;
    for (int64_t back = 1; back <= from->rank && fits; back++) {
        int64_t extent = from->dims[from->rank - back];
        fits = extent == 1 || extent == to->dims[to->rank - back];
    }
    return fits;
}

static void try_leader(search *s, node_id id, node_id leader) {
    const fuser *f = &s->start;
    size_t bytes = sizeof *f->choices * (size_t)f->graph->nodes.count;
    const node_choice *before = arena_copy(&s->prices.arena, f->choices, bytes);
    for (node_id member = 1; member < f->graph->nodes.count; member++) {
        if (member == id || f->choices[member].leader == id) {
            f->choices[member].leader = leader;
        }
    }
    if (!gains(s)) {
        memcpy(f->choices, before, bytes);
    }
}

static void try_groups(search *s) {
    const fuser *f = &s->start;
    int count = f->graph->nodes.count;
    for (node_id id = count - 1; id > 0; id--) {
        int tries = 0;
        /* Its neighbours, from the nearest outwards. */
        for (int turn = 2;
             turn < 2 * count && tries < NEAREST_LEADERS && is_root(s, id) && has_budget(s);
             turn++) {
            node_id leader = id + (turn % 2 ? -turn / 2 : turn / 2);
            if (leader > 0 && leader < count && is_root(s, leader) &&
                broadcasts_to(&graph_node(f->graph, id)->shape,
                              &graph_node(f->graph, leader)->shape)) {
                try_leader(s, id, leader);
                tries++;
            }
        }
    }
}

static bool has_appends(const graph *g) {
    bool found = false;
    for (node_id id = 1; id < g->nodes.count; id++) {
        found |= graph_node(g, id)->op == OP_APPEND;
    }
    return found;
}

/* No one change frees a chain of large tensors, as attention's gradient has, since each still needs
 * the others. So a second search starts with none that is larger than all inputs and outputs. */
static bool drop_largest(search *s) {
    const fuser *f = &s->start;
    const graph *g = f->graph;
    int64_t most = 0;
    bool dropped = false;
    for (const mu_tensor *t = f->out->tensors.at; t < f->out->tensors.at + f->out->tensors.count;
         t++) {
        most = MAX(most, shape_elements(&t->layout.shape));
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (s->is_open[id] && shape_elements(&graph_node(g, id)->shape) > most) {
            dropped |= f->choices[id].stored;
            f->choices[id].stored = s->is_open[id] = false;
        }
    }
    return dropped;
}

static void improve(search *s) {
    s->ns = INFINITY;
    s->lowered = s->prices.estimates = 0;
    gains(s);
    for (int round = 0; round < ROUNDS && try_flags(s); round++) {
    }
    /* An append's kernel comes when its cache is first read, which a group could put too early. */
    if (!has_appends(s->start.graph)) {
        try_groups(s);
    }
}

void fuse_launches(const graph *g, const fuse_target *target, const cost_model *model, arena *a,
                   mugraph *out) {
    mugraph outer;
    search s = {.start = fuser_new(g, target, a, &outer),
                .prices.model = model,
                .is_open = ARENA_NEW(a, bool, g->nodes.count),
                .varies = has_scalars(g),
                .caches = ARENA_NEW(a, cache_kind, g->nodes.count)};
    find_attention(&s.start);
    find_caches(&s);
    choose_first_state(&s);
    settle_scores(&s);
    node_choice *first = arena_copy(a, s.start.choices, sizeof *first * (size_t)g->nodes.count);
    improve(&s);
    fuser best = s.start;
    double least = s.ns;
    s.start.choices = first;
    if (drop_largest(&s)) {
        improve(&s);
        best = s.ns < least ? s.start : best;
    }
    fuser f = branch(&best, a, out);
    build_launches(&f, &s.prices);
    schedule_kernels(&f);
    arena_free(&s.prices.arena);
}
