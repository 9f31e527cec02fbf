/* Evaluates single elements of what a µGraph's kernel writes, as the block that owns them would.
 *
 * Edges that stand for a node of the graph are inputs here, under the names in `cuts`. Partial
 * results and appended state are followed into the kernels that write them. A load whose offset is
 * not where the layout puts its subscripts is undefined. */
#ifndef FATA_VERIFY_BLOCK_EVAL_H
#define FATA_VERIFY_BLOCK_EVAL_H

#include "ir/mugraph.h"
#include "ir/point.h"
#include "verify/world.h"

typedef struct {
    const graph *graph;
    const mugraph *mugraph;
    const char *const *cuts; /* By node. */
    world *world;
} block_eval;

/* Whether the state is appended by a kernel of its own, as in prefill. That has too many rows to
 * follow from each reader, so readers treat the result as an input. */
bool is_appended_apart(const mugraph *m, const mu_tensor *t);

/* In all that follow, `tensor` has a writer. */
const store *store_of(const mugraph *m, int tensor);
/* A kernel may store both a tensor and its partial argmax. The tensor is compared separately, so
 * for the partial result it is an input. Returns its store, or NULL. */
const store *drawn_store(const block_eval *e, int tensor);

number block_eval_at(const block_eval *e, int tensor, const point *p);

/* Roughly the least that block_eval_at takes of a world's budget. It evaluates nothing. */
double block_eval_least_work(const block_eval *e, int tensor);

#endif
