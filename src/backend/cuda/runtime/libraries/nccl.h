/* The part of NCCL that Fata uses: sends and receives on a stream. */
#ifndef FATA_CUDA_RUNTIME_LIBRARIES_NCCL_H
#define FATA_CUDA_RUNTIME_LIBRARIES_NCCL_H

#include "base/peers.h"

/* The file that it was loaded from, or NULL. */
const char *nccl_find(void);

/* With this rank's GPU current. All processes call it, and each needs a GPU of its own. */
fata_status nccl_open(const peers *processes, void **communicator, fata_error *err);
/* Ends whatever is still queued, and waits for no peer. */
void nccl_close(void *communicator);

fata_status nccl_queue(void *communicator, const peer_message *messages, int count, void *stream,
                       fata_error *err);

#endif
