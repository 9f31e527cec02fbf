/* Compares a µGraph's kernels with the graph that they came from. */
#include <inttypes.h>
#include <stdio.h>

#include "base/random.h"
#include "base/util.h"
#include "verify/block_eval.h"
#include "verify/graph_eval.h"
#include "verify/small_kernel.h"
#include "verify/trials.h"

enum {
    /* The limit for one trial, which keeps it under a second. */
    BUDGET_ELEMENTS = 40000000,
    /* The same for a store that is proved already. */
    SECOND_OPINION_ELEMENTS = 400000,
    TRIALS = 6,
    REDRAWS = 12,
    /* Integers stay small, since a position sets how much attention has to read. */
    LARGEST_BOUNDARY = 256,
};

typedef struct {
    const graph *graph;
    const mugraph *mugraph;
    const char **cuts; /* By node: the name under which its edge is an input. */
    int tensor;
    const node_precision *precisions;
} stage;

/* A random element, then the last, the first and more random ones: a store may get one trial only,
 * and at the first element a wrong stride does no harm. Of a state, one that a row appends. */
static point choose_point(const stage *s, const world *w, graph_eval *eval, node_id id) {
    const node *n = graph_node(s->graph, id);
    int64_t elements = shape_elements(&n->shape);
    uint64_t bits = random_bits(w->options.seed, 1);
    int64_t flat = w->options.trial == 2   ? 0
                   : w->options.trial == 1 ? elements - 1
                                           : (int64_t)(bits >> 1) % elements;
    point p = point_at(&n->shape, flat);
    if (n->op == OP_APPEND) {
        point row = {{(int64_t)(bits >> 40) % graph_node(s->graph, n->args[1])->shape.dims[0]}};
        for (int i = 0; i < 2; i++) {
            int64_t place = number_integer(graph_eval_at(eval, n->args[1 + i], &row));
            p.at[i] = MAX(0, MIN(place, n->shape.dims[i] - 1));
        }
    }
    return p;
}

static void compare(void *user, world *w, tally *t) {
    stage *s = user;
    const mu_tensor *tensor = &s->mugraph->tensors.at[s->tensor];
    node_id id =
        tensor->layout.role == ROLE_STATE ? last_version_of(s->graph, tensor->node) : tensor->node;
    /* The node itself is computed, though later kernels read it as an input. But an output that is
     * a cache only copies what another kernel has appended. */
    const char *own = s->cuts[id];
    bool copies = tensor->layout.role != ROLE_STATE && graph_node(s->graph, id)->op == OP_APPEND;
    s->cuts[id] = copies ? own : NULL;
    graph_eval *eval = graph_eval_new(s->graph, w, &(graph_eval_options){.cuts = s->cuts});
    s->cuts[id] = own;
    point p = choose_point(s, w, eval, id);
    number expected = graph_eval_at(eval, id, &p);
    /* Where the graph is undefined, as in an idle row, a kernel may give anything. */
    number found =
        expected.kind == NUMBER_UNDEFINED
            ? expected
            : block_eval_at(&(block_eval){s->graph, s->mugraph, s->cuts, w}, s->tensor, &p);
    tally_element(t, w, tensor->name, tensor->layout.shape.rank, &p, expected, found);
    graph_eval_free(eval);
}

/* Two kernels compute the same function if they share a block graph, and the kernels that make
 * their partial results share one too. */
static bool alike(const mugraph *m, const mu_kernel *a, const mu_kernel *b) {
    if (a->code != b->code) {
        return false;
    }
    for (int p = 0; p < m->codes.at[a->code]->params.count; p++) {
        const mu_tensor *x = &m->tensors.at[a->args[p]];
        const mu_tensor *y = &m->tensors.at[b->args[p]];
        if (!x->node != !y->node ||
            (!x->node && m->kernels.at[x->writer].code != m->kernels.at[y->writer].code)) {
            return false;
        }
    }
    return true;
}

static bool is_distinct(const mugraph *m, int k) {
    for (int earlier = 0; earlier < k; earlier++) {
        if (alike(m, &m->kernels.at[earlier], &m->kernels.at[k])) {
            return false;
        }
    }
    return true;
}

/* Integers are drawn at the boundaries where bugs hide: the end of a tile, of a round of the
 * splits, of a page and of the cache. */
