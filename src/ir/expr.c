#include "ir/expr.h"

#include <assert.h>
#include <float.h>

#include "base/util.h"
#include "ir/interval.h"

enum { POSITION_LIMIT = 1 << 30 };

static interval range_of(const block_graph *b, expr_id id) {
    return block_expr(b, id)->range;
}

static interval derive_range(const block_graph *b, const expr *e) {
    switch (e->op) {
    case OP_CONSTANT:
        return (interval){e->number, e->number};
    case OP_INDEX:
        return (interval){0, b->extents[e->index] - 1};
    case OP_ARGMAX:
        return range_of(b, e->args[ARG_VALUE]);
    case OP_LOAD:
        if (b->params.at[e->param].role == ROLE_EDGE) {
            return (interval){-EDGE_INTEGER_LIMIT, EDGE_INTEGER_LIMIT};
        }
        return b->params.at[e->param].type == DTYPE_I32 ? (interval){INT32_MIN, INT32_MAX}
                                                        : (interval){INT64_MIN, INT64_MAX};
    case OP_CAST:
        return (interval){INT64_MIN, INT64_MAX};
    default:
        return interval_apply(e->op, range_of(b, e->args[0]), range_of(b, e->args[1]),
                              range_of(b, e->args[2]));
    }
}

static expr_id intern(block_graph *b, expr e) {
    for (expr_id id = b->exprs.count - 1; id > 0; id--) {
        const expr *old = block_expr(b, id);
        if (old->op == e.op && old->args[0] == e.args[0] &&
            memcmp(old, &e, offsetof(expr, reduces)) == 0) {
            return id;
        }
    }
    bool reducer = op_table[e.op].kind == CLASS_REDUCER;
    e.reduces = reducer;
    e.reads_edge = e.op == OP_LOAD && b->params.at[e.param].role == ROLE_EDGE;
    e.free = e.op == OP_INDEX ? index_bit(e.index) : 0;
    for (int i = 0; i < ARG_COUNT; i++) {
        const expr *arg = block_expr(b, e.args[i]);
        e.reduces |= arg->reduces;
        e.reads_edge |= arg->reads_edge;
        e.free |= reducer && i != ARG_LIMIT ? arg->free & ~index_bit(e.index) : arg->free;
    }
    if (e.integer) {
        e.range = derive_range(b, &e);
    }
    LIST_PUSH(b->arena, b->exprs, e);
    return b->exprs.count - 1;
}

expr_id expr_real(block_graph *b, double value) {
    return intern(b, (expr){.op = OP_CONSTANT, .real = value});
}

expr_id expr_integer(block_graph *b, int64_t value) {
    return intern(b, (expr){.op = OP_CONSTANT, .integer = true, .number = value});
}

expr_id expr_index(block_graph *b, int index) {
    if (b->extents[index] == 1) {
        return expr_integer(b, 0);
    }
    return intern(b, (expr){.op = OP_INDEX, .integer = true, .index = index});
}

expr_id expr_clamp(block_graph *b, expr_id x, int64_t extent) {
    return expr_apply(b, OP_CLAMP, x, expr_integer(b, 0), expr_integer(b, extent - 1));
}

expr_id expr_cast(block_graph *b, expr_id x, bool integer) {
    if ((block_expr(b, x)->integer != 0) == integer) {
        return x;
    }
    return intern(b, (expr){.op = OP_CAST, .integer = integer, .args = {x}});
}

expr_id expr_reduce(block_graph *b, op_kind op, int index, expr_id term, expr_id value,
                    expr_id limit) {
    expr e = {.op = op, .integer = op == OP_ARGMAX, .index = index, .args = {term, value, limit}};
    return intern(b, e);
}

expr_id expr_split_shift(block_graph *b, int index, expr_id score, expr_id limit) {
    expr_id top = expr_reduce(b, OP_MAX, index, score, 0, limit);
    return expr_apply(b, OP_MAXIMUM, top, expr_real(b, -FLT_MAX), 0);
}

expr_id expr_merge_shifted(block_graph *b, int index, expr_id shift, expr_id total) {
    expr_id top = expr_reduce(b, OP_MAX, index, shift, 0, 0);
    return expr_apply(b, OP_ADD, expr_apply(b, OP_SUB, shift, top, 0), total, 0);
}

