/* A step that is spread over ranks. */
#ifndef FATA_MODEL_SHARDING_H
#define FATA_MODEL_SHARDING_H

#include "base/strbuf.h"
#include "model/builder.h"

/* Replaces the step's graph and weights, in the graph's arena. Unless NULL, `report` gets the
 * verifier's line. */
fata_status step_shard(step_graph *step, int ranks, strbuf *report, fata_error *err);

/* Of the graph, and of the first bytes of each weight that is not quantised. None may be lent. */
uint64_t step_fingerprint(const step_graph *step);

#endif
