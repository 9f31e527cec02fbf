#include "ir/runs.h"

#include "base/util.h"

enum { LARGEST_MULTIPLE = 1 << 20 };

static int64_t multiple_of(int64_t number) {
    return number % LARGEST_MULTIPLE ? (int64_t)1 << __builtin_ctzll((uint64_t)number)
                                     : LARGEST_MULTIPLE;
}

static bool is_level(run_shape s) {
    return s.linear && s.stride == 0;
}

static run_shape product_run(const block_graph *b, const expr *e, run_shape x, run_shape y) {
    const expr *factor = block_expr(b, e->args[1]);
    run_shape s = {is_level(x) && is_level(y), 0, MIN(x.multiple * y.multiple, LARGEST_MULTIPLE)};
    if (factor->op == OP_CONSTANT) {
        s.linear = x.linear && !__builtin_mul_overflow(x.stride, factor->number, &s.stride);
    }
    return s;
}

/* A run of neighbours stays whole under a division by a multiple of its length. */
static run_shape division_run(const block_graph *b, const expr *e, run_shape x, run_shape y,
                              int length) {
    const expr *divisor = block_expr(b, e->args[1]);
    bool whole = x.linear && x.stride == 1 && x.multiple >= length && y.multiple >= length &&
                 divisor->op == OP_CONSTANT && divisor->number > 0 &&
                 block_expr(b, e->args[0])->range.low >= 0;
    bool linear = whole || (is_level(x) && is_level(y));
    return e->op == OP_QUOTIENT ? (run_shape){linear, 0, 1}
                                : (run_shape){linear, x.stride, MIN(x.multiple, y.multiple)};
}

run_shape expr_run(const block_graph *b, expr_id x, int index, int length) {
    const expr *e = block_expr(b, x);
    bool moves = expr_uses(b, x, index) && length > 1;
    bool divides = e->op == OP_QUOTIENT || e->op == OP_REMAINDER;
    if (e->op == OP_CONSTANT) {
        return (run_shape){true, 0, multiple_of(e->number)};
    }
    if (e->op == OP_INDEX) {
        return (run_shape){true, moves, moves ? length : 1};
    }
    if (e->integer && (e->op == OP_ADD || e->op == OP_MUL || divides)) {
        run_shape left = expr_run(b, e->args[0], index, length);
        run_shape right = expr_run(b, e->args[1], index, length);
        if (e->op == OP_ADD) {
            run_shape s = {.multiple = MIN(left.multiple, right.multiple)};
            s.linear = left.linear && right.linear &&
                       !__builtin_add_overflow(left.stride, right.stride, &s.stride);
            return s;
        }
        return divides ? division_run(b, e, left, right, length) : product_run(b, e, left, right);
    }
    bool level = !moves || (e->integer && !e->reduces);
    for (int i = 0; i < ARG_COUNT && moves && level; i++) {
        level = is_level(expr_run(b, e->args[i], index, length));
    }
    return (run_shape){level, 0, 1};
}

int block_longest_run(const block_graph *b, int index, int most) {
    const cut *c = block_cut(b, index);
    return (int)MIN(multiple_of(most), multiple_of(b->extents[index] | (c ? c->tile : 0)));
}

int expr_vector_width(const block_graph *b, expr_id offset, int index, int most) {
    int width = most;
    for (; width > 1; width /= 2) {
        run_shape s = expr_run(b, offset, index, width);
        if (s.linear && s.stride == 1 && s.multiple >= width) {
            break;
        }
    }
    return width;
}

static bool rises_with(const block_graph *b, expr_id x, int index) {
    const expr *e = block_expr(b, x);
    bool passes = e->op == OP_REMAINDER || e->op == OP_CLAMP || e->op == OP_ADD;
    return expr_uses(b, x, index) &&
           (e->op == OP_INDEX ||
            (passes && (rises_with(b, e->args[0], index) ||
                        (e->op == OP_ADD && rises_with(b, e->args[1], index)))));
}

int expr_fast_index(const block_graph *b, expr_id offset) {
    int fast = NO_INDEX;
    FOR_EACH_INDEX(index, block_expr(b, offset)->free) {
        if (rises_with(b, offset, index) &&
            (fast == NO_INDEX || b->extents[index] > b->extents[fast])) {
            fast = index;
        }
    }
    return fast;
}
