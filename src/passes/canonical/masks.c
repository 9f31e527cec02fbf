/* Attention's masks are the outermost nodes of its scores, each as select(seen, scores, -inf).
 * From the outside in come `position < n` or `position <= n`, then `n < position`, and then the
 * rest. The fuser makes the bounds of a loop of the first two kinds.
 *
 * A hidden score is then never looked at. So a NaN in a hidden key, which an added mask would pass
 * on, has no effect. */
#include <math.h>

#include "ir/interval.h"
#include "passes/canonical/rewriter.h"

enum { MOST_CONDITIONS = 8, MOST_TERMS = 8, MOST_FORMULA_DEPTH = 3 };

typedef enum { UPPER_BOUND, LOWER_BOUND, OTHER_CONDITION, KIND_COUNT } condition_kind;

typedef struct {
    rewriter *r;
    int count;
    bool overflows;
    struct {
        node_id seen;
        condition_kind kind;
    } conditions[MOST_CONDITIONS];
} mask_list;

/* A sum of integers, of which one is the position along the last axis. */
typedef struct {
    node_id position;
    int position_sign, count;
    node_id terms[MOST_TERMS];
    int signs[MOST_TERMS];
} linear_sum;

/* Whether the node only does what broadcasting would. */
static bool only_broadcasts(const rewriter *r, node_id id) {
    const node *n = node_at(r, id);
    const shape *from = shape_at(r, n->args[0]);
    if (is_op(r, id, OP_REPEAT)) {
        return from->dims[n->axis] == 1;
    }
    shape padded = shape_padded(from, n->shape.rank);
    return is_op(r, id, OP_RESHAPE) && from->rank <= n->shape.rank &&
           shape_equal(&padded, &n->shape);
}

/* Whether the node is a cast that gives 0 only for 0. */
static bool keeps_truth(const rewriter *r, node_id id) {
    node_id x = arg_at(r, id, 0);
    return is_op(r, id, OP_CAST) &&
           (is_integer(r, x) ? node_at(r, id)->type != DTYPE_I32 : is_plain_cast(r, id));
}

static bool is_boolean_within(const rewriter *r, node_id id, int depth) {
    const node *n = node_at(r, id);
    if (!is_op(r, id, n->op) || depth == MOST_DEPTH) {
        return false;
    }
    if (op_compares(n->op) || is_exactly(r, id, 0) || is_exactly(r, id, 1)) {
        return true;
    }
    switch (n->op) {
    case OP_SELECT:
        return is_boolean_within(r, n->args[1], depth + 1) &&
               is_boolean_within(r, n->args[2], depth + 1);
    case OP_MINIMUM:
    case OP_MAXIMUM:
    case OP_MUL:
        return is_boolean_within(r, n->args[0], depth + 1) &&
               is_boolean_within(r, n->args[1], depth + 1);
    case OP_SUB:
        return is_exactly(r, n->args[0], 1) && is_boolean_within(r, n->args[1], depth + 1);
    default:
        return (n->op == OP_CAST || (op_table[n->op].kind == CLASS_VIEW && n->op != OP_CONCAT)) &&
               is_boolean_within(r, n->args[0], depth + 1);
    }
}

bool is_boolean(const rewriter *r, node_id id) {
    return is_boolean_within(r, id, 0);
}

static interval range_of_type(dtype type) {
    return type == DTYPE_I32 ? (interval){INT32_MIN, INT32_MAX} : (interval){INT64_MIN, INT64_MAX};
}

static bool is_within(interval a, interval b) {
    return a.low >= b.low && a.high <= b.high;
}

static bool is_sum(const rewriter *r, node_id id) {
    return is_op(r, id, OP_ADD) || is_op(r, id, OP_SUB) || is_op(r, id, OP_NEG);
}

