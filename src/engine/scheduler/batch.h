/* Forms a batch from the running sequences, runs the decode kernel on it, and hands out the tokens.
 * A sequence may get several rows, at successive positions: for prompt tokens that are too few for
 * a prefill chunk, for tokens to recompute after a preemption, or for drafts. */
#ifndef FATA_ENGINE_SCHEDULER_BATCH_H
#define FATA_ENGINE_SCHEDULER_BATCH_H

#include "engine/scheduler/sequence.h"

/* `wanted[i]` is how many of its uncomputed tokens running sequence i may put into rows now. Every
 * sequence must have KV pages for all its tokens; pages for new tokens are taken here if free. */
fata_status batch_run(fata_model *m, const int *wanted, fata_error *err);

#endif
