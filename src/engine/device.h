/* Opens the back end that a caller names. */
#ifndef FATA_ENGINE_DEVICE_H
#define FATA_ENGINE_DEVICE_H

#include "backend/backend.h"

typedef struct {
    backend *backend;
    bool on_gpu;
    fata_error fallback; /* Why "auto" chose the CPU; else empty. */
} opened_device;

/* `name` is as in fata_model_options. */
bool device_is_auto(const char *name);
fata_status device_open(const char *name, int threads, opened_device *out, fata_error *err);
/* With `ranks` as in fata_model_options too. */
fata_status device_open_ranks(const char *name, int threads, int ranks, opened_device *out,
                              fata_error *err);
/* As one rank of an MPI job, which must have `ranks` unless that is 0. With `by_stage`, GPUs pass
 * their edges between launches. */
fata_status device_join(const char *name, int threads, int ranks, bool by_stage, opened_device *out,
                        fata_error *err);
/* Unloads the program first. Either may be missing. */
void device_close(const opened_device *d, program *loaded);
/* Tells any other processes that what this one was opening has failed. */
void device_fail(const opened_device *d);
fata_status device_check_ranks(int ranks, fata_error *err);

/* The CPU does, and so does a GPU with unified memory. */
bool device_uses_host_memory(const opened_device *d);

/* The SIMD routines that FATA_CPU_ROUTINES asks for, or NULL. */
const char *device_cpu_routines(void);

#endif