/* The values that an integer may have. All of its type's, if it may wrap around. */
static interval range_of(const rewriter *r, node_id id, int depth) {
    const node *n = node_at(r, id);
    interval all = range_of_type(n->type);
    interval own = all;
    if (n->op == OP_CONSTANT) {
        own = (interval){n->number, n->number};
    } else if (n->op == OP_IOTA) {
        own = (interval){0, n->shape.dims[0] - 1};
    } else if (depth == MOST_DEPTH || !is_integer(r, n->args[0])) {
        own = all;
    } else if (is_sum(r, id) || is_op(r, id, OP_MUL)) {
        interval a = range_of(r, n->args[0], depth + 1);
        own = interval_apply(n->op, a, n->args[1] ? range_of(r, n->args[1], depth + 1) : a, a);
    } else if (is_op(r, id, OP_CAST) || (is_of_class(r, id, CLASS_VIEW) && n->op != OP_CONCAT)) {
        own = range_of(r, n->args[0], depth + 1);
    }
    return is_within(own, all) ? own : all;
}

static bool may_wrap(const rewriter *r, node_id id) {
    return is_within(range_of_type(node_at(r, id)->type), range_of(r, id, 0));
}

static bool varies_along_keys(const rewriter *r, node_id id) {
    while (only_broadcasts(r, id)) {
        id = arg_at(r, id, 0);
    }
    return extent_back(shape_at(r, id), 1) > 1;
}

static bool add_terms(const rewriter *r, node_id id, int sign, linear_sum *sum, int depth) {
    const node *n = node_at(r, id);
    if (sum->count == MOST_TERMS || depth == MOST_DEPTH) {
        return false;
    }
    if (!varies_along_keys(r, id)) {
        sum->terms[sum->count] = id;
        sum->signs[sum->count] = sign;
        sum->count += !is_exactly(r, id, 0);
        return true;
    }
    if (n->op == OP_IOTA && !sum->position) {
        sum->position = id;
        sum->position_sign = sign;
        return true;
    }
    bool widens = is_op(r, id, OP_CAST) && n->type == DTYPE_I64 && is_integer(r, n->args[0]);
    if (widens || only_broadcasts(r, id)) {
        return add_terms(r, n->args[0], sign, sum, depth + 1);
    }
    return is_sum(r, id) && !may_wrap(r, id) &&
           add_terms(r, n->args[0], n->op == OP_NEG ? -sign : sign, sum, depth + 1) &&
           (n->op == OP_NEG ||
            add_terms(r, n->args[1], n->op == OP_SUB ? -sign : sign, sum, depth + 1));
}

/* `sign` times the terms other than the position, plus `offset`; or 0 if that may overflow. */
static node_id bound_of(rewriter *r, const linear_sum *sum, int sign, int offset) {
    graph *g = r->graph;
    if (sum->count == 1 && sum->signs[0] == sign && !offset) {
        return sum->terms[0];
    }
    node_id bound = 0;
    for (int i = 0; i < sum->count; i++) {
        node_id term = sum->terms[i];
        if (!is_within(range_of(r, term, 0), (interval){INT64_MIN / 16, INT64_MAX / 16})) {
            return 0;
        }
        term = node_at(r, term)->type == DTYPE_I64 ? term : graph_cast(g, term, DTYPE_I64);
        bool adds = sum->signs[i] == sign;
        bound = bound  ? graph_binary(g, adds ? OP_ADD : OP_SUB, bound, term)
                : adds ? term
                       : graph_unary(g, OP_NEG, term);
    }
    return !bound   ? graph_integer(g, offset)
           : offset ? graph_binary(g, OP_ADD, bound, graph_integer(g, offset))
                    : bound;
}

static void push_condition(mask_list *list, node_id seen, condition_kind kind) {
    list->overflows |= list->count == MOST_CONDITIONS;
    if (!list->overflows) {
        list->conditions[list->count].seen = seen;
        list->conditions[list->count++].kind = kind;
    }
}

