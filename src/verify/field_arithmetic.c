/* Each operator's meaning in the fields. Sums, products, quotients and the first exponential on a
 * path are exact. Any other operator is a keyed random function of its operands, which can cost a
 * proof and never gives a false one. */
#include <math.h>

#include "base/random.h"
#include "base/util.h"
#include "verify/world.h"

/* Products of residues take 122 bits. */
enum { PRODUCTS_A_SUM = 32 };

#define MINUS_INFINITY ((number){.kind = NUMBER_MINUS_INFINITY})

static number real(uint64_t p, uint64_t q, bool after_exp) {
    return (number){.p = p, .q = q, .kind = NUMBER_REAL, .after_exp = after_exp};
}

/* A value that is known by its first residue alone. */
static number from_residue(const world *w, uint64_t p) {
    return real(p, field_reduce(FIELD_Q, random_bits(~w->options.seed, p)), false);
}

static number draw(const world *w, uint64_t bits) {
    return from_residue(w, field_reduce(FIELD_P, bits));
}

static number constant(double value) {
    if (isinf(value)) {
        return value < 0 ? MINUS_INFINITY : UNDEFINED;
    }
    if (value == trunc(value) && fabs(value) <= 0x1p53) {
        return number_whole((int64_t)value);
    }
    return real(field_from_real(FIELD_P, value), field_from_real(FIELD_Q, value), false);
}

static number keyed(const world *w, op_kind op, const number *args, int count) {
    uint64_t bits = random_bits(w->options.seed, op + 1);
    for (int i = 0; i < count; i++) {
        bits =
            random_bits(bits, args[i].kind == NUMBER_MINUS_INFINITY ? UINT64_MAX - 1 : args[i].p);
    }
    return draw(w, bits);
}

static number add(number a, number b) {
    return real(field_add(FIELD_P, a.p, b.p), field_add(FIELD_Q, a.q, b.q),
                a.after_exp || b.after_exp);
}

static number negate(number a) {
    return real(field_negate(FIELD_P, a.p), field_negate(FIELD_Q, a.q), a.after_exp);
}

static number multiply(number a, number b) {
    return real(field_multiply(FIELD_P, a.p, b.p), field_multiply(FIELD_Q, a.q, b.q),
                a.after_exp || b.after_exp);
}

/* Inverses are cached: whole rows share a divisor, and an inverse takes about 200 products. */
static number divide(world *w, number a, number b) {
    if (!b.p || !b.q) {
        return UNDEFINED;
    }
    int at = (int)(b.p % INVERSES_KEPT);
    if (w->inverses[at].of.p != b.p || w->inverses[at].of.q != b.q) {
        w->inverses[at].of = b;
        w->inverses[at].is = real(field_inverse(FIELD_P, b.p), field_inverse(FIELD_Q, b.q), false);
    }
    a.after_exp |= b.after_exp;
    return multiply(a, w->inverses[at].is);
}

static number exponential(const world *w, number x) {
    if (x.kind == NUMBER_MINUS_INFINITY) {
        return number_whole(0);
    }
    if (x.after_exp && x.kind != NUMBER_LOGARITHM) {
        x = from_residue(w, x.p);
    }
    uint64_t power = x.kind == NUMBER_LOGARITHM ? x.q : 1;
    for (int digit = 0; digit < ROOT_DIGITS && x.kind != NUMBER_LOGARITHM; digit++) {
        power = field_multiply(FIELD_P, power, w->roots[digit][x.q >> 8 * digit & 0xff]);
    }
    number result = from_residue(w, power);
    result.after_exp = true;
    return result;
}

static number sigmoid(world *w, number x) {
    number s = divide(w, number_whole(1), add(number_whole(1), exponential(w, negate(x))));
    return s.kind == NUMBER_UNDEFINED ? s : from_residue(w, s.p);
}

/* Models a maximum as a sum under a keyed permutation. That is commutative and associative, as a
 * maximum is, and obeys no other law. */
static number maximum(const world *w, number a, number b) {
    uint64_t key = w->options.seed;
    uint64_t sum = field_add(FIELD_P, field_scramble(key, a.p), field_scramble(key, b.p));
    return from_residue(w, field_unscramble(key, sum));
}

static number less(const world *w, op_kind op, number a, number b) {
    number difference = op == OP_LESS ? add(a, negate(b)) : add(b, negate(a));
    number is_negative = keyed(w, OP_LESS, &difference, 1);
    return op == OP_LESS ? is_negative : add(number_whole(1), negate(is_negative));
}

