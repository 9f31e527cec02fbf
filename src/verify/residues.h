/* The numbers of the finite fields, as field_arithmetic.c and laws.c both build them. */
#ifndef FATA_VERIFY_RESIDUES_H
#define FATA_VERIFY_RESIDUES_H

#include "base/random.h"
#include "verify/world.h"

#define MINUS_INFINITY ((number){.kind = NUMBER_MINUS_INFINITY})

static inline number residue_pair(uint64_t p, uint64_t q, bool after_exp) {
    return (number){.p = p, .q = q, .kind = NUMBER_REAL, .after_exp = after_exp};
}

/* A value that is known by its first residue alone. */
static inline number residue_alone(const world *w, uint64_t p) {
    return residue_pair(p, field_reduce(FIELD_Q, random_bits(~w->options.seed, p)), false);
}

static inline number residue_add(number a, number b) {
    return residue_pair(field_add(FIELD_P, a.p, b.p), field_add(FIELD_Q, a.q, b.q),
                        a.after_exp || b.after_exp);
}

static inline number residue_negate(number a) {
    return residue_pair(field_negate(FIELD_P, a.p), field_negate(FIELD_Q, a.q), a.after_exp);
}

static inline number residue_subtract(number a, number b) {
    return residue_add(a, residue_negate(b));
}

static inline number residue_multiply(number a, number b) {
    return residue_pair(field_multiply(FIELD_P, a.p, b.p), field_multiply(FIELD_Q, a.q, b.q),
                        a.after_exp || b.after_exp);
}

/* Forgets that it is a logarithm or a choice. */
static inline number residue_plain(const world *w, number x) {
    return x.kind == NUMBER_LOGARITHM || x.kind == NUMBER_CHOICE ? residue_alone(w, x.p) : x;
}

number residue_of_real(double value);
/* Undefined for a divisor of 0. */
number residue_divide(world *w, number a, number b);
/* A random function of the operator and its operands. */
number residue_keyed(const world *w, op_kind op, const number *args, int count);

#endif
