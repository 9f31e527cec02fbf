#include "backend/descriptor.h"

#include <assert.h>

#include "base/util.h"

_Static_assert((int)STEP_FIELDS == (int)STEP_FIELD_COUNT, "a step's descriptor has every field");

step_shape step_shape_of(const mugraph *m) {
    int rows = 0;
    int outputs = 0;
    for (const mu_tensor *t = m->tensors.at; t < m->tensors.at + m->tensors.count; t++) {
        if (t->layout.role == ROLE_STEP) {
            int *most = t->layout.field == STEP_OUTPUT_ROW ? &outputs : &rows;
            *most = MAX(*most, (int)t->layout.shape.dims[0]);
        }
    }
    if (outputs && outputs < rows) {
        return (step_shape){rows, outputs, .is_prefill = true};
    }
    return decode_shape(rows || outputs ? MAX(rows, outputs) : MOST_LOOP_ROWS);
}

void step_clear(step_state *s) {
    memset(s, 0, STEP_HEAD_WORDS * sizeof(int));
}

void step_add_row(step_state *s, int request, int position, int token) {
    s->fields[STEP_TOKEN][s->rows] = token;
    s->fields[STEP_POSITION][s->rows] = position;
    s->fields[STEP_REQUEST][s->rows++] = request;
}

void step_add_output(step_state *s, int remaining, int source, bool ends) {
    s->remaining[s->outputs] = remaining;
    s->source[s->outputs] = source;
    s->ends[s->outputs] = ends;
    s->fields[STEP_OUTPUT_ROW][s->outputs++] = s->rows - 1;
}

int step_most_remaining(const step_state *s) {
    int most = 0;
    for (int output = 0; output < s->outputs; output++) {
        most = MAX(most, s->remaining[output]);
    }
    return most;
}

static int *put(int *to, int size, const int *from, int count, int idle) {
    memcpy(to, from, (size_t)count * sizeof *to);
    for (int i = count; i < size; i++) {
        to[i] = idle;
    }
    return to + size;
}

void step_pack(const step_state *s, step_shape sizes, int *words) {
    assert(s->rows <= sizes.rows && s->outputs <= sizes.outputs);
    memcpy(words, s, STEP_HEAD_WORDS * sizeof *words);
    words = put(words + STEP_HEAD_WORDS, sizes.outputs, s->remaining, s->outputs, 0);
    words = put(words, sizes.outputs, s->ends, s->outputs, 0);
    words = put(words, sizes.outputs, s->source, s->outputs, STEP_ARGMAX);
    words = put(words, sizes.rows, s->fields[STEP_TOKEN], s->rows, 0);
    words = put(words, sizes.rows, s->fields[STEP_POSITION], s->rows, STEP_IDLE);
    words = put(words, sizes.rows, s->fields[STEP_REQUEST], s->rows, STEP_IDLE);
    put(words, sizes.rows, s->fields[STEP_OUTPUT_ROW], s->outputs, 0);
}

static const int *take(int *to, const int *from, int count) {
    memcpy(to, from, (size_t)count * sizeof *to);
    return from + count;
}

void step_unpack(const int *words, step_state *s) {
    memcpy(s, words, STEP_HEAD_WORDS * sizeof *words);
    words = take(s->remaining, words + STEP_HEAD_WORDS, s->outputs);
    words = take(s->ends, words, s->outputs);
    words = take(s->source, words, s->outputs);
    for (int field = 0; field < STEP_FIELDS; field++) {
        words = take(s->fields[field], words, s->rows);
    }
}
