/* Decides whether two programs, or a graph and its µGraph, are equal over the reals, by evaluating
 * both on random inputs in finite fields. docs/superoptimizer.md has the bound and assumptions. */
#ifndef FATA_VERIFY_VERIFY_H
#define FATA_VERIFY_VERIFY_H

#include "ir/mugraph.h"

typedef struct {
    fata_verdict verdict;
    bool exhausted; /* It is not proved because it is too large. */
    /* What was compared; or the element that differs; or why there is no proof. */
    char detail[512];
    bool needs_small_extents; /* It is proved, though real elements differ in the fields. */
} verdict;

static inline const char *verdict_name(fata_verdict v) {
    return v == FATA_EQUAL ? "equal" : v == FATA_DIFFERENT ? "different" : "not proved";
}

/* Compares every element of the outputs, and all that is appended to state. Inputs and outputs are
 * matched by name; it is an error if they do not fit. Both graphs have passed graph_check. */
fata_status verify_programs(const graph *a, const graph *b, uint64_t seed, verdict *out,
                            fata_error *err);

/* The part of that which takes the same time at any size (see unknowns.h). False means only that it
 * finds no proof. The programs fit each other. */
bool verify_with_small_extents(const graph *a, const graph *b, uint64_t seed);

/* Compares each kernel, or each distinct one of a model, with its part of the graph: with small
 * extents, or failing that at a few elements. `m` has passed mugraph_check. */
void verify_stages(const graph *g, const mugraph *m, uint64_t seed, verdict *out);
/* Whether small extents alone prove them all. */
bool verify_stages_with_small_extents(const graph *g, const mugraph *m, uint64_t seed);
/* As verify_stages, in about a second's work, which is counted so that the verdict repeats. Large
 * kernels are compared at fewer elements, but each store that fits a trial is compared at one. */
void verify_stages_quickly(const graph *g, const mugraph *m, uint64_t seed, verdict *out);

/* Compares the distinct nodes of a sharded graph that have an origin with that origin, as
 * verify_stages does. Both graphs are cut at all other such nodes. */
void verify_shards(const graph *whole, const graph *sharded, const node_origin *origins,
                   uint64_t seed, verdict *out);

#endif