/* Solves a comparison of integers for the position. */
static bool add_bound(mask_list *list, node_id id, bool holds) {
    rewriter *r = list->r;
    const node *n = node_at(r, id);
    /* The sum is then above 0, or at least 0. */
    bool strict = (n->op == OP_LESS) == holds;
    linear_sum sum = {0};
    if (!(is_op(r, id, OP_LESS) || is_op(r, id, OP_LESS_EQUAL)) || !is_integer(r, id) ||
        !add_terms(r, n->args[0], holds ? -1 : 1, &sum, 0) ||
        !add_terms(r, n->args[1], holds ? 1 : -1, &sum, 0) || !sum.position) {
        return false;
    }
    bool upper = sum.position_sign < 0;
    node_id bound = upper ? bound_of(r, &sum, 1, 0) : bound_of(r, &sum, -1, strict ? 0 : -1);
    if (bound) {
        graph *g = r->graph;
        node_id seen = upper
                           ? graph_binary(g, strict ? OP_LESS : OP_LESS_EQUAL, sum.position, bound)
                           : graph_binary(g, OP_LESS, bound, sum.position);
        push_condition(list, seen, upper ? UPPER_BOUND : LOWER_BOUND);
    }
    return bound != 0;
}

/* Adds the conditions under which the node is not 0; or, unless `holds`, under which it is. */
static void add_conditions(mask_list *list, node_id id, bool holds, int depth) {
    rewriter *r = list->r;
    while (keeps_truth(r, id) || only_broadcasts(r, id)) {
        id = arg_at(r, id, 0);
    }
    const node_id *args = node_at(r, id)->args;
    bool chooses = is_op(r, id, OP_SELECT);
    bool joins =
        holds ? is_op(r, id, OP_MINIMUM) || is_op(r, id, OP_MUL) : is_op(r, id, OP_MAXIMUM);
    if (depth == 2 * MOST_DEPTH) {
        list->overflows = true;
    } else if (chooses && is_exactly(r, args[1], 1) && is_exactly(r, args[2], 0)) {
        add_conditions(list, args[0], holds, depth + 1);
    } else if ((chooses && is_exactly(r, args[1], 0) && is_exactly(r, args[2], 1)) ||
               (is_op(r, id, OP_EQUAL) && is_exactly(r, args[1], 0))) {
        add_conditions(list, args[0], !holds, depth + 1);
    } else if (is_op(r, id, OP_SUB) && is_boolean(r, id)) {
        add_conditions(list, args[1], !holds, depth + 1);
    } else if ((joins && is_boolean(r, id)) || (chooses && holds && is_exactly(r, args[2], 0))) {
        add_conditions(list, args[0], holds, depth + 1);
        add_conditions(list, args[1], holds, depth + 1);
    } else if (chooses && holds && is_exactly(r, args[1], 0)) {
        add_conditions(list, args[0], false, depth + 1);
        add_conditions(list, args[2], true, depth + 1);
    } else if (!(holds && is_exactly(r, id, 1)) && !add_bound(list, id, holds)) {
        node_id seen =
            holds ? id : graph_binary(r->graph, OP_EQUAL, id, graph_integer(r->graph, 0));
        push_condition(list, seen, OTHER_CONDITION);
    }
}

/* The operand that a select gives where it does not give -inf; or 0. */
static int unhidden_operand(const rewriter *r, node_id id) {
    return !is_op(r, id, OP_SELECT)                     ? 0
           : is_exactly(r, arg_at(r, id, 2), -INFINITY) ? 1
           : is_exactly(r, arg_at(r, id, 1), -INFINITY) ? 2
                                                        : 0;
}

/* The value where `x` is -inf, of a node that is made of `x` and numbers; NaN for any other. */
static double value_when_hidden(const rewriter *r, node_id id, node_id x, int depth) {
    const node *n = node_at(r, id);
    double args[3] = {0};
    if (id == x || is_number(r, id, args)) {
        return id == x ? -INFINITY : (float)args[0];
    }
    if (depth == MOST_FORMULA_DEPTH || !is_of_class(r, id, CLASS_ELEMENTWISE) ||
        is_integer(r, id)) {
        return NAN;
    }
    for (int i = 0; i < op_table[n->op].arity; i++) {
        args[i] = value_when_hidden(r, n->args[i], x, depth + 1);
        if (isnan(args[i])) {
            return NAN;
        }
    }
    return n->op == OP_CAST ? args[0] : op_apply_real(n->op, args[0], args[1], args[2]);
}

