#include "backend/cuda/runtime/libraries/cublaslt.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>

#include "backend/cuda/runtime/libraries/driver.h"
#include "backend/cuda/runtime/libraries/loader.h"
#include "base/arena.h"
#include "base/util.h"

/* cublasLtMatmulHeuristicResult_t. */
typedef struct {
    uint64_t algorithm[8];
    size_t workspace_bytes;
    int status, rest[5];
} heuristic;

// clang-format off
#define CUBLAS_CALLS(X)                                                                            \
    X(open, "cublasLtCreate", void **)                                                             \
    X(close, "cublasLtDestroy", void *)                                                            \
    X(product_new, "cublasLtMatmulDescCreate", void **, int, int)                                  \
    X(product_set, "cublasLtMatmulDescSetAttribute", void *, int, const void *, size_t)            \
    X(product_free, "cublasLtMatmulDescDestroy", void *)                                           \
    X(layout_new, "cublasLtMatrixLayoutCreate", void **, int, int64_t, int64_t, int64_t)           \
    X(layout_free, "cublasLtMatrixLayoutDestroy", void *)                                          \
    X(limits_new, "cublasLtMatmulPreferenceCreate", void **)                                       \
    X(limits_set, "cublasLtMatmulPreferenceSetAttribute", void *, int, const void *, size_t)       \
    X(limits_free, "cublasLtMatmulPreferenceDestroy", void *)                                      \
    X(choose, "cublasLtMatmulAlgoGetHeuristic", void *, void *, void *, void *, void *, void *,    \
      void *, int, heuristic *, int *)                                                             \
    X(multiply, "cublasLtMatmul", void *, void *, const float *, const void *, void *,             \
      const void *, void *, const float *, const void *, void *, void *, void *, const void *,     \
      void *, size_t, void *)
// clang-format on

typedef struct {
    CUBLAS_CALLS(DRIVER_FIELD)
} cublas_calls;

enum {
    COMPUTE_F32 = 68,
    TRANSPOSES_FIRST = 3,
    LIMIT_WORKSPACE = 1,
    LIMIT_REDUCTIONS = 3,
    LIMIT_FIRST_ALIGNMENT = 5,
    REDUCES_IN_F32 = 2,
    BEST_ALIGNMENT = 16,
};

static const int cuda_types[] = {[DTYPE_F32] = 0, [DTYPE_BF16] = 14, [DTYPE_F16] = 2};

/* Written once. `path` stays NULL without a usable library. */
static struct {
    cublas_calls calls;
    const char *path;
} loaded;

/* Has no padding bytes, so that memcmp compares it. */
typedef struct {
    gemm_shape shape;
    int rows;
    uint32_t alignment;
} gemm_key;

typedef struct {
    gemm_key key;
    void *product, *matrix, *operand, *result;
    heuristic chosen;
} gemm;

struct gemm_library {
    arena arena;
    void *handle, *stream, *workspace;
    LIST(gemm) known;
};

static void load_once(void) {
#define CUBLAS_SYMBOL(field, symbol, ...) {symbol, offsetof(cublas_calls, field)},
    static const library_symbol symbols[] = {CUBLAS_CALLS(CUBLAS_SYMBOL)};
    void *library = library_open("cublasLt", driver_newest_major());
    if (library && !library_bind(library, symbols, COUNT_OF(symbols), &loaded.calls)) {
        loaded.path = library_path(library);
    }
}

const char *gemm_path(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return loaded.path;
}

fata_status gemm_open(void *stream, void *workspace, gemm_library **out, fata_error *err) {
    if (!gemm_path()) {
        return FAIL(err, FATA_UNSUPPORTED, "no cuBLASLt was found; %s", CUDA_LIBRARY_FIX);
    }
    void *handle;
    int result = loaded.calls.open(&handle);
    if (result) {
        return FAIL(err, FATA_UNSUPPORTED, "%s does not start: status %d", loaded.path, result);
    }
    *out = xcalloc(1, sizeof **out);
    **out = (gemm_library){.handle = handle, .stream = stream, .workspace = workspace};
    return FATA_OK;
}

