/* Runs kernels that are launches of their own: those of a call, and of a prefill chunk. Their grids
 * are for one worker, so each is cut here into shares. No result depends on that cut, and in a
 * prefill chunk none depends on the other rows. */
#ifndef FATA_CPU_LAUNCHES_H
#define FATA_CPU_LAUNCHES_H

#include "backend/cpu/tasks.h"
#include "backend/cpu/tiles/run.h"

tile_machine launch_machine(const launch_shape *launch, int threads, bool has_pairs);
/* As task_prepare. What it makes lives in `a`. */
task_code launch_prepare(const block_graph *b, const tile_machine *machine, arena *a);

void launch_divide(const task_code *code, int rows, int threads, tile_grid *out);
void launch_run_share(const task_code *code, const task_context *c, char *const *params,
                      const tile_grid *grid, int share);

#endif
