/* The plan level: which worker runs which block, what each waits for, and where edges lie.
 *
 * A step ends when every worker has finished its list, and only then does the next begin. So only
 * a loader's reads of weights ever cross from one step into another. */
#ifndef FATA_PLAN_PLAN_H
#define FATA_PLAN_PLAN_H

#include "ir/mugraph.h"

enum {
    NO_BUFFER = -1,
    /* A tag is a byte that is never 0. Even and odd steps each use half of its values, one for each
     * use of a buffer. */
    MAX_BUFFER_USES = 127,
    BUFFER_ALIGNMENT = 256,
    EDGE_WORD_BYTES = 4,
};

static inline int64_t edge_element_bytes(const tensor_layout *edge) {
    return dtype_is_half(edge->type) ? 2 : edge->exact ? 2 * EDGE_WORD_BYTES : EDGE_WORD_BYTES;
}

typedef LIST(int) id_list;

typedef struct {
    int kernel, block;
    int worker, place; /* It is lists[worker].tasks.at[place]. */
    id_list waits;     /* Events. */
} task;

/* The tasks that write what some task reads of one tensor. */
typedef struct {
    int tensor;
    id_list producers;
    /* The reader is sure to read every word of the tensor. See clocks.h for why that matters. */
    bool whole;
} event;

/* What a task needs streamed through its worker's ring. */
typedef struct {
    int task;
    int slots; /* The task takes at least this many slots, one at a time. */
    /* Its addresses depend on the experts' routing, which the loader must wait for. */
    bool routed;
} load;

typedef struct {
    id_list tasks;
    LIST(load) loads;
} worker_list;

/* A part of the workspace. Edges of one size and spacing reuse it in turn. */
typedef struct {
    int64_t offset_bytes, size_bytes;
    id_list tensors; /* In the order of their turns, which gives each its tag. */
} buffer;

typedef struct {
    const mugraph *mugraph;
    const mugraph *fused; /* The same, before it was widened. The verifier reads this one. */
    int worker_count;     /* Of all ranks. Each has an equal run of them. */
    int ring_slots;
    LIST(task) tasks; /* By kernel, then by block. */
    int *first_task;  /* Of each kernel, and one past the last. */
    LIST(event) events;
    worker_list *lists;
    /* A fenced stage starts after all earlier ones have ended. State has no tags, so it is handed
     * over this way. */
    bool *fenced;
    LIST(buffer) buffers;
    int *buffer_of; /* Of each tensor, or NO_BUFFER. */
    int64_t workspace_bytes;
} plan;

/* What the planner knows of a back end. */
typedef struct {
    int workers;    /* Of one rank. */
    int ring_slots; /* 0 without a ring. */
    /* By block graph: the load of each of its tasks, with `task` unused and 0 slots for none. May
     * be NULL. */
    const load *loads;
} plan_target;

/* `m` has passed mugraph_check, and must outlive the plan, which lives in `a`. */
fata_status plan_build(const mugraph *m, const plan_target *target, arena *a, plan *out,
                       fata_error *err);

/* Proves that no wait can deadlock, loaders and rings included; that every read follows its
 * write; and that no buffer is overwritten before its last reader is done. */
fata_status plan_check(const plan *p, fata_error *err);
void plan_print(const plan *p, strbuf *out);

/* The error of a back end whose wait has run out. */
fata_status plan_timed_out(const plan *p, int task_id, int limit_ms, fata_error *err);

/* Whether the edge has the size and the spacing of the buffer's first. */
bool plan_buffer_suits(const plan *p, const buffer *b, int tensor);
/* The address of a tensor, given those of the inputs and outputs, and the workspace of its rank. */
void *plan_address(const plan *p, int tensor, void *const *addresses, char *workspace);
/* An edge's place among the tensors of its buffer. */
int plan_buffer_turn(const plan *p, int tensor);

static inline const mu_kernel *plan_kernel(const plan *p, int task_id) {
    return &p->mugraph->kernels.at[p->tasks.at[task_id].kernel];
}

static inline int plan_rank_workers(const plan *p) {
    return p->worker_count / mugraph_ranks(p->mugraph);
}

/* Whether kernel `k` is the first of a fenced stage. */
static inline bool plan_fence_before(const plan *p, int k) {
    const mu_kernel *kernel = &p->mugraph->kernels.at[k];
    return k > 0 && kernel->stage != kernel[-1].stage && p->fenced[kernel->stage];
}

#endif
