/* The task times of one step, as text. */
#ifndef FATA_COMPILE_PROFILE_H
#define FATA_COMPILE_PROFILE_H

#include "plan/backend.h"

/* `times` has one entry for each task. Appends a Chrome trace with a track for each worker to
 * `trace`, and a row for each kind of stage to `table`. */
void profile_write(const plan *p, const task_time *times, strbuf *trace, strbuf *table);
/* The same for the last step of a program that was loaded with `profile`. The caller frees both. */
fata_status profile_last_step(backend *b, const plan *p, program *loaded, char **trace_json,
                              char **table, fata_error *err);

#endif
