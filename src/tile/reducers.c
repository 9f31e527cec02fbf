#include "tile/reducers.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "ir/expr.h"
#include "ir/runs.h"
#include "tile/normalize.h"

/* With fewer rows or columns than this, an atom is mostly padding. */
enum { LEAST_ATOM_EXTENT = 2, LONGEST_HELD_ROW = 32768 };

static bool is_real(const block_graph *b, expr_id id, double value) {
    return block_expr(b, id)->op == OP_CONSTANT && block_expr(b, id)->real == value;
}

/* Takes a positive constant factor out of masked scores, so that it can join the exponent's own.
 * With `exactly` it takes only powers of two, which round nothing. */
static expr_id peel_factor(block_graph *b, expr_id score, bool exactly, double *factor) {
    const expr e = *block_expr(b, score);
    if (e.op == OP_SELECT && is_real(b, e.args[2], -INFINITY)) {
        return expr_apply(b, OP_SELECT, e.args[0], peel_factor(b, e.args[1], exactly, factor),
                          e.args[2]);
    }
    for (int i = e.op == OP_DIV; i < 2 && (e.op == OP_MUL || e.op == OP_DIV); i++) {
        const expr *by = block_expr(b, e.args[i]);
        if (by->op == OP_CONSTANT && by->real > 0x1p-20 && by->real < 0x1p20 &&
            (!exactly || frexp(by->real, &(int){0}) == 0.5)) {
            *factor *= e.op == OP_MUL ? by->real : 1 / by->real;
            return peel_factor(b, e.args[1 - i], exactly, factor);
        }
    }
    return score;
}

typedef enum { UNKNOWN, ZERO, MINUS_INFINITY } masked_value;

static masked_value mask_operator(const expr *e, const masked_value *args) {
    switch (e->op) {
    case OP_CONSTANT:
        return e->integer             ? (e->number ? UNKNOWN : ZERO)
               : e->real == 0         ? ZERO
               : e->real == -INFINITY ? MINUS_INFINITY
                                      : UNKNOWN;
    case OP_SELECT:
        return args[0] == ZERO ? args[2] : args[1] == args[2] ? args[1] : UNKNOWN;
    case OP_CAST:
    case OP_ROUND_BF16:
    case OP_ROUND_F16:
        return e->integer && args[0] != ZERO ? UNKNOWN : args[0];
    case OP_MUL:
        return args[0] == ZERO || args[1] == ZERO ? ZERO : UNKNOWN;
    case OP_DIV:
        return args[0] == ZERO ? ZERO : UNKNOWN;
    case OP_SUB:
        return args[0] == MINUS_INFINITY ? MINUS_INFINITY : UNKNOWN;
    case OP_EXP:
    case OP_SIGMOID:
        return args[0] == MINUS_INFINITY ? ZERO : UNKNOWN;
    default:
        return UNKNOWN;
    }
}

/* What the term is wherever the comparison fails. As in FlashAttention, a product's masked terms
 * are taken to hold no NaN. */
static masked_value value_when_false(const block_graph *b, const reducer_facts *f, expr_id test,
                                     int index) {
    expr_id term = f->term;
    masked_value *all = xcalloc((size_t)term + 1, sizeof *all);
    for (expr_id id = 1; id <= term; id++) {
        const expr *e = block_expr(b, id);
        const masked_value args[] = {all[e->args[0]], all[e->args[1]], all[e->args[2]]};
        bool joins_tests = e->op == OP_MINIMUM && e->integer && e->range.low >= 0;
        bool hides_nan = !e->integer && (e->op == OP_MUL || e->op == OP_DIV || e->op == OP_SUB);
        if (id == test || (joins_tests && (args[0] == ZERO || args[1] == ZERO))) {
            all[id] = ZERO;
        } else if (e->op == OP_CONSTANT || (expr_uses(b, id, index) && (f->right || !hides_nan))) {
            all[id] = mask_operator(e, args);
        }
    }
    masked_value found = all[term];
    free(all);
    return found;
}

static expr_id tighten(block_graph *b, op_kind op, expr_id bound, expr_id other) {
    return bound ? expr_apply(b, op, bound, other, 0) : other;
}

