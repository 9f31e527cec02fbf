/* Compares two graphs whole. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"
#include "verify/graph_eval.h"
#include "verify/small_graph.h"
#include "verify/trials.h"

enum {
    /* Some twenty seconds. */
    BUDGET_ELEMENTS = 1000000000,
    /* What is spent before small extents are tried. */
    QUICK_BUDGET_ELEMENTS = 5000000,
    MOST_BOUNDARIES = 256,
    SPOT_ELEMENTS = 8,
};

typedef struct {
    const graph *graphs[2];
    /* Of a proof with small extents. */
    bool is_larger, exhausted;
} pair;

static node_id find_input(const graph *g, const char *name) {
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (graph_node(g, id)->op == OP_INPUT && strcmp(graph_node(g, id)->name, name) == 0) {
            return id;
        }
    }
    return 0;
}

static node_id find_output(const graph *g, const char *name) {
    for (int i = 0; i < g->outputs.count; i++) {
        if (strcmp(g->outputs.at[i].name, name) == 0) {
            return g->outputs.at[i].node;
        }
    }
    return 0;
}

/* The version of a state that a step leaves behind. */
static node_id last_version(const graph *g, const char *name) {
    return last_version_of(g, find_input(g, name));
}

static fata_status check_alike(const char *what, const char *name, const node *a, const node *b,
                               fata_error *err) {
    if (shape_equal(&a->shape, &b->shape) &&
        dtype_is_integer(a->type) == dtype_is_integer(b->type)) {
        return FATA_OK;
    }
    strbuf types = {0};
    shape_print(a->type, &a->shape, &types);
    strbuf_puts(&types, " in one program and ");
    shape_print(b->type, &b->shape, &types);
    error_set(err, "the %s %s is %s in the other", what, name, types.text);
    strbuf_free(&types);
    return FATA_INVALID;
}

static fata_status check_fits(const graph *g, const graph *other, fata_error *err) {
    for (int i = 0; i < g->outputs.count; i++) {
        const char *name = g->outputs.at[i].name;
        node_id match = find_output(other, name);
        if (!match) {
            return FAIL(err, FATA_INVALID, "only one program has the output %s", name);
        }
        TRY(check_alike("output", name, graph_node(g, g->outputs.at[i].node),
                        graph_node(other, match), err));
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        node_id match = n->op == OP_INPUT ? find_input(other, n->name) : 0;
        if (match) {
            TRY(check_alike("input", n->name, n, graph_node(other, match), err));
        } else if (n->op == OP_INPUT && last_version(g, n->name) != id) {
            return FAIL(err, FATA_INVALID, "only one program has the state %s", n->name);
        }
    }
    return FATA_OK;
}

typedef struct {
    const graph *const *graphs;
    graph_eval *evals[2];
    world *world;
    tally *tally;
} comparison;

static bool compare_run(const comparison *c, const char *name, const node_id *ids, int64_t first,
                        int64_t count) {
    const shape *s = &graph_node(c->graphs[0], ids[0])->shape;
    bool goes_on = true;
    for (int64_t flat = first; flat < first + count && goes_on; flat++) {
        point p = point_at(s, flat);
        number value = graph_eval_at(c->evals[0], ids[0], &p);
        c->world->exhausted |= --c->world->options.budget < 0;
        goes_on = tally_element(c->tally, c->world, name, s->rank, &p, value,
                                graph_eval_at(c->evals[1], ids[1], &p));
    }
    return goes_on;
}

/* Both versions of the state: at the places that one side's append names, if those are known. */
static bool compare_appended(const comparison *c, int side, const node *append) {
    const char *name = graph_node(c->graphs[side], append->args[0])->name;
    const node_id ids[] = {last_version(c->graphs[0], name), last_version(c->graphs[1], name)};
    const int64_t *dims = append->shape.dims;
    int64_t rows = graph_node(c->graphs[side], append->args[1])->shape.dims[0];
    int64_t width = shape_elements(&append->shape) / dims[0] / dims[1];
    bool goes_on = true;
    for (int64_t row = 0; goes_on && row < rows; row++) {
        int64_t at[2];
        for (int i = 0; i < 2; i++) {
            number place = graph_eval_at(c->evals[side], append->args[1 + i], &(point){{row}});
            if (place.kind != NUMBER_WHOLE) {
                return compare_run(c, name, ids, 0, shape_elements(&append->shape));
            }
            at[i] = MAX(0, MIN(number_integer(place), dims[i] - 1));
        }
        goes_on = compare_run(c, name, ids, (at[0] * dims[1] + at[1]) * width, width);
    }
    return goes_on;
}

