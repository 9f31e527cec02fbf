/* Tensor parallelism for a model's step: shards its graph, and gives each rank its slices of the
 * weights. */
#ifndef FATA_MODEL_SHARDING_H
#define FATA_MODEL_SHARDING_H

#include "base/strbuf.h"
#include "model/step_graph.h"

/* Replaces the step's graph and weights by sharded ones, in the graph's arena. `report`, which may
 * be NULL, receives the verifier's verdict. */
fata_status step_shard(step_graph *step, int ranks, strbuf *report, fata_error *err);

/* A hash with which ranks check that they loaded the same model. It covers the graph and the first
 * bytes of each unquantised weight. The step must have no external weights. */
uint64_t step_fingerprint(const step_graph *step);

#endif
