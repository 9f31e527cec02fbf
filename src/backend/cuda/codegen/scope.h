/* What the emitter's two halves, values and fetches, share. */
#ifndef FATA_CUDA_CODEGEN_SCOPE_H
#define FATA_CUDA_CODEGEN_SCOPE_H

#include "backend/cuda/codegen/emitter.h"

/* One pair of braces. */
struct scope {
    scope *outer;
    index_set binds;
    bool by_lane;  /* Within a loop in which lanes differ. */
    bool unrolled; /* It is a short reducer's loop. */
    const lane_loop *loop;
    const char **names; /* By node. */
    LIST(fetch) fetched;
};

/* The text of a node that needs no further statement, or NULL. */
const char *scope_lookup(emitter *e, expr_id id);

/* How a team deals a reducer's terms to its lanes, or NULL if that takes a loop of unknown length.
 */
const lane_loop *reducer_loop(emitter *e, const expr *reducer);

/* Opens an unrolled loop over a short reducer's index. */
void emit_terms(emitter *e, int index, int step);

#endif
