#include "compile/reference_inputs.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"

enum {
    DEFAULT_BOUND = 16,
    POSITIONS_APART = 3,
    /* The deviation of an exponential's operand in ROUND_LARGE. Its extremes are 4 times that. */
    LARGE_EXPONENT = 64,
};

/* With a mean of 1, no draw is negative: random_normal stays within 3.5 deviations. */
static const double NARROW_DEVIATION = 0.25;

typedef struct {
    /* From its operands. */
    bool varies;    /* It depends on more than weights. */
    double degree;  /* Scaling all inputs but weights by s scales it by about s^degree. */
    int64_t counts; /* It comes from an iota of this extent, or 0. */
    /* From its users. */
    int64_t depth; /* The summed extent of a matmul that has it as its weight, or 0. */
    bool positive; /* It is a divisor, or its root or logarithm is taken. */
} usage;

static double degree_of(const node *n, const usage *uses) {
    double a = uses[n->args[0]].degree;
    double b = uses[n->args[1]].degree;
    switch (n->op) {
    case OP_INPUT:
        return n->role != ROLE_WEIGHT;
    case OP_MUL:
    case OP_MATMUL:
        return a + b;
    case OP_DIV:
        return a - b;
    case OP_SQRT:
        return a / 2;
    case OP_RSQRT:
        return -a / 2;
    case OP_EXP:
    case OP_LOG:
    case OP_POW:
    case OP_ERF:
    case OP_TANH:
    case OP_SIN:
    case OP_COS:
    case OP_SIGMOID:
        return 0;
    case OP_SELECT:
        return fmax(b, uses[n->args[2]].degree);
    default:
        return op_table[n->op].arity > 1 ? fmax(a, b) : a;
    }
}

/* Returns the largest degree of an exponential's operand, and at least 1. */
static double follow_operands(const graph *g, usage *uses) {
    double steepest = 1;
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        usage *u = &uses[id];
        u->varies = n->op == OP_INPUT && n->role != ROLE_WEIGHT;
        u->degree = dtype_is_integer(n->type) ? 0 : degree_of(n, uses);
        u->counts = n->op == OP_IOTA ? n->shape.dims[0] : 0;
        for (int i = 0; i < op_table[n->op].arity; i++) {
            u->varies |= uses[n->args[i]].varies;
            u->counts = dtype_is_integer(n->type) ? MAX(u->counts, uses[n->args[i]].counts) : 0;
        }
        steepest = n->op == OP_EXP ? fmax(steepest, uses[n->args[0]].degree) : steepest;
    }
    return steepest;
}

static void require(draw_rule *rule, draw_rule use) {
    rule->kind = MAX(rule->kind, use.kind);
    rule->requests = MAX(rule->requests, use.requests);
    if (use.bound && (!rule->bound || use.bound < rule->bound)) {
        rule->bound = use.bound;
    }
}

/* What a node asks of its integer operand `i`, given what is asked of the node itself. */
static draw_rule integer_use(const graph *g, const node *n, int i, const usage *uses,
                             draw_rule own) {
    const int64_t *dims = graph_node(g, n->args[0])->shape.dims;
    if (n->op == OP_GATHER && i == 1) {
        return (draw_rule){.kind = DRAW_INDEX, .bound = dims[n->axis]};
    }
    if (n->op == OP_APPEND && i == 1) {
        return (draw_rule){.kind = DRAW_DISTINCT, .bound = dims[0]};
    }
    if (n->op == OP_APPEND && i == 2) {
        return (draw_rule){.kind = DRAW_POSITION, .bound = dims[1], .requests = dims[0]};
    }
    if (op_compares(n->op)) {
        int64_t extent = uses[n->args[!i]].counts;
        return (draw_rule){.kind = extent ? DRAW_POSITION : DRAW_INDEX, .bound = extent};
    }
    return dtype_is_integer(n->type) ? own : (draw_rule){0};
}

static void follow_users(const graph *g, node_id id, usage *uses, draw_rule *rules) {
    const node *n = graph_node(g, id);
    bool moves = op_table[n->op].kind == CLASS_VIEW || n->op == OP_CAST;
    for (int i = 0; i < op_table[n->op].arity; i++) {
        const node *arg = graph_node(g, n->args[i]);
        usage *u = &uses[n->args[i]];
        if (dtype_is_integer(arg->type)) {
            require(&rules[n->args[i]], integer_use(g, n, i, uses, rules[id]));
        }
        /* If two weights are multiplied, only the right one is scaled down. */
        if (n->op == OP_MATMUL && (i == 1 || uses[n->args[1]].varies)) {
            u->depth = MAX(u->depth, arg->shape.dims[arg->shape.rank - 1 - i]);
        } else if (moves || n->op == OP_MATMUL ||
                   (!uses[id].varies && shape_equal(&arg->shape, &n->shape))) {
            u->depth = MAX(u->depth, uses[id].depth);
        }
        u->positive |= n->op == OP_SQRT || n->op == OP_RSQRT || n->op == OP_LOG ||
                       (n->op == OP_DIV && i == 1) || (n->op == OP_POW && i == 0) ||
                       ((moves || n->op == OP_ADD) && uses[id].positive);
    }
}

