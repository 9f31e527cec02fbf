#include "engine/state/step_state.h"

#include "base/util.h"
#include "ir/shape.h"

_Static_assert((int)STEP_FIELDS == (int)STEP_FIELD_COUNT, "a step's descriptor has every field");

void state_set_row(step_state *s, int row, int request, int position, int token, int remaining) {
    s->fields[STEP_TOKEN][row] = token;
    s->fields[STEP_POSITION][row] = position;
    s->fields[STEP_REQUEST][row] = request;
    s->remaining[row] = remaining;
    s->source[row] = STEP_ARGMAX;
}

step_state state_idle(void) {
    step_state s = {0};
    for (int row = 0; row < STEP_ROWS; row++) {
        state_set_row(&s, row, STEP_IDLE, STEP_IDLE, 0, 0);
    }
    return s;
}

int state_most_remaining(const step_state *s) {
    int most = 0;
    for (int row = 0; row < STEP_ROWS; row++) {
        most = MAX(most, s->remaining[row]);
    }
    return most;
}
