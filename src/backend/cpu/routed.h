/* Contractions whose rows each pick their matrices from a stack. A pair is one row with one of its
 * choices. Pairs are sorted by their matrix, so that each is read once, and no pair's bits depend
 * on the others. */
#ifndef FATA_CPU_ROUTED_H
#define FATA_CPU_ROUTED_H

#include "backend/cpu/eval.h"
#include "ir/forms.h"

/* A step's task holds the operands of all its pairs at once. */
enum { MOST_ROUTED_PAIRS = 256 };

int64_t routed_scratch_floats(const block_graph *b, const contraction_form *form);
void routed_run(const task_context *c, const contraction_form *form);

/* Of a prefill chunk, whose stores sum over no choice. The span of its rows is already set. */
int64_t routed_prefill_scratch_floats(const block_graph *b, const contraction_form *form);
void routed_run_share(const task_context *c, const contraction_form *form, int share, int shares);

#endif
