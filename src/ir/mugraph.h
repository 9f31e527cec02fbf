/* The µGraph level: kernels, each a grid of blocks that run one block graph on its tensors.
 * Kernels of equal structure share their block graph, so that code does not grow with depth. */
#ifndef FATA_IR_MUGRAPH_H
#define FATA_IR_MUGRAPH_H

#include "ir/block.h"
#include "ir/graph.h"

enum { NO_KERNEL = -1, PREFILL_ROW_INDEX = 0 };

typedef struct {
    const char *name;
    tensor_layout layout;
    node_id node; /* The graph's input, output or stored node; 0 for a partial result. */
    int writer;   /* The one kernel that writes it, or NO_KERNEL. */
    int owner;    /* The rank in whose memory it lies. */
} mu_tensor;

typedef struct {
    const char *name;
    int code;  /* Its block graph. */
    int *args; /* A tensor for each of the block graph's parameters. */
    int stage; /* Kernels of one stage do not depend on each other. */
    int owner; /* The rank that runs it. */
    /* A small kernel whose result the next stage needs only in its epilogue, such as LoRA's first
     * product. A stage of such kernels runs beside the next stage, on a few of its workers. */
    bool aside;
} mu_kernel;

/* How the kernels are launched. None of it changes a value, and 0 leaves a setting to the back end.
 */
typedef struct {
    /* Each launch is one call on the caller's tensors. Otherwise the kernel is a model's persistent
     * loop over steps. */
    bool called;
    /* For a call: each kernel is a launch of its own, whose grid the back end chooses, and edges
     * are plain memory. Only cuts that give partial results then count. */
    bool separate;
    /* For a call: the blocks in a cluster, which pass all edges through shared memory. */
    int cluster;
    /* The rows of a prefill step, and else 0. The index PREFILL_ROW_INDEX of each kernel before the
     * head counts them. Rows depend on each other only through the KV cache, and each matmul
     * outside attention has a kernel of its own. */
    int prefill_rows;
    /* The rows of a wide step, and else 0. Its edges are plain memory, a barrier ends each stage,
     * and the workers deal each kernel's tiles among themselves. */
    int wide_rows;
    bool one_order; /* Of a wide step: it keeps the order of sums that narrow steps have. */
    int ring_slots, in_flight;
    int loaders; /* Warps that fill the ring. */
    /* Only for an estimate, of which the search needs thousands: no tile program is made. */
    bool hasty;
} launch_shape;

typedef struct {
    /* The graph's inputs in their order, then its outputs, then edges. */
    LIST(mu_tensor) tensors;
    LIST(block_graph *) codes;
    LIST(mu_kernel) kernels; /* By stage, and then by owner. */
    int stage_count;
    int ranks; /* 0 means 1. */
    launch_shape launch;
} mugraph;

/* The inputs and outputs, which come first. */
int mugraph_outer_count(const mugraph *m);
static inline int mugraph_ranks(const mugraph *m) {
    return m->ranks ? m->ranks : 1;
}

/* Whether two kernels share the workers of one rank in one stage. */
static inline bool kernels_run_together(const mu_kernel *a, const mu_kernel *b) {
    return a->stage == b->stage && a->owner == b->owner;
}

/* Whether this kernel is `aside`, and so are all earlier kernels of its stage and rank. */
bool mugraph_runs_aside(const mugraph *m, int kernel);
/* The first stage that gathers a prefill step's output rows, or else the number of stages. */
int mugraph_head_stage(const mugraph *m);
const mu_kernel *mugraph_first_user(const mugraph *m, int code);
/* The input or output of that name, or -1. */
int mugraph_find_tensor(const mugraph *m, const char *name);

/* Every subscript is in range, the blocks of a grid write each element of an edge exactly once,
 * and kernels read only what earlier stages wrote. */
fata_status mugraph_check(const mugraph *m, fata_error *err);
void mugraph_print(const mugraph *m, strbuf *out);
void mugraph_print_dot(const mugraph *m, strbuf *out);

#endif
