/* Finds a quantised matrix's tensors in a checkpoint, and checks all that reading relies on. */
#ifndef FATA_CHECKPOINT_QUANTIZED_MATRIX_H
#define FATA_CHECKPOINT_QUANTIZED_MATRIX_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/quantized/config.h"
#include "checkpoint/quantized/repack.h"

/* Whether the checkpoint has the module's matrix as codes. Names are made in `a`. */
bool quantized_is_stored(const checkpoint *c, const quantized_scheme *s, const char *module,
                         arena *a);

/* The caller sets `outputs` and `inputs`, and zeroes the rest. The order lives in `a`. */
fata_status quantized_find(const checkpoint *c, const quantized_scheme *s, const char *module,
                           arena *a, quantized_matrix *m, fata_error *err);

#endif
