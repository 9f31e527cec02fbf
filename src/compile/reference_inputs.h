/* Chooses the reference check's inputs from how the graph uses each one, so that integers are valid
 * and reals stay near 1 through a layer. */
#ifndef FATA_COMPILE_REFERENCE_INPUTS_H
#define FATA_COMPILE_REFERENCE_INPUTS_H

#include "compile/reference_check.h"

/* Where an input has several uses, the later kind wins. */
typedef enum {
    DRAW_REAL,
    DRAW_INDEX,    /* Any value below the bound. */
    DRAW_POSITION, /* Near one end of a context. Rows of one request differ. */
    DRAW_DISTINCT, /* Requests or pages. None comes twice until all have come. */
} draw_kind;

typedef struct {
    draw_kind kind;
    int64_t bound;    /* Integers lie from 0 below it. */
    int64_t requests; /* For a position: rows this far apart belong to one request. May be 0. */
    double mean, deviation; /* Of reals. */
    double large;           /* The factor on reals in ROUND_LARGE. */
} draw_rule;

/* By node, in `a`. Only the entries of inputs have a meaning. */
const draw_rule *draw_rules(const graph *g, arena *a);

/* Whether the input is other than in ROUND_PLAIN. */
bool draw_differs(const draw_rule *rule, check_round round);
void draw_integers(const draw_rule *rule, check_round round, uint64_t seed, int64_t count,
                   double *values);
/* Fills memory that has no gaps. */
random_fill draw_reals(const draw_rule *rule, check_round round, uint64_t seed, dtype type,
                       const shape *s);
/* The numbers below `count`, shuffled by the seed's random numbers from position `first`. */
void draw_permutation(uint64_t seed, uint64_t first, int count, int *order);

#endif