/* If the test is index < n or index >= n, and the terms that fail it add nothing, bounds by it. */
static void add_mask(block_graph *b, const expr *reducer, expr_id test, reducer_facts *f) {
    const expr e = *block_expr(b, test);
    int t = reducer->index;
    if ((e.op != OP_LESS && e.op != OP_LESS_EQUAL) || !e.integer || e.reduces ||
        (e.free & ~reducer->free) != index_bit(t) ||
        value_when_false(b, f, test, t) !=
            (reducer->op == OP_SUM && !f->weighs ? ZERO : MINUS_INFINITY)) {
        return;
    }
    /* The test is 0 < gap. */
    expr_id gap = expr_apply(b, OP_SUB, e.args[1], e.args[0], 0);
    gap = expr_with(b, OP_ADD, gap, e.op == OP_LESS_EQUAL);
    int64_t stride;
    interval range = block_expr(b, gap)->range;
    if (!expr_stride(b, gap, t, &stride) || (stride != 1 && stride != -1) ||
        range.low < INT64_MIN / 4 || range.high > INT64_MAX / 4) {
        return;
    }
    expr_id rest = expr_apply(b, stride > 0 ? OP_SUB : OP_ADD, gap, expr_index(b, t), 0);
    if (stride > 0) {
        expr_id start = expr_apply(b, OP_SUB, expr_integer(b, 1), rest, 0);
        f->bounds.start = tighten(b, OP_MAXIMUM, f->bounds.start, start);
    } else {
        f->bounds.limit = tighten(b, OP_MINIMUM, f->bounds.limit, rest);
    }
    LIST_PUSH(b->arena, f->bounds.masks, test);
}

/* Of a term score - maximum(max(score), constant), as expr_split_shift makes it: the subtrahend. */
static expr_id shift_of(const block_graph *b, const expr *total) {
    const expr *term = block_expr(b, total->args[ARG_TERM]);
    const expr *shift = block_expr(b, term->args[1]);
    const expr *top = block_expr(b, shift->args[0]);
    bool shifts = total->op == OP_LOGSUMEXP && term->op == OP_SUB && shift->op == OP_MAXIMUM &&
                  top->op == OP_MAX && top->index == total->index &&
                  top->args[ARG_TERM] == term->args[0] &&
                  top->args[ARG_LIMIT] == total->args[ARG_LIMIT] &&
                  block_expr(b, shift->args[1])->op == OP_CONSTANT;
    return shifts ? term->args[1] : 0;
}

/* Of sum(exp(x - max(x))): x. A row that stays in registers is better left as it is written, since
 * its exponentials are used again. */
static expr_id exponent_of(const block_graph *b, const expr *total) {
    const expr *term = block_expr(b, total->args[ARG_TERM]);
    const expr *shifted = block_expr(b, term->args[0]);
    const expr *top = block_expr(b, shifted->args[1]);
    bool stays =
        block_domain(b) & index_bit(total->index) && b->extents[total->index] <= LONGEST_HELD_ROW;
    bool fits = total->op == OP_SUM && term->op == OP_EXP && shifted->op == OP_SUB &&
                top->op == OP_MAX && top->index == total->index &&
                top->args[ARG_TERM] == shifted->args[0] &&
                top->args[ARG_LIMIT] == total->args[ARG_LIMIT];
    return fits && !stays ? shifted->args[0] : 0;
}

static expr_id score_of(const block_graph *b, const expr *reducer) {
    expr_id term = reducer->args[ARG_TERM];
    return shift_of(b, reducer)      ? block_expr(b, term)->args[0]
           : exponent_of(b, reducer) ? exponent_of(b, reducer)
                                     : term;
}

static bool needs_weights(const block_graph *b, const expr *e) {
    return e->op == OP_SOFTMAX || e->op == OP_LOGSUMEXP || exponent_of(b, e);
}

static bool weighs(const block_graph *b, const expr *reducer) {
    bool found = needs_weights(b, reducer);
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count && reducer->op == OP_MAX;
         e++) {
        found |= needs_weights(b, e) && e->index == reducer->index &&
                 e->args[ARG_LIMIT] == reducer->args[ARG_LIMIT] &&
                 score_of(b, e) == reducer->args[ARG_TERM];
    }
    return found;
}

/* The 16-bit type that the operand lets a product be rounded to; DTYPE_F32 if it forbids that; and
 * DTYPE_COUNT if it leaves the choice to the other. */
static dtype type_allowed(const block_graph *b, expr_id operand) {
    const expr *e = block_expr(b, operand);
    const tensor_layout *layout = e->op == OP_LOAD ? &b->params.at[e->param] : NULL;
    if (!layout || !dtype_is_half(layout->type)) {
        return DTYPE_COUNT;
    }
    return layout->exact && !layout->format.kind ? DTYPE_F32 : layout->type;
}

