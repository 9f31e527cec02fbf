/* Attention is matmul(e / sum(e), values), where e is exp(scores - max(scores)) or exp(scores), and
 * no other node uses a part of that softmax. The fuser makes one reducer of it. */
#include "passes/canonical/rewriter.h"

typedef struct {
    node_id scores; /* 0 if the node is no softmax. */
    node_id sink;   /* One more score, that only the denominator has; or 0. */
    node_id top;    /* The largest score, if the scores are shifted by it; or 0. */
    node_id seen;   /* The condition of a mask that comes after the exponential; or 0. */
    int back;       /* The axis, counted from the last. */
    bool shared;    /* Another node uses a part of it. */
} softmax;

typedef struct {
    node_id numerator, denominator;
} ratio;

/* Reads a / b, or a times the reciprocal of b. */
static ratio read_ratio(const rewriter *r, node_id id) {
    const node *n = node_at(r, id);
    for (int i = 0; i < 2 && is_op(r, id, OP_MUL); i++) {
        node_id factor = uncast(r, n->args[i]);
        if (is_op(r, factor, OP_DIV) && is_exactly(r, arg_at(r, factor, 0), 1)) {
            return (ratio){n->args[!i], arg_at(r, factor, 1)};
        }
    }
    return is_op(r, id, OP_DIV) ? (ratio){n->args[0], n->args[1]} : (ratio){0};
}

static bool reduces(const rewriter *r, node_id id, op_kind op, node_id x) {
    return is_op(r, id, op) && uncast(r, arg_at(r, id, 0)) == uncast(r, x);
}

/* The exponential in exp(x), exp(x) * seen or select(seen, exp(x), 0); or 0. */
static node_id read_exponential(const rewriter *r, node_id e, node_id *seen) {
    const node *n = node_at(r, e);
    node_id found = e;
    if (is_op(r, e, OP_SELECT) && is_exactly(r, n->args[2], 0)) {
        *seen = n->args[0];
        found = n->args[1];
    }
    for (int i = 0; i < 2 && is_op(r, e, OP_MUL); i++) {
        if (is_boolean(r, n->args[i])) {
            *seen = n->args[i];
            found = n->args[!i];
        }
    }
    return is_op(r, found, OP_EXP) ? found : 0;
}

/* Reads the terms of a softmax's sum. */
static softmax read_terms(const rewriter *r, node_id total) {
    softmax s = {.back = axis_back(node_at(r, total))};
    node_id e = read_exponential(r, uncast(r, arg_at(r, total, 0)), &s.seen);
    node_id exponent = s.scores = arg_at(r, e, 0);
    node_id top = arg_at(r, exponent, 1);
    s.shared = r->users[e] > 2 || r->users[total] > 1;
    /* Any shift cancels, so under a later mask it becomes the largest score that is seen. */
    if (is_op(r, exponent, OP_SUB) && reduces(r, top, OP_MAX, arg_at(r, exponent, 0)) &&
        axis_back(node_at(r, top)) == s.back) {
        s.scores = arg_at(r, exponent, 0);
        s.top = top;
        s.shared |= r->users[exponent] > 1;
    }
    return s;
}

/* Reads e / sum(e) or e / (sum(e) + exp(sink - max)). */
static softmax read_quotient(const rewriter *r, node_id e, node_id denominator) {
    denominator = uncast(r, denominator);
    bool adds = is_op(r, denominator, OP_ADD);
    bool second = adds && reduces(r, arg_at(r, denominator, 1), OP_SUM, e);
    node_id total = adds ? arg_at(r, denominator, second) : denominator;
    if (!reduces(r, total, OP_SUM, e)) {
        return (softmax){0};
    }
    softmax s = read_terms(r, total);
    s.shared |= s.top && r->users[s.top] > 1 + adds;
    if (adds) {
        node_id weight = arg_at(r, denominator, !second);
        node_id exponent = arg_at(r, weight, 0);
        if (!is_op(r, weight, OP_EXP) || !is_op(r, exponent, OP_SUB) ||
            arg_at(r, exponent, 1) != s.top ||
            !shape_equal(shape_at(r, denominator), shape_at(r, total))) {
            return (softmax){0};
        }
        s.sink = arg_at(r, exponent, 0);
        s.shared |= r->users[denominator] > 1 || r->users[weight] > 1 || r->users[exponent] > 1;
    }
    return s;
}

/* The sum in log(sum(exp(x))), or 0. */
static node_id sum_under_log(const rewriter *r, node_id id) {
    node_id total = is_op(r, id, OP_LOG) ? arg_at(r, id, 0) : 0;
    return is_op(r, total, OP_SUM) && is_op(r, arg_at(r, total, 0), OP_EXP) ? total : 0;
}

