/* A host copy of a tensor's memory, with its gaps and pages. `pages` has the elements of the page
 * table, and is not read unless the layout is paged. */
#ifndef FATA_COMPILE_IMAGE_H
#define FATA_COMPILE_IMAGE_H

#include "ir/block.h"

/* Memory full of this byte is NaN in each real type. */
enum { IMAGE_POISON = 0xff };

/* A paged tensor has a page for each entry of its table. */
int64_t image_bytes(const tensor_layout *layout);
/* Where the element with this row-major place lies, in elements. */
int64_t image_offset(const tensor_layout *layout, const double *pages, int64_t flat);
/* Fills in all elements, row-major. */
void image_read(const tensor_layout *layout, const double *pages, const void *image,
                double *values);

#endif
