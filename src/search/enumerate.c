#include "search/enumerate.h"

#include <inttypes.h>

#include "base/util.h"

enum {
    /* Every pair of states is tried, so the time grows with the square of this. */
    MOST_PRUNED_STATES = 1200,
    MOST_UNPRUNED_STATES = 100000,
    STATES_A_ROUND = 16,
    GOAL_BITS = 64,
};

/* An expression that has been built. */
typedef struct {
    poly_id poly;
    uint64_t goals; /* A bit for each goal that it occurs in. Distant goals share a bit. */
    bool is_goal;
} state;

/* The results of combining one new state with all earlier ones. */
typedef struct {
    arena arena;
    LIST(formula_step) survivors;
    int64_t visited;
} harvest;

typedef struct {
    expression_graph *graph;
    arena *arena;
    bool prunes;
    LIST(poly_id) goals;          /* The result, and the operands of every atom within it. */
    LIST(formula_step) functions; /* Unary operators and reducers, with no operands yet. */
    LIST(state) states;
    int first_new;
    harvest harvests[STATES_A_ROUND];
} enumerator;

static void add_function(enumerator *e, op_kind op, int index) {
    for (int i = 0; i < e->functions.count; i++) {
        if (e->functions.at[i].op == op && e->functions.at[i].index == index) {
            return;
        }
    }
    LIST_PUSH(e->arena, e->functions, (formula_step){op, index, {0}});
}

static bool is_goal(const enumerator *e, poly_id id) {
    for (int i = 0; i < e->goals.count; i++) {
        if (e->goals.at[i] == id) {
            return true;
        }
    }
    return false;
}

static void add_goal(enumerator *e, poly_id id) {
    if (!id || is_goal(e, id)) {
        return;
    }
    LIST_PUSH(e->arena, e->goals, id);
    const normal_table *t = &e->graph->table;
    const polynomial *p = &t->polys.at[id];
    FOR_EACH_INDEX(index, p->bound) {
        add_function(e, OP_SUM, index);
    }
    for (const monomial *m = p->terms; m < p->terms + p->count; m++) {
        for (int i = 0; i < m->count; i++) {
            const formula_step *of = &t->atoms.at[m->atoms[i]].of;
            if (step_arity(of) == 1 && of->op != OP_CAST) {
                add_function(e, of->op, of->index);
            }
            for (int arg = 0; arg < ARG_COUNT; arg++) {
                add_goal(e, of->args[arg]);
            }
        }
    }
}

static uint64_t goals_of(const enumerator *e, const polynomial *p) {
    const normal_table *t = &e->graph->table;
    uint64_t goals = 0;
    for (int i = 0; i < e->goals.count; i++) {
        goals |= (uint64_t)normal_occurs(t, p, &t->polys.at[e->goals.at[i]]) << i % GOAL_BITS;
    }
    return goals;
}

static void add_derivation(enumerator *e, poly_id id, formula_step how) {
    expression_graph *g = e->graph;
    while (g->first_derivation.count <= id) {
        LIST_PUSH(e->arena, g->first_derivation, 0);
    }
    if (!g->first_derivation.at[id]) {
        state s = {id, goals_of(e, &g->table.polys.at[id]), is_goal(e, id)};
        LIST_PUSH(e->arena, e->states, s);
    }
    LIST_PUSH(e->arena, g->derivations, (derivation){how, g->first_derivation.at[id]});
    g->first_derivation.at[id] = g->derivations.count - 1;
}

static void visit(const enumerator *e, harvest *h, formula_step s) {
    polynomial p;
    h->visited++;
    if (!e->prunes || (normal_apply(&e->graph->table, &s, &p) && goals_of(e, &p))) {
        LIST_PUSH(&h->arena, h->survivors, s);
    }
}

/* A factor with no indices is never better inside a sum than after it. */
static bool worth_summing(const normal_table *t, const polynomial *p, int index) {
    const monomial *m = &p->terms[0];
    for (int i = 0; i < m->count && p->count == 1; i++) {
        if (!t->atoms.at[m->atoms[i]].free) {
            return false;
        }
    }
    return (p->free & index_bit(index)) != 0;
}

