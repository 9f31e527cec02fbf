/* Each operator's meaning in the fields. Sums, products, quotients and the first exponential on a
 * path are exact. Any other operator is a keyed random function of its operands, which can cost a
 * proof and never gives a false one. */
#include <math.h>

#include "base/util.h"
#include "verify/laws.h"
#include "verify/residues.h"

/* Products of residues take 122 bits. */
enum { PRODUCTS_A_SUM = 32 };

static number draw(const world *w, uint64_t bits) {
    return residue_alone(w, field_reduce(FIELD_P, bits));
}

number residue_of_real(double value) {
    return residue_pair(field_from_real(FIELD_P, value), field_from_real(FIELD_Q, value), false);
}

static number constant(world *w, double value) {
    if (!isfinite(value)) {
        return value < 0 ? MINUS_INFINITY : UNDEFINED;
    }
    if (value == trunc(value) && fabs(value) <= 0x1p53) {
        return number_whole((int64_t)value);
    }
    return w->options.identities ? laws_constant(w, value) : residue_of_real(value);
}

number residue_keyed(const world *w, op_kind op, const number *args, int count) {
    uint64_t bits = random_bits(w->options.seed, op + 1);
    for (int i = 0; i < count; i++) {
        bits =
            random_bits(bits, args[i].kind == NUMBER_MINUS_INFINITY ? UINT64_MAX - 1 : args[i].p);
    }
    return draw(w, bits);
}

/* Inverses are cached: whole rows share a divisor, and an inverse takes about 200 products. */
number residue_divide(world *w, number a, number b) {
    if (!b.p || !b.q) {
        return UNDEFINED;
    }
    int at = (int)(b.p % INVERSES_KEPT);
    if (w->inverses[at].of.p != b.p || w->inverses[at].of.q != b.q) {
        w->inverses[at].of = b;
        w->inverses[at].is =
            residue_pair(field_inverse(FIELD_P, b.p), field_inverse(FIELD_Q, b.q), false);
    }
    a.after_exp |= b.after_exp;
    return residue_multiply(a, w->inverses[at].is);
}

static number exponential(const world *w, number x) {
    if (x.kind == NUMBER_MINUS_INFINITY) {
        return number_whole(0);
    }
    /* Reading an exponential by its value makes equal ones alike, but parts exp(a) exp(b) from
     * exp(a + b). */
    if (x.after_exp && x.kind != NUMBER_LOGARITHM && !w->options.identities) {
        x = residue_alone(w, x.p);
    }
    uint64_t power = x.kind == NUMBER_LOGARITHM ? x.q : 1;
    for (int digit = 0; digit < ROOT_DIGITS && x.kind != NUMBER_LOGARITHM; digit++) {
        power = field_multiply(FIELD_P, power, w->roots[digit][x.q >> 8 * digit & 0xff]);
    }
    number result = residue_alone(w, power);
    result.after_exp = true;
    return result;
}

static number sigmoid(world *w, number x) {
    number s = residue_divide(w, number_whole(1),
                              residue_add(number_whole(1), exponential(w, residue_negate(x))));
    return s.kind == NUMBER_UNDEFINED ? s : residue_alone(w, s.p);
}

static number gelu_tanh(world *w, number x) {
    number cubic = world_apply(
        w, OP_MUL, (number[]){residue_multiply(residue_multiply(x, x), x), constant(w, 0.044715)});
    number inner =
        world_apply(w, OP_MUL, (number[]){residue_add(x, cubic), constant(w, 1.5957691216057308)});
    return world_apply(w, OP_MUL, (number[]){x, sigmoid(w, inner)});
}

static number less(const world *w, op_kind op, number a, number b) {
    number difference =
        op == OP_LESS ? residue_add(a, residue_negate(b)) : residue_add(b, residue_negate(a));
    number is_negative = residue_keyed(w, OP_LESS, &difference, 1);
    return op == OP_LESS ? is_negative : residue_add(number_whole(1), residue_negate(is_negative));
}

