/* Launches of the kernels that belong to no plan. All but the last are as in backend_calls. */
#ifndef FATA_CUDA_RUNTIME_TOOLS_H
#define FATA_CUDA_RUNTIME_TOOLS_H

#include "backend/cuda/runtime/context.h"

fata_status cuda_randomize(backend *b, void *to, const random_fill *fill, fata_error *err);
fata_status cuda_read_bandwidth(backend *b, double *bytes_per_second, fata_error *err);
fata_status cuda_encode(backend *b, const matrix_slice *slice, fata_error *err);
fata_status cuda_expand(backend *b, const matrix_slice *slice, fata_error *err);
/* Does not wait. The launch before it must not write the qblocks. */
fata_status cuda_queue_expand(cuda_backend *gpu, const matrix_slice *slice, fata_error *err);

#endif
