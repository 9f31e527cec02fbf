/* The loop nests for attention: a step's, which streams the cache past a few queries, and a
 * prefill chunk's, which is two blocked products. */
#ifndef FATA_CPU_ATTENTION_H
#define FATA_CPU_ATTENTION_H

#include "backend/cpu/eval.h"
#include "ir/forms.h"

int64_t attention_scratch_floats(const block_graph *b, const attention_form *form);
/* After the block's appends. */
void attention_run(const task_context *c, const attention_form *form);

int64_t attention_prefill_scratch_floats(const block_graph *b, const attention_form *form);
/* How many of a prefill chunk's rows share one read of the cache. */
int64_t attention_prefill_rows(const block_graph *b, const attention_form *form);
/* Queries share a read even where their limits differ. The positions have one split. */
void attention_run_prefill(const task_context *c, const attention_form *form);

#endif