/* Some operand is -inf. */
static number apply_to_infinity(const world *w, op_kind op, const number *args) {
    bool first = args[0].kind == NUMBER_MINUS_INFINITY;
    switch (op) {
    case OP_ADD:
    case OP_MINIMUM:
    case OP_ROUND_BF16:
    case OP_ROUND_F16:
    case OP_ROUND_EDGE:
        return MINUS_INFINITY;
    case OP_SUB:
        return args[1].kind == NUMBER_MINUS_INFINITY ? UNDEFINED : MINUS_INFINITY;
    case OP_MAXIMUM:
        return args[first];
    case OP_EXP:
        return exponential(w, args[0]);
    case OP_SELECT:
        return residue_keyed(w, op, args, 3);
    case OP_EQUAL:
        /* A kernel's log-sum-exp has terms. Another unknown, as a log, might itself be -inf. */
        return args[first].kind == NUMBER_LOGARITHM && args[first].after_exp ? number_whole(0)
                                                                             : UNDEFINED;
    default:
        return UNDEFINED;
    }
}

/* Adding to a logarithm or subtracting from one keeps its form, so that exp(s - log t) equals
 * exp(s) / t. */
static number shift_logarithm(world *w, op_kind op, const number *args) {
    number a = op == OP_NEG ? number_whole(0) : args[0];
    number b = args[op != OP_NEG];
    number power = world_apply(w, op == OP_ADD ? OP_MUL : OP_DIV,
                               (number[]){exponential(w, a), exponential(w, b)});
    number value = w->options.identities ? residue_keyed(w, OP_LOG, &power, 1)
                                         : residue_add(a, op == OP_ADD ? b : residue_negate(b));
    return power.kind == NUMBER_UNDEFINED
               ? power
               : (number){.p = value.p, .q = power.p, .kind = NUMBER_LOGARITHM};
}

static bool is_ordinary(const number *x) {
    return x->kind == NUMBER_WHOLE || x->kind == NUMBER_REAL;
}

static number apply(world *w, op_kind op, const number *args) {
    number by_law;
    if (w->options.cases && laws_apply(w, op, args, &by_law)) {
        return by_law;
    }
    /* Most of a trial is these. */
    if ((op == OP_ADD || op == OP_MUL) && is_ordinary(&args[0]) && is_ordinary(&args[1])) {
        return op == OP_ADD ? residue_add(args[0], args[1]) : residue_multiply(args[0], args[1]);
    }
    bool keeps_logarithm = op == OP_ADD || op == OP_SUB || op == OP_NEG || op == OP_EXP;
    bool logarithm = false;
    number x[3] = {0};
    for (int i = 0; i < op_table[op].arity; i++) {
        if (args[i].kind == NUMBER_MINUS_INFINITY) {
            return apply_to_infinity(w, op, args);
        }
        x[i] = args[i].kind == NUMBER_LOGARITHM && keeps_logarithm ? args[i]
                                                                   : residue_plain(w, args[i]);
        logarithm |= x[i].kind == NUMBER_LOGARITHM;
    }
    if (logarithm && op != OP_EXP) {
        return shift_logarithm(w, op, x);
    }
    switch (op) {
    case OP_ADD:
        return residue_add(x[0], x[1]);
    case OP_SUB:
        for (int i = 0; i < 2 && w->options.shifts && args[1].is_top; i++) {
            x[i] = x[i].after_exp ? residue_alone(w, x[i].p) : x[i];
        }
        return residue_add(x[0], residue_negate(x[1]));
    case OP_NEG:
        return residue_negate(x[0]);
    case OP_MUL:
        return residue_multiply(x[0], x[1]);
    case OP_DIV:
        return residue_divide(w, x[0], x[1]);
    case OP_EXP:
        return exponential(w, x[0]);
    case OP_RSQRT:
        return world_apply(w, OP_DIV, (number[]){number_whole(1), world_apply(w, OP_SQRT, x)});
    case OP_SIGMOID:
        return sigmoid(w, x[0]);
    case OP_SILU:
        return world_apply(w, OP_MUL, (number[]){x[0], sigmoid(w, x[0])});
    case OP_TANH:
        x[0] = sigmoid(w, residue_add(x[0], x[0]));
        return x[0].kind == NUMBER_UNDEFINED
                   ? x[0]
                   : residue_add(residue_add(x[0], x[0]), number_whole(-1));
    case OP_GELU_TANH:
        return gelu_tanh(w, x[0]);
    case OP_MAXIMUM:
        return laws_regrouped_maximum(w, x[0], x[1]);
    case OP_MINIMUM:
        return residue_negate(
            laws_regrouped_maximum(w, residue_negate(x[0]), residue_negate(x[1])));
    case OP_CLAMP:
        return world_apply(w, OP_MINIMUM, (number[]){world_apply(w, OP_MAXIMUM, x), x[2]});
    case OP_LESS:
    case OP_LESS_EQUAL:
        return less(w, op, x[0], x[1]);
    case OP_SELECT:
        /* The condition is an unknown 0 or 1, so factors and sums pass through. */
        return residue_add(x[2], residue_multiply(residue_keyed(w, op, x, 1),
                                                  residue_add(x[1], residue_negate(x[2]))));
    case OP_ABS:
        return world_apply(w, OP_MAXIMUM, (number[]){x[0], world_apply(w, OP_NEG, x)});
    case OP_RELU:
        return world_apply(w, OP_MAXIMUM, (number[]){x[0], number_whole(0)});
    default:
        return residue_keyed(w, op, x, op_table[op].arity);
    }
}

