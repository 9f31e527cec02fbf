#include "ir/precision.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"

/* Constants and integers have no precision of their own, like PyTorch's weak scalars. */
static const dtype WEAK = DTYPE_COUNT;

/* The smallest magnitude that models use for a mask. */
static const double LEAST_MASK = 1e4;

typedef struct {
    dtype precision;
    /* A type that holds its values exactly, because no arithmetic has touched them. */
    dtype holds;
    bool widened; /* A later node would give another result if this one kept more precision. */
    bool after_product;   /* It depends on a matmul. */
    bool beside_products; /* It leads to an f32 output that depends on no matmul. */
} facts;

typedef struct {
    const graph *graph;
    facts *nodes;
    bool is_step; /* The graph is a model's step: it has step fields among its inputs. */
} inference;

static dtype join(dtype a, dtype b) {
    return a == WEAK || a == b ? b : b == WEAK ? a : DTYPE_F32;
}

static dtype settled(dtype precision) {
    return precision == WEAK ? DTYPE_F32 : precision;
}

static bool has_only_outputs_of(const graph *g, dtype type) {
    for (int i = 0; i < g->outputs.count; i++) {
        if (graph_node(g, g->outputs.at[i].node)->type != type) {
            return false;
        }
    }
    return true;
}

/* The precision of a product whose operands differ in type, which PyTorch would refuse. In a model
 * the activations take the matrix's type, as in transformers. In a program the 16-bit operand
 * decides only if the program keeps no more precision than that. */
static dtype of_product(const inference *s, const node *n) {
    dtype left = settled(s->nodes[n->args[0]].precision);
    dtype right = settled(s->nodes[n->args[1]].precision);
    dtype half = dtype_is_half(right) ? right : left;
    if (s->is_step || left == right) {
        return right;
    }
    return has_only_outputs_of(s->graph, half) ? half : DTYPE_F32;
}

/* A gather's indices and a select's condition are no part of its values. */
static bool passes_values(const node *n, int operand) {
    return n->op == OP_SELECT ? operand > 0 : n->op != OP_GATHER || operand == 0;
}

static bool only_moves(const node *n) {
    return op_table[n->op].kind == CLASS_VIEW || n->allreduces;
}

static facts follow_operands(const inference *s, const node *n) {
    facts first = s->nodes[n->args[0]];
    if (dtype_is_integer(n->type) || n->op == OP_CONSTANT) {
        return (facts){WEAK, .holds = WEAK};
    }
    if (n->op == OP_INPUT || n->op == OP_APPEND) {
        return (facts){n->type, .holds = n->type};
    }
    if (n->op == OP_MATMUL) {
        return (facts){of_product(s, n), .holds = WEAK};
    }
    if (n->op == OP_CAST && !n->allreduces) {
        bool from_integer = dtype_is_integer(graph_node(s->graph, n->args[0])->type);
        bool keeps = n->type == DTYPE_F32 || n->type == first.holds;
        return (facts){from_integer && n->type == DTYPE_F32 ? WEAK : n->type,
                       .holds = keeps ? first.holds : WEAK};
    }
    facts own = {WEAK, .holds = only_moves(n) && n->op != OP_CONCAT ? first.holds : WEAK};
    for (int i = 0; i < op_table[n->op].arity; i++) {
        if (passes_values(n, i)) {
            own.precision = join(own.precision, s->nodes[n->args[i]].precision);
        }
    }
    return own;
}

static bool may_be_huge(const inference *s, const node *n, const node_precision *all) {
    if (n->op == OP_CONSTANT) {
        return isfinite(n->value) && fabs(n->value) >= LEAST_MASK;
    }
    if (n->op == OP_INPUT || dtype_is_integer(n->type)) {
        return !dtype_is_integer(n->type);
    }
    if (n->op == OP_MUL || n->op == OP_DIV) {
        /* A factor on a product is a scale. */
        return (all[n->args[0]].may_be_huge && !s->nodes[n->args[1]].after_product) ||
               (all[n->args[1]].may_be_huge && !s->nodes[n->args[0]].after_product &&
                n->op == OP_MUL);
    }
    bool passes =
        op_table[n->op].kind == CLASS_VIEW || n->op == OP_CAST ||
        (op_table[n->op].formula && op_table[n->op].takes_integers && !op_compares(n->op));
    bool huge = false;
    for (int i = 0; i < op_table[n->op].arity && passes; i++) {
        huge |= passes_values(n, i) && all[n->args[i]].may_be_huge;
    }
    return huge;
}