expr_id expr_load(block_graph *b, int param, const expr_id *subscripts, expr_id offset) {
    const tensor_layout *layout = &b->params.at[param];
    expr e = {.op = OP_LOAD, .integer = dtype_is_integer(layout->type), .param = param};
    e.args[0] = offset;
    for (int i = 0; i < layout->shape.rank; i++) {
        e.subscripts[i] = subscripts[i];
    }
    return intern(b, e);
}

static expr_id integer_node(block_graph *b, op_kind op, expr_id x, expr_id y, expr_id z) {
    return intern(b, (expr){.op = op, .integer = true, .args = {x, y, z}});
}

static bool is_constant(const block_graph *b, expr_id x) {
    return block_expr(b, x)->op == OP_CONSTANT;
}

/* These two return false when the form has no room or a factor overflows. */
static bool add_term(affine *form, expr_id atom, int64_t factor) {
    int at = 0;
    while (at < form->count && form->terms[at].atom < atom) {
        at++;
    }
    if (at == form->count || form->terms[at].atom != atom) {
        if (form->count == AFFINE_TERMS) {
            return false;
        }
        for (int i = form->count++; i > at; i--) {
            form->terms[i] = form->terms[i - 1];
        }
        form->terms[at].atom = atom;
        form->terms[at].factor = 0;
    }
    if (__builtin_add_overflow(form->terms[at].factor, factor, &form->terms[at].factor)) {
        return false;
    }
    if (form->terms[at].factor == 0) {
        for (form->count--; at < form->count; at++) {
            form->terms[at] = form->terms[at + 1];
        }
    }
    return true;
}

static bool add_scaled(const block_graph *b, affine *form, expr_id x, int64_t factor) {
    const expr *e = block_expr(b, x);
    int64_t product;
    if (e->op == OP_CONSTANT) {
        return !__builtin_mul_overflow(e->number, factor, &product) &&
               !__builtin_add_overflow(form->constant, product, &form->constant);
    }
    if (e->op == OP_ADD) {
        return add_scaled(b, form, e->args[0], factor) && add_scaled(b, form, e->args[1], factor);
    }
    if (e->op == OP_MUL && is_constant(b, e->args[1])) {
        return !__builtin_mul_overflow(block_expr(b, e->args[1])->number, factor, &product) &&
               add_scaled(b, form, e->args[0], product);
    }
    return add_term(form, x, factor);
}

affine expr_affine(const block_graph *b, expr_id x) {
    affine form = {0};
    if (!add_scaled(b, &form, x, 1)) {
        form = (affine){.count = 1, .terms = {{x, 1}}};
    }
    return form;
}

/* Rewrites f * (x % m) + f * m * (x / m) as f * x. Such sums come from a reshape that is followed
 * by its inverse. */
static bool rejoin(const block_graph *b, affine *form) {
    for (int i = 0; i < form->count; i++) {
        const expr *low = block_expr(b, form->terms[i].atom);
        if (low->op != OP_REMAINDER || !is_constant(b, low->args[1])) {
            continue;
        }
        int64_t factor = form->terms[i].factor;
        int64_t modulus = block_expr(b, low->args[1])->number;
        for (int j = 0; j < form->count && modulus > 0; j++) {
            const expr *high = block_expr(b, form->terms[j].atom);
            affine joined = *form;
            if (high->op == OP_QUOTIENT && high->args[0] == low->args[0] &&
                high->args[1] == low->args[1] && form->terms[j].factor % modulus == 0 &&
                form->terms[j].factor / modulus == factor &&
                add_term(&joined, form->terms[i].atom, -factor) &&
                add_term(&joined, form->terms[j].atom, -form->terms[j].factor) &&
                add_scaled(b, &joined, low->args[0], factor)) {
                *form = joined;
                return true;
            }
        }
    }
    return false;
}

