#include "probe.h"

#include <math.h>
#include <stdlib.h>

#include "base/random.h"
#include "reference_run.h"

/* Relative deviations, each above what a GPU has: of a product's operand, and of any value. */
static const double OPERAND_NOISE = 2.2e-3;
static const double VALUE_NOISE = 1e-4;
static const double TAME_ERROR = 6e-3;

static int64_t count_of(const probe *p, node_id id) {
    return shape_elements(&graph_node(p->sample->graph, id)->shape);
}

/* Values that bf16 can hold pass unchanged, unless an approximate operator made them. */
static double *perturbed(probe *p, node_id id, const double *values, double noise,
                         bool approximate) {
    sample *s = p->sample;
    double *out = arena_copy(&s->arena, values, sizeof(double) * (size_t)count_of(p, id));
    for (int64_t i = 0; i < count_of(p, id) && !dtype_is_integer(graph_node(s->graph, id)->type);
         i++) {
        if (approximate || rounded_to(DTYPE_BF16, out[i]) != out[i]) {
            out[i] *= fabs(out[i]) < 1e-30 ? 0 : 1 + noise * random_normal(s->seed, s->draws++);
        }
    }
    return out;
}

/* Runs one operator as a graph of its own. */
static double *apply(probe *p, node_id id, double *const *operands) {
    enum { RESULT = MAX_OPERANDS + 1 };
    const graph *g = p->sample->graph;
    node nodes[RESULT + 1] = {[RESULT] = *graph_node(g, id)};
    double *values[RESULT + 1] = {0};
    for (int i = 0; i < MAX_OPERANDS; i++) {
        nodes[i + 1] = *graph_node(g, nodes[RESULT].args[i]);
        nodes[i + 1].op = OP_INPUT;
        memset(nodes[i + 1].args, 0, sizeof nodes[i + 1].args);
        nodes[RESULT].args[i] = i + 1;
        values[i + 1] = operands[i];
    }
    if (reference_run(&(graph){.nodes = {nodes, RESULT + 1, 0}}, values, NULL) != FATA_OK) {
        abort();
    }
    double *result =
        arena_copy(&p->sample->arena, values[RESULT], sizeof(double) * (size_t)count_of(p, id));
    free(values[RESULT]);
    return result;
}

static double *rough_values(probe *p, node_id id, int draw) {
    const node *n = graph_node(p->sample->graph, id);
    double *operands[MAX_OPERANDS] = {0};
    for (int i = 0; i < op_table[n->op].arity; i++) {
        operands[i] = p->nodes.at[n->args[i]].rough[draw];
        if (n->op == OP_MATMUL || n->op == OP_APPEND) {
            operands[i] = perturbed(p, n->args[i], operands[i], OPERAND_NOISE, false);
        }
    }
    const double *values = n->op == OP_INPUT ? p->nodes.at[id].exact : apply(p, id, operands);
    return perturbed(p, id, values, VALUE_NOISE,
                     !op_table[n->op].takes_integers && n->op != OP_RELU);
}

/* How many of the first operands decide a jump. */
static int deciding_operands(const node *n) {
    if (op_compares(n->op)) {
        return 2;
    }
    return n->op == OP_SELECT || n->op == OP_ARGMAX ||
           (n->op == OP_CAST && dtype_is_integer(n->type));
}

static bool probe_node(probe *p, node_id id) {
    const node *n = graph_node(p->sample->graph, id);
    double *operands[MAX_OPERANDS] = {0};
    for (int i = 0; i < op_table[n->op].arity; i++) {
        operands[i] = p->nodes.at[n->args[i]].exact;
        if (i < deciding_operands(n) && !probe_is_exact(p, n->args[i])) {
            return false;
        }
    }
    if (count_of(p, id) > PROBE_ELEMENT_LIMIT) {
        return false;
    }
    p->nodes.at[id].exact = n->op == OP_INPUT ? p->sample->values.at[id] : apply(p, id, operands);
    for (int draw = 0; draw < PROBE_DRAWS; draw++) {
        p->nodes.at[id].rough[draw] = rough_values(p, id, draw);
    }
    return n->op != OP_APPEND || probe_is_tame(p, n->args[3]);
}

bool probe_nodes(probe *p, node_id first) {
    const graph *g = p->sample->graph;
    while (p->nodes.count < g->nodes.count) {
        LIST_PUSH(&p->sample->arena, p->nodes, (probe_values){0});
    }
    bool fine = g->status == FATA_OK;
    for (node_id id = first; id < g->nodes.count && fine; id++) {
        fine = probe_node(p, id);
    }
    return fine;
}

bool probe_is_exact(const probe *p, node_id id) {
    const probe_values *v = &p->nodes.at[id];
    bool exact = true;
    for (int64_t i = 0; i < count_of(p, id) * PROBE_DRAWS && exact; i++) {
        exact = v->rough[i % PROBE_DRAWS][i / PROBE_DRAWS] == v->exact[i / PROBE_DRAWS];
    }
    return exact;
}

bool probe_is_tame(const probe *p, node_id id) {
    const probe_values *v = &p->nodes.at[id];
    double limit = dtype_is_integer(graph_node(p->sample->graph, id)->type) ? 1e6 : 1e3;
    bool tame = true;
    for (int draw = 0; draw < PROBE_DRAWS; draw++) {
        double squares = 0;
        double error_squares = 0;
        bool zero = true;
        for (int64_t i = 0; i < count_of(p, id); i++) {
            double error = v->rough[draw][i] - v->exact[i];
            squares += v->exact[i] * v->exact[i];
            error_squares += error * error;
            zero &= v->exact[i] == 0;
            tame &= fabs(v->exact[i]) <= limit;
        }
        tame &= error_squares <= TAME_ERROR * TAME_ERROR * squares &&
                (zero || squares > 1e-4 * (double)count_of(p, id));
    }
    return tame;
}
