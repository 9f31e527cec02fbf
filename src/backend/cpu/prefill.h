/* Runs the kernels of a prefill chunk. Their grids are for one worker, so each is cut here into
 * shares, by the rows that the call has. No result depends on that cut, or on the other rows. */
#ifndef FATA_CPU_PREFILL_H
#define FATA_CPU_PREFILL_H

#include "backend/cpu/tasks.h"

/* As task_prepare. */
task_code prefill_prepare(const block_graph *b);

/* Shares do not depend on each other, and the costliest come first. */
int prefill_shares(const task_code *code, int rows, int threads);
void prefill_run_share(const task_code *code, const task_context *c, char *const *params, int rows,
                       int share, int shares);

#endif