/* Reads x - log(sum(exp(x))) or x - (m + log(sum(exp(x - m)))). */
static softmax read_logarithm(const rewriter *r, node_id id) {
    if (!is_op(r, id, OP_SUB)) {
        return (softmax){0};
    }
    node_id x = arg_at(r, id, 0);
    node_id lse = arg_at(r, id, 1);
    node_id total = sum_under_log(r, lse);
    bool fits = total && arg_at(r, arg_at(r, total, 0), 0) == x;
    for (int i = 0; i < 2 && is_op(r, lse, OP_ADD) && !fits; i++) {
        total = sum_under_log(r, arg_at(r, lse, i));
        node_id exponent = arg_at(r, arg_at(r, total, 0), 0);
        node_id shift = arg_at(r, lse, !i);
        fits = is_op(r, exponent, OP_SUB) && arg_at(r, exponent, 0) == x &&
               arg_at(r, exponent, 1) == shift &&
               extent_back(shape_at(r, shift), axis_back(node_at(r, total))) == 1;
    }
    return fits ? read_terms(r, total) : (softmax){0};
}

static softmax read_softmax(const rewriter *r, node_id id) {
    ratio q = read_ratio(r, id);
    softmax s = q.numerator            ? read_quotient(r, q.numerator, q.denominator)
                : is_op(r, id, OP_EXP) ? read_logarithm(r, uncast(r, arg_at(r, id, 0)))
                                       : (softmax){0};
    s.shared |= r->users[id] > 1;
    return s;
}

/* Reads a softmax under casts and views. Its axis is the one that the views make of it, or 0 if
 * they split or merge it. */
static softmax read_viewed(const rewriter *r, node_id id, int depth) {
    id = uncast(r, id);
    const node *n = node_at(r, id);
    if (depth == MOST_DEPTH || (!is_op(r, id, OP_TRANSPOSE) && !is_op(r, id, OP_RESHAPE))) {
        return read_softmax(r, id);
    }
    softmax s = read_viewed(r, n->args[0], depth + 1);
    const shape *from = shape_at(r, n->args[0]);
    bool kept = s.back > 0;
    for (int back = 1; back <= s.back; back++) {
        kept &= extent_back(from, back) == extent_back(&n->shape, back);
    }
    int axis = (int)from->rank - s.back;
    s.back = n->op == OP_RESHAPE && kept ? s.back : 0;
    for (int i = 0; i < from->rank && n->op == OP_TRANSPOSE; i++) {
        s.back = n->order[i] == axis ? (int)from->rank - i : s.back;
    }
    return s;
}

static bool is_softmax_over(const rewriter *r, node_id id, int back) {
    softmax s = read_viewed(r, id, 0);
    return s.scores && s.back == back;
}

bool is_attention(const rewriter *r, node_id id) {
    return is_op(r, id, OP_MATMUL) && is_softmax_over(r, arg_at(r, id, 0), 1);
}

void find_scoring(rewriter *r) {
    r->scoring = ARENA_NEW(&r->arena, bool, r->count);
    for (node_id id = r->count - 1; id > 0; id--) {
        const node *n = node_at(r, id);
        r->scoring[n->args[0]] |= is_attention(r, id);
        bool passes = r->scoring[id] && op_table[n->op].kind != CLASS_OTHER;
        for (int i = 0; i < op_table[n->op].arity && passes; i++) {
            r->scoring[n->args[i]] = true;
        }
    }
}

/* The softmax over the axis `s.back`. */
static node_id weights_of(rewriter *r, softmax s) {
    graph *g = r->graph;
    node_id top = s.top ? graph_reduce(g, OP_MAX, s.scores, -s.back) : 0;
    node_id e = graph_unary(g, OP_EXP, top ? graph_binary(g, OP_SUB, s.scores, top) : s.scores);
    node_id total = graph_reduce(g, OP_SUM, e, -s.back);
    if (s.sink) {
        node_id weight = graph_unary(g, OP_EXP, graph_binary(g, OP_SUB, s.sink, top));
        total = graph_binary(g, OP_ADD, total, weight);
    }
    return graph_binary(g, OP_DIV, e, total);
}

/* Puts the views that lie between `weights` and its softmax on `x`, which is broadcast to that
 * softmax. */
static node_id under_views(rewriter *r, node_id weights, node_id x) {
    weights = uncast(r, weights);
    const node *n = node_at(r, weights);
    if (!x || (n->op != OP_TRANSPOSE && n->op != OP_RESHAPE)) {
        return x;
    }
    x = under_views(r, n->args[0], x);
    shape order = order_of(n);
    return n->op == OP_TRANSPOSE ? operand_transposed(r, x, &order)
                                 : operand_reshaped(r, x, shape_at(r, n->args[0]), &n->shape);
}

/* Views and casts between the softmax and the product move to the scores. A cast rounds nothing
 * there either, and only tells the product's type. */
