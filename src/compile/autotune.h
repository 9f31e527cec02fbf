/* Autotunes a called program: its candidates are checked and timed on seeded inputs. */
#ifndef FATA_COMPILE_AUTOTUNE_H
#define FATA_COMPILE_AUTOTUNE_H

#include "compile/tuner.h"

/* `setup` has its graph, target, budget, deadline and report, and whether it drops the baseline.
 * Winners are checked on `runner`. Candidates are timed there too, unless `times` is false. */
fata_status autotune_run(tuner_setup setup, backend *runner, bool times, arena *a,
                         tuner_result *out, fata_error *err);

#endif
