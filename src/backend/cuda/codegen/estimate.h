/* The GPU's cost model. */
#ifndef FATA_CUDA_CODEGEN_ESTIMATE_H
#define FATA_CUDA_CODEGEN_ESTIMATE_H

#include "ir/mugraph.h"

/* As estimate_ns of compile_target. */
double cuda_estimate_ns(const void *device, const block_graph *b, const launch_shape *launch);

#endif
