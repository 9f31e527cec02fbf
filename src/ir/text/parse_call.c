/* What calls and infix operators mean: nodes, or a number when every operand is one. */
#include <inttypes.h>
#include <math.h>

#include "base/util.h"
#include "ir/compose.h"
#include "ir/interval.h"
#include "ir/symbols.h"
#include "ir/text/parser.h"

/* Calls that expand to several operators. Their numbers follow the last op_kind. */
enum { CALL_LINEAR = OP_COUNT, CALL_MEAN, CALL_RMS_NORM, CALL_ALLREDUCE, CALL_COUNT };

typedef struct {
    /* A letter a parameter: tensor, integer, extent, axis of the first, number or list. */
    const char *letters;
    const char *parameters;
    const char *name; /* NULL where op_table has it. */
    int optional;
} signature;

static const signature signatures[CALL_COUNT] = {
    [OP_CONSTANT] = {"n", .parameters = "number"},
    [OP_IOTA] = {"e", .parameters = "count"},
    [OP_RESHAPE] = {"tl", .parameters = "x, [extents]"},
    [OP_TRANSPOSE] = {"tl", .parameters = "x, [order]", .optional = 1},
    [OP_SLICE] = {"taii", .parameters = "x, axis, start, count"},
    [OP_REPEAT] = {"tai", .parameters = "x, axis, times"},
    [OP_CONCAT] = {"tta", .parameters = "a, b, axis"},
    [OP_GATHER] = {"tat", .parameters = "x, axis, indices"},
    [OP_MATMUL] = {"tt", .parameters = "a, b"},
    [OP_APPEND] = {"tttt", .parameters = "cache, requests, positions, values"},
    [OP_SUM] = {"ta", .parameters = "x, axis"},
    [OP_MAX] = {"ta", .parameters = "x, axis"},
    [OP_ARGMAX] = {"ta", .parameters = "x, axis"},
    [OP_SOFTMAX] = {"ta", .parameters = "x, axis"},
    [CALL_LINEAR] = {"tt", .parameters = "x, weight", .name = "linear"},
    [CALL_MEAN] = {"ta", .parameters = "x, axis", .name = "mean"},
    [CALL_RMS_NORM] = {"tn", .parameters = "x, epsilon", .name = "rms_norm"},
    [CALL_ALLREDUCE] = {"t", .parameters = "x", .name = "allreduce"},
};

static bool is_number(const term *t) {
    return t->kind == TERM_INTEGER || t->kind == TERM_REAL;
}

/* A failure also shows the operands' types, which the source does not. */
static fata_status finish(parser *p, text_place place, node_id result, const term *args, int count,
                          term *out) {
    fata_status status = parser_built(p, place);
    if (p->g->status != FATA_OK && p->err) {
        strbuf message = {0};
        const char *separator = "; given ";
        strbuf_puts(&message, p->err->message);
        for (int i = 0; i < count; i++) {
            if (args[i].kind == TERM_TENSOR) {
                const node *n = graph_node(p->g, args[i].node);
                strbuf_puts(&message, separator);
                shape_print(n->type, &n->shape, &message);
                separator = ", ";
            }
        }
        error_set(p->err, "%s", message.text);
        strbuf_free(&message);
    }
    *out = (term){TERM_TENSOR, place, .node = result};
    return status;
}

static fata_status fold(parser *p, op_kind op, bool reals, text_place place, const term *args,
                        term *out) {
    double x[3] = {0};
    interval n[3] = {0};
    for (int i = 0; i < op_table[op].arity; i++) {
        x[i] = args[i].real;
        n[i] = (interval){args[i].integer, args[i].integer};
    }
    if (reals) {
        *out = (term){TERM_REAL, place, .real = op_apply_real(op, x[0], x[1], x[2])};
    } else {
        int64_t result = op_apply_integer(op, n[0].low, n[1].low, n[2].low);
        *out = (term){TERM_INTEGER, place, .real = (double)result, .integer = result};
    }
    if (reals ? isnan(out->real) : interval_wraps(op, interval_apply(op, n[0], n[1], n[2]))) {
        return FAIL_AT(p->err, place, "%s: the result %s", op_table[op].name,
                       reals ? "is not a number" : "does not fit in i64");
    }
    return FATA_OK;
}

