/* One run of the kernel for the running sequences: who gets which rows, and what becomes of the
 * tokens. A sequence's rows are at successive positions, and hold its prompt, a replay, or drafts.
 */
#ifndef FATA_ENGINE_SCHEDULER_BATCH_H
#define FATA_ENGINE_SCHEDULER_BATCH_H

#include "engine/scheduler/sequence.h"

/* `wanted` has, by running sequence, how many of its known tokens may go through rows now. Each
 * sequence has pages for all that it knows; more are taken if they are free. */
fata_status batch_run(fata_model *m, const int *wanted, fata_error *err);

#endif
