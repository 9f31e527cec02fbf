/* Settles what code is generated for. */
#ifndef FATA_CUDA_CODEGEN_TARGET_H
#define FATA_CUDA_CODEGEN_TARGET_H

#include "backend/cuda/cuda.h"

/* Picks the defaults for a card, and applies FATA_CUDA_TARGET, which can only ask for less of it.
 */
fata_status target_settle(int arch, int sms, int shared_bytes, cuda_device *out, fata_error *err);

#endif
