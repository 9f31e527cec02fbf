/* What the fuser's passes share with each other, and with the search. */
#ifndef FATA_PASSES_FUSE_FUSER_H
#define FATA_PASSES_FUSE_FUSER_H

#include "ir/precision.h"
#include "passes/fuse/fuse.h"

enum { NO_TENSOR = -1 };

/* What is decided about one node of the graph. */
typedef struct {
    bool live, output;
    bool stored;      /* Computed once, by a kernel of its own, and read from memory. */
    bool reads_state; /* Without passing through a stored node. */
    int users;
    node_id scores; /* A matmul of softmax(scores): it is split and merged. */
    node_id sink;   /* With that, one more score, which only the denominator has; or 0. */
    bool routed;    /* A matmul by matrices that another node picks from a stack. */
    bool mixes;     /* The weighted sum of such products over the choices, or a step towards it. */
    bool thin;      /* A matmul that is part of another's epilogue. */
    bool aside;     /* Its operand, whose kernel is as in mu_kernel. */
    bool shared;    /* Another rank reads it. */
    bool pinned;    /* Stored, whatever it costs. */
    node_id argmax; /* A stored node whose kernel also ranks it for this argmax. */
    node_id anchor; /* The matmul that a stored node's kernel is built around. */
    node_id append; /* A state input: the append that no kernel does yet. */
    node_id rejoin; /* Of a stream: where it meets a product of itself. See find_streams. */
    int tensor;     /* Of an input, or of a stored node. */
    /* Of a node that is split and merged: the partial terms and values, or NO_TENSOR. */
    int partial_terms, partial_values;
} node_choice;

typedef struct {
    const graph *graph;
    const fuse_target *target;
    arena *arena;
    mugraph *out;
    node_choice *choices;             /* One for each node. */
    const node_precision *precisions; /* Likewise. */
    int owner;                        /* Of the kernels and tensors that follow. */
} fuser;

/* Subscripts that cover a shape: an index for each axis longer than 1. */
typedef struct {
    expr_id at[MAX_RANK];
    index_set indices;
} domain;

/* A stored node that a kernel has computed in place of reading it. */
typedef struct {
    node_id node;
    expr_id at[MAX_RANK];
    expr_id value; /* 0 until it is lowered. */
} inlined_node;

/* A kernel while it is built. */
typedef struct {
    fuser *fuser;
    block_graph *block;
    LIST(int) args;
    node_id root;        /* Computed here even though it is stored. */
    index_set reducing;  /* Indices that reducers may bind. */
    bool keeps_products; /* No factor is moved out of a matmul. */
    /* Streams that have not rejoined by the root are computed here, in place of waiting a stage. */
    bool skips_streams, skipped_stream;
    bool keeps_softmax; /* It is not read from the partial results of attention. */
    /* Of attention with a limit: its loop's index, and the most that this takes. */
    expr_id position, last_position;
    inlined_node *inlined;
    int inlined_count;
    /* Unless 0, a block graph that takes more calls of lower() is garbage, and out of indices. */
    int most_visits, visits;
} kernel_builder;

/* fuse.c: all of fuse_graph but schedule_kernels. Each kernel has a block graph of its own. */
fuser fuse_kernels(const graph *g, const fuse_target *target, arena *a, mugraph *out);

/* kernel.c */
int fuser_add_tensor(fuser *f, const char *name, tensor_layout layout, node_id id);
/* The layout of an edge that is as precise as the node `like`. */
tensor_layout fuser_edge_layout(const fuser *f, node_id like, shape s);
/* Returns the tensor of a partial result, which is as precise as the node `like`. */
int fuser_add_partial(fuser *f, const char *name, node_id like, shape s);
void kernel_store(kernel_builder *d, int tensor, const domain *to, expr_id value, expr_id when);
domain kernel_domain(kernel_builder *d, const shape *s);
/* Returns the block's place on the new axis. */
expr_id kernel_split(kernel_builder *d, int index, int parts, int tile, bool cyclic);
/* Stores a cache's pending append. `rows` has the values' subscripts. With `split`, a block stores
 * only the positions that it reads itself. */
void kernel_append(kernel_builder *d, node_id cache, const domain *rows, const cut *split);
void kernel_finish(kernel_builder *d, const char *name);
/* Gives a cache's append, if it is still pending, a kernel of its own. */
void build_append(fuser *f, node_id cache);

/* attention.c: the kernel that folds each split of the positions. lower() merges its results. */
void build_attention(fuser *f, node_id id);

/* boundaries.c: decides which nodes are stored, and which are split and merged. */
void choose_boundaries(fuser *f);

/* patterns.c: both come before the choice of boundaries. */
void match_routes(fuser *f);
void match_thin_products(fuser *f);

/* layout.c: how an input lies in memory. */
tensor_layout choose_layout(const fuser *f, node_id input);

/* lower.c: the node's element at these subscripts. */
expr_id lower(kernel_builder *d, node_id id, const expr_id *subscripts);
expr_id kernel_load(kernel_builder *d, int tensor, const expr_id *subscripts);
/* The tensor's parameter, and the offset of these subscripts in it. */
int kernel_param(kernel_builder *d, int tensor);
expr_id kernel_offset(kernel_builder *d, int tensor, const expr_id *subscripts);
/* The first index of that extent that reducers may bind and that is not in `taken`. Equal
 * reductions thus get equal nodes. */
int kernel_reducing_index(kernel_builder *d, int64_t extent, index_set taken);

/* schedule.c: appends a kernel, in the first stage after those of the kernels that it reads. */
void schedule_add(mugraph *m, arena *a, const char *name, block_graph *b, int *args);
/* Orders the kernels by stage, cuts those that have no grid yet, and shares code. */
void schedule_kernels(fuser *f);

#endif