static void find_product(const block_graph *b, const expr *reducer, int rows, reducer_facts *f) {
    const expr *term = block_expr(b, reducer->args[ARG_TERM]);
    expr_id left = f->term;
    expr_id right = reducer->args[ARG_VALUE];
    if (reducer->op == OP_SUM && term->op == OP_MUL) {
        bool swapped = expr_uses(b, term->args[1], rows);
        left = term->args[swapped];
        right = term->args[!swapped];
    } else if (reducer->op != OP_SOFTMAX) {
        return;
    }
    int columns = NO_INDEX;
    FOR_EACH_INDEX(index, block_expr(b, right)->free & ~block_expr(b, left)->free &
                              ~block_part_indices(b)) {
        columns = columns == NO_INDEX || b->extents[index] >= b->extents[columns] ? index : columns;
    }
    if (columns == NO_INDEX || b->extents[columns] < LEAST_ATOM_EXTENT ||
        !expr_uses(b, left, rows) || expr_uses(b, right, rows) || reducer->index == rows ||
        !expr_uses(b, left, reducer->index) || !expr_uses(b, right, reducer->index) ||
        block_expr(b, right)->reduces) {
        return;
    }
    dtype types[] = {f->weighs ? DTYPE_COUNT : type_allowed(b, left), type_allowed(b, right)};
    f->type = types[0] == DTYPE_COUNT ? types[1] : types[0];
    if (f->type == DTYPE_COUNT || (types[1] != DTYPE_COUNT && types[1] != f->type)) {
        f->type = DTYPE_F32;
    }
    f->left = f->weighs ? 0 : left;
    f->right = right;
    f->columns = columns;
}

/* Whether a maximum along the index is a value of its own, which must equal one of its terms. */
static bool shows_top(const block_graph *b, int count, int index) {
    bool found = false;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + count; e++) {
        found |= e->op == OP_MAX && e->index == index;
    }
    return found;
}

tile_source tile_survey(block_graph *b, int rows, arena *a) {
    int count = b->exprs.count;
    reducer_facts *facts = ARENA_NEW(a, reducer_facts, count);
    tile_source source = {b, rows, facts, 0};
    for (expr_id id = 1; id < count; id++) {
        const expr e = *block_expr(b, id);
        reducer_facts *f = &facts[id];
        if (op_table[e.op].kind != CLASS_REDUCER) {
            continue;
        }
        *f = (reducer_facts){score_of(b, &e), 1, weighs(b, &e), .shift = shift_of(b, &e)};
        f->bounds.limit = f->bounds.cutoff = e.args[ARG_LIMIT];
        if (rows != NO_INDEX) {
            find_product(b, &e, rows, f);
        }
        for (expr_id test = 1; test < f->term && e.op != OP_ARGMAX; test++) {
            add_mask(b, &e, test, f);
        }
        if (f->weighs && !b->order.round) {
            f->term = peel_factor(b, f->term, shows_top(b, count, e.index), &f->factor);
        }
        source.columns |= f->right ? index_bit(e.index) | index_bit(f->columns) : 0;
    }
    source.nodes = ARENA_NEW(a, reducer_facts, b->exprs.count);
    memcpy(source.nodes, facts, sizeof *facts * (size_t)count);
    return source;
}

expr_id store_limit(const block_graph *b, const store *s, int index) {
    const expr *when = block_expr(b, s->when);
    const expr *place = block_expr(b, when->args[0]);
    bool limits = when->op == OP_LESS && place->op == OP_INDEX && place->index == index &&
                  !expr_uses(b, when->args[1], index);
    return limits ? when->args[1] : 0;
}

bool tile_is_copyable(const block_graph *b, expr_id operand, int index) {
    const expr *e = block_expr(b, operand);
    if (e->op != OP_LOAD || e->integer || e->reduces || b->params.at[e->param].format.kind) {
        return false;
    }
    int vector = VECTOR_BYTES / dtype_table[b->params.at[e->param].type].bytes;
    const cut *c = block_cut(b, index);
    return expr_vector_width(b, e->args[0], index, vector) == vector &&
           (!c || c->tile % vector == 0);
}

index_set reducer_paged_by(const block_graph *b, const expr *reducer) {
    index_set found = 0;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        bool paged = e->op == OP_LOAD && b->params.at[e->param].page_length;
        found |= paged && e->free & index_bit(reducer->index) ? e->free : 0;
    }
    return found & block_expr(b, reducer->args[ARG_LIMIT])->free;
}

int find_more_rows(const tile_source *source, const tile_machine *machine) {
    const block_graph *b = source->block;
    index_set found = block_domain(b);
    for (expr_id id = 1; id < b->exprs.count; id++) {
        expr_id right = source->nodes[id].right;
        found &= right ? block_expr(b, id)->free & ~block_expr(b, right)->free : found;
    }
    int other = index_last(found & (index_bit(source->rows) - 1));
    return other != NO_INDEX && tile_can_merge(b, machine, other, source->rows) ? other : NO_INDEX;
}
