/* Continuous batching: decides which sequences run, and interleaves prefill steps with decode
 * steps.
 *
 * Sequences are admitted in order of arrival. When KV pages run out, the youngest is preempted: it
 * gives its pages back, and is recomputed later. The oldest always fits the KV cache alone, so no
 * sequence starves. */
#ifndef FATA_ENGINE_SCHEDULER_SCHEDULER_H
#define FATA_ENGINE_SCHEDULER_SCHEDULER_H

#include "base/error.h"

/* As fata_advance. */
fata_status scheduler_advance(fata_model *m, fata_error *err);
/* Hands the requests that have ended or were cancelled back to their callers. */
void scheduler_reap(fata_model *m);
/* Cancels every sequence, and frees the queue. */
void scheduler_close(fata_model *m);

#endif
