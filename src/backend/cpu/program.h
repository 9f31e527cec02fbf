/* A plan, made runnable by threads. The calls are those of backend_calls. */
#ifndef FATA_CPU_PROGRAM_H
#define FATA_CPU_PROGRAM_H

#include "backend/backend.h"
#include "backend/cpu/simd/rounded.h"
#include "base/pool.h"

typedef struct {
    backend base;
    pool *pool;
    const simd_routines *simd;
    rounded_routine multiply_rounded; /* May be NULL. */
    uint64_t shuffle_seed;
    int threads; /* Of all this process's ranks. */
} cpu_backend;

fata_status cpu_program_load(backend *b, const plan *p, void *const *addresses,
                             const program_options *options, program **out, fata_error *err);
void cpu_program_unload(program *p);
fata_status cpu_program_run(program *p, step_state *state, step_fn on_step, void *user,
                            fata_error *err);
fata_status cpu_program_task_times(program *p, task_time *times, fata_error *err);
fata_status cpu_program_call(program *p, void *const *addresses, void *stream, fata_error *err);
fata_status cpu_program_wait(program *p, void *stream, fata_error *err);
fata_status cpu_program_time_calls(program *p, void *const *addresses, int sets, double *ns,
                                   fata_error *err);

#endif
