/* Copies to a GPU. Large copies go through pinned memory, which several threads fill: the driver's
 * own staging has one thread, and so takes a mapped file's page faults one by one. */
#ifndef FATA_CUDA_RUNTIME_UPLOAD_H
#define FATA_CUDA_RUNTIME_UPLOAD_H

#include "backend/cuda/runtime/context.h"

fata_status cuda_upload(backend *b, void *to, const void *from, int64_t bytes, fata_error *err);
void cuda_upload_close(cuda_backend *gpu);

#endif
