/* How the GPUs of several processes reach each other: by mapping memory, or by messages. */
#ifndef FATA_CUDA_RUNTIME_LINK_H
#define FATA_CUDA_RUNTIME_LINK_H

#include "backend/cuda/runtime/context.h"
#include "plan/traffic.h"

/* Chooses between mapped memory, NCCL and MPI. NCCL needs `distinct` GPUs. */
fata_status link_open(cuda_backend *gpu, bool may_map, bool distinct, fata_error *err);
void link_close(cuda_backend *gpu);
const char *link_name(const cuda_backend *gpu);

/* Allocates zeroed memory on every rank, and fills in each one's address in this process. Release
 * it after a failure too. */
fata_status link_allocate(cuda_backend *gpu, int64_t bytes, void **addresses, fata_error *err);
/* Memory must not be freed while it is mapped. So unless all ranks release theirs `together`, or if
 * one is lost, this rank's own is left to the end of the process. */
void link_release(cuda_backend *gpu, void **addresses, bool together);

/* Sends and receives after the work that is queued on the stream. Returns when the messages have
 * arrived. */
fata_status link_exchange(cuda_backend *gpu, const message_list *messages, fata_error *err);

#endif