static void release(const gemm *p) {
    void *layouts[] = {p->matrix, p->operand, p->result};
    for (int i = 0; i < COUNT_OF(layouts) && layouts[i]; i++) {
        loaded.calls.layout_free(layouts[i]);
    }
    if (p->product) {
        loaded.calls.product_free(p->product);
    }
}

void gemm_close(gemm_library *g) {
    if (!g) {
        return;
    }
    for (int i = 0; i < g->known.count; i++) {
        release(&g->known.at[i]);
    }
    loaded.calls.close(g->handle);
    arena_free(&g->arena);
    free(g);
}

/* cuBLAS is column-major, so the matrix comes first, and transposed. */
static bool describe(const gemm_library *g, gemm *p) {
    const cublas_calls *lt = &loaded.calls;
    const gemm_shape *s = &p->key.shape;
    int type = cuda_types[s->type];
    void *limits = NULL;
    int found = 0;
    bool fails =
        lt->product_new(&p->product, COMPUTE_F32, cuda_types[DTYPE_F32]) ||
        lt->product_set(p->product, TRANSPOSES_FIRST, &(int32_t){1}, sizeof(int32_t)) ||
        lt->layout_new(&p->matrix, type, s->depth, s->outputs, s->matrix_pitch) ||
        lt->layout_new(&p->operand, type, s->depth, p->key.rows, s->operand_pitch) ||
        lt->layout_new(&p->result, cuda_types[s->result_type], s->outputs, p->key.rows,
                       s->result_pitch) ||
        lt->limits_new(&limits) ||
        lt->limits_set(limits, LIMIT_WORKSPACE, &(uint64_t){GEMM_WORKSPACE_BYTES},
                       sizeof(uint64_t)) ||
        lt->limits_set(limits, LIMIT_REDUCTIONS, &(uint32_t){REDUCES_IN_F32}, sizeof(uint32_t)) ||
        lt->limits_set(limits, LIMIT_FIRST_ALIGNMENT, &p->key.alignment, sizeof(uint32_t)) ||
        lt->choose(g->handle, p->product, p->matrix, p->operand, p->result, p->result, limits, 1,
                   &p->chosen, &found);
    if (limits) {
        lt->limits_free(limits);
    }
    return !fails && found && p->chosen.status == 0;
}

static const gemm *find(gemm_library *g, const gemm_shape *s, int rows, uintptr_t address) {
    const gemm_key *key = &(gemm_key){*s, rows, 1U << __builtin_ctzll(address | BEST_ALIGNMENT)};
    for (int i = g->known.count - 1; i >= 0; i--) {
        if (memcmp(&g->known.at[i].key, key, sizeof *key) == 0) {
            return &g->known.at[i];
        }
    }
    gemm p = {.key = *key};
    if (!describe(g, &p)) {
        release(&p);
        return NULL;
    }
    LIST_PUSH(&g->arena, g->known, p);
    return &g->known.at[g->known.count - 1];
}

bool gemm_has_kernel(gemm_library *g, const gemm_shape *s, int rows, int64_t offset_bytes) {
    return find(g, s, rows, (uintptr_t)offset_bytes) != NULL;
}

fata_status gemm_queue(gemm_library *g, const gemm_shape *s, int rows, const void *operand,
                       const void *matrix, void *result, fata_error *err) {
    const gemm *p = find(g, s, rows, (uintptr_t)matrix);
    if (!p ||
        loaded.calls.multiply(g->handle, p->product, &(float){1}, matrix, p->matrix, operand,
                              p->operand, &(float){0}, result, p->result, result, p->result,
                              p->chosen.algorithm, g->workspace, GEMM_WORKSPACE_BYTES, g->stream)) {
        return FAIL(err, FATA_DEVICE, "%s cannot multiply %d rows by %s[%" PRId64 ", %" PRId64 "]",
                    loaded.path, rows, dtype_table[s->type].name, s->outputs, s->depth);
    }
    return FATA_OK;
}
