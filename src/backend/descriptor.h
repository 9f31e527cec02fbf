/* The host's side of a step's descriptor: filling it in, and packing it for a bucket. Each function
 * takes time only for the rows that it is about. */
#ifndef FATA_BACKEND_DESCRIPTOR_H
#define FATA_BACKEND_DESCRIPTOR_H

#include <stddef.h>

#include "ir/mugraph.h"
#include "plan/step.h"

enum { STEP_HEAD_WORDS = offsetof(step_state, remaining) / sizeof(int) };

/* The shape that the step inputs of a µGraph have. */
step_shape step_shape_of(const mugraph *m);

/* Leaves no rows, no outputs and no end ids. */
void step_clear(step_state *s);
/* `request` is the row's slot in the KV cache. */
void step_add_row(step_state *s, int request, int position, int token);
/* Makes the last row an output, for at most `remaining` tokens. */
void step_add_output(step_state *s, int remaining, int source, bool ends);
/* The most tokens that any output may still give. */
int step_most_remaining(const step_state *s);

/* The rows and outputs in use. */
static inline step_shape step_used(const step_state *s) {
    return (step_shape){.rows = s->rows, .outputs = s->outputs};
}

/* A packed descriptor is a step_state that is compiled with the shape's two sizes. */
static inline int step_field_offset(step_shape sizes, int field) {
    return STEP_HEAD_WORDS + 3 * sizes.outputs + field * sizes.rows;
}

static inline int step_words(step_shape sizes) {
    return step_field_offset(sizes, STEP_FIELDS);
}

/* Fills in step_words of `words`. The shape must hold all that is in use, and the rest is idle. */
void step_pack(const step_state *s, step_shape sizes, int *words);
/* Reads what was packed with the shape step_used. */
void step_unpack(const int *words, step_state *s);

#endif
