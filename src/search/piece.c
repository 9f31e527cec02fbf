#include "search/piece.h"

#include <stdlib.h>

#include "base/util.h"
#include "ir/expr.h"
#include "search/normal.h"

enum {
    MOST_PLAIN_STEPS = MAX_STEPS / 4,
    MOST_INLINED_REDUCERS = 12,
    /* Lowering and building walk a shared value once for each use, which can double at each step.
     */
    MOST_VISITS = 8192,
};

typedef struct {
    fuser *fuser;
    int *readers;    /* By tensor: the kernels that read it. */
    bool *dissolved; /* By node. */
} finder;

static void lower_source(fuser *f, piece *p, const int64_t *groups, int inlined_count) {
    const shape *extents = &graph_node(f->graph, p->root)->shape;
    p->source = (kernel_builder){.fuser = f,
                                 .block = block_new(f->arena),
                                 .root = p->root,
                                 .keeps_products = true,
                                 .keeps_softmax = true,
                                 .inlined = p->inlined,
                                 .inlined_count = inlined_count,
                                 .most_visits = MOST_VISITS};
    block_graph *b = p->source.block;
    domain all = {0};
    for (int i = 0; i < extents->rank; i++) {
        int64_t group = groups[i] ? groups[i] : extents->dims[i];
        expr_id high = expr_index(b, block_add_index(b, extents->dims[i] / group));
        expr_id low = expr_index(b, block_add_index(b, group));
        all.at[i] = expr_apply(b, OP_ADD, expr_with(b, OP_MUL, high, group), low, 0);
        all.indices |= block_expr(b, all.at[i])->free;
    }
    expr_id value = lower(&p->source, p->root, all.at);
    const mu_kernel *kernel = &f->out->kernels.at[p->kernel];
    const block_graph *replaced = f->out->codes.at[kernel->code];
    for (int i = 0; i < replaced->stores.count; i++) {
        kernel_store(&p->source, kernel->args[replaced->stores.at[i].param], &all, value, 0);
    }
    p->source.inlined = NULL;
}

/* Finds an axis that a view divides by a constant, as heads are divided into groups. */
static bool find_group(const piece *p, int64_t *groups, arena *a) {
    const block_graph *b = p->source.block;
    bool *live = block_live(b, a);
    /* Groups that rejoin in an offset still show in the subscripts. */
    for (expr_id id = 1; id < b->exprs.count; id++) {
        for (int i = 0; i < MAX_RANK; i++) {
            live[block_expr(b, id)->subscripts[i]] = true;
        }
    }
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        const expr *axis = block_expr(b, e->args[0]);
        const expr *by = block_expr(b, e->args[1]);
        if (live[id] && (e->op == OP_QUOTIENT || e->op == OP_REMAINDER) && axis->op == OP_INDEX &&
            axis->free & b->stores.at[0].domain && !groups[axis->index / 2] &&
            by->op == OP_CONSTANT && by->number > 1 && b->extents[axis->index] % by->number == 0) {
            groups[axis->index / 2] = by->number;
            return true;
        }
    }
    return false;
}

static int count_reducers(const block_graph *b) {
    int count = 0;
    for (expr_id id = 1; id < b->exprs.count; id++) {
        count += op_table[block_expr(b, id)->op].kind == CLASS_REDUCER;
    }
    return count;
}

static bool is_searchable(const block_graph *b) {
    int reals = 0;
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        reals += !e->integer;
        if (e->op == OP_ARGMAX || (e->op == OP_LOAD && b->params.at[e->param].role == ROLE_STATE)) {
            return false;
        }
    }
    return reals <= MOST_PLAIN_STEPS && !b->out_of_indices &&
           !block_expr(b, b->stores.at[0].value)->integer;
}

/* An index, or the two of one of the root's axes. */
static bool is_axis(const block_graph *b, const expr *at) {
    const store *s = b->stores.at;
    for (int i = 0; i < MAX_RANK; i++) {
        if (at == block_expr(b, s->subscripts[i])) {
            return true;
        }
    }
    return at->op == OP_INDEX;
}

/* The parameter is loaded once, with an index of its own for each whole axis. */
static bool read_plainly(const block_graph *b, int param) {
    const shape *extents = &b->params.at[param].shape;
    int loads = 0;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        if (e->op != OP_LOAD || e->param != param) {
            continue;
        }
        index_set seen = 0;
        for (int i = 0; i < extents->rank; i++) {
            const expr *at = block_expr(b, e->subscripts[i]);
            if (extents->dims[i] > 1 && (!is_axis(b, at) || at->free & seen ||
                                         block_points(b, at->free) != extents->dims[i])) {
                return false;
            }
            seen |= at->free;
        }
        loads++;
    }
    return loads == 1;
}

