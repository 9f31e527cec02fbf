/* Enumerates the expressions that can be built from a piece's leaves, smallest first, and keeps
 * those whose normal form can occur in the piece's own. */
#ifndef FATA_SEARCH_ENUMERATE_H
#define FATA_SEARCH_ENUMERATE_H

#include "search/budget.h"
#include "search/normal.h"
#include "search/piece.h"

/* One way to make a polynomial: a step whose operands are polynomials. */
typedef struct {
    formula_step how;
    int next; /* The polynomial's next one, or 0. */
} derivation;

typedef struct {
    normal_table table;
    LIST(derivation) derivations; /* at[0] is unused. */
    LIST(int) first_derivation;   /* By polynomial, and perhaps shorter. */
    poly_id result;
} expression_graph;

/* The piece's plain formula is always among the derivations. The graph lives in `a`. */
void enumerate_expressions(const piece *p, budget *b, arena *a, expression_graph *out);

enum { MAX_FORMULAS = 8 };

/* extract.c: the formulas with the least arithmetic among those that differ in what they reduce.
 * They live in `a`. Returns their count, which is at least 1. */
int extract_formulas(const piece *p, const expression_graph *g, arena *a,
                     formula out[MAX_FORMULAS]);

#endif