static number plain(const world *w, number x) {
    return x.kind == NUMBER_LOGARITHM || x.kind == NUMBER_CHOICE ? from_residue(w, x.p) : x;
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
        return keyed(w, op, args, 3);
    case OP_EQUAL:
        /* A kernel's log-sum-exp has terms. Another unknown might itself be -inf. */
        return args[first].kind == NUMBER_LOGARITHM ? number_whole(0) : UNDEFINED;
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
    number value = add(a, op == OP_ADD ? b : negate(b));
    return power.kind == NUMBER_UNDEFINED
               ? power
               : (number){.p = value.p, .q = power.p, .kind = NUMBER_LOGARITHM};
}

static bool is_ordinary(const number *x) {
    return x->kind == NUMBER_WHOLE || x->kind == NUMBER_REAL;
}

static number apply(world *w, op_kind op, const number *args) {
    /* Most of a trial is these. */
    if ((op == OP_ADD || op == OP_MUL) && is_ordinary(&args[0]) && is_ordinary(&args[1])) {
        return op == OP_ADD ? add(args[0], args[1]) : multiply(args[0], args[1]);
    }
    bool keeps_logarithm = op == OP_ADD || op == OP_SUB || op == OP_NEG || op == OP_EXP;
    bool logarithm = false;
    number x[3] = {0};
    for (int i = 0; i < op_table[op].arity; i++) {
        if (args[i].kind == NUMBER_MINUS_INFINITY) {
            return apply_to_infinity(w, op, args);
        }
        x[i] = args[i].kind == NUMBER_LOGARITHM && keeps_logarithm ? args[i] : plain(w, args[i]);
        logarithm |= x[i].kind == NUMBER_LOGARITHM;
    }
    if (logarithm && op != OP_EXP) {
        return shift_logarithm(w, op, x);
    }
    number product;
    switch (op) {
    case OP_ADD:
        return add(x[0], x[1]);
    case OP_SUB:
        for (int i = 0; i < 2 && w->options.shifts && args[1].is_top; i++) {
            x[i] = x[i].after_exp ? from_residue(w, x[i].p) : x[i];
        }
        return add(x[0], negate(x[1]));
    case OP_NEG:
        return negate(x[0]);
    case OP_MUL:
        return multiply(x[0], x[1]);
    case OP_DIV:
        return divide(w, x[0], x[1]);
    case OP_EXP:
        return exponential(w, x[0]);
    case OP_RSQRT:
        return divide(w, number_whole(1), keyed(w, OP_SQRT, x, 1));
    case OP_SIGMOID:
        return sigmoid(w, x[0]);
    case OP_SILU:
        product = sigmoid(w, x[0]);
        return product.kind == NUMBER_UNDEFINED ? product : multiply(x[0], product);
    case OP_MAXIMUM:
        return maximum(w, x[0], x[1]);
    case OP_MINIMUM:
        return negate(maximum(w, negate(x[0]), negate(x[1])));
    case OP_LESS:
    case OP_LESS_EQUAL:
        return less(w, op, x[0], x[1]);
    case OP_SELECT:
        /* The condition is an unknown 0 or 1, so factors and sums pass through. */
        return add(x[2], multiply(keyed(w, op, x, 1), add(x[1], negate(x[2]))));
    case OP_ABS:
        return maximum(w, x[0], negate(x[0]));
    case OP_RELU:
        return maximum(w, x[0], number_whole(0));
    default:
        return keyed(w, op, x, op_table[op].arity);
    }
}

static number dot(world *w, const number *a, const number *b, int64_t count) {
    number sum = real(0, 0, false);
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
    uint64_t set = partial ? value.p : keyed(w, OP_ARGMAX, (number[]){term, value}, 2).p;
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
        f->top = f->count ? maximum(w, f->top, term) : term;
    } else {
        number weight = exponential(w, term.kind == NUMBER_CHOICE ? plain(w, term) : term);
        f->total = add(f->total, weight);
        if (op == OP_SOFTMAX) {
            number share = world_apply(w, OP_MUL, (number[]){weight, value});
            f->weighted = world_apply(w, OP_ADD, (number[]){f->weighted, share});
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
    return (number){
        .p = keyed(w, OP_LOG, &f->total, 1).p, .q = f->total.p, .kind = NUMBER_LOGARITHM};
}

static bool same(number a, number b) {
    return a.p == b.p && (a.kind == NUMBER_MINUS_INFINITY) == (b.kind == NUMBER_MINUS_INFINITY);
}

const arithmetic field_arithmetic = {draw, constant, apply, dot, reduce, reduced, same, true};
