/* Whole CUDA sources. cuda.h declares that of a plan. */
#ifndef FATA_CUDA_EMIT_H
#define FATA_CUDA_EMIT_H

#include "base/strbuf.h"

/* The kernels of device/tools.cuh. */
void cuda_emit_tools(strbuf *source);

#endif