static void visit_ordered(const enumerator *e, harvest *h, const state *x, const state *y) {
    if (!e->prunes || x->goals & y->goals || x->is_goal || y->is_goal) {
        visit(e, h, (formula_step){OP_SUB, 0, {x->poly, y->poly}});
    }
    if (!e->prunes || y->is_goal) {
        visit(e, h, (formula_step){OP_DIV, 0, {x->poly, y->poly}});
    }
    for (int i = 0; i < e->functions.count && (!e->prunes || x->is_goal); i++) {
        if (e->functions.at[i].op == OP_LOGSUMEXP) {
            visit(e, h, (formula_step){OP_SOFTMAX, e->functions.at[i].index, {x->poly, y->poly}});
        }
    }
}

/* Only reads the table, so that threads can share it. */
static void expand(void *user, int item) {
    enumerator *e = user;
    const normal_table *t = &e->graph->table;
    harvest *h = &e->harvests[item];
    const state *x = &e->states.at[e->first_new + item];
    if (e->prunes && !x->goals) {
        return;
    }
    for (int i = 0; i < e->functions.count; i++) {
        formula_step s = e->functions.at[i];
        s.args[0] = x->poly;
        if (s.op != OP_SUM || worth_summing(t, &t->polys.at[x->poly], s.index)) {
            visit(e, h, s);
        }
    }
    for (const state *y = e->states.at; y <= x; y++) {
        if (e->prunes && !y->goals) {
            continue;
        }
        if (!e->prunes || x->goals & y->goals || x->is_goal || y->is_goal) {
            visit(e, h, (formula_step){OP_ADD, 0, {y->poly, x->poly}});
            visit(e, h, (formula_step){OP_MUL, 0, {y->poly, x->poly}});
        }
        visit_ordered(e, h, x, y);
        if (y != x) {
            visit_ordered(e, h, y, x);
        }
    }
}

/* In the order of the states, so that the result does not depend on the threads. */
static void gather(enumerator *e, harvest *h, budget *b) {
    normal_table *t = &e->graph->table;
    for (int i = 0; i < h->survivors.count; i++) {
        polynomial p;
        normal_apply(t, &h->survivors.at[i], &p);
        add_derivation(e, normal_intern(t, &p), h->survivors.at[i]);
    }
    b->visited += h->visited;
    arena_free(&h->arena);
    *h = (harvest){0};
}

static void seed(enumerator *e, const piece *p) {
    poly_id *polys = ARENA_NEW(e->arena, poly_id, p->plain.count);
    normal_of_formula(&e->graph->table, &p->plain, p->leaf_indices, polys);
    e->graph->result = polys[p->plain.count - 1];
    add_goal(e, e->graph->result);
    for (int id = 1; id < p->plain.count; id++) {
        formula_step how = p->plain.at[id];
        for (int i = 0; i < ARG_COUNT; i++) {
            how.args[i] = polys[how.args[i]];
        }
        add_derivation(e, polys[id], how);
    }
}

void enumerate_expressions(const piece *p, budget *b, arena *a, expression_graph *out) {
    *out = (expression_graph){.table = normal_new(a)};
    LIST_PUSH(a, out->derivations, (derivation){0});
    enumerator e = {.graph = out, .arena = a, .prunes = b->prunes};
    seed(&e, p);
    while (e.first_new < e.states.count &&
           budget_continues(b, "searching: %" PRId64 " states visited", b->visited)) {
        if (e.states.count > (b->prunes ? MOST_PRUNED_STATES : MOST_UNPRUNED_STATES)) {
            b->stop = MAX(b->stop, FATA_STOP_STATES);
            break;
        }
        int count = MIN(STATES_A_ROUND, e.states.count - e.first_new);
        out->table.frozen = true;
        pool_each(b->threads, count, expand, &e);
        out->table.frozen = false;
        for (int i = 0; i < count; i++) {
            gather(&e, &e.harvests[i], b);
        }
        e.first_new += count;
    }
    b->kept += e.states.count;
}