static fata_status multiply_size(parser *p, text_place place, const term *size, const term *factor,
                                 term *out) {
    int64_t multiple = extent_multiple(size->integer);
    if (factor->kind != TERM_INTEGER || factor->integer < 1 ||
        factor->integer > MAX_SYMBOL_MULTIPLE / multiple) {
        return FAIL_AT(p->err, place, "a symbol can be multiplied only by integers, 1 to %d in all",
                       MAX_SYMBOL_MULTIPLE);
    }
    int64_t extent = symbol_extent(extent_symbol(size->integer), multiple * factor->integer);
    *out = (term){TERM_SIZE, place, .integer = extent};
    return FATA_OK;
}

fata_status apply_elementwise(parser *p, op_kind op, text_place place, term *args, term *out) {
    for (int i = 0; i < 2 && op == OP_MUL; i++) {
        if (args[i].kind == TERM_SIZE) {
            return multiply_size(p, place, &args[i], &args[!i], out);
        }
    }
    const op_info *info = &op_table[op];
    bool reals = !info->takes_integers;
    bool numbers = true;
    for (int i = 0; i < info->arity; i++) {
        numbers &= is_number(&args[i]);
        reals |= args[i].kind == TERM_TENSOR
                     ? !dtype_is_integer(graph_node(p->g, args[i].node)->type)
                     : args[i].kind == TERM_REAL;
    }
    if (numbers && (!reals || info->takes_reals)) {
        return fold(p, op, reals, place, args, out);
    }
    node_id x[3] = {0};
    for (int i = 0; i < info->arity; i++) {
        /* So that `x * 2` needs no cast. */
        if (reals && args[i].kind == TERM_INTEGER) {
            args[i].kind = TERM_REAL;
        }
        TRY(term_to_tensor(p, &args[i]));
        x[i] = args[i].node;
    }
    return finish(p, place, graph_ternary(p->g, op, x[0], x[1], x[2]), args, info->arity, out);
}

static node_id build(graph *g, int call, const term *args, int count) {
    node_id x = args[0].node;
    int axis = args[1].kind == TERM_INTEGER ? (int)args[1].integer : 0;
    switch (call) {
    case OP_CONSTANT:
        return args[0].kind == TERM_REAL ? graph_real(g, args[0].real)
                                         : graph_integer(g, args[0].integer);
    case OP_IOTA:
        return graph_iota(g, args[0].integer);
    case OP_RESHAPE:
        return graph_reshape(g, x, args[1].list);
    case OP_TRANSPOSE:
        return count == 1 ? graph_transpose_matrix(g, x) : graph_transpose(g, x, args[1].list);
    case OP_SLICE:
        return graph_slice(g, x, axis, args[2].integer, args[3].integer);
    case OP_REPEAT:
        return graph_repeat(g, x, axis, args[2].integer);
    case OP_CONCAT:
        return graph_concat(g, x, args[1].node, (int)args[2].integer);
    case OP_GATHER:
        return graph_gather(g, x, axis, args[2].node);
    case OP_MATMUL:
        return graph_matmul(g, x, args[1].node);
    case OP_APPEND:
        return graph_append(g, x, args[1].node, args[2].node, args[3].node);
    case OP_SOFTMAX:
        return graph_softmax(g, x, axis);
    case CALL_LINEAR:
        return graph_linear(g, x, args[1].node);
    case CALL_MEAN:
        return graph_mean(g, x, axis);
    case CALL_RMS_NORM:
        return graph_rms_norm(g, x, args[1].real);
    case CALL_ALLREDUCE:
        return graph_allreduce(g, x);
    default:
        return graph_reduce(g, (op_kind)call, x, axis);
    }
}