static void finish_integer(const node *n, draw_rule *rule) {
    static const draw_kind step_kinds[STEP_FIELD_COUNT] = {[STEP_TOKEN] = DRAW_INDEX,
                                                           [STEP_POSITION] = DRAW_POSITION,
                                                           [STEP_REQUEST] = DRAW_DISTINCT,
                                                           [STEP_OUTPUT_ROW] = DRAW_INDEX};
    draw_kind least = n->role == ROLE_STEP ? step_kinds[n->field] : DRAW_INDEX;
    rule->kind = MAX(rule->kind, least);
    rule->bound = rule->bound ? rule->bound : DEFAULT_BOUND;
}

static draw_rule real_rule(const node *n, const usage *u, double large) {
    bool weight = n->role == ROLE_WEIGHT;
    draw_rule rule = {.kind = DRAW_REAL, .deviation = 1, .large = weight ? 1 : large};
    if (u->positive || (weight && !u->depth && n->shape.rank < 2)) {
        rule.mean = 1;
        rule.deviation = NARROW_DEVIATION;
    } else if (weight && u->depth) {
        rule.deviation = 1 / sqrt((double)u->depth);
    }
    return rule;
}

const draw_rule *draw_rules(const graph *g, arena *a) {
    draw_rule *rules = ARENA_NEW(a, draw_rule, g->nodes.count);
    usage *uses = xcalloc((size_t)g->nodes.count, sizeof *uses);
    double large = pow(LARGE_EXPONENT, 1 / follow_operands(g, uses));
    for (node_id id = g->nodes.count - 1; id > 0; id--) {
        const node *n = graph_node(g, id);
        follow_users(g, id, uses, rules);
        if (n->op == OP_INPUT && dtype_is_integer(n->type)) {
            finish_integer(n, &rules[id]);
        } else if (n->op == OP_INPUT) {
            rules[id] = real_rule(n, &uses[id], large);
        }
    }
    /* Whatever else a table is used for, it gives each request pages of its own. */
    for (node_id id = 1; id < g->nodes.count; id++) {
        node_id table = graph_node(g, id)->page_table;
        if (table) {
            int64_t pages = shape_elements(&graph_node(g, table)->shape);
            rules[table] = (draw_rule){.kind = DRAW_DISTINCT, .bound = pages};
        }
    }
    free(uses);
    return rules;
}

bool draw_differs(const draw_rule *rule, check_round round) {
    return round == ROUND_LARGE ? rule->kind == DRAW_REAL && rule->large != 1
                                : round == ROUND_SHORT && rule->kind == DRAW_POSITION;
}

void draw_integers(const draw_rule *rule, check_round round, uint64_t seed, int64_t count,
                   double *values) {
    int *order = NULL;
    if (rule->kind == DRAW_DISTINCT) {
        order = xcalloc((size_t)rule->bound, sizeof *order);
        draw_permutation(seed, 0, (int)rule->bound, order);
    }
    int64_t requests = rule->requests ? rule->requests : count;
    for (int64_t i = 0; i < count; i++) {
        int64_t turn = i / requests;
        if (order) {
            values[i] = order[i % rule->bound];
        } else if (rule->kind == DRAW_POSITION && turn >= rule->bound) {
            /* The request has no free place left, so the row lies out of range and is dropped. */
            values[i] = (double)turn;
        } else if (rule->kind == DRAW_POSITION) {
            int64_t from_end = (i % requests * POSITIONS_APART + turn) % rule->bound;
            values[i] = (double)(round == ROUND_SHORT ? from_end : rule->bound - 1 - from_end);
        } else {
            values[i] = (double)(random_bits(seed, (uint64_t)i) % (uint64_t)rule->bound);
        }
    }
    free(order);
}

random_fill draw_reals(const draw_rule *rule, check_round round, uint64_t seed, dtype type,
                       const shape *s) {
    int64_t columns = s->rank ? s->dims[s->rank - 1] : 1;
    double factor = round == ROUND_LARGE ? rule->large : 1;
    return (random_fill){.seed = seed,
                         .rows = shape_elements(s) / columns,
                         .columns = columns,
                         .row_stride = columns,
                         .column_stride = 1,
                         .mean = (float)(rule->mean * factor),
                         .deviation = (float)(rule->deviation * factor),
                         .type = (int)type};
}

void draw_permutation(uint64_t seed, uint64_t first, int count, int *order) {
    for (int i = 0; i < count; i++) {
        int other = (int)(random_bits(seed, first + (uint64_t)i) % ((uint64_t)i + 1));
        order[i] = order[other];
        order[other] = i;
    }
}
