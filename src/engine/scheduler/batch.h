/* Forms a step from the running sequences, runs it, and hands out the tokens. Every sequence must
 * have KV pages for all its tokens; pages for new tokens are taken here if they are free. */
#ifndef FATA_ENGINE_SCHEDULER_BATCH_H
#define FATA_ENGINE_SCHEDULER_BATCH_H

#include "engine/scheduler/sequence.h"

/* Runs at most `most_steps` decode steps, of the sequences that are past their prefill. One may get
 * several rows: for a short prompt, for tokens to recompute after a preemption, or for drafts. */
fata_status batch_decode(fata_model *m, int most_steps, fata_error *err);

/* Runs one prefill step, of the oldest prompts that need one; there must be some. It takes about
 * `most_work`, as pacing.h counts it. */
fata_status batch_prefill(fata_model *m, double most_work, fata_error *err);

#endif