/* The graph would refuse it too, but under the number that it counts from the start. */
static fata_status check_axis(parser *p, const term *x, const term *axis) {
    int rank = (int)graph_node(p->g, x->node)->shape.rank;
    if (axis->integer < -rank || axis->integer >= rank) {
        return FAIL_AT(p->err, axis->place, "no axis %" PRId64 " in a tensor of rank %d",
                       axis->integer, rank);
    }
    return FATA_OK;
}

static fata_status match_argument(parser *p, const lexeme *name, const signature *s, int index,
                                  term *args) {
    term *arg = &args[index];
    char letter = s->letters[index];
    if (letter == 't') {
        return term_to_tensor(p, arg);
    }
    if (letter == 'e' && arg->kind == TERM_SIZE) {
        return FATA_OK;
    }
    /* It would be taken for a symbol. */
    if (letter == 'e' && arg->kind == TERM_INTEGER && arg->integer < 0 && p->g->symbolic) {
        return FAIL_AT(p->err, arg->place, "an extent cannot be negative");
    }
    term_kind kind = letter == 'l' ? TERM_LIST : TERM_INTEGER;
    if (letter == 'n' ? is_number(arg) : arg->kind == kind) {
        return letter == 'a' ? check_axis(p, args, arg) : FATA_OK;
    }
    return FAIL_AT(p->err, arg->place, "argument %d of %.*s(%s) is %s, expected %s", index + 1,
                   LEXEME_SHOWN(name), s->parameters, term_kind_name(arg->kind),
                   letter == 'n' ? "a number" : term_kind_name(kind));
}

static fata_status check_count(parser *p, const lexeme *name, const signature *s, int count) {
    int most = (int)strlen(s->letters);
    if (count > most || count < most - s->optional) {
        return FAIL_AT(p->err, name->place, "%.*s(%s) is given %d argument%s", LEXEME_SHOWN(name),
                       s->parameters, count, count == 1 ? "" : "s");
    }
    return FATA_OK;
}

dtype lexeme_dtype(const lexeme *l) {
    dtype type = 0;
    while (type < DTYPE_COUNT && !lexeme_is(l, dtype_table[type].name)) {
        type++;
    }
    return type;
}

/* CALL_COUNT when it names none. */
static int find_call(const lexeme *name) {
    for (int call = 0; call < CALL_COUNT; call++) {
        bool callable =
            signatures[call].letters || (op_in_language((op_kind)call) && op_table[call].formula);
        if (callable &&
            lexeme_is(name, call < OP_COUNT ? op_table[call].name : signatures[call].name)) {
            return call;
        }
    }
    return CALL_COUNT;
}

fata_status apply_call(parser *p, const lexeme *name, term *args, int count, term *out) {
    static const signature by_arity[] = {
        {"t", .parameters = "x"}, {"tt", .parameters = "a, b"}, {"ttt", .parameters = "a, b, c"}};
    dtype type = lexeme_dtype(name);
    if (type != DTYPE_COUNT) {
        TRY(check_count(p, name, &by_arity[0], count));
        TRY(term_to_tensor(p, args));
        return finish(p, name->place, graph_cast(p->g, args[0].node, type), args, count, out);
    }
    int call = find_call(name);
    if (call == CALL_COUNT) {
        return FAIL_AT(p->err, name->place, "unknown function %.*s%s", LEXEME_SHOWN(name),
                       lexeme_is(name, op_table[OP_CAST].name) ? "; call the type, as bf16(x)"
                                                               : "");
    }
    if (call < OP_COUNT && op_table[call].formula) {
        TRY(check_count(p, name, &by_arity[op_table[call].arity - 1], count));
        return apply_elementwise(p, (op_kind)call, name->place, args, out);
    }
    TRY(check_count(p, name, &signatures[call], count));
    for (int i = 0; i < count; i++) {
        TRY(match_argument(p, name, &signatures[call], i, args));
    }
    return finish(p, name->place, build(p->g, call, args, count), args, count, out);
}
