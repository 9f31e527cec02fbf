/* Multiplies rows of floats by a weight matrix of a block graph, in any layout and format. */
#ifndef FATA_CPU_PRODUCT_H
#define FATA_CPU_PRODUCT_H

#include "backend/cpu/eval.h"
#include "ir/forms.h"

/* Whether the SIMD routines can read the form's matrices. */
bool product_fits(const block_graph *b, const contraction_form *form);
/* out = x by `count` of the matrix's outputs from `begin`, at the bound point. `decoded` has room
 * for QBLOCK_ROWS of its rows. */
void product_of_few_rows(const task_context *c, const contraction_form *form, expr_id weight,
                         int64_t begin, int count, float_rows x, int rows, float_rows out,
                         float *decoded);

/* The panels, and a decoded block. */
enum {
    PACKED_COLUMNS = 2 * GEMM_COLUMNS,
    PACKED_DEPTH = 384,
    PRODUCT_SCRATCH_FLOATS = 2 * PACKED_COLUMNS * PACKED_DEPTH,
};

/* Runs the job with these outputs of the matrix, at the bound point. Its panels have room for
 * PRODUCT_SCRATCH_FLOATS. */
void product_of_many_rows(const task_context *c, const contraction_form *form, expr_id weight,
                          gemm_job job, span outputs);

#endif
