/* Launches of the kernels that belong to no plan. They are as in backend_calls. */
#ifndef FATA_CUDA_RUNTIME_TOOLS_H
#define FATA_CUDA_RUNTIME_TOOLS_H

#include "backend/cuda/runtime/context.h"

fata_status cuda_randomize(backend *b, void *to, const random_fill *fill, fata_error *err);
fata_status cuda_read_bandwidth(backend *b, double *bytes_per_second, fata_error *err);
fata_status cuda_encode(backend *b, const matrix_slice *slice, fata_error *err);
fata_status cuda_expand(backend *b, const matrix_slice *slice, fata_error *err);
fata_status cuda_patch(backend *b, const patch_list *list, fata_error *err);

#endif