static world_options choose_draws(const mugraph *m, uint64_t seed, arena *a) {
    world_options options = {.seed = seed, .budget = BUDGET_ELEMENTS};
    boundary_list list = {0};
    boundary_add(a, &list, 1);
    for (int i = 0; i < m->codes.count; i++) {
        const block_graph *b = m->codes.at[i];
        for (const cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
            if (c->cyclic) {
                boundary_add(a, &list, MIN(c->tile, LARGEST_BOUNDARY));
                boundary_add(a, &list, MIN((int64_t)c->tile * c->parts, LARGEST_BOUNDARY));
            }
        }
        for (int p = 0; p < b->params.count; p++) {
            if (b->params.at[p].role == ROLE_STATE) {
                options.requests = b->params.at[p].shape.dims[0];
                boundary_add(a, &list, MIN(b->params.at[p].shape.dims[1], LARGEST_BOUNDARY));
                boundary_add(a, &list, MIN(b->params.at[p].page_length, LARGEST_BOUNDARY));
            }
        }
    }
    options.boundaries = list;
    return options;
}

static bool has_partial_results(const mugraph *m, const mu_kernel *kernel) {
    const block_graph *b = m->codes.at[kernel->code];
    return !m->tensors.at[kernel->args[b->stores.at[b->stores.count - 1].param]].node;
}

/* Names the nodes that are treated as inputs, so that each kernel is compared alone: every edge, a
 * cache after an append in its own kernel, and an output whose kernel also stores its partial
 * argmax. */
static const char **name_cuts(const graph *g, const mugraph *m, arena *a) {
    const char **cuts = ARENA_NEW(a, const char *, g->nodes.count);
    for (int i = 0; i < m->tensors.count; i++) {
        const mu_tensor *t = &m->tensors.at[i];
        if (t->layout.role == ROLE_OUTPUT ? has_partial_results(m, &m->kernels.at[t->writer])
                                          : t->layout.role == ROLE_EDGE && t->node) {
            /* No input's name begins with a control character and goes on like this. */
            cuts[t->node] = arena_printf(a, "\x01 edge %d", i);
        } else if (is_appended_apart(m, t)) {
            cuts[last_version_of(g, t->node)] = t->name;
        }
    }
    return cuts;
}

/* Whether the kernel reads the tensor, directly or through partial results or a cache. */
static bool takes(const mugraph *m, int k, int tensor) {
    const mu_kernel *kernel = &m->kernels.at[k];
    for (int p = 0; p < m->codes.at[kernel->code]->params.count; p++) {
        const mu_tensor *t = &m->tensors.at[kernel->args[p]];
        bool is_followed = !t->node || (t->layout.role == ROLE_STATE && t->writer != NO_KERNEL &&
                                        !is_appended_apart(m, t));
        if (kernel->args[p] == tensor ||
            (is_followed && t->writer < k && takes(m, t->writer, tensor))) {
            return true;
        }
    }
    return false;
}

/* A kernel that reads all the inputs of an edge's writer, but not the edge, may be recomputing it.
 * For that kernel the edge's node is not an input. */
static const char **cuts_for(const graph *g, const mugraph *m, int k, arena *a) {
    const char **cuts = name_cuts(g, m, a);
    for (int i = 0; i < m->tensors.count; i++) {
        const mu_tensor *t = &m->tensors.at[i];
        if (t->layout.role != ROLE_EDGE || !t->node || takes(m, k, i)) {
            /* A kernel uses what it stores itself without reading it. */
            cuts[t->node] = t->layout.role == ROLE_EDGE && t->writer == k ? NULL : cuts[t->node];
            continue;
        }
        const mu_kernel *writer = &m->kernels.at[t->writer];
        bool again = true;
        for (int p = 0; p < m->codes.at[writer->code]->params.count; p++) {
            again &=
                m->tensors.at[writer->args[p]].writer == t->writer || takes(m, k, writer->args[p]);
        }
        cuts[t->node] = again ? NULL : cuts[t->node];
    }
    return cuts;
}

static bool proves(void *user, world *w) {
    const stage *s = user;
    return small_kernel_proves(&(block_eval){s->graph, s->mugraph, s->cuts, w}, s->precisions,
                               s->tensor);
}

static trial_totals compare_elements(const trial_plan *plan, const stage *s, verdict *out) {
    block_eval eval = {s->graph, s->mugraph, .cuts = s->cuts};
    if (block_eval_least_work(&eval, s->tensor) > (double)plan->world.budget) {
        *out = verdict_too_large();
        return (trial_totals){0};
    }
    return trials_run(plan, out);
}

/* Unknown subscripts never make a split empty, or an integer overflow. So where it is cheap, real
 * elements are compared too, and count if they show a fault. */
