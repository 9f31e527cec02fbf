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
    bool reads_state; /* It depends on a state, other than through a stored node. */
    int users;
    node_id scores; /* For a matmul of softmax(scores), which is attention: the scores. */
    node_id sink;   /* Its attention sink, one more score that only the denominator has; or 0. */
    bool routed;    /* A matmul by experts: top-k indices pick its matrices from a stack. */
    bool mixes;     /* Part of the weighted sum over a row's chosen experts. */
    bool thin;      /* LoRA's second product, which runs in the base matmul's epilogue. */
    bool aside;     /* LoRA's first product. See `aside` in mu_kernel. */
    bool shared;    /* Another rank reads it. */
    bool pinned;    /* Stored, whatever it costs. */
    /* For a stored node: the argmax whose partial results its kernel also stores. */
    node_id argmax;
    node_id anchor; /* The matmul that a stored node's kernel is built around. */
    node_id append; /* For a state input: its append, until a kernel has taken it. */
    node_id rejoin; /* For a residual with a reducer: where it closes. See find_residuals. */
    int tensor;     /* Of an input, or of a stored node. */
    /* Of a node that is split and merged: the partial terms and values, or NO_TENSOR. */
    int partial_terms, partial_values;
    int partial_shifts; /* What attention's partial terms are relative to, or NO_TENSOR. */
    /* The rest are the launch fuser's. */
    node_id leader;  /* The node whose kernel stores this one too, or 0. */
    bool is_operand; /* Of a product, or viewed by one. */
    bool copied;     /* An input whose rows are badly aligned, and are first copied. */
    dtype edge_type;
} node_choice;

typedef struct {
    const graph *graph;
    const fuse_target *target;
    arena *arena;
    mugraph *out;
    node_choice *choices;             /* One for each node. */
    const node_precision *precisions; /* One for each node. */
    int owner; /* The rank that gets the kernels and tensors that are added next. */
} fuser;

/* Subscripts that cover a shape: an index for each axis longer than 1. */
typedef struct {
    expr_id at[MAX_RANK];
    index_set indices;
} domain;

/* A stored node that this kernel recomputes, in place of reading it. */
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
    /* A matmul's prologue recomputes a residual that is still open, in place of waiting a stage for
     * it. */
    bool inlines_residuals, inlined_residual;
    /* Attention is lowered as written, and not as a merge of partial results. */
    bool keeps_softmax;
    /* For causal attention: the position's index, and the last position that the mask leaves. */
    expr_id position, last_position;
    inlined_node *inlined;
    int inlined_count;
    /* Unless 0, lowering gives up after this many calls, and marks the block graph
     * `out_of_indices`. */
    int most_visits, visits;
    inlined_node *lowered; /* Unless NULL, by node: where it was last lowered, and to what. */
    bool has_huge_scores;  /* See `may_be_huge`. */
} kernel_builder;

/* Whether the launch fuser is at work. */
static inline bool fuses_launches(const fuser *f) {
    return f->target->separate && !f->target->prefill_rows;
}

/* fuse.c: a fuser that has added the graph's inputs and outputs to `out`. */
fuser fuser_new(const graph *g, const fuse_target *target, arena *a, mugraph *out);
/* All of fuse_graph but schedule_kernels. Each kernel has a block graph of its own. */
fuser fuse_kernels(const graph *g, const fuse_target *target, arena *a, mugraph *out);

/* kernel.c */
int fuser_add_tensor(fuser *f, const char *name, tensor_layout layout, node_id id);
/* The layout of an edge that is as precise as the node `like`. */
tensor_layout fuser_edge_layout(const fuser *f, node_id like, shape s);
/* Returns the tensor of a partial result, which is as precise as the node `like`. */
int fuser_add_partial(fuser *f, const char *name, node_id like, shape s);
/* The same for the splits' log-sum-exps, which keep every bit in any type. Their absolute error is
 * the relative error of a split's weight, and scores may be in the thousands. */
int fuser_add_totals(fuser *f, const char *name, node_id like, shape s);
void kernel_store(kernel_builder *d, int tensor, const domain *to, expr_id value, expr_id when);
domain kernel_domain(kernel_builder *d, const shape *s);
/* Cuts the index into parts. Returns the block's coordinate on that axis of the grid. */
expr_id kernel_split(kernel_builder *d, int index, int parts, int tile, bool cyclic);
/* Stores a cache's pending append. `rows` has the values' subscripts. With `split`, a block stores
 * only the positions that it reads itself. */
void kernel_append(kernel_builder *d, node_id cache, const domain *rows, const cut *split);
void kernel_finish(kernel_builder *d, const char *name);
/* Gives a cache's append, if it is still pending, a kernel of its own. */
void build_append(fuser *f, node_id cache);

/* attention.c: the kernel that reduces each split of the positions. lower() merges its results. */
void build_attention(fuser *f, node_id id);
/* An element of attention's result, as one reducer over all positions. */
expr_id lower_attention(kernel_builder *d, node_id id, const expr_id *subscripts);

/* boundaries.c: counts each node's users, and finds the products of a softmax. */
void find_attention(fuser *f);
/* That, and then decides which nodes are stored, and which are split and merged. */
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
