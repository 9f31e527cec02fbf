/* Tells which kernels are far above their floor. */
#ifndef FATA_CUDA_CODEGEN_WARNINGS_H
#define FATA_CUDA_CODEGEN_WARNINGS_H

#include "backend/cuda/cuda.h"

/* As `warn` in compile_target. Only tile programs are judged. */
void cuda_warn(const void *device, const mugraph *m, strbuf *out);

#endif