static void compare(void *user, world *w, tally *t) {
    const graph *const *graphs = ((const pair *)user)->graphs;
    const graph_eval_options dense = {.dense = true};
    comparison c = {
        graphs, {graph_eval_new(graphs[0], w, &dense), graph_eval_new(graphs[1], w, &dense)}, w, t};
    bool goes_on = true;
    for (int i = 0; i < graphs[0]->outputs.count && goes_on; i++) {
        const graph_output *output = &graphs[0]->outputs.at[i];
        const node_id ids[] = {output->node, find_output(graphs[1], output->name)};
        goes_on = compare_run(&c, output->name, ids, 0,
                              shape_elements(&graph_node(graphs[0], ids[0])->shape));
    }
    for (int side = 0; side < 2; side++) {
        for (node_id id = 1; id < graphs[side]->nodes.count && goes_on; id++) {
            const node *n = graph_node(graphs[side], id);
            goes_on = n->op != OP_APPEND || compare_appended(&c, side, n);
        }
    }
    graph_eval_free(c.evals[0]);
    graph_eval_free(c.evals[1]);
}

/* The first element of each output, the last, and a few between them. */
static void compare_spots(void *user, world *w, tally *t) {
    const graph *const *graphs = ((const pair *)user)->graphs;
    const graph_eval_options sparse = {0};
    comparison c = {graphs,
                    {graph_eval_new(graphs[0], w, &sparse), graph_eval_new(graphs[1], w, &sparse)},
                    w,
                    t};
    bool goes_on = true;
    for (int i = 0; i < graphs[0]->outputs.count && goes_on; i++) {
        const graph_output *output = &graphs[0]->outputs.at[i];
        const node_id ids[] = {output->node, find_output(graphs[1], output->name)};
        int64_t count = shape_elements(&graph_node(graphs[0], ids[0])->shape);
        for (unsigned spot = 0; spot < SPOT_ELEMENTS && goes_on; spot++) {
            int64_t flat =
                spot < 2 ? spot * (count - 1) : (int64_t)(random_bits(0, spot) >> 1) % count;
            goes_on = compare_run(&c, output->name, ids, flat, 1);
        }
    }
    graph_eval_free(c.evals[0]);
    graph_eval_free(c.evals[1]);
}

static bool agree_everywhere(const small_graph *sides, const node_id *ids) {
    unknown_point p = small_graph_any_point(&sides[0], ids[0]);
    return unknowns_agree(sides[0].unknowns, small_graph_at(&sides[0], ids[0], &p),
                          small_graph_at(&sides[1], ids[1], &p));
}

static bool proves(void *user, world *w) {
    pair *both = user;
    const graph *const *graphs = both->graphs;
    unknowns *u = xcalloc(1, sizeof *u);
    u->world = w;
    u->is_larger = both->is_larger;
    small_graph sides[2];
    for (int i = 0; i < 2; i++) {
        sides[i] =
            (small_graph){u, graphs[i], precision_infer(graphs[i], &u->arena), .narrows = true};
    }
    bool holds = true;
    for (int i = 0; i < graphs[0]->outputs.count && holds; i++) {
        const graph_output *output = &graphs[0]->outputs.at[i];
        holds = agree_everywhere(sides,
                                 (node_id[]){output->node, find_output(graphs[1], output->name)});
    }
    for (int side = 0; side < 2; side++) {
        for (node_id id = 1; id < graphs[side]->nodes.count && holds; id++) {
            const node *n = graph_node(graphs[side], id);
            const char *name = graph_node(graphs[side], n->args[0])->name;
            holds = n->op != OP_APPEND ||
                    agree_everywhere(sides, (node_id[]){last_version(graphs[0], name),
                                                        last_version(graphs[1], name)});
        }
    }
    arena_free(&u->arena);
    free(u);
    both->exhausted = w->exhausted;
    return holds;
}

