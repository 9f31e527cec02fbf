/* A plan that loops over steps, compiled and laid out on a GPU. The calls are those of
 * backend_calls. */
#ifndef FATA_CUDA_RUNTIME_PROGRAM_H
#define FATA_CUDA_RUNTIME_PROGRAM_H

#include "backend/cuda/runtime/kernel.h"

fata_status cuda_program_load(backend *b, const plan *p, void *const *addresses,
                              const program_options *options, program **out, fata_error *err);
void cuda_program_unload(program *p);
fata_status cuda_program_run(program *p, step_state *state, step_fn on_step, void *user,
                             fata_error *err);
fata_status cuda_program_task_times(program *p, task_time *times, fata_error *err);

#endif
