/* Picks formulas from the derivations. Two that reduce the same expressions differ only in the
 * order of elementwise operators, and of those only the cheapest is kept. */
#include "base/hash.h"
#include "base/util.h"
#include "search/enumerate.h"

/* A step whose operands are terms. */
typedef struct {
    formula_step how;
    poly_id poly;
} term;

typedef struct {
    int term;
    int steps;
    double work;       /* With each distinct term computed once. */
    uint64_t skeleton; /* A hash of its reducers. */
} choice;

typedef struct {
    /* An unsettled one is not used as an operand, so that no formula contains itself. */
    bool settled;
    int count;
    choice best[MAX_FORMULAS]; /* Cheapest first. */
    int walk, walked;          /* The last walk that met it, and the term that it met. */
} choices;

typedef struct {
    const piece *piece;
    const expression_graph *graph;
    arena arena;
    LIST(term) terms; /* at[0] is unused. */
    choices **of;     /* By polynomial. */
    int walks;
} extractor;

/* Fails if the formula computes one expression in two ways. They would round differently, and a
 * comparison of the two would no longer find them equal. */
static bool walk(extractor *x, int id, choice *total) {
    const term *t = &x->terms.at[id];
    choices *c = x->of[t->poly];
    if (!id || c->walk == x->walks) {
        return !id || c->walked == id;
    }
    c->walk = x->walks;
    c->walked = id;
    bool reduces = step_reduces(&t->how);
    index_set over =
        x->graph->table.polys.at[t->poly].free | index_bit(reduces ? t->how.index : -1);
    double work = reduces ? 1 : op_table[t->how.op].cost;
    FOR_EACH_INDEX(index, over) {
        work *= (double)x->piece->source.block->extents[index];
    }
    total->steps++;
    total->work += work;
    total->skeleton += reduces ? hash_bytes(&t->poly, sizeof t->poly, t->how.op) : 0;
    return walk(x, t->how.args[0], total) && walk(x, t->how.args[1], total) &&
           walk(x, t->how.args[2], total);
}

static void offer(extractor *x, poly_id id, formula_step how) {
    choices *c = x->of[id];
    choice offered = {.term = x->terms.count};
    LIST_PUSH(&x->arena, x->terms, (term){how, id});
    x->walks++;
    bool sound = walk(x, offered.term, &offered);
    int at = 0;
    while (at < MIN(c->count, MAX_FORMULAS - 1) && c->best[at].skeleton != offered.skeleton) {
        at++;
    }
    if (!sound || offered.steps >= MAX_STEPS ||
        (at < c->count && c->best[at].work <= offered.work)) {
        x->terms.count--;
        return;
    }
    c->count = MAX(c->count, at + 1);
    for (; at > 0 && c->best[at - 1].work > offered.work; at--) {
        c->best[at] = c->best[at - 1];
    }
    c->best[at] = offered;
}

static void offer_all(extractor *x, poly_id id, const formula_step *how, int arg,
                      formula_step chosen) {
    if (arg == step_arity(how)) {
        offer(x, id, chosen);
        return;
    }
    const choices *c = x->of[how->args[arg]];
    for (int i = 0; i < c->count && c->settled; i++) {
        chosen.args[arg] = c->best[i].term;
        offer_all(x, id, how, arg + 1, chosen);
    }
}

static void choose(extractor *x, poly_id id) {
    const expression_graph *g = x->graph;
    if (x->of[id]) {
        return;
    }
    x->of[id] = ARENA_NEW(&x->arena, choices, 1);
    /* Dividing by a sum of exponentials can overflow, so it is the last resort. */
    for (int risky = 0; risky < 2 && !x->of[id]->count; risky++) {
        for (int at = g->first_derivation.at[id]; at; at = g->derivations.at[at].next) {
            const formula_step *how = &g->derivations.at[at].how;
            if (risky == (how->op == OP_DIV &&
                          normal_is_total(&g->table, &g->table.polys.at[how->args[1]]))) {
                for (int i = 0; i < step_arity(how); i++) {
                    choose(x, how->args[i]);
                }
                offer_all(x, id, how, 0, *how);
            }
        }
    }
    x->of[id]->settled = true;
}

static int write_steps(const extractor *x, int id, int *step_of, arena *a, formula *out) {
    if (id && !step_of[id]) {
        formula_step s = x->terms.at[id].how;
        for (int i = 0; i < ARG_COUNT; i++) {
            s.args[i] = write_steps(x, s.args[i], step_of, a, out);
        }
        step_of[id] = out->count;
        LIST_PUSH(a, *out, s);
    }
    return step_of[id];
}

int extract_formulas(const piece *p, const expression_graph *g, arena *a,
                     formula out[MAX_FORMULAS]) {
    extractor x = {.piece = p, .graph = g};
    x.of = ARENA_NEW(&x.arena, choices *, g->table.polys.count);
    LIST_PUSH(&x.arena, x.terms, (term){0});
    choose(&x, g->result);
    const choices *c = x.of[g->result];
    int count = MAX(c->count, 1);
    out[0] = p->plain;
    for (int i = 0; i < c->count; i++) {
        out[i] = (formula){0};
        LIST_PUSH(a, out[i], (formula_step){.op = OP_COUNT});
        write_steps(&x, c->best[i].term, ARENA_NEW(&x.arena, int, x.terms.count), a, &out[i]);
    }
    arena_free(&x.arena);
    return count;
}
