/* What fata_loop_open and fata_compile share. */
#ifndef FATA_API_LOOP_H
#define FATA_API_LOOP_H

#include "backend/backend.h"

/* The target for a loop: a persistent kernel like a model's, but over the caller's tensors in
 * place. */
static inline compile_target target_for_loops(compile_target target) {
    target.fuse.copies_weights = false;
    return target;
}

/* Fails unless the program is a step whose output `next` can be the tokens of the following one. */
fata_status loop_check(const graph *g, fata_error *err);

#endif
