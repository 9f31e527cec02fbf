/* What the host and the kernel share. Both compile this same text, after the headers that it
 * includes. */
#ifndef FATA_CUDA_DEVICE_ABI_H
#define FATA_CUDA_DEVICE_ABI_H

#ifndef __CUDACC__
#include "backend/sampling.h"
#include "plan/step.h"
#endif

enum {
    /* Consumers, which run tasks. The loaders come next, and a model's last warp is the
     * watchdog. */
    WARPS = 8,
    CONSUMERS = WARPS * 32,
    /* With at most two, each loader fills a slot in every round of attention, so none can fall a
     * step behind the descriptor. */
    MOST_LOADERS = 2,
    /* A thirteenth warp would cost every thread a quarter of its registers. */
    MOST_CALL_LOADERS = 4,
    MAX_WORKERS = 256, /* Of a rank. */
    MOST_RANKS = 8,
    NARROW_ROWS = 16, /* The most that the tuned attention takes at once. */

    /* Of L2. A sector is the least that it moves. */
    LINE_BYTES = 128,
    SECTOR_BYTES = 32,

    /* A slot of the ring holds eight strips, such as 2 KB of each of eight matrix rows. The padding
     * avoids bank conflicts. */
    STRIPS = 8,
    STRIP_BYTES = 2048,
    STRIP_PAD_BYTES = 32, /* A copy that starts inside a sector streams 4% slower. */
    OPERAND_PAD_BYTES = 16,
    PLAIN_SLOT_BYTES = STRIPS * (STRIP_BYTES + STRIP_PAD_BYTES),
    /* Shared memory beside the ring and the tasks' scratch. */
    BOOKKEEPING_BYTES = 1024,

    /* A task's record is words: these two, then its parameters. An edge is one word, its offset in
     * the workspace plus its tag; other memory is two, its address. A model's step inputs take
     * none. */
    RECORD_CODE = 0,
    RECORD_BLOCK = 1,
    RECORD_PARAMS = 2,
    /* Codes that are no block graph. Their RECORD_BLOCK counts the step's barriers. */
    CODE_FENCE = -1,   /* Arrive, and wait for all. */
    CODE_ARRIVE = -2,  /* The step's last barrier, for which only one worker waits... */
    CODE_ADVANCE = -3, /* ...which then publishes the next step. */
    CODE_PHASE = -4,   /* As CODE_FENCE, among the workers of one rank. */

    /* A wide step's record is a job. Its RECORD_BLOCK is the worker that takes the first tile, and
     * each parameter is an address. The first four here are for its loaders. */
    JOB_PLACE = 2, /* The consumers' record of the job. */
    JOB_READY = 3, /* The record that they must have reached first, or -1... */
    JOB_FRESH = 4, /* ...and the one for positions that this step appends. */
    JOB_MAPS = 5,  /* Its first tensor map. */
    JOB_PARAMS = 6,
    RECORDS_AHEAD = 4,
    RING_ENTRIES = 32, /* The most slots in one of a wide step's rings: one a lane. */
    TILES_AHEAD = 16,  /* That a loader may have told to warps which take tiles in turn. */
    WIDE_BOOKKEEPING_BYTES = BOOKKEEPING_BYTES + 256,

    MOST_ARGUMENT_BYTES = 4096, /* Of a kernel. */
    MOST_LAUNCH_TENSORS = 384,  /* Of a kernel that is a launch of its own. */
    TENSOR_MAP_BYTES = 128,

    TAGS_A_STEP = 127,
    MAILBOX_STEPS = 128,
    MAILBOX_PENDING = -2,
};

/* The epoch and the counters start just below their wrap-around, so that every program tests it. */
enum { FIRST_EPOCH = -4 };

/* In device memory. The words that are polled lie on lines of their own. */
typedef struct {
    unsigned epoch; /* Counts the steps that ended since the workspace was zeroed. */
    unsigned pad1[32];
    unsigned arrivals;
    unsigned pad2[32];
    unsigned samplers; /* Workers that have ended this step's tasks, in a step that samples. */
    unsigned pad3[32];
    unsigned long long tallies[2][MAX_WORKERS][2];
    int drawn[MOST_STEP_OUTPUTS];
    unsigned fault;
    int stuck[MAX_WORKERS];      /* After a fault: one past the record that each worker was at. */
    unsigned passed[MOST_RANKS]; /* The barriers that each rank has reached. It writes them here. */
    unsigned pad4[19];
    step_state step; /* Last, since its size is the bucket's. */
} control_block;

/* In pinned host memory. It is followed by the tokens, and then by the token_scores. Each is
 * [MAILBOX_STEPS, the bucket's outputs], by the steps that are left after that one. */
typedef struct {
    int stop; /* From the host. */
    int fault;
    int pad[30];
} mailbox;

STEP_FUNCTION int *mailbox_tokens(mailbox *m, int outputs, int steps_left) {
    return (int *)(m + 1) + (long long)steps_left * outputs;
}

STEP_FUNCTION token_scores *mailbox_scores(mailbox *m, int outputs, int steps_left) {
    return (token_scores *)mailbox_tokens(m, outputs, MAILBOX_STEPS) +
           (long long)steps_left * outputs;
}

/* One worker's records in one launch. A wide step has one for each ring, which all workers share.
 */
typedef struct {
    int first_task, end_task, first_load, end_load;
} record_range;

typedef struct {
    unsigned long long begin_ns, end_ns;
    unsigned cycles, wait_cycles, load_cycles, unused;
} task_clock;

typedef struct {
    control_block *control;
    mailbox *host;
    const unsigned *records;
    const record_range *ranges;
    char *workspace;
    const void *maps;       /* Of a wide step. */
    int step_records;       /* Likewise: the consumers' records in a step. */
    const int *next_tokens; /* May be null. */
    sampler_memory sampler;
    task_clock *clocks; /* By record, and in a wide step then by worker. */
    int barriers;       /* In a step. */
    int loops;          /* Else the launch is one stage of one step. */
    int timeout_ms;
    int rank;
    char *workspaces[MOST_RANKS];
    control_block *controls[MOST_RANKS];
} launch_args;

/* Of a called program, in device memory. */
typedef struct {
    unsigned arrivals;
    unsigned pad[31];
    unsigned calls[MAX_WORKERS];
} call_control;

/* Its argument is this, and then the address of each input and output. */
typedef struct {
    char *workspace; /* Starts zeroed. */
    call_control *control;
    int *fault; /* Host memory: one past the kernel that timed out. */
    long long patience_cycles;
    int timeout_ms, unused;
} call_head;

/* The argument of a kernel that is a launch of its own is its tensor maps, then this, and then the
 * address of each parameter. */
typedef struct {
    int *fault; /* As in call_head. */
    long long patience_cycles;
    int kernel, is_alone; /* Its number, and whether its call has no other launch. */
} tiles_head;

#endif
