/* Neighbouring axes that only ever count as one become one: those that a norm reduces together, and
 * the batch axes and rows of a product with one matrix. All the operators around get the merged
 * shape, so that only the ends of that region are reshaped. */
#include "base/util.h"
#include "passes/canonical/rewriter.h"

/* Copying a region recurses through it. */
enum { MOST_MEMBERS = 1024 };

typedef struct {
    rewriter *r;
    int inner, outer; /* The axes that merge, counted from the last. */
    shape extents;    /* Of the node that the region grew from. */
    int size;
    /* By node. */
    bool *members;
    node_id *merged;
} region;

typedef enum { HAS_SOME, HAS_ALL, HAS_NONE } coverage;

/* How many of the merging axes a node has. */
static coverage coverage_of(const region *z, node_id id) {
    bool all = true;
    bool none = true;
    for (int back = z->inner; back <= z->outer; back++) {
        int64_t extent = extent_back(shape_at(z->r, id), back);
        all &= extent == extent_back(&z->extents, back);
        none &= extent == 1;
    }
    return all ? HAS_ALL : none ? HAS_NONE : HAS_SOME;
}

static shape merged_shape(const region *z, const shape *s) {
    shape merged = {0};
    for (int64_t back = s->rank; back > 0; back--) {
        if (back >= z->inner && back < z->outer && back < s->rank) {
            merged.dims[merged.rank - 1] *= extent_back(s, back);
        } else {
            merged.dims[merged.rank++] = extent_back(s, back);
        }
    }
    return merged;
}

/* The operand of a chain of one reducer that ends here and stays within the merging axes. */
static node_id chain_operand(const region *z, node_id id) {
    const rewriter *r = z->r;
    node_id x = id;
    while (is_op(r, x, node_at(r, id)->op) && (x == id || r->users[x] == 1) &&
           axis_back(node_at(r, x)) >= z->inner && axis_back(node_at(r, x)) <= z->outer) {
        x = arg_at(r, x, 0);
    }
    return x;
}

static bool has_one_matrix(const rewriter *r, node_id product) {
    const shape *s = shape_at(r, arg_at(r, product, 1));
    return shape_elements(s) == extent_back(s, 1) * extent_back(s, 2);
}

/* Gives the operands that have the merging axes, and their count; or 0 if the node cannot join. */
static int list_operands(const region *z, node_id id, node_id operands[MAX_OPERANDS]) {
    const rewriter *r = z->r;
    const node *n = node_at(r, id);
    int count = 0;
    memcpy(operands, n->args, sizeof n->args);
    if (is_of_class(r, id, CLASS_ELEMENTWISE)) {
        count = op_table[n->op].arity;
    } else if (is_of_class(r, id, CLASS_REDUCER)) {
        operands[0] = chain_operand(z, id);
        bool within = operands[0] != id;
        operands[0] = within ? operands[0] : n->args[0];
        count = !within || (n->op != OP_ARGMAX && coverage_of(z, operands[0]) == HAS_ALL);
    } else if (is_op(r, id, OP_MATMUL)) {
        count = z->inner == 2 && has_one_matrix(r, id) && !is_attention(r, id);
    }
    bool fits = !r->scoring[id] && !r->replacements[id] && coverage_of(z, id) != HAS_SOME;
    for (int i = 0; i < count; i++) {
        fits &= coverage_of(z, operands[i]) != HAS_SOME;
    }
    return fits ? count : 0;
}

/* A node joins if it uses a member, or if a member uses it and it has the axes. */
static bool grow(region *z, node_id id) {
    node_id operands[MAX_OPERANDS];
    node_id theirs[MAX_OPERANDS];
    int count = list_operands(z, id, operands);
    bool grew = false;
    for (int i = 0; i < count && z->size < MOST_MEMBERS; i++) {
        node_id x = operands[i];
        if (z->members[x] != z->members[id] &&
            (z->members[x] || (coverage_of(z, x) == HAS_ALL && list_operands(z, x, theirs)))) {
            grew = z->members[x] = z->members[id] = true;
            z->size++;
        }
    }
    return grew;
}

static node_id merge_member(region *z, node_id id) {
    rewriter *r = z->r;
    const node *n = node_at(r, id);
    node_id args[MAX_OPERANDS];
    int count = list_operands(z, id, args);
    for (int i = 0; i < count; i++) {
        node_id x = args[i];
        args[i] = z->members[x] ? z->merged[x] : reshaped(r, x, merged_shape(z, shape_at(r, x)));
    }
    if (n->op == OP_MATMUL) {
        const shape *matrix = shape_at(r, args[1]);
        args[1] = reshaped(r, args[1], SHAPE(extent_back(matrix, 2), extent_back(matrix, 1)));
    }
    int back = axis_back(n);
    back = back > z->outer ? back - (z->outer - z->inner) : MIN(back, z->inner);
    return rewriter_copy(r, id, args, back);
}

