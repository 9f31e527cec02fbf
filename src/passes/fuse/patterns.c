/* Recognises the products of experts and of LoRA, which do not get a kernel in the usual way. */
#include "passes/fuse/fuser.h"

static const node *operand(const fuser *f, const node *n, int which) {
    return graph_node(f->graph, n->args[which]);
}

/* The top-k indices that pick a matmul's matrices from a stack of experts; or 0. */
static node_id top_k_indices_of(const fuser *f, const node *matmul) {
    const node *right = operand(f, matmul, 1);
    while (right->op == OP_TRANSPOSE || right->op == OP_SLICE) {
        right = operand(f, right, 0);
    }
    const node *stack = operand(f, right, 0);
    const node *indices = operand(f, right, 1);
    bool routed = right->op == OP_GATHER && right->axis == 0 && stack->op == OP_INPUT &&
                  stack->role == ROLE_WEIGHT && stack->shape.rank == 3 &&
                  indices->op == OP_RESHAPE && operand(f, indices, 0)->op == OP_ARGMAX;
    return routed ? right->args[1] : 0;
}

/* Whether the node is the values of graph_top_k. */
static bool is_top_values(const fuser *f, const node *n) {
    const node *sum = operand(f, n, 0);
    const node *term = operand(f, sum, 0);
    return n->op == OP_RESHAPE && sum->op == OP_SUM && term->op == OP_SELECT &&
           operand(f, term, 0)->op == OP_EQUAL;
}

/* Whether the node is a routed matmul, with or without a bias. */
static bool is_expert_output(const fuser *f, node_id id) {
    const node *n = graph_node(f->graph, id);
    const node_choice *first = &f->choices[n->args[0]];
    return f->choices[id].routed || (n->op == OP_ADD && first->routed && first->users == 1);
}

/* The node whose elements this one compares with each other, as graph_top_k does; or 0. It must be
 * stored: a stored value may differ in its last bits from the same one recomputed, and an element
 * would then beat itself. */
static node_id ranked_by(const fuser *f, const node *n) {
    const node *own = operand(f, n, 0);
    const node *others = operand(f, n, 1);
    bool ranks = op_compares(n->op) && own->op == OP_RESHAPE && others->op == OP_RESHAPE &&
                 own->args[0] == others->args[0] && !dtype_is_integer(own->type);
    return ranks ? own->args[0] : 0;
}

/* The top-k indices and the experts' weights are stored, so that each is computed once. The
 * weighted sum over a row's experts then becomes the product's epilogue. Calls have no primitive
 * for this. */
void match_routes(fuser *f) {
    bool is_call = f->target->called && !f->target->prefill_rows;
    for (node_id id = 1; id < f->graph->nodes.count && !is_call; id++) {
        const node *n = graph_node(f->graph, id);
        node_choice *c = &f->choices[id];
        const node_choice *first = &f->choices[n->args[0]];
        bool follows = first->users == 1 && !first->output;
        if (!c->live) {
            continue;
        }
        if (n->op == OP_MATMUL && top_k_indices_of(f, n)) {
            c->routed = f->choices[top_k_indices_of(f, n)].pinned = true;
        } else if (n->op == OP_MUL && follows && is_expert_output(f, n->args[0])) {
            const shape *weights = &operand(f, n, 1)->shape;
            c->mixes = weights->rank > 0 && weights->dims[weights->rank - 1] == 1;
            f->choices[n->args[1]].pinned |= c->mixes;
        } else if (follows && first->mixes) {
            op_kind before = operand(f, n, 0)->op;
            c->mixes = before == OP_MUL ? n->op == OP_SUM && n->axis < n->shape.rank - 2
                                        : before == OP_SUM && n->op == OP_RESHAPE;
        } else if (ranked_by(f, n)) {
            f->choices[ranked_by(f, n)].pinned = true;
        } else {
            c->pinned |= is_top_values(f, n);
        }
    }
}

/* The matmul that the node is, apart from a scale or a bias; or 0. */
static node_id product_in(const fuser *f, node_id id) {
    const node *n = graph_node(f->graph, id);
    if ((n->op == OP_MUL || n->op == OP_ADD) && f->choices[id].users == 1) {
        id = n->args[0];
    }
    return graph_node(f->graph, id)->op == OP_MATMUL && f->choices[id].users == 1 ? id : 0;
}

/* Gives the second product of x W + (y A) B, where A has few outputs; or 0. */
static node_id low_rank_term(const fuser *f, const node *sum) {
    if (sum->op != OP_ADD) {
        return 0;
    }
    node_id term = product_in(f, sum->args[1]);
    const node *wide = graph_node(f->graph, product_in(f, sum->args[0]));
    const node *low = operand(f, graph_node(f->graph, term), 0);
    if (wide->op != OP_MATMUL || wide->shape.rank != 2 || low->op != OP_MATMUL ||
        low->shape.rank != 2) {
        return 0;
    }
    int64_t width = low->shape.dims[1];
    return width <= f->target->thin_outputs && width < operand(f, wide, 0)->shape.dims[1] ? term
                                                                                          : 0;
}

/* A few workers make y A while the rest stream W, whose epilogue then multiplies by B. */
void match_thin_products(fuser *f) {
    for (node_id id = 1; id < f->graph->nodes.count; id++) {
        node_id term = f->choices[id].live ? low_rank_term(f, graph_node(f->graph, id)) : 0;
        if (term) {
            f->choices[term].thin = f->choices[graph_node(f->graph, term)->args[0]].aside = true;
        }
    }
}
