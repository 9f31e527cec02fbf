/* The canonical form: one spelling for graphs that compute the same thing, so that the fuser needs
 * to know only that one. docs/architecture.md lists the rules. */
#ifndef FATA_PASSES_CANONICAL_CANONICAL_H
#define FATA_PASSES_CANONICAL_CANONICAL_H

#include "ir/graph.h"

/* `g` has passed graph_check. The result lives in `a`, and borrows the names of `g`. It has the
 * same inputs and outputs in the same order, and is its own canonical form. A model's steps get the
 * same node numbers whatever their rows, so one recipe fits them all. */
graph *canonical_form(const graph *g, arena *a);

#endif
