/* The descriptor of one step of decoding, and how one step leads to the next. The host and the
 * device compile this same text, so it includes nothing. */
#ifndef FATA_PLAN_STEP_H
#define FATA_PLAN_STEP_H

enum {
    STEP_ROWS = 16,
    STEP_FIELDS = 3, /* Token, position and request, in the order of step_field. */
    STEP_END_IDS = 14,
    STEP_IDLE = -1,   /* The position and the request of a row with no work. */
    STEP_ARGMAX = -1, /* The row's next token is the graph's argmax. */
    STEP_SAMPLED = -2,
    /* Errors, which stand in place of a row's token and end the row. */
    STEP_NOT_FINITE = -3,
    STEP_ALL_BANNED = -4,
};

typedef struct {
    int fields[STEP_FIELDS][STEP_ROWS];
    int remaining[STEP_ROWS]; /* The tokens that a row may still produce; 0 when it is idle. */
    int ends[STEP_ROWS];      /* Whether an end-of-sequence id stops the row. */
    /* Where the row's next token comes from: STEP_ARGMAX (also for an idle row), STEP_SAMPLED, or a
     * given token. */
    int source[STEP_ROWS];
    int end_ids[STEP_END_IDS];
    int end_id_count;
    int steps_left; /* The steps left in this run. 0 stops the run. */
} step_state;

#ifdef __CUDACC__
#define STEP_FUNCTION static __device__ __forceinline__
#else
#define STEP_FUNCTION static inline
#endif

STEP_FUNCTION int step_is_end(const step_state *s, int row, int token) {
    int found = 0;
    for (int i = 0; i < s->end_id_count; i++) {
        found |= s->end_ids[i] == token;
    }
    return found && s->ends[row];
}

/* Gives a row the token that it has produced. Returns whether the row goes on. */
STEP_FUNCTION int step_advance(step_state *s, int row, int token) {
    if (s->remaining[row] <= 1 || token < 0 || step_is_end(s, row, token)) {
        s->fields[0][row] = 0;
        s->fields[1][row] = STEP_IDLE;
        s->fields[2][row] = STEP_IDLE;
        s->remaining[row] = 0;
        s->source[row] = STEP_ARGMAX;
        return 0;
    }
    s->fields[0][row] = token;
    s->fields[1][row]++;
    s->remaining[row]--;
    return 1;
}

#endif
