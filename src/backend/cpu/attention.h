/* The loop nest for a step's attention, which streams the cache past a few queries. */
#ifndef FATA_CPU_ATTENTION_H
#define FATA_CPU_ATTENTION_H

#include "backend/cpu/eval.h"
#include "ir/forms.h"

int64_t attention_scratch_floats(const block_graph *b, const attention_form *form);
/* After the block's appends. */
void attention_run(const task_context *c, const attention_form *form);

#endif
