/* What fata_loop_open and fata_compile share. */
#ifndef FATA_API_LOOP_H
#define FATA_API_LOOP_H

#include "backend/backend.h"

/* The same device, for a model's kind of kernel over the caller's weights as they lie. */
static inline compile_target target_for_loops(compile_target target) {
    target.fuse.copies_weights = false;
    return target;
}

/* Whether the program is a step that can feed itself. */
fata_status loop_check(const graph *g, fata_error *err);

#endif