/* Whether the node is -inf wherever its operand is, as a scale is. A soft cap undoes a mask. */
static bool keeps_hidden(const rewriter *r, node_id id, node_id operand) {
    double number;
    return operand && !is_integer(r, operand) && !is_number(r, operand, &number) &&
           value_when_hidden(r, id, operand, 0) == -INFINITY;
}

/* Such a node, of `y` in place of `x`. */
static node_id substitute(rewriter *r, node_id id, node_id x, node_id y) {
    double number;
    if (!id || id == x || is_number(r, id, &number)) {
        return id == x ? y : id;
    }
    node_id args[MAX_OPERANDS];
    for (int i = 0; i < MAX_OPERANDS; i++) {
        args[i] = substitute(r, arg_at(r, id, i), x, y);
    }
    return rewriter_copy(r, id, args, 0);
}

/* Adds the conditions of a node that is 0 where they hold, and else -inf. */
static bool add_added_mask(mask_list *list, node_id id) {
    const rewriter *r = list->r;
    mask_list longer = *list;
    for (int depth = 0; depth < MOST_DEPTH && !is_exactly(r, id, 0); depth++) {
        int kept = unhidden_operand(r, id);
        if (kept) {
            add_conditions(&longer, arg_at(r, id, 0), kept == 1, 0);
        } else if (!only_broadcasts(r, id) && !is_real_cast(r, id)) {
            return false;
        }
        id = arg_at(r, id, kept);
    }
    bool adds = is_exactly(r, id, 0) && longer.count > list->count;
    *list = adds ? longer : *list;
    return adds;
}

/* Gives the scores without their masks. `like` gets a node that has their precision. */
static node_id take_masks(mask_list *list, node_id id, node_id *like, int depth) {
    rewriter *r = list->r;
    const node *n = node_at(r, id);
    int kept = unhidden_operand(r, id);
    *like = id;
    if (depth == MOST_DEPTH) {
        return id;
    }
    if (kept) {
        add_conditions(list, n->args[0], kept == 1, 0);
        return take_masks(list, n->args[kept], like, depth + 1);
    }
    for (int i = 0; i < 2; i++) {
        if (is_op(r, id, OP_ADD) && add_added_mask(list, n->args[!i])) {
            return take_masks(list, n->args[i], like, depth + 1);
        }
    }
    for (int i = 0; i < MAX_OPERANDS; i++) {
        node_id x = n->args[i];
        if (keeps_hidden(r, id, x)) {
            node_id inner;
            node_id bare = take_masks(list, x, &inner, depth + 1);
            return bare == x ? id : substitute(r, id, x, as_precise_as(r, bare, inner, x));
        }
    }
    return id;
}

node_id masked(rewriter *r, node_id scores, node_id seen) {
    return graph_ternary(r->graph, OP_SELECT, seen, scores, graph_real(r->graph, -INFINITY));
}

node_id with_masks_outermost(rewriter *r, node_id scores, node_id seen, node_id like) {
    mask_list list = {.r = r};
    node_id own;
    if (seen) {
        add_conditions(&list, seen, true, 0);
    }
    node_id bare = take_masks(&list, scores, &own, 0);
    if (list.overflows) {
        bare = as_precise_as(r, scores, scores, like);
        return seen ? masked(r, bare, seen) : bare;
    }
    bare = as_precise_as(r, bare, own, like);
    for (int kind = KIND_COUNT - 1; kind >= 0; kind--) {
        for (int i = list.count - 1; i >= 0; i--) {
            if ((int)list.conditions[i].kind == kind) {
                bare = masked(r, bare, list.conditions[i].seen);
            }
        }
    }
    return bare;
}
