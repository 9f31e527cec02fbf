/* The precompiled SIMD routines that CPU tasks are made of. A result's bits never depend on how
 * many rows are computed beside it. */
#ifndef FATA_CPU_SIMD_SIMD_H
#define FATA_CPU_SIMD_SIMD_H

#include "base/dtype.h"
#include "ir/ops.h"
#include "quant/qblock.h"

/* Stored reals, with no promise of alignment. */
typedef struct {
    dtype type;
    const char *bytes;
    int64_t pitch; /* In elements. */
    int64_t rows, columns;
    int64_t ahead_bytes; /* Reading an element asks for the memory that lies this far on. */
} matrix;

/* A matrix of qblocks, or a stack of them. */
typedef struct {
    weight_format format;
    const char *qblocks;
    int64_t pitch; /* In elements. */
} coded_matrix;

/* For rows that follow each other in memory. */
enum { STREAM_AHEAD_BYTES = 2048 };

typedef struct {
    float *at;
    int64_t pitch;
} float_rows;

enum {
    /* A product is best cut into multiples of these. */
    GEMM_ROWS = 6,
    GEMM_COLUMNS = 64,
    /* The part of a matrix that is widened at a time. */
    GEMM_BLOCK_COLUMNS = 2 * GEMM_COLUMNS,
    GEMM_BLOCK_DEPTH = 384,
    GEMM_PANEL_FLOATS = GEMM_BLOCK_COLUMNS * GEMM_BLOCK_DEPTH,
};

/* out = x w, for `count` rows. */
typedef struct {
    matrix w;
    bool transposed; /* w is [N, K]. */
    float_rows x;
    int count;
    float_rows out;
    bool adds;     /* To what `out` holds. */
    float *panels; /* Scratch, of GEMM_PANEL_FLOATS. */
} gemm_job;

typedef struct {
    const char *name;
    void (*apply_real)(op_kind op, float *out, const float *const *args, int count);
    void (*apply_integer)(op_kind op, int64_t *out, const int64_t *const *args, int count);
    void (*widen)(dtype type, const char *from, float *to, int count);
    /* `offset` is as in qblocks_value. */
    void (*decode)(const coded_matrix *w, int64_t offset, int64_t count, float *to);
    float (*sum)(const float *x, int count);
    /* NaN if any is. */
    float (*max)(const float *x, int count);
    /* Replaces x by exp(x - shift). */
    void (*exp_shifted)(float *x, float shift, int count);
    /* out[r][j] = x[r] . w[j], for `count` rows r. */
    void (*dot_rows)(const matrix *w, float_rows x, int count, float_rows out);
    /* out[r] += the sum over j of x[r][j] w[j]. */
    void (*add_rows)(const matrix *w, float_rows x, int count, float_rows out);
    /* For many rows. A result's bits do not depend on the columns beside it either. */
    void (*gemm)(const gemm_job *job);
} simd_routines;

extern const simd_routines simd_portable, simd_avx2, simd_avx512;

/* "avx512", "avx2" or "portable"; NULL picks the widest. Returns NULL if this CPU lacks it. */
const simd_routines *simd_find(const char *name);

#endif