/* Whether the node sums a product of two different tensors, as `sum(x * w)` does. */
static bool is_spelt_product(const graph *g, const node *n) {
    const node *term = graph_node(g, n->args[0]);
    return n->op == OP_SUM && term->op == OP_MUL && term->args[0] != term->args[1];
}

static void follow_users(const inference *s, node_id id, node_precision *all) {
    const node *n = graph_node(s->graph, id);
    const facts *own = &s->nodes[id];
    bool narrows = n->op == OP_CAST && dtype_is_half(n->type) && !n->allreduces;
    all[id].rounds = narrows && own->widened && own->holds != n->type;
    bool passes_on = !narrows && n->op != OP_MATMUL && n->op != OP_APPEND;
    bool is_product = n->op == OP_MATMUL || is_spelt_product(s->graph, n);
    bool exact = is_product
                     ? all[id].type == DTYPE_F32
                     : all[id].exact_factor && passes_on && op_table[n->op].kind != CLASS_REDUCER;
    for (int i = 0; i < op_table[n->op].arity; i++) {
        facts *operand = &s->nodes[n->args[i]];
        operand->widened |= operand->precision != own->precision || op_compares(n->op) ||
                            (own->widened && passes_on);
        operand->beside_products |= own->beside_products;
        all[n->args[i]].exact_factor |= exact && passes_values(n, i);
    }
}

/* Whether a model's edges need all bits of an f32. Its matmuls decide, because RoPE tables and norm
 * gains may be f32 even in a 16-bit model. */
static bool step_is_exact(const graph *g, const node_precision *all) {
    bool has_half = false;
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (graph_node(g, id)->op == OP_MATMUL) {
            if (all[id].type == DTYPE_F32) {
                return true;
            }
            has_half = true;
        }
    }
    return !has_half;
}

static void choose_exact_edges(const inference *s, node_precision *all) {
    const graph *g = s->graph;
    bool whole_step = s->is_step && step_is_exact(g, all);
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        bool copies = n->op == OP_CAST && n->type == DTYPE_F32 &&
                      !dtype_is_integer(graph_node(g, n->args[0])->type);
        copies |= only_moves(n) && n->op != OP_CONCAT;
        bool exact = copies ? all[n->args[0]].exact_edge : all[id].type == DTYPE_F32;
        exact = s->is_step ? whole_step || (exact && s->nodes[id].beside_products) : exact;
        all[id].exact_edge = !dtype_is_integer(n->type) && exact;
    }
}

const node_precision *precision_infer(const graph *g, arena *a) {
    node_precision *all = ARENA_NEW(a, node_precision, g->nodes.count);
    inference s = {g, xcalloc((size_t)g->nodes.count, sizeof *s.nodes), false};
    for (node_id id = 1; id < g->nodes.count; id++) {
        s.is_step |= graph_node(g, id)->op == OP_INPUT && graph_node(g, id)->role == ROLE_STEP;
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        s.nodes[id] = follow_operands(&s, n);
        s.nodes[id].after_product = n->op == OP_MATMUL;
        for (int i = 0; i < op_table[n->op].arity; i++) {
            s.nodes[id].after_product |= s.nodes[n->args[i]].after_product;
        }
        all[id].weak = s.nodes[id].precision == WEAK;
        all[id].may_be_huge = may_be_huge(&s, n, all);
        all[id].type = dtype_is_integer(n->type) ? n->type : settled(s.nodes[id].precision);
    }
    for (int i = 0; i < g->outputs.count; i++) {
        node_id id = g->outputs.at[i].node;
        s.nodes[id].widened |= graph_node(g, id)->type != all[id].type;
        s.nodes[id].beside_products = all[id].type == DTYPE_F32 && !s.nodes[id].after_product;
    }
    for (node_id id = g->nodes.count - 1; id > 0; id--) {
        follow_users(&s, id, all);
    }
    choose_exact_edges(&s, all);
    free(s.nodes);
    return all;
}

dtype precision_coarsest(const graph *g, const node_precision *all) {
    dtype coarsest = DTYPE_F32;
    for (node_id id = 1; id < g->nodes.count && coarsest != DTYPE_BF16; id++) {
        coarsest = dtype_is_half(all[id].type) ? all[id].type : coarsest;
    }
    return coarsest;
}

double precision_allowed_error(dtype type, double eager_error) {
    double rounding = type == DTYPE_BF16 ? 0x1p-9 : type == DTYPE_F16 ? 0x1p-12 : 0x1p-24;
    return (dtype_is_half(type) ? 2 : 10) * fmax(eager_error, rounding);
}