static void ask_second_opinion(trial_plan plan, const stage *s, verdict *out) {
    plan.world.budget = plan.enough = SECOND_OPINION_ELEMENTS;
    if (!compare_elements(&plan, s, out).one_sided && out->verdict != FATA_DIFFERENT) {
        bool differs = out->verdict == FATA_NOT_PROVED && !out->exhausted;
        *out = (verdict){.verdict = FATA_EQUAL, .needs_small_extents = differs};
    }
}

typedef LIST(int) tensor_list;

static bool is_step(const graph *g) {
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (graph_node(g, id)->op == OP_INPUT && graph_node(g, id)->role == ROLE_STEP) {
            return true;
        }
    }
    return false;
}

/* What the kernels store, but for partial results. A kernel that is like an earlier one can still
 * have the wrong operands, but a model has too many layers to compare them all. */
static tensor_list list_compared(const graph *g, const mugraph *m, int *distinct, arena *a) {
    tensor_list tensors = {0};
    bool takes_all = !is_step(g);
    for (int k = 0; k < m->kernels.count; k++) {
        const block_graph *b = m->codes.at[m->kernels.at[k].code];
        bool checks = is_distinct(m, k);
        *distinct += checks;
        for (int i = 0; i < b->stores.count && (checks || takes_all); i++) {
            int tensor = m->kernels.at[k].args[b->stores.at[i].param];
            if (m->tensors.at[tensor].node) {
                LIST_PUSH(a, tensors, tensor);
            }
        }
    }
    return tensors;
}

/* Unless `allowance` is 0, the stores share it evenly, and what one leaves goes to the rest. */
static void compare_stores(const graph *g, const mugraph *m, uint64_t seed, int64_t allowance,
                           verdict *out) {
    arena scratch = {0};
    stage s = {.graph = g, .mugraph = m, .precisions = precision_infer(g, &scratch)};
    trial_plan plan = {.compare = compare,
                       .user = &s,
                       .trials = TRIALS,
                       .redraws = REDRAWS,
                       .world = choose_draws(m, seed, &scratch)};
    int distinct = 0;
    tensor_list tensors = list_compared(g, m, &distinct, &scratch);
    int64_t work = 0;
    int sampled = 0;
    bool cut_short = false;
    *out = (verdict){.verdict = FATA_EQUAL};
    for (int i = 0; i < tensors.count && out->verdict != FATA_DIFFERENT; i++) {
        arena names = {0};
        verdict own;
        s.tensor = tensors.at[i];
        s.cuts = cuts_for(g, m, m->tensors.at[s.tensor].writer, &names);
        plan.enough = allowance ? MAX(1, (allowance - work) / (tensors.count - i)) : 0;
        if (trials_prove(proves, &s, seed)) {
            ask_second_opinion(plan, &s, &own);
            out->needs_small_extents |= own.needs_small_extents;
        } else {
            trial_totals totals = compare_elements(&plan, &s, &own);
            work += totals.work;
            cut_short |= totals.cut_short;
            sampled++;
        }
        *out = own.verdict == FATA_EQUAL ? *out : own;
        arena_free(&names);
    }
    if (out->verdict == FATA_EQUAL && !sampled) {
        snprintf(out->detail, sizeof out->detail, "%d distinct kernels agree with the graph",
                 distinct);
    } else if (out->verdict == FATA_EQUAL) {
        snprintf(
            out->detail, sizeof out->detail,
            "%d distinct kernels agree with the graph, %d of their %d tensors at a few elements%s",
            distinct, sampled, tensors.count, cut_short ? ", the largest in fewer trials" : "");
    }
    arena_free(&scratch);
}

void verify_stages(const graph *g, const mugraph *m, uint64_t seed, verdict *out) {
    compare_stores(g, m, seed, 0, out);
}

void verify_stages_quickly(const graph *g, const mugraph *m, uint64_t seed, verdict *out) {
    compare_stores(g, m, seed, BUDGET_ELEMENTS, out);
}

bool verify_stages_with_small_extents(const graph *g, const mugraph *m, uint64_t seed) {
    arena scratch = {0};
    stage s = {.graph = g, .mugraph = m, .precisions = precision_infer(g, &scratch)};
    int distinct = 0;
    tensor_list tensors = list_compared(g, m, &distinct, &scratch);
    bool proved = true;
    for (int i = 0; i < tensors.count && proved; i++) {
        s.tensor = tensors.at[i];
        s.cuts = cuts_for(g, m, m->tensors.at[s.tensor].writer, &scratch);
        proved = trials_prove(proves, &s, seed);
    }
    arena_free(&scratch);
    return proved;
}
