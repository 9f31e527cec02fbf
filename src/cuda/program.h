/* A plan, compiled and laid out on a GPU. The calls are those of backend_calls. */
#ifndef FATA_CUDA_PROGRAM_H
#define FATA_CUDA_PROGRAM_H

#include "cuda/cuda.h"
#include "cuda/driver.h"

typedef struct {
    backend base;
    const driver *cu;
    cuda_device device;
    int handle;
    void *context, *stream;
    void *tools; /* The module of device/tools.cuh, once it is needed. */
} cuda_backend;

/* Makes the GPU current on this thread. */
fata_status cuda_enter(const cuda_backend *gpu, fata_error *err);
/* Compiles a source, or takes it from the cache, and loads it. */
fata_status cuda_load_module(const cuda_backend *gpu, const char *source, void **module,
                             fata_error *err);

fata_status cuda_program_load(backend *b, const plan *p, void *const *addresses,
                              const program_options *options, program **out, fata_error *err);
void cuda_program_unload(program *p);
fata_status cuda_program_run(program *p, step_state *state, step_fn on_step, void *user,
                             fata_error *err);
fata_status cuda_program_task_times(program *p, task_time *times, fata_error *err);

#endif
