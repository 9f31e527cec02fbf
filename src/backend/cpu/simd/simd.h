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

/* Rows of floats or of 64-bit integers. A row that `varies` may be read to the end of its last
 * group; any other is one value. With a pitch of 0 all rows are the same. */
typedef struct {
    const void *at;
    int64_t pitch;
    bool varies;
} strip;

enum { STRIP_GROUP = 16 };

static inline int64_t strip_pitch(int64_t count) {
    return (count + STRIP_GROUP - 1) & -STRIP_GROUP;
}

/* A product is best cut into multiples of these. */
enum { GEMM_ROWS = 6, GEMM_COLUMNS = 64 };

/* A product's right operand, packed. A word is one term as a float, or two as bf16. It has room for
 * `words` in each column, and for a multiple of GEMM_COLUMNS columns. */
typedef struct {
    float *at;
    int64_t words;
    bool pairs;
} panels;

/* out = x w. The rows of x are words as those of w are, and the rows of `out` are whole groups. */
typedef struct {
    panels w;
    const char *x;
    int64_t x_pitch_bytes;
    int64_t rows, columns, depth;
    float_rows out;
    bool adds; /* To what `out` holds. */
} gemm_job;

/* One row of a product with few rows. */
typedef struct {
    const float *x;
    float *out;
    int64_t matrix; /* Where its matrix begins. The routines ignore it. */
} product_row;

typedef struct {
    matrix w;
    const product_row *rows;
    int count;
    int64_t first; /* The number of w's first row. */
    bool adds;     /* To what `out` holds. */
} dot_job;

/* For each row, out[j] = x . w[j]. */
typedef struct {
    coded_matrix w;
    int64_t offset; /* Of its first weight, as in qblocks_value; at a qblock's first column. */
    int64_t outputs, depth;
    const product_row *rows;
    int count;
    bool adds; /* To what `out` holds. */
} coded_job;

/* Rows of floats that these routines write, or read as strips, are whole groups. */
typedef struct {
    const char *name;
    /* An elementwise operator, or a cast from the other kind. `out` has the pitch of a strip. */
    void (*map_reals)(op_kind op, const strip *args, int rows, int count, float *out);
    void (*map_integers)(op_kind op, const strip *args, int rows, int count, int64_t *out);
    void (*widen)(const matrix *w, float_rows out);
    /* Likewise, but its columns lie `step` elements apart. */
    void (*widen_apart)(const matrix *w, int64_t step, float_rows out);
    /* As `widen`, but its columns become rows. */
    void (*turn)(const matrix *w, float_rows out);
    /* The elements at `first` plus each of the offsets, which are a strip's row. */
    void (*gather)(dtype type, const char *memory, int64_t first, const int64_t *offsets, int count,
                   float *to);
    void (*narrow)(dtype type, const float *from, char *to, int count);
    /* `offset` is as in qblocks_value. It writes exactly `count` floats. */
    void (*decode)(const coded_matrix *w, int64_t offset, int64_t count, float *to);
    /* Both add the sums of x y to `into`, or of x if y has no address. Only the y of columns need
     * not vary. */
    void (*sum_rows)(strip x, strip y, int rows, int count, double *into);
    void (*sum_columns)(strip x, strip y, int rows, int count, double *into);
    /* As sum_rows for at most one group, but with the bits that sum_columns gives. */
    void (*sum_short_rows)(strip x, strip y, int rows, int count, double *into);
    /* In both, a NaN is the largest. */
    float (*max)(const float *x, int count);
    void (*max_columns)(strip x, int rows, int count, float *into);
    /* Replaces x by exp((x - shift) factor), and returns the sum of that. */
    float (*weigh)(float *x, float shift, float factor, int count);
    /* For each row, out[j] = x . w[j]. */
    void (*dot_rows)(const dot_job *job);
    /* For one row, with the bits that `decode` and dot_rows give. May be NULL. */
    void (*dot_coded)(const coded_job *job);
    /* For each row, out = the sum over j of x[j] w[j]. */
    void (*add_rows)(const dot_job *job);
    /* Packs [K, N] or, if `transposed`, [N, K], as the terms and columns from these on. Pairs are
     * made of bf16, or of a strip of floats. The first term is even, and the column starts a group.
     */
    void (*pack)(const matrix *w, bool transposed, const panels *to, int64_t term, int64_t column);
    /* For many rows. A result's bits do not depend on the columns beside it either. */
    void (*multiply)(const gemm_job *job);
    /* Clears the numbers of one term that are not finite, and returns whether there were any. */
    bool (*scrub)(const panels *p, int64_t term, int64_t columns);
} simd_routines;

extern const simd_routines simd_portable, simd_avx2, simd_avx512;

/* "avx512", "avx2" or "portable"; NULL picks the widest. Returns NULL if this CPU lacks it. */
const simd_routines *simd_find(const char *name);
/* Whether these routines can multiply pairs of bf16 on this CPU. */
bool simd_has_pairs(const simd_routines *simd);

#endif
