/* Stands in for the part of cuBLASLt that Fata uses. The host can reach the emulator's memory. */
#include <stdlib.h>

#include "base/arena.h"
#include "base/dtype.h"
#include "base/util.h"

#define API __attribute__((visibility("default")))

enum { TRANSPOSES_FIRST = 3, INVALID_VALUE = 7 };

typedef struct {
    dtype type;
    int64_t rows, columns, pitch; /* Column-major. */
} layout;

typedef struct {
    float alpha;
    const void *first, *second;
    void *result;
    layout a, b, d;
} matmul;

int emu_queue_call(void *stream, void (*call)(const void *), const void *argument, size_t bytes);

API int cublasLtCreate(int **out) {
    *out = xcalloc(1, sizeof **out);
    return 0;
}

API int cublasLtDestroy(void *made) {
    free(made);
    return 0;
}

/* A description only holds whether the first matrix is transposed. */
API int cublasLtMatmulDescSetAttribute(int *transposes, int which, const int *value) {
    *transposes = which == TRANSPOSES_FIRST ? *value : *transposes;
    return 0;
}

API int cublasLtMatrixLayoutCreate(layout **out, int type, int64_t rows, int64_t columns,
                                   int64_t pitch) {
    if (pitch < rows) {
        return INVALID_VALUE;
    }
    *out = xcalloc(1, sizeof **out);
    **out = (layout){type == 14  ? DTYPE_BF16
                     : type == 2 ? DTYPE_F16
                                 : DTYPE_F32,
                     rows, columns, pitch};
    return 0;
}

API int cublasLtMatmulPreferenceSetAttribute(void) {
    return 0;
}

#define ALIAS(name, of) API extern __typeof__(of)(name) __attribute__((alias(#of)))
ALIAS(cublasLtMatmulDescCreate, cublasLtCreate);
ALIAS(cublasLtMatmulPreferenceCreate, cublasLtCreate);
ALIAS(cublasLtMatmulDescDestroy, cublasLtDestroy);
ALIAS(cublasLtMatmulPreferenceDestroy, cublasLtDestroy);
ALIAS(cublasLtMatrixLayoutDestroy, cublasLtDestroy);

API int cublasLtMatmulAlgoGetHeuristic(void *handle, const int *transposes, const layout *a,
                                       const layout *b, const layout *c, const layout *d,
                                       void *limits, int most, void *results, int *found) {
    (void)handle, (void)c, (void)limits, (void)most, (void)results;
    *found = *transposes && a->type == b->type && (d->type == a->type || d->type == DTYPE_F32) &&
             a->rows == b->rows && a->columns == d->rows && b->columns == d->columns;
    return 0;
}

static void multiply(const void *argument) {
    const matmul *m = argument;
    for (int64_t j = 0; j < m->d.columns; j++) {
        for (int64_t i = 0; i < m->d.rows; i++) {
            double sum = 0;
            for (int64_t k = 0; k < m->a.rows; k++) {
                sum += dtype_load(m->a.type, m->first, i * m->a.pitch + k) *
                       dtype_load(m->b.type, m->second, j * m->b.pitch + k);
            }
            dtype_store(m->d.type, m->result, j * m->d.pitch + i, m->alpha * sum);
        }
    }
}

API int cublasLtMatmul(void *handle, void *product, const float *alpha, const void *first,
                       const layout *a, const void *second, const layout *b, const float *beta,
                       void *added, void *c, void *result, const layout *d, void *algorithm,
                       void *workspace, size_t workspace_bytes, void *stream) {
    (void)handle, (void)product, (void)added, (void)c, (void)algorithm, (void)workspace;
    (void)workspace_bytes;
    matmul m = {*alpha, first, second, result, *a, *b, *d};
    return *beta != 0 || emu_queue_call(stream, multiply, &m, sizeof m) ? INVALID_VALUE : 0;
}
