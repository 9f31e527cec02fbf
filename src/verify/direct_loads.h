/* Most loads have subscripts and an offset that are linear in the indices. Such a load is checked
 * once, for all values of the indices, and its element is then found without evaluating either.
 * This shares no code with the simplifier of ir/expr.h, whose results it checks. */
#ifndef FATA_VERIFY_DIRECT_LOADS_H
#define FATA_VERIFY_DIRECT_LOADS_H

#include "ir/block.h"

/* The element's row-major place is `first` plus each index times its step. */
typedef struct {
    int64_t first, steps[MAX_INDICES];
} direct_load;

/* Returns NULL unless the load is linear, always in range, and has the offset at which the layout
 * puts its subscripts. */
const direct_load *direct_load_find(const block_graph *b, const expr *load,
                                    const tensor_layout *layout, arena *a);

#endif
