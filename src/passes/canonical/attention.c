/* Attention is matmul(e / sum(e), values), where e is exp(scores - max(scores)) or exp(scores), and
 * no other node uses a part of that softmax. The fuser makes one reducer of it. */
#include "passes/canonical/rewriter.h"

typedef struct {
    node_id scores;
    node_id sink; /* One more score, that only the denominator has; or 0. */
    int back;     /* The axis, counted from the last. */
    bool shifted; /* By the largest score. */
    bool plain;   /* It is spelt as the fuser expects. */
    bool shared;  /* Another node uses a part of it. */
} softmax;

static int back_of(const rewriter *r, node_id reducer) {
    return (int)shape_at(r, reducer)->rank - node_at(r, reducer)->axis;
}

static bool reduces(const rewriter *r, node_id id, op_kind op, node_id x) {
    return is_op(r, id, op) && arg_at(r, id, 0) == x;
}

/* Reads exp(exponent) / total, where the total is the sum of those exponentials. */
static softmax read_terms(const rewriter *r, node_id total) {
    node_id e = arg_at(r, total, 0);
    node_id exponent = arg_at(r, e, 0);
    node_id top = arg_at(r, exponent, 1);
    softmax s = {.scores = exponent, .back = back_of(r, total), .plain = true};
    s.shared = r->users[e] > 2 || r->users[total] > 1;
    if (is_op(r, exponent, OP_SUB) && reduces(r, top, OP_MAX, arg_at(r, exponent, 0)) &&
        back_of(r, top) == s.back) {
        s.scores = arg_at(r, exponent, 0);
        s.shifted = true;
        s.shared |= r->users[exponent] > 1;
    }
    return s;
}

/* Reads e / sum(e) or e / (sum(e) + exp(sink - max)). */
static softmax read_quotient(const rewriter *r, node_id e, node_id denominator) {
    bool adds = is_op(r, denominator, OP_ADD);
    bool swapped = adds && reduces(r, arg_at(r, denominator, 1), OP_SUM, e);
    node_id total = adds ? arg_at(r, denominator, swapped) : denominator;
    if (!is_op(r, e, OP_EXP) || !reduces(r, total, OP_SUM, e)) {
        return (softmax){0};
    }
    softmax s = read_terms(r, total);
    node_id top = s.shifted ? arg_at(r, arg_at(r, e, 0), 1) : 0;
    s.shared |= r->users[top] > 1 + adds;
    if (adds) {
        node_id weight = arg_at(r, denominator, !swapped);
        node_id exponent = arg_at(r, weight, 0);
        if (!is_op(r, weight, OP_EXP) || !is_op(r, exponent, OP_SUB) ||
            arg_at(r, exponent, 1) != top ||
            !shape_equal(shape_at(r, denominator), shape_at(r, total))) {
            return (softmax){0};
        }
        s.sink = arg_at(r, exponent, 0);
        s.plain = !swapped;
        s.shared |= r->users[denominator] > 1 || r->users[weight] > 1 || r->users[exponent] > 1;
    }
    return s;
}

/* Its scores are 0 unless the node is a softmax. */
static softmax read_softmax(const rewriter *r, node_id id) {
    softmax s = {0};
    if (is_op(r, id, OP_DIV)) {
        s = read_quotient(r, arg_at(r, id, 0), arg_at(r, id, 1));
    }
    s.shared |= r->users[id] > 1;
    return s;
}

static node_id attend(rewriter *r, softmax s, node_id values) {
    graph *g = r->graph;
    node_id top = s.shifted ? graph_reduce(g, OP_MAX, s.scores, -1) : 0;
    node_id e = graph_unary(g, OP_EXP, top ? graph_binary(g, OP_SUB, s.scores, top) : s.scores);
    node_id total = graph_reduce(g, OP_SUM, e, -1);
    if (s.sink) {
        node_id weight = graph_unary(g, OP_EXP, graph_binary(g, OP_SUB, s.sink, top));
        total = graph_binary(g, OP_ADD, total, weight);
    }
    return graph_matmul(g, graph_binary(g, OP_DIV, e, total), values);
}

node_id separate_softmax(rewriter *r, node_id id) {
    softmax s = read_softmax(r, arg_at(r, id, 0));
    return s.scores && s.back == 1 && s.shared ? attend(r, s, arg_at(r, id, 1)) : 0;
}
