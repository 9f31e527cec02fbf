/* The operator table. Graphs, µGraphs, the reference interpreter and both back ends read an
 * elementwise operator's meaning from here and nowhere else. */
#ifndef FATA_IR_OPS_H
#define FATA_IR_OPS_H

#include "base/dtype.h"

/* X(id, name, arity, cost, formula). A formula is valid C and CUDA over operands a, b and c of
 * type T. `cost` is roughly the instructions that recomputing it takes. As in PyTorch, minimum,
 * maximum and clamp pass a NaN on from any operand. */
// clang-format off
#define ANY_TYPE_OPS(X)                                \
    X(ADD, add, 2, 1, a + b)                           \
    X(SUB, sub, 2, 1, a - b)                           \
    X(MUL, mul, 2, 1, a * b)                           \
    X(NEG, neg, 1, 1, -a)                              \
    X(MINIMUM, minimum, 2, 1, a < b || a != a ? a : b) \
    X(MAXIMUM, maximum, 2, 1, a > b || a != a ? a : b) \
    X(CLAMP, clamp, 3, 2,                              \
      b != b || c != c ? b + c                         \
      : a > c || (b > c && a == a) ? c : a < b ? b : a) \
    X(LESS, less, 2, 1, (T)(a < b))                    \
    X(LESS_EQUAL, less_equal, 2, 1, (T)(a <= b))       \
    X(EQUAL, equal, 2, 1, (T)(a == b))                 \
    X(SELECT, select, 3, 1, a != 0 ? b : c)

#define REAL_OPS(X)                                                                    \
    X(DIV, div, 2, 2, a / b)                                                           \
    X(POW, pow, 2, 32, POW(a, b))                                                      \
    X(ABS, abs, 1, 1, ABS(a))                                                          \
    X(ERF, erf, 1, 12, ERF(a))                                                         \
    X(SQRT, sqrt, 1, 2, SQRT(a))                                                       \
    X(RSQRT, rsqrt, 1, 2, 1 / SQRT(a))                                                 \
    X(EXP, exp, 1, 4, EXP(a))                                                          \
    X(LOG, log, 1, 8, LOG(a))                                                          \
    X(TANH, tanh, 1, 8, TANH(a))                                                       \
    X(SIN, sin, 1, 64, SIN(a))                                                         \
    X(COS, cos, 1, 64, COS(a))                                                         \
    X(RELU, relu, 1, 1, a < 0 ? 0 : a)                                                 \
    X(SIGMOID, sigmoid, 1, 6, 1 / (1 + EXP(-a)))                                       \
    X(SILU, silu, 1, 6, a / (1 + EXP(-a)))                                             \
    X(GELU, gelu, 1, 12, a / 2 * (1 + ERF(a * (T)0.7071067811865476)))                 \
    X(GELU_TANH, gelu_tanh, 1, 10,                                                     \
      a / (1 + EXP(a * (T)-1.5957691216057308 * (1 + (T)0.044715 * a * a))))

/* Both round towards zero, and give 0 for a divisor that is not positive. */
#define INTEGER_OPS(X)                                 \
    X(QUOTIENT, quotient, 2, 2, b > 0 ? a / b : 0)     \
    X(REMAINDER, remainder, 2, 2, b > 0 ? a % b : 0)

/* What is left of a graph's types in a µGraph, whose nodes are all f32 or i64. The language has
 * no calls for these. round_edge keeps the top 24 bits, as a tagged edge does. */
#define ROUNDING_OPS(X)                                \
    X(ROUND_BF16, round_bf16, 1, 2, ROUND_BF16(a))     \
    X(ROUND_F16, round_f16, 1, 2, ROUND_F16(a))        \
    X(ROUND_EDGE, round_edge, 1, 2, ROUND_EDGE(a))
#define WRAPPING_OPS(X) X(WRAP_I32, wrap_i32, 1, 1, (T)(int)a)

/* X(id, name, arity, class). */
#define OTHER_OPS(X)                        \
    X(INPUT, input, 0, CLASS_LEAF)          \
    X(CONSTANT, constant, 0, CLASS_LEAF)    \
    X(IOTA, iota, 0, CLASS_LEAF)            \
    X(CAST, cast, 1, CLASS_ELEMENTWISE)     \
    X(RESHAPE, reshape, 1, CLASS_VIEW)      \
    X(TRANSPOSE, transpose, 1, CLASS_VIEW)  \
    X(SLICE, slice, 1, CLASS_VIEW)          \
    X(REPEAT, repeat, 1, CLASS_VIEW)        \
    X(CONCAT, concat, 2, CLASS_VIEW)        \
    X(GATHER, gather, 2, CLASS_VIEW)        \
    X(MATMUL, matmul, 2, CLASS_OTHER)       \
    X(APPEND, append, 4, CLASS_OTHER)       \
    X(SUM, sum, 1, CLASS_REDUCER)           \
    X(MAX, max, 1, CLASS_REDUCER)           \
    X(ARGMAX, argmax, 1, CLASS_REDUCER)     \
    /* The rest occur in µGraphs only. */   \
    X(INDEX, index, 0, CLASS_LEAF)          \
    X(LOAD, load, 1, CLASS_OTHER)           \
    X(LOGSUMEXP, logsumexp, 1, CLASS_REDUCER) \
    X(SOFTMAX, softmax, 2, CLASS_REDUCER)
// clang-format on

#define OP_ENUM(id, ...) OP_##id,
typedef enum {
    ANY_TYPE_OPS(OP_ENUM) REAL_OPS(OP_ENUM) INTEGER_OPS(OP_ENUM) OTHER_OPS(OP_ENUM)
        ROUNDING_OPS(OP_ENUM) WRAPPING_OPS(OP_ENUM) OP_COUNT
} op_kind;

typedef enum { CLASS_LEAF, CLASS_ELEMENTWISE, CLASS_VIEW, CLASS_REDUCER, CLASS_OTHER } op_class;

typedef struct {
    const char *name;
    const char *formula; /* NULL unless it is in one of the lists of formulas. */
    op_class kind;
    int arity, cost;
    bool takes_reals, takes_integers;
} op_info;

/* The last row is that of a missing operand: a leaf with no name. */
extern const op_info op_table[OP_COUNT + 1];

double op_apply_real(op_kind op, double a, double b, double c);
int64_t op_apply_integer(op_kind op, int64_t a, int64_t b, int64_t c);
float op_round_edge(float value);
/* The cast to an integer: towards zero, saturating at 64 bits, and 0 for NaN. */
int64_t op_truncate(double value);

static inline op_kind op_rounding_to(dtype half) {
    return half == DTYPE_BF16 ? OP_ROUND_BF16 : OP_ROUND_F16;
}

static inline bool op_in_language(op_kind op) {
    return op < OP_INDEX;
}

static inline bool op_compares(op_kind op) {
    return op == OP_LESS || op == OP_LESS_EQUAL || op == OP_EQUAL;
}

/* The order of OP_MAX and OP_ARGMAX. A NaN is the largest, as in PyTorch, so that none is hidden.
 */
static inline bool op_tops(double term, double top) {
    return !(term <= top) && top == top;
}

#endif
