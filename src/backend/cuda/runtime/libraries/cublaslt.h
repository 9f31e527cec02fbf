/* Large products by cuBLASLt, which is loaded at run time. */
#ifndef FATA_CUDA_RUNTIME_LIBRARIES_CUBLASLT_H
#define FATA_CUDA_RUNTIME_LIBRARIES_CUBLASLT_H

#include "backend/cuda/cuda.h"

enum { GEMM_WORKSPACE_BYTES = 32 << 20 };

typedef struct gemm_library gemm_library;

/* The library's file, or NULL if there is none. */
const char *gemm_path(void);

/* For the current context. It borrows the stream, and the workspace on the device. */
fata_status gemm_open(void *stream, void *workspace, gemm_library **out, fata_error *err);
void gemm_close(gemm_library *g);

/* Whether there is a kernel for a matrix that lies this far from an aligned address. */
bool gemm_has_kernel(gemm_library *g, const gemm_shape *s, int rows, int64_t offset_bytes);
/* Queues one product. Its kernel depends on the sizes and on the matrix's alignment alone, so equal
 * calls give equal bits. */
fata_status gemm_queue(gemm_library *g, const gemm_shape *s, int rows, const void *operand,
                       const void *matrix, void *result, fata_error *err);

#endif
