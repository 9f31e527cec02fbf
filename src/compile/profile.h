/* The task times of one step, as text. */
#ifndef FATA_COMPILE_PROFILE_H
#define FATA_COMPILE_PROFILE_H

#include "backend/backend.h"

/* A Chrome trace with a track for each worker, and a table with a row for each kind of stage. The
 * program was loaded with `profile`. The caller frees both. */
fata_status profile_last_step(backend *b, const plan *p, program *loaded, char **trace_json,
                              char **table, fata_error *err);

#endif
