/* Prefill on a GPU: the `load`, `unload` and `call_rows` of backend_calls. */
#ifndef FATA_CUDA_RUNTIME_PREFILL_H
#define FATA_CUDA_RUNTIME_PREFILL_H

#include "backend/cuda/runtime/kernel.h"

fata_status cuda_prefill_load(backend *b, const plan *pl, program **out, fata_error *err);
void cuda_prefill_unload(program *opaque);
fata_status cuda_prefill_call(program *opaque, void *const *addresses, int rows, fata_error *err);

#endif