/* The values at which integer inputs change what a graph does. Returns whether it has any. */
static bool add_boundaries(const graph *g, arena *a, boundary_list *list) {
    bool integer_inputs = false;
    for (int i = 0; i < g->outputs.count; i++) {
        integer_inputs |= dtype_is_integer(graph_node(g, g->outputs.at[i].node)->type);
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        const int64_t *operand = graph_node(g, n->args[0])->shape.dims;
        for (int i = 0; i < op_table[n->op].arity; i++) {
            const node *arg = graph_node(g, n->args[i]);
            integer_inputs |= arg->op == OP_INPUT && dtype_is_integer(arg->type);
        }
        if (list->count >= MOST_BOUNDARIES) {
            continue;
        }
        int64_t constant = dtype_is_integer(n->type) ? n->number : op_truncate(n->value);
        if (n->op == OP_CONSTANT && constant == (int32_t)constant) {
            boundary_add(a, list, constant);
        } else if (n->op == OP_IOTA || n->op == OP_GATHER) {
            boundary_add(a, list, n->op == OP_IOTA ? n->shape.dims[0] : operand[n->axis]);
        } else if (n->op == OP_APPEND) {
            boundary_add(a, list, operand[0]);
            boundary_add(a, list, operand[1]);
        }
    }
    return integer_inputs;
}

bool verify_with_small_extents(const graph *a, const graph *b, uint64_t seed) {
    /* Some polynomials of degree n + 1 in sums, as determinants are, vanish for n terms alone. */
    pair larger = {{a, b}, .is_larger = true};
    return trials_prove(proves, &(pair){.graphs = {a, b}}, seed) &&
           (trials_prove(proves, &larger, seed) || larger.exhausted);
}

/* An unknown subscript never makes a divisor 0, and a law may round a constant. So real elements
 * are compared too, and count if they show a fault. */
static void ask_second_opinion(trial_plan plan, verdict *out) {
    plan.compare = compare_spots;
    if (!trials_run(&plan, out).one_sided && out->verdict != FATA_DIFFERENT) {
        *out = (verdict){FATA_EQUAL,
                         .detail = "all elements agree in the finite fields, with small extents"};
    }
}

fata_status verify_programs(const graph *a, const graph *b, uint64_t seed, verdict *out,
                            fata_error *err) {
    TRY(check_fits(a, b, err));
    TRY(check_fits(b, a, err));
    arena scratch = {0};
    pair both = {.graphs = {a, b}};
    trial_plan plan = {.compare = compare,
                       .user = &both,
                       .world = {.seed = seed, .budget = QUICK_BUDGET_ELEMENTS},
                       .trials = 1,
                       .redraws = 1,
                       .needs_all_defined = true};
    boundary_add(&scratch, &plan.world.boundaries, 0);
    for (int side = 0; side < 2; side++) {
        plan.world.symbolic |= add_boundaries(both.graphs[side], &scratch, &plan.world.boundaries);
    }
    trial_totals quick = trials_run(&plan, out);
    int64_t agreed = quick.agreed;
    bool is_small = out->verdict == FATA_NOT_PROVED && !quick.one_sided &&
                    verify_with_small_extents(a, b, seed);
    if (out->exhausted && !is_small) {
        plan.world.budget = BUDGET_ELEMENTS;
        agreed = trials_run(&plan, out).agreed;
    }
    if (is_small) {
        ask_second_opinion(plan, out);
    } else if (out->verdict == FATA_EQUAL) {
        snprintf(out->detail, sizeof out->detail, "%" PRId64 " elements agree in the finite fields",
                 agreed);
    }
    arena_free(&scratch);
    return FATA_OK;
}
