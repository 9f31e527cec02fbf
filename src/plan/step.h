/* The descriptor of one step, and how one step leads to the next. The host and the device compile
 * this same text, so it includes nothing.
 *
 * A row is one token of one request. A request's rows are adjacent, at rising positions. An output
 * is a row that gives a next token. In a decode step, output i is row i. A prefill step has one
 * for each prompt that ends in it. */
#ifndef FATA_PLAN_STEP_H
#define FATA_PLAN_STEP_H

enum {
    MOST_STEP_ROWS = 4096,
    MOST_STEP_OUTPUTS = 256,
    STEP_REQUESTS = 256, /* The rows of a model's page table. */
    MOST_LOOP_ROWS = 16, /* Of a step that the user wrote. */
    STEP_FIELDS = 4,     /* Token, position, request and output row, as in step_field. */
    STEP_END_IDS = 14,
    STEP_IDLE = -1,   /* The position and the request of a row with no work. */
    STEP_ARGMAX = -1, /* The output's token is the graph's argmax. */
    STEP_SAMPLED = -2,
    /* Errors, which stand in place of a token and end the row. */
    STEP_NOT_FINITE = -3,
    STEP_ALL_BANNED = -4,
    /* In place of a token: the row's mask had not come, so the next step computes the row again. */
    STEP_DEFERRED = -5,
};

/* A kernel defines these as the sizes of its own bucket. */
#ifndef STEP_ROWS
#define STEP_ROWS MOST_STEP_ROWS
#define STEP_OUTPUTS MOST_STEP_OUTPUTS
#endif

/* The sizes that a step is compiled for. A decode step has as many outputs as rows. A prefill step
 * has fewer, and holds at most as many requests as outputs. */
typedef struct {
    int rows, outputs;
    int is_prefill;
} step_shape;

/* On the host, the entries past those in use are not set. On a device they are idle. */
typedef struct {
    int steps_left;    /* The steps left in this run. 0 stops the run. */
    int rows, outputs; /* In use. They come first, and still count once they have ended. */
    int end_id_count;
    int end_ids[STEP_END_IDS];
    int remaining[STEP_OUTPUTS]; /* The tokens that an output may still give; 0 when it is idle. */
    int ends[STEP_OUTPUTS];      /* Whether an end-of-sequence id stops it. */
    /* Where its token comes from: STEP_ARGMAX (also when idle), STEP_SAMPLED, or a given token. */
    int source[STEP_OUTPUTS];
    int fields[STEP_FIELDS][STEP_ROWS]; /* The last is by output, and the others by row. */
} step_state;

#ifdef __CUDACC__
#define STEP_FUNCTION static __device__ __forceinline__
#else
#define STEP_FUNCTION static inline
#endif

STEP_FUNCTION step_shape decode_shape(int rows) {
    const step_shape sizes = {rows, rows, 0};
    return sizes;
}

STEP_FUNCTION int step_row(const step_state *s, int output) {
    return (int)STEP_ROWS == (int)STEP_OUTPUTS ? output : s->fields[3][output];
}

STEP_FUNCTION int step_is_end(const step_state *s, int output, int token) {
    int found = 0;
    for (int i = 0; i < s->end_id_count; i++) {
        found |= s->end_ids[i] == token;
    }
    return found && s->ends[output];
}

/* Gives an output's row the token that it has produced. Returns whether the row goes on. */
STEP_FUNCTION int step_advance(step_state *s, int output, int token) {
    const int row = step_row(s, output);
    if (s->remaining[output] == 0 || token == STEP_DEFERRED) {
        return s->remaining[output] > 0;
    }
    if (s->remaining[output] == 1 || token < 0 || step_is_end(s, output, token)) {
        s->fields[0][row] = 0;
        s->fields[1][row] = STEP_IDLE;
        s->fields[2][row] = STEP_IDLE;
        s->remaining[output] = 0;
        s->source[output] = STEP_ARGMAX;
        return 0;
    }
    s->fields[0][row] = token;
    s->fields[1][row]++;
    s->remaining[output]--;
    return 1;
}

#endif