static number dot(world *w, const number *a, const number *b, int64_t count) {
    number sum = residue_pair(0, 0, false);
    for (int64_t first = 0; first < count; first += PRODUCTS_A_SUM) {
        wide p = sum.p;
        wide q = sum.q;
        for (int64_t i = first; i < MIN(first + PRODUCTS_A_SUM, count); i++) {
            if (a[i].kind == NUMBER_UNDEFINED || a[i].kind > NUMBER_REAL ||
                b[i].kind == NUMBER_UNDEFINED || b[i].kind > NUMBER_REAL) {
                number odd = world_apply(w, OP_MUL, (number[]){a[i], b[i]});
                if (odd.kind == NUMBER_UNDEFINED) {
                    return odd;
                }
                p += odd.p;
                q += odd.q;
            } else {
                p += (wide)a[i].p * b[i].p;
                q += (wide)a[i].q * b[i].q;
            }
            sum.after_exp |= a[i].after_exp | b[i].after_exp;
        }
        sum.p = field_reduce(FIELD_P, p);
        sum.q = field_reduce(FIELD_Q, q);
    }
    return sum;
}

/* An argmax is represented by a hash of the set of its terms and values. A partial result that
 * comes with its own largest term adds the hash of its set, so merged partial results equal the
 * whole. */
static void reduce_choice(const world *w, number_accumulator *f, number term, number value) {
    bool partial = value.kind == NUMBER_CHOICE && value.q == term.p;
    uint64_t set = partial ? value.p : residue_keyed(w, OP_ARGMAX, (number[]){term, value}, 2).p;
    f->undefined |= value.kind == NUMBER_UNDEFINED;
    f->chosen = f->count ? f->chosen : value;
    f->weighted.p = field_add(FIELD_P, f->weighted.p, set);
}

static void reduce(world *w, op_kind op, number_accumulator *f, number term, number value) {
    if (term.kind == NUMBER_MINUS_INFINITY) {
        return;
    }
    if (op == OP_ARGMAX) {
        reduce_choice(w, f, term, value);
    }
    if (op == OP_MAX || op == OP_ARGMAX) {
        f->top = f->count ? laws_regrouped_maximum(w, f->top, term) : term;
    } else {
        number weight = world_apply(w, OP_EXP, &term);
        weight = f->weight ? world_apply(w, OP_MUL, (number[]){weight, *f->weight}) : weight;
        f->total = residue_add(f->total, weight);
        if (op == OP_SOFTMAX) {
            number share = world_apply(w, OP_MUL, (number[]){weight, value});
            f->weighted = world_apply(w, OP_ADD, (number[]){f->weighted, laws_forget(share)});
        }
    }
    f->count++;
}

static number reduced(world *w, op_kind op, const number_accumulator *f) {
    if (op == OP_ARGMAX) {
        return f->count < 2 ? f->chosen
                            : (number){.p = f->weighted.p, .q = f->top.p, .kind = NUMBER_CHOICE};
    }
    if (op == OP_SOFTMAX) {
        return world_apply(w, OP_DIV, (number[]){f->weighted, f->total});
    }
    if (f->count == 0 || op == OP_MAX) {
        number top = f->count ? f->top : MINUS_INFINITY;
        top.is_top = true;
        return top;
    }
    return (number){.p = residue_keyed(w, OP_LOG, &f->total, 1).p,
                    .q = f->total.p,
                    .kind = NUMBER_LOGARITHM,
                    .after_exp = true};
}

static bool same(number a, number b) {
    return a.p == b.p && (a.kind == NUMBER_MINUS_INFINITY) == (b.kind == NUMBER_MINUS_INFINITY);
}

const arithmetic field_arithmetic = {draw, constant, apply, dot, reduce, reduced, same, true};
