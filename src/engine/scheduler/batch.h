/* One run of the kernel for the running jobs: who gets which rows, and what becomes of the tokens.
 * A job's rows are at successive positions, and hold its prompt, a replay, or drafts. */
#ifndef FATA_ENGINE_SCHEDULER_BATCH_H
#define FATA_ENGINE_SCHEDULER_BATCH_H

#include "engine/scheduler/job.h"

/* `wanted` has, by running job, how many of its known tokens may go through rows now. Each job has
 * pages for all that it knows; more are taken if they are free. */
fata_status batch_run(fata_model *m, const int *wanted, fata_error *err);

#endif
