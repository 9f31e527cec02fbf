/* The generator: from a graph to the best candidates for each of its distinct pieces. */
#ifndef FATA_SEARCH_SEARCH_H
#define FATA_SEARCH_SEARCH_H

#include "search/schedules.h"

typedef struct {
    const char *name;
    int count;
    candidate best[MAX_CANDIDATES]; /* Fastest first, by the cost model. */
} piece_candidates;

typedef LIST(piece_candidates) search_result;

/* `g` is in canonical form. The result lives in `a`. */
search_result search_graph(const graph *g, const compile_target *target, budget *b, arena *a);

#endif
