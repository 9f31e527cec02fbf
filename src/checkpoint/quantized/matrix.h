/* Finds the tensors of a quantised matrix in a checkpoint, and checks everything that repack.c
 * relies on. */
#ifndef FATA_CHECKPOINT_QUANTIZED_MATRIX_H
#define FATA_CHECKPOINT_QUANTIZED_MATRIX_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/quantized/config.h"
#include "checkpoint/quantized/repack.h"

/* Whether the checkpoint stores the module's matrix quantised. Temporary names are allocated in
 * `a`. */
bool quantized_is_stored(const checkpoint *c, const quantized_scheme *s, const char *module,
                         arena *a);

/* Fills `m`. The caller sets `outputs` and `inputs`, and zeroes the rest. `m->order` lives in
 * `a`. */
fata_status quantized_find(const checkpoint *c, const quantized_scheme *s, const char *module,
                           arena *a, quantized_matrix *m, fata_error *err);

/* The format of a tensor that is GGUF's quantised blocks; else FORMAT_PLAIN. `c` may be NULL. */
format_kind quantized_blocks_format(const checkpoint *c, const char *name);
/* As quantized_find, for such a tensor. */
fata_status quantized_find_blocks(const checkpoint *c, const char *name, quantized_matrix *m,
                                  fata_error *err);

#endif