/* Replaces every member of the region around `seed`, and returns the seed's replacement. */
static node_id merge_region(region z, node_id seed) {
    rewriter *r = z.r;
    node_id operands[MAX_OPERANDS];
    if (!list_operands(&z, seed, operands)) {
        return 0;
    }
    arena scratch = {0};
    z.members = ARENA_NEW(&scratch, bool, r->count);
    z.merged = ARENA_NEW(&scratch, node_id, r->count);
    z.members[seed] = true;
    for (bool grew = true; grew;) {
        grew = false;
        for (node_id id = 1; id < r->count; id++) {
            grew |= grow(&z, id);
        }
        for (node_id id = r->count - 1; id > 0; id--) {
            grew |= grow(&z, id);
        }
    }
    for (node_id id = 1; id < r->count; id++) {
        r->graph->scope = node_at(r, id)->name;
        z.merged[id] = z.members[id] ? merge_member(&z, id) : 0;
    }
    for (node_id id = 1; id < r->count && r->graph->status == FATA_OK; id++) {
        if (z.members[id]) {
            r->graph->scope = node_at(r, id)->name;
            r->replacements[id] = reshaped(r, z.merged[id], *shape_at(r, id));
        }
    }
    arena_free(&scratch);
    return r->replacements[seed];
}

/* The region of the longest chain of reducers that ends here and leaves no axis between its own. It
 * is empty unless the chain reduces two axes. */
static region chain_region(rewriter *r, node_id id) {
    region best = {0};
    region z = {r, .inner = MAX_RANK, .outer = 1};
    int wide = 0;
    node_id x = id;
    for (; is_op(r, x, node_at(r, id)->op) && (x == id || r->users[x] == 1); x = arg_at(r, x, 0)) {
        int back = axis_back(node_at(r, x));
        z.inner = MIN(z.inner, back);
        z.outer = MAX(z.outer, back);
        z.extents = *shape_at(r, arg_at(r, x, 0));
        wide += extent_back(&z.extents, back) > 1;
        best = wide > 1 && coverage_of(&z, id) == HAS_NONE ? z : best;
    }
    return best;
}

node_id merge_reduced_axes(rewriter *r, node_id id) {
    region z = chain_region(r, id);
    for (node_id later = id + 1; later < r->count && z.r && r->users[id] == 1; later++) {
        if (arg_at(r, later, 0) == id && is_op(r, later, node_at(r, id)->op)) {
            /* A longer chain takes this one along. */
            region longer = chain_region(r, later);
            z.r = longer.r && longer.inner <= z.inner && longer.outer >= z.outer ? NULL : r;
        }
    }
    return z.r ? merge_region(z, id) : 0;
}

/* A few rows stay as they are: the decode product takes them in any shape. */
node_id merge_rows(rewriter *r, node_id id) {
    const shape *s = shape_at(r, id);
    bool merges = s->rank > 2 && shape_elements(s) / extent_back(s, 1) > FEW_ROWS;
    return merges ? merge_region((region){r, 2, (int)s->rank, .extents = *s}, id) : 0;
}

static bool divides_by_number(const rewriter *r, node_id id) {
    double divisor;
    return is_op(r, id, OP_DIV) && node_at(r, arg_at(r, id, 1))->op == OP_CONSTANT &&
           is_number(r, arg_at(r, id, 1), &divisor) && divisor >= 1;
}

/* The axis of `from` that is this axis of `to`, if they differ only in axes of extent 1; or -1. */
static int same_axis(const shape *from, const shape *to, int axis) {
    int found = -1;
    int i = 0;
    for (int j = 0; j < to->rank; j++) {
        if (to->dims[j] == 1) {
            continue;
        }
        while (from->dims[i] == 1) {
            i++;
        }
        if (from->dims[i] != to->dims[j]) {
            return -1;
        }
        found = j == axis ? i : found;
        i++;
    }
    return found;
}

/* Moves a mean's division, or a reshape that drops the reduced axis, from between two reducers to
 * behind them. */
node_id join_reducers(rewriter *r, node_id id) {
    const node *n = node_at(r, id);
    node_id x = n->args[0];
    node_id inner = x;
    while (r->users[inner] == 1 &&
           (is_op(r, inner, OP_RESHAPE) || (n->op == OP_SUM && divides_by_number(r, inner)))) {
        inner = arg_at(r, inner, 0);
    }
    if (inner == x || !is_op(r, inner, n->op) || r->users[inner] > 1) {
        return 0;
    }
    node_id args[MAX_OPERANDS] = {arg_at(r, x, 0)};
    if (is_op(r, x, OP_DIV)) {
        node_id total = rewriter_copy(r, id, args, axis_back(n));
        return graph_binary(r->graph, OP_DIV, total, arg_at(r, x, 1));
    }
    const shape *from = shape_at(r, args[0]);
    int axis = same_axis(from, shape_at(r, x), n->axis);
    return axis < 0 ? 0 : reshaped(r, rewriter_copy(r, id, args, (int)from->rank - axis), n->shape);
}
