/* One way to compute a piece's value from its leaves, with each axis named by an index. */
#ifndef FATA_SEARCH_FORMULA_H
#define FATA_SEARCH_FORMULA_H

#include "ir/block.h"

enum { MAX_STEPS = 512 };

/* A real elementwise operator or a reducer; or OP_LOAD for a leaf. Has no padding bytes. */
typedef struct {
    op_kind op;
    int index; /* That a reducer binds, or the leaf's ordinal. Else 0. */
    int args[ARG_COUNT];
} formula_step;

/* Operands come before their users, at[0] is unused, and the last step is the result. */
typedef LIST(formula_step) formula;

static inline bool step_reduces(const formula_step *s) {
    return op_table[s->op].kind == CLASS_REDUCER;
}

static inline int step_arity(const formula_step *s) {
    return s->op == OP_LOAD ? 0 : op_table[s->op].arity;
}

#endif
