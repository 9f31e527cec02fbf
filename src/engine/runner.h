/* The model runner: compiles and loads the decode step's buckets, and runs steps on the device.
 * Under MPI, the calls that touch the device also send a rank command. */
#ifndef FATA_ENGINE_RUNNER_H
#define FATA_ENGINE_RUNNER_H

#include "engine/engine.h"

/* Returns a step's descriptor with every row idle. */
step_state state_idle(void);
/* Makes a row decode greedily from `token` on, for at most `remaining` tokens. `request` is the
 * row's slot in the KV cache. */
void state_set_row(step_state *s, int row, int request, int position, int token, int remaining);
/* The most tokens that any row may still produce. */
int state_most_remaining(const step_state *s);

/* Builds, verifies and plans the step of 2^index rows, unless that has been done. */
fata_status engine_plan_bucket(fata_model *m, int index, fata_error *err);
/* Gives the smallest bucket that holds this many rows, and compiles and loads it if needed. */
fata_status engine_bucket(fata_model *m, int rows, const bucket **out, fata_error *err);

/* Uploads the entries of the page table that have changed. Call it after taking KV pages and before
 * running a step or a prefill chunk. */
fata_status engine_upload_page_table(fata_model *m, fata_error *err);

/* Runs at most `steps` steps without returning to the scheduler; see `run` in backend_calls. */
fata_status engine_run(fata_model *m, const bucket *b, step_state *state, int steps,
                       step_fn on_step, void *user, fata_error *err);

#endif
