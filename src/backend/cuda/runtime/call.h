/* A called program on a GPU. The calls are those of backend_calls. */
#ifndef FATA_CUDA_RUNTIME_CALL_H
#define FATA_CUDA_RUNTIME_CALL_H

#include "backend/cuda/runtime/kernel.h"

fata_status cuda_call_load(backend *b, const plan *p, program **out, fata_error *err);
void cuda_call_unload(program *p);
fata_status cuda_call(program *p, void *const *addresses, void *stream, fata_error *err);
fata_status cuda_call_wait(program *p, void *stream, fata_error *err);
fata_status cuda_call_time(program *p, void *const *addresses, int sets, double *ns,
                           fata_error *err);

#endif
