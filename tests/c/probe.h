/* Evaluates a sample's graph as it grows, exactly and with a GPU's rounding errors, so that only
 * well-conditioned nodes need be kept. */
#ifndef FATA_TESTS_PROBE_H
#define FATA_TESTS_PROBE_H

#include "sample.h"

enum { PROBE_ELEMENT_LIMIT = 20000, PROBE_DRAWS = 3 };

typedef struct {
    double *exact, *rough[PROBE_DRAWS];
} probe_values;

typedef struct {
    sample *sample;
    LIST(probe_values) nodes;
} probe;

/* Evaluates the nodes from `first` on. Fails if one is too large, or if rounding could tip a
 * discontinuous operator. */
bool probe_nodes(probe *p, node_id first);
/* Whether every back end computes the very same values. */
bool probe_is_exact(const probe *p, node_id id);
/* Whether the values are of moderate size, and rounding moves them little. */
bool probe_is_tame(const probe *p, node_id id);

#endif
