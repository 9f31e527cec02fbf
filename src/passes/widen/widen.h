/* Turns a step's µGraph into one for many rows. A narrow kernel computes its whole operand again in
 * each block. A wide step stores it once, in the matrix's type, so that TMA can stream it:
 *
 *     narrow:  [norm, product, epilogue]
 *     wide:    [norm] [product] [sum of its groups, epilogue]
 *
 * Neighbouring kernels without a product are then joined. With `one_order`, every value keeps the
 * bits that it has in a narrow step. */
#ifndef FATA_PASSES_WIDEN_WIDEN_H
#define FATA_PASSES_WIDEN_WIDEN_H

#include "ir/mugraph.h"

/* `narrow` has passed mugraph_check. The result lives in `a`, and has the same inputs and outputs.
 */
void widen(const mugraph *narrow, int rows, bool one_order, arena *a, mugraph *out);

/* Whether the first index of a wide step's kernel counts the step's rows. */
bool widen_counts_rows(const block_graph *b, int rows);

#endif
