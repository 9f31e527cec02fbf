/* Laws that residues alone cannot show. A number may remember how it was made, in a table of its
 * world. Its residues are right without that, so forgetting can only cost a proof.
 *
 * With `cases`, a value that depends on a few unknown conditions is kept as a decision tree, and
 * operators apply to its leaves. Its residues are those of c * yes + (1 - c) * no, for a random c.
 *
 * With `identities`, constants, constant factors and roots are remembered too. */
#ifndef FATA_VERIFY_LAWS_H
#define FATA_VERIFY_LAWS_H

#include "verify/world.h"

/* Applies the operator if a law bears on it. No operand is undefined. */
bool laws_apply(world *w, op_kind op, const number *args, number *out);
number laws_constant(world *w, double value);
/* 0 or 1. Equal keys give the same condition, and other keys unrelated ones. */
number laws_condition(world *w, number key);
/* The step of a reducer's maximum. It is a sum under a keyed permutation, which is commutative and
 * associative, as a maximum is. */
number laws_regrouped_maximum(world *w, number a, number b);

static inline number laws_forget(number x) {
    x.form = 0;
    return x;
}

#endif
