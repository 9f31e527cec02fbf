/* Decides which sequences run. They start in order of arrival, and when pages run out the youngest
 * gives its own back and is computed again later. The oldest fits the pool alone, so none starves.
 */
#ifndef FATA_ENGINE_SCHEDULER_SCHEDULER_H
#define FATA_ENGINE_SCHEDULER_SCHEDULER_H

#include "base/error.h"

/* As fata_advance. */
fata_status scheduler_advance(fata_model *m, fata_error *err);
/* Returns the sequences that are no longer live to their callers. */
void scheduler_reap(fata_model *m);
/* Cancels every sequence, and closes the queue. */
void scheduler_close(fata_model *m);

#endif