static expr_id from_affine(block_graph *b, affine form) {
    while (rejoin(b, &form)) {
    }
    expr_id sum = 0;
    for (int i = 0; i < form.count; i++) {
        expr_id term = form.terms[i].atom;
        if (form.terms[i].factor != 1) {
            term = integer_node(b, OP_MUL, term, expr_integer(b, form.terms[i].factor), 0);
        }
        sum = sum ? integer_node(b, OP_ADD, sum, term, 0) : term;
    }
    if (sum && form.constant == 0) {
        return sum;
    }
    expr_id constant = expr_integer(b, form.constant);
    return sum ? integer_node(b, OP_ADD, sum, constant, 0) : constant;
}

/* Drops the terms that cannot change a quotient: (k * a + r) / (k * m) is a / m, if 0 <= r < k. A
 * reducer under a reshape then depends on no inner index, and so leaves those loops. */
static expr_id coarser_quotient(block_graph *b, const affine *form, int64_t divisor) {
    for (int pivot = 0; pivot < form->count; pivot++) {
        int64_t k = form->terms[pivot].factor;
        if (k < 2 || divisor % k != 0) {
            continue;
        }
        affine coarse = {.constant = form->constant / k};
        affine fine = {.constant = form->constant % k};
        for (int i = 0; i < form->count; i++) {
            bool divides = form->terms[i].factor % k == 0;
            add_term(divides ? &coarse : &fine, form->terms[i].atom,
                     form->terms[i].factor / (divides ? k : 1));
        }
        interval rest = range_of(b, from_affine(b, fine));
        if (rest.low >= 0 && rest.high < k) {
            return expr_with(b, OP_QUOTIENT, from_affine(b, coarse), divisor / k);
        }
    }
    return 0;
}

/* Divides a value that is never negative. Multiples of the divisor need no division. */
static expr_id divide(block_graph *b, op_kind op, expr_id x, int64_t divisor) {
    affine all = expr_affine(b, x);
    affine whole = {.constant = all.constant / divisor};
    affine left = {.constant = all.constant % divisor};
    for (int i = 0; i < all.count; i++) {
        bool divides = all.terms[i].factor % divisor == 0;
        add_term(divides ? &whole : &left, all.terms[i].atom,
                 all.terms[i].factor / (divides ? divisor : 1));
    }
    expr_id rest = from_affine(b, left);
    expr_id by = expr_integer(b, divisor);
    if (range_of(b, rest).low < 0) {
        return integer_node(b, op, x, by, 0);
    }
    if (range_of(b, rest).high < divisor) {
        return op == OP_REMAINDER ? rest : from_affine(b, whole);
    }
    expr_id part = op == OP_QUOTIENT ? coarser_quotient(b, &left, divisor) : 0;
    part = part ? part : integer_node(b, op, rest, by, 0);
    return op == OP_REMAINDER ? part : expr_apply(b, OP_ADD, from_affine(b, whole), part, 0);
}

/* Whether `x` is one step field or scalar, plus or minus indices and a constant. Such values are
 * token positions, far below 2^31, so they need no wrap to i32. That keeps them affine, which lets
 * a mask become the bound of a loop. */
static bool counts_positions(const block_graph *b, expr_id x) {
    affine form = expr_affine(b, x);
    int counters = 0;
    for (int i = 0; i < form.count; i++) {
        const expr *atom = block_expr(b, form.terms[i].atom);
        tensor_role role = atom->op == OP_LOAD ? b->params.at[atom->param].role : ROLE_INPUT;
        counters += role == ROLE_STEP || role == ROLE_SCALAR;
        if ((atom->op != OP_INDEX && role != ROLE_STEP && role != ROLE_SCALAR) ||
            (form.terms[i].factor != 1 && form.terms[i].factor != -1)) {
            return false;
        }
    }
    return counters == 1 && form.constant > -POSITION_LIMIT && form.constant < POSITION_LIMIT;
}

