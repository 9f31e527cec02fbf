/* Stacks that are excerpts of another tensor (see weight_excerpt). The host cuts each matrix out as
 * it is loaded. Bands come out plain, since a product may sum across their quantisation groups, and
 * an adapter of their matrix is merged into them. Columns keep their MXFP4 codes. */
#ifndef FATA_MODEL_EXCERPT_H
#define FATA_MODEL_EXCERPT_H

#include "model/stored.h"

/* Both fill the type, the format and the parts of `w`. `whole` is the matrix that has the bands. */
fata_status excerpt_find_bands(const weight_store *store, const stored_matrix *whole,
                               found_weight *w, arena *a, fata_error *err);
fata_status excerpt_find_columns(const weight_store *store, found_weight *w, arena *a,
                                 fata_error *err);

#endif