node_id spell_attention(rewriter *r, node_id id) {
    node_id weights = arg_at(r, id, 0);
    softmax s = read_viewed(r, weights, 0);
    if (!s.scores || s.back != 1) {
        return 0;
    }
    node_id scores = under_views(r, weights, s.scores);
    node_id seen = under_views(r, weights, s.seen);
    if (scores != s.scores || seen != s.seen) {
        /* The masks wait for the next sweep. */
        scores = as_precise_as(r, scores, s.scores, weights);
        s.scores = seen ? masked(r, scores, seen) : scores;
    } else {
        s.scores = with_masks_outermost(r, scores, s.seen, weights);
    }
    if (s.sink) {
        node_id sink = under_views(r, weights, s.sink);
        s.sink = r->precisions[s.sink].weak ? sink : as_precise_as(r, sink, s.sink, weights);
    }
    return graph_matmul(r->graph, weights_of(r, s), arg_at(r, id, 1));
}

/* v' p', with the softmax down the columns, is (p v)'. */
node_id turn_attention(rewriter *r, node_id id) {
    const node *n = node_at(r, id);
    if (!is_softmax_over(r, n->args[1], 2) || is_attention(r, id)) {
        return 0;
    }
    return swapped(r, graph_matmul(r->graph, swapped(r, n->args[1]), swapped(r, n->args[0])));
}

/* matmul(e, v) / sum(e) is matmul(e / sum(e), v). */
node_id divide_early(rewriter *r, node_id id) {
    ratio q = read_ratio(r, id);
    node_id product = uncast(r, q.numerator);
    if (!is_op(r, product, OP_MATMUL) || r->users[product] > 1 || r->users[q.numerator] > 1) {
        return 0;
    }
    for (int side = 0; side < 2; side++) {
        node_id args[MAX_OPERANDS] = {arg_at(r, product, 0), arg_at(r, product, 1)};
        node_id e = args[side];
        softmax s = read_quotient(r, e, q.denominator);
        if (s.scores && s.back == 1 + side) {
            node_id weights = graph_binary(r->graph, OP_DIV, uncast(r, e), q.denominator);
            bool same = r->precisions[uncast(r, e)].type == r->precisions[e].type &&
                        r->precisions[q.denominator].type == r->precisions[e].type;
            args[side] = same ? weights : graph_cast(r->graph, weights, r->precisions[e].type);
            return as_precise_as(r, rewriter_copy(r, product, args, 0), product, id);
        }
    }
    return 0;
}

/* Whether the operand is a factor that is one number a row. */
static bool scales_rows(const rewriter *r, node_id id, int which) {
    node_id factor = arg_at(r, id, which);
    bool scales = is_op(r, id, OP_MUL) || (is_op(r, id, OP_DIV) && which == 1);
    return scales && extent_back(shape_at(r, factor), 1) == 1;
}

/* Whether the node is a sum of multiples of softmaxes, all in its own precision. A cast of such a
 * sum is none, since the terms might cancel before they are rounded. */
static bool is_mixture(const rewriter *r, node_id id, dtype precision, int depth) {
    const node *n = node_at(r, id);
    if (r->precisions[id].type != precision || depth == MOST_DEPTH / 2) {
        return false;
    }
    if (is_softmax_over(r, id, 1)) {
        return true;
    }
    if (is_op(r, id, OP_ADD) || is_op(r, id, OP_SUB)) {
        return is_mixture(r, n->args[0], precision, depth + 1) &&
               is_mixture(r, n->args[1], precision, depth + 1);
    }
    return (scales_rows(r, id, 1) && is_mixture(r, n->args[0], precision, depth + 1)) ||
           (scales_rows(r, id, 0) && is_mixture(r, n->args[1], precision, depth + 1));
}

/* (p1 - c p2) v is p1 v - c (p2 v). */
node_id distribute_values(rewriter *r, node_id id) {
    node_id weights = arg_at(r, id, 0);
    if (is_attention(r, id) || r->users[weights] > 1 || extent_back(shape_at(r, weights), 1) == 1 ||
        !is_mixture(r, weights, r->precisions[weights].type, 0)) {
        return 0;
    }
    node_id args[2];
    for (int i = 0; i < 2; i++) {
        node_id x = arg_at(r, weights, i);
        args[i] = scales_rows(r, weights, i) ? x : graph_matmul(r->graph, x, arg_at(r, id, 1));
    }
    return graph_binary(r->graph, node_at(r, weights)->op, args[0], args[1]);
}

node_id separate_softmax(rewriter *r, node_id id) {
    softmax s = read_softmax(r, arg_at(r, id, 0));
    bool separates = s.scores && s.back == 1 && s.shared && !s.seen;
    return separates ? graph_matmul(r->graph, weights_of(r, s), arg_at(r, id, 1)) : 0;
}
