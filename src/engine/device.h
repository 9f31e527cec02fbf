/* Opens the back end that a caller names. */
#ifndef FATA_ENGINE_DEVICE_H
#define FATA_ENGINE_DEVICE_H

#include "backend/backend.h"

typedef struct {
    backend *backend;
    bool on_gpu;
    fata_error fallback; /* Why "auto" chose the CPU; else empty. */
} opened_device;

/* In all of these, `name` is `device` of fata_model_options, such as "cuda:0". */
bool device_is_auto(const char *name);
fata_status device_open(const char *name, int threads, opened_device *out, fata_error *err);
/* Opens all ranks of tensor parallelism in this process. `ranks` is as in fata_model_options. */
fata_status device_open_ranks(const char *name, int threads, int ranks, opened_device *out,
                              fata_error *err);
/* Opens this process's device as one rank of an MPI job. Unless `ranks` is 0, the job must have
 * that many. With `by_stage`, GPUs exchange their results between launches and not inside the
 * kernel. */
fata_status device_join(const char *name, int threads, int ranks, bool by_stage, opened_device *out,
                        fata_error *err);
/* Unloads `loaded`, unless it is NULL, and closes the back end, if one was opened. */
void device_close(const opened_device *d, program *loaded);
/* Under MPI, tells the other ranks that this one has failed to open its model or loop. */
void device_fail(const opened_device *d);
fata_status device_check_ranks(int ranks, fata_error *err);

/* True for the CPU, and for a GPU with unified memory. */
bool device_uses_host_memory(const opened_device *d);

/* The SIMD routines that FATA_CPU_ROUTINES asks for, or NULL. */
const char *device_cpu_routines(void);

#endif
