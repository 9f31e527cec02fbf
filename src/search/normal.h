/* Abstract expressions, in a normal form: sums of products of atoms, each product summed over a set
 * of indices. Formulas with one normal form are equal over the reals. The converse fails where a
 * form would outgrow its limits or capture an index: that operand then becomes an atom itself.
 *
 * So + and x commute, associate and distribute; sums nest, split over + and pass factors; and a
 * quotient is a factor. Nothing cancels. An exponential over its own sum becomes exp(s - logsumexp
 * s), which cannot overflow. For the sake of rounding, nothing passes into a difference, and two
 * sums are not multiplied out. */
#ifndef FATA_SEARCH_NORMAL_H
#define FATA_SEARCH_NORMAL_H

#include "search/formula.h"

enum { MAX_FACTORS = 11, MAX_MONOMIALS = 6 };

HANDLE(poly_id);

/* A function of polynomials. Four operators stand for something else: OP_LOAD for a leaf, OP_NEG
 * for -1, OP_DIV for a reciprocal, and OP_CAST for a polynomial that is not multiplied out. */
typedef struct {
    formula_step of;
    index_set free;
} atom;

/* These two have no padding bytes, and are zero past their counts. */
typedef struct {
    index_set bound, free;
    int count;
    int atoms[MAX_FACTORS]; /* Ascending. */
} monomial;

typedef struct {
    index_set bound, free; /* Of any term. */
    int64_t count;
    monomial terms[MAX_MONOMIALS]; /* Ascending. */
} polynomial;

typedef struct {
    int *ids;
    int size;
} id_table;

typedef struct {
    arena *arena;
    LIST(atom) atoms; /* In both lists, at[0] is unused. */
    LIST(polynomial) polys;
    id_table atom_ids, poly_ids;
    /* Nothing is added, so threads may share the table. What would need a new entry fails. */
    bool frozen;
} normal_table;

normal_table normal_new(arena *a);
/* The normal form of a step that is no leaf, and whose operands are poly_ids. Fails if the form
 * outgrows its limits, or needs a new entry in a frozen table. */
bool normal_apply(normal_table *t, const formula_step *s, polynomial *out);
poly_id normal_intern(normal_table *t, const polynomial *p);
/* Fills one polynomial for each step. `leaves` has the free indices of each leaf. */
void normal_of_formula(normal_table *t, const formula *f, const index_set *leaves, poly_id *out);

/* Whether it is a sum of exponentials over one index. */
bool normal_is_total(const normal_table *t, const polynomial *p);
/* Whether multiplying by further factors, summing and adding can turn `part` into `whole`. */
bool normal_occurs(const normal_table *t, const polynomial *part, const polynomial *whole);

#endif