/* A stored node that only this piece reads, and that has not been tried. */
static node_id find_private(const finder *s, const piece *p, const bool *tried) {
    const fuser *f = s->fuser;
    for (int param = 0; param < p->source.args.count; param++) {
        int tensor = p->source.args.at[param];
        const mu_tensor *t = &f->out->tensors.at[tensor];
        const node_choice *c = &f->choices[t->node];
        if (t->layout.role == ROLE_EDGE && !dtype_is_integer(t->layout.type) && t->node &&
            s->readers[tensor] == 1 && !tried[t->node] && !c->output && !c->argmax &&
            read_plainly(p->source.block, param)) {
            return t->node;
        }
    }
    return 0;
}

static void lower_grouped(fuser *f, piece *p, int inlined_count) {
    int64_t groups[MAX_RANK] = {0};
    do {
        lower_source(f, p, groups, inlined_count);
    } while (find_group(p, groups, f->arena));
}

/* Whether the piece also computes the node's value along another path. One edge could then not
 * stand for that node. */
static bool computes_anyway(fuser *f, piece p, node_id id) {
    lower_grouped(f, &p, p.source.inlined_count);
    const block_graph *b = p.source.block;
    int param = kernel_param(&p.source, f->choices[id].tensor);
    const expr *read = b->exprs.at + 1;
    while (read->op != OP_LOAD || read->param != param) {
        read++;
    }
    expr place = *read;
    int known = b->exprs.count;
    p.source.root = id;
    return lower(&p.source, id, place.subscripts) < known;
}

static bool grow(const finder *s, piece *p) {
    lower_grouped(s->fuser, p, 0);
    if (!is_searchable(p->source.block)) {
        return false;
    }
    bool *tried = ARENA_NEW(s->fuser->arena, bool, s->fuser->graph->nodes.count);
    for (int count = 0; count < MAX_INLINED;) {
        piece larger = *p;
        node_id id = find_private(s, p, tried);
        if (!id) {
            break;
        }
        tried[id] = true;
        larger.inlined[count].node = id;
        lower_grouped(s->fuser, &larger, count + 1);
        if (is_searchable(larger.source.block) && !computes_anyway(s->fuser, *p, id) &&
            count_reducers(larger.source.block) <= MOST_INLINED_REDUCERS) {
            *p = larger;
            s->dissolved[id] = true;
            count++;
        }
    }
    return true;
}

/* Returns the node's step. Integer arithmetic stays within the leaves. */
static int add_steps(piece *p, expr_id id, int *step_of, arena *a) {
    if (!id || step_of[id]) {
        return step_of[id];
    }
    const expr *e = block_expr(p->source.block, id);
    formula_step s = {.op = e->op};
    if (e->op == OP_LOAD || e->op == OP_CONSTANT || e->op == OP_CAST) {
        s = (formula_step){.op = OP_LOAD, .index = p->leaves.count};
        p->leaf_indices[p->leaves.count] = e->free;
        LIST_PUSH(a, p->leaves, id);
    }
    s.index = step_reduces(&s) ? e->index : s.index;
    for (int i = 0; i < step_arity(&s); i++) {
        s.args[i] = add_steps(p, e->args[i], step_of, a);
    }
    LIST_PUSH(a, p->plain, s);
    step_of[id] = p->plain.count - 1;
    return step_of[id];
}

static void add_formula(piece *p, arena *a) {
    const block_graph *b = p->source.block;
    int *step_of = ARENA_NEW(a, int, b->exprs.count);
    p->leaf_indices = ARENA_NEW(a, index_set, b->exprs.count);
    LIST_PUSH(a, p->plain, (formula_step){.op = OP_COUNT});
    add_steps(p, b->stores.at[0].value, step_of, a);
    for (int i = 0; i < p->source.inlined_count; i++) {
        p->inlined_steps[i] = step_of[p->inlined[i].value];
    }
}

static int *count_readers(const fuser *f) {
    const mugraph *m = f->out;
    int *readers = ARENA_NEW(f->arena, int, m->tensors.count);
    for (int k = 0; k < m->kernels.count; k++) {
        const mu_kernel *kernel = &m->kernels.at[k];
        for (int p = 0; p < m->codes.at[kernel->code]->params.count; p++) {
            readers[kernel->args[p]] += m->tensors.at[kernel->args[p]].writer != k;
        }
    }
    return readers;
}

/* The stored node or output that a kernel computes, or 0. */
static node_id root_of(const fuser *f, const mu_kernel *kernel) {
    const block_graph *b = f->out->codes.at[kernel->code];
    const mu_tensor *last =
        &f->out->tensors.at[kernel->args[b->stores.at[b->stores.count - 1].param]];
    return last->layout.role == ROLE_STATE ? 0 : last->node;
}

