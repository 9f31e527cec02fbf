/* Compares a sharded graph with the graph that it came from. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/random.h"
#include "base/util.h"
#include "verify/graph_eval.h"
#include "verify/small_graph.h"
#include "verify/trials.h"

enum {
    TRIALS = 3,
    REDRAWS = 6,
    NODES_A_BATCH = 64,
    MOST_ALIKE = 12,
    LARGEST_BOUNDARY = 64,
    BUDGET_ELEMENTS = 40000000
};

typedef struct {
    const graph *whole, *sharded;
    const node_origin *origins;
    const char **cuts;
    node_id batch[NODES_A_BATCH];
    int count;
    node_id part; /* The one that is being proved with small extents. */
    const node_precision *precisions[2];
} comparison;

/* The last element of each part, then the first, then random ones. */
static point choose_point(const comparison *c, const world *w, node_id id) {
    const shape *s = &graph_node(c->sharded, id)->shape;
    int64_t elements = shape_elements(s);
    int64_t some = (int64_t)(random_bits(w->options.seed, (unsigned)id) >> 1) % elements;
    return point_at(s, w->options.trial == 0 ? elements - 1 : w->options.trial == 1 ? 0 : some);
}

static void compare(void *user, world *w, tally *t) {
    comparison *c = user;
    graph_eval *whole = graph_eval_new(c->whole, w, &(graph_eval_options){.cuts = c->cuts});
    graph_eval *sharded = graph_eval_new(
        c->sharded, w, &(graph_eval_options){c->cuts, .origins = c->origins, .whole = c->whole});
    bool goes_on = true;
    for (const node_id *id = c->batch; id < c->batch + c->count && goes_on; id++) {
        const node *n = graph_node(c->sharded, *id);
        point own = choose_point(c, w, *id);
        point place = own;
        for (int i = 0; i < n->shape.rank; i++) {
            place.at[i] += c->origins[*id].begin[i];
        }
        number expected = graph_eval_anew(whole, c->origins[*id].node, &place);
        number found =
            expected.kind == NUMBER_UNDEFINED ? expected : graph_eval_anew(sharded, *id, &own);
        goes_on = tally_element(t, w, n->name, n->shape.rank, &place, expected, found);
    }
    graph_eval_free(whole);
    graph_eval_free(sharded);
}

static bool proves(void *user, world *w) {
    const comparison *c = user;
    unknowns *u = xcalloc(1, sizeof *u);
    u->world = w;
    small_graph whole = {u, c->whole, c->precisions[0], c->cuts, .narrows = true};
    small_graph sharded = {u, c->sharded, c->precisions[1], c->cuts, true, c->origins, c->whole};
    unknown_point own = small_graph_any_point(&sharded, c->part);
    unknown_point place = small_graph_in_whole(&sharded, c->part, own);
    bool holds = unknowns_agree(u, small_graph_anew(&whole, c->origins[c->part].node, &place),
                                small_graph_anew(&sharded, c->part, &own));
    arena_free(&u->arena);
    free(u);
    return holds;
}

/* Integers are drawn small, since a position sets how much attention has to read. */
static world_options choose_draws(const graph *whole, uint64_t seed, arena *a) {
    world_options options = {.seed = seed, .budget = BUDGET_ELEMENTS};
    boundary_add(a, &options.boundaries, 1);
    boundary_add(a, &options.boundaries, LARGEST_BOUNDARY);
    for (node_id id = 1; id < whole->nodes.count; id++) {
        const node *n = graph_node(whole, id);
        options.requests = n->role == ROLE_STATE ? n->shape.dims[0] : options.requests;
    }
    return options;
}

/* Layers repeat, so only the first few of equal parts are compared. */
static bool is_wanted(const graph *sharded, const node_origin *origins, node_id id) {
    const node *n = graph_node(sharded, id);
    int alike = 0;
    if (!origins[id].node || n->op == OP_INPUT) {
        return false;
    }
    for (node_id earlier = 1; earlier < id && alike < MOST_ALIKE; earlier++) {
        const node *other = graph_node(sharded, earlier);
        alike += origins[earlier].node && other->op == n->op && other->owner == n->owner &&
                 shape_equal(&other->shape, &n->shape) &&
                 memcmp(origins[earlier].begin, origins[id].begin, sizeof origins->begin) == 0;
    }
    return alike < MOST_ALIKE;
}

void verify_shards(const graph *whole, const graph *sharded, const node_origin *origins,
                   uint64_t seed, verdict *out) {
    arena scratch = {0};
    comparison c = {
        whole, sharded, origins, ARENA_NEW(&scratch, const char *, whole->nodes.count),
        .precisions = {precision_infer(whole, &scratch), precision_infer(sharded, &scratch)}};
    for (node_id id = 1; id < sharded->nodes.count; id++) {
        const node *n = graph_node(whole, origins[id].node);
        if (origins[id].node) {
            c.cuts[origins[id].node] =
                n->op == OP_INPUT ? n->name
                                  : arena_printf(&scratch, "\x01 node %d", origins[id].node);
        }
    }
    trial_plan plan = {compare, &c, choose_draws(whole, seed, &scratch), TRIALS,
                       .redraws = REDRAWS};
    int64_t compared = 0;
    *out = (verdict){.verdict = FATA_EQUAL};
    for (node_id id = 1; id < sharded->nodes.count && out->verdict != FATA_DIFFERENT; id++) {
        bool wanted = is_wanted(sharded, origins, id);
        compared += wanted;
        c.part = id;
        if (wanted && !trials_prove(proves, &c, seed)) {
            c.batch[c.count++] = id;
        }
        if (c.count == NODES_A_BATCH || (c.count && id == sharded->nodes.count - 1)) {
            verdict own;
            trials_run(&plan, &own);
            *out = own.verdict == FATA_EQUAL ? *out : own;
            c.count = 0;
        }
    }
    if (out->verdict == FATA_EQUAL) {
        snprintf(out->detail, sizeof out->detail, "%" PRId64 " parts agree with the whole graph",
                 compared);
    }
    arena_free(&scratch);
}