/* A simpler node with the same value, or 0. */
static expr_id simplify(block_graph *b, op_kind op, expr_id x, expr_id y, expr_id z) {
    interval rx = range_of(b, x);
    interval ry = range_of(b, y);
    affine form = {0};
    bool fits = false;
    switch (op) {
    case OP_ADD:
    case OP_SUB:
        fits = add_scaled(b, &form, x, 1) && add_scaled(b, &form, y, op == OP_ADD ? 1 : -1);
        break;
    case OP_NEG:
        fits = add_scaled(b, &form, x, -1);
        break;
    case OP_MUL:
        fits = is_constant(b, y) ? add_scaled(b, &form, x, ry.low)
                                 : is_constant(b, x) && add_scaled(b, &form, y, rx.low);
        break;
    case OP_QUOTIENT:
    case OP_REMAINDER:
        return is_constant(b, y) && ry.low > 0 && rx.low >= 0 ? divide(b, op, x, ry.low) : 0;
    case OP_WRAP_I32:
        return interval_fits_i32(rx) || counts_positions(b, x) ? x : 0;
    case OP_CLAMP:
        return rx.low >= ry.high && rx.high <= range_of(b, z).low ? x : 0;
    default:
        break;
    }
    return fits ? from_affine(b, form) : 0;
}

expr_id expr_apply(block_graph *b, op_kind op, expr_id x, expr_id y, expr_id z) {
    assert(op_table[op].formula);
    if (!block_expr(b, x)->integer) {
        return intern(b, (expr){.op = op, .args = {x, y, z}});
    }
    interval range = interval_apply(op, range_of(b, x), range_of(b, y), range_of(b, z));
    if (range.low == range.high) {
        return expr_integer(b, range.low);
    }
    expr_id simpler = simplify(b, op, x, y, z);
    return simpler ? simpler : integer_node(b, op, x, y, z);
}

expr_id expr_with(block_graph *b, op_kind op, expr_id x, int64_t constant) {
    return expr_apply(b, op, x, expr_integer(b, constant), 0);
}

expr_id expr_strided_offset(block_graph *b, int param, const expr_id *subscripts) {
    const tensor_layout *layout = &b->params.at[param];
    expr_id offset = expr_integer(b, 0);
    for (int i = 0; i < layout->shape.rank; i++) {
        offset = expr_apply(b, OP_ADD, offset,
                            expr_with(b, OP_MUL, subscripts[i], layout->strides[i]), 0);
    }
    return offset;
}

bool expr_stride(const block_graph *b, expr_id x, int index, int64_t *stride) {
    affine form = expr_affine(b, x);
    *stride = 0;
    for (int i = 0; i < form.count; i++) {
        if (expr_uses(b, form.terms[i].atom, index)) {
            if (block_expr(b, form.terms[i].atom)->op != OP_INDEX) {
                return false;
            }
            *stride = form.terms[i].factor;
        }
    }
    return true;
}

bool expr_rest_divisible(const block_graph *b, expr_id x, int index, int64_t multiple) {
    affine form = expr_affine(b, x);
    for (int i = 0; i < form.count; i++) {
        if (!expr_uses(b, form.terms[i].atom, index) && form.terms[i].factor % multiple != 0) {
            return false;
        }
    }
    return form.constant % multiple == 0;
}

bool expr_counts(const block_graph *b, expr_id x, int64_t count) {
    affine form = expr_affine(b, x);
    int64_t covered = 1;
    for (int found = 0; found < form.count; found++) {
        int at = 0;
        while (at < form.count && form.terms[at].factor != covered) {
            at++;
        }
        const expr *digit = block_expr(b, at < form.count ? form.terms[at].atom : 0);
        if (digit->op != OP_INDEX) {
            return false;
        }
        covered *= b->extents[digit->index];
    }
    return covered == count;
}

bool expr_holds_load(const block_graph *b, expr_id x) {
    const expr *e = block_expr(b, x);
    return x && (e->op == OP_LOAD || expr_holds_load(b, e->args[0]) ||
                 expr_holds_load(b, e->args[1]) || expr_holds_load(b, e->args[2]));
}

interval expr_interval(const block_graph *b, expr_id x, const span *spans) {
    const expr *e = block_expr(b, x);
    if (e->op == OP_INDEX) {
        return (interval){spans[e->index].begin, spans[e->index].end - 1};
    }
    if (!e->free || !op_table[e->op].formula) {
        return e->range;
    }
    return interval_apply(e->op, expr_interval(b, e->args[0], spans),
                          expr_interval(b, e->args[1], spans), expr_interval(b, e->args[2], spans));
}