static bool has_finite_mask(const fuser *f, const piece *p) {
    const graph *g = f->graph;
    bool *within = xcalloc((size_t)p->root + 1, sizeof *within);
    bool found = false;
    within[p->root] = true;
    for (int i = 0; i < p->source.inlined_count; i++) {
        within[p->inlined[i].node] = true;
    }
    for (node_id id = p->root; id > 0; id--) {
        const node *n = graph_node(g, id);
        if (!within[id]) {
            continue;
        }
        op_kind before = graph_node(g, n->args[0])->op;
        bool is_masked = before == OP_ADD || before == OP_SUB || before == OP_SELECT;
        found |= f->precisions[f->choices[id].scores].may_be_huge ||
                 (n->op == OP_MAX && is_masked && f->precisions[n->args[0]].may_be_huge);
        for (int i = 0; i < op_table[n->op].arity; i++) {
            within[n->args[i]] |= !f->choices[n->args[i]].stored;
        }
    }
    free(within);
    return found;
}

piece_list pieces_find(fuser *f) {
    finder s = {f, count_readers(f), ARENA_NEW(f->arena, bool, f->graph->nodes.count)};
    int count = f->out->kernels.count;
    piece *all = ARENA_NEW(f->arena, piece, count);
    int first = count;
    for (int k = count - 1; k >= 0; k--) {
        piece p = {.root = root_of(f, &f->out->kernels.at[k]), .kernel = k};
        if (p.root && !s.dissolved[p.root] && grow(&s, &p)) {
            add_formula(&p, f->arena);
            p.has_finite_mask = has_finite_mask(f, &p);
            all[--first] = p;
        }
    }
    piece_list pieces = {all + first, count - first, count - first};
    for (piece *p = pieces.at; p < pieces.at + pieces.count; p++) {
        while (!block_equal(pieces.at[p->first_equal].source.block, p->source.block)) {
            p->first_equal++;
        }
    }
    return pieces;
}

static bool is_well_formed(const piece *p, const formula_step *s, int id) {
    if ((int)s->op < 0 || s->op >= OP_COUNT) {
        return false;
    }
    for (int i = 0; i < ARG_COUNT; i++) {
        if (i < step_arity(s) ? s->args[i] < 1 || s->args[i] >= id : s->args[i] != 0) {
            return false;
        }
    }
    if (s->op == OP_LOAD) {
        return s->index >= 0 && s->index < p->leaves.count;
    }
    if (step_reduces(s)) {
        return s->op != OP_ARGMAX && s->index >= 0 && s->index < MAX_INDICES &&
               p->source.reducing & index_bit(s->index);
    }
    return op_table[s->op].formula && op_table[s->op].takes_reals && s->index == 0;
}

/* All bits are set if a subscript is no plain index. */
static index_set indices_of(const piece *p, const inlined_node *n) {
    index_set indices = 0;
    for (int i = 0; i < MAX_RANK; i++) {
        const expr *at = block_expr(p->source.block, n->at[i]);
        indices |= at->op == OP_INDEX || !at->free ? at->free : ~(index_set)0;
    }
    return indices;
}

bool piece_accepts(const piece *p, const formula *f, arena *a, formula_facts *out) {
    if (f->count < 2 || f->count > MAX_STEPS) {
        return false;
    }
    int visits[MAX_STEPS] = {0};
    for (int id = 1; id < f->count; id++) {
        const int *args = f->at[id].args;
        if (!is_well_formed(p, &f->at[id], id)) {
            return false;
        }
        visits[id] = 1 + visits[args[0]] + visits[args[1]] + visits[args[2]];
        if (visits[id] > 4 * MOST_VISITS) {
            return false;
        }
    }
    arena scratch = {0};
    normal_table t = normal_new(&scratch);
    poly_id *plain = ARENA_NEW(&scratch, poly_id, p->plain.count);
    poly_id *own = ARENA_NEW(&scratch, poly_id, f->count);
    normal_of_formula(&t, &p->plain, p->leaf_indices, plain);
    normal_of_formula(&t, f, p->leaf_indices, own);
    *out = (formula_facts){f, ARENA_NEW(a, index_set, f->count),
                           ARENA_NEW(a, const inlined_node *, f->count)};
    for (int id = 1; id < f->count; id++) {
        out->free[id] = t.polys.at[own[id]].free;
    }
    /* The node's tensor has one writer, so only the first step that equals the node stores it. */
    for (int i = 0; i < p->source.inlined_count; i++) {
        int id = 1;
        while (id < f->count && own[id] != plain[p->inlined_steps[i]]) {
            id++;
        }
        if (id < f->count && out->free[id] == indices_of(p, &p->inlined[i])) {
            out->inlined[id] = &p->inlined[i];
        }
    }
    bool equal = own[f->count - 1] == plain[p->plain.count - 1];
    arena_free(&scratch);
    return equal;
}
