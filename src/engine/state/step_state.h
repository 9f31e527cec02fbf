/* The host's side of a step's descriptor. */
#ifndef FATA_ENGINE_STATE_STEP_STATE_H
#define FATA_ENGINE_STATE_STEP_STATE_H

#include "plan/step.h"

/* A state whose rows are all idle. */
step_state state_idle(void);
void state_set_row(step_state *s, int row, int request, int position, int token, int remaining);
/* The most tokens that any row may still produce. */
int state_most_remaining(const step_state *s);

#endif
