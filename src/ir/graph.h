/* The graph level: tensor operators with static shapes, in topological order.
 *
 * Building never needs checking call by call. The first bad operator records its error in the
 * graph and returns 0, and so does every later one; graph_check reports it. */
#ifndef FATA_IR_GRAPH_H
#define FATA_IR_GRAPH_H

#include "base/arena.h"
#include "ir/ops.h"
#include "ir/shape.h"
#include "quant/formats.h"

HANDLE(node_id);

enum { MAX_OPERANDS = 4, MAX_RANKS = FATA_MAX_RANKS };

/* A stride in elements: `unit`, times the scalar input `scalar` if there is one. */
typedef struct {
    int64_t unit;
    node_id scalar;
} input_stride;

typedef struct {
    op_kind op;
    dtype type;
    shape shape;
    node_id args[MAX_OPERANDS];
    int axis;            /* slice, repeat, concat, gather and reducers. */
    int64_t start;       /* slice */
    int order[MAX_RANK]; /* transpose: the operand's axis that each axis comes from. */
    double value;        /* A real constant. */
    int64_t number;      /* An integer constant. */
    tensor_role role;    /* input */
    step_field field;    /* input of ROLE_STEP */
    node_id page_table;  /* input of ROLE_STATE, when it is stored in pages. */
    int64_t page_length; /* Likewise: the positions in a page. */
    /* Likewise: the sliding window, or 0. It is used only to count the bytes that a step reads. */
    int64_t window;
    const input_stride *strides; /* input: one for each axis, or NULL to leave them to Fata. */
    /* The storage format of a weight matrix. It changes no value of the graph. */
    weight_format format;
    int owner; /* The rank that computes or holds it. That too changes no value. */
    /* Of a cast: its operand is first summed over all ranks (all-reduce). With one rank, it is a
     * plain cast. */
    bool allreduces;
    const char *name; /* An input's name; for the rest, the scope that it was made in. */
} node;

typedef struct {
    node_id node;
    const char *name;
} graph_output;

typedef struct {
    arena *arena;     /* Borrowed. Releasing it releases the graph. */
    LIST(node) nodes; /* nodes.at[0] is unused. */
    LIST(graph_output) outputs;
    const char *scope;
    int ranks; /* The degree of tensor parallelism. */
    int owner; /* The rank that gets the nodes that are added next. */
    /* Its extents may hold symbols (see symbols.h). It must be instantiated to be compiled. */
    bool symbolic;
    fata_status status;
    fata_error error;
} graph;

/* Of a node of a sharded graph: the node of the whole graph that it is a part of, or 0. */
typedef struct {
    node_id node;
    int64_t begin[MAX_RANK];
} node_origin;

graph *graph_new(arena *a);
/* Names the nodes that are added next. Kernels and profiles take their names from the nodes. */
PRINTF_LIKE(2) void graph_scope(graph *g, const char *format, ...);

/* Adds a copy of `n`, and infers its type and shape from its operands where it can. */
node_id graph_add(graph *g, node n);

node_id graph_input(graph *g, tensor_role role, const char *name, dtype type, shape s);
node_id graph_step_input(graph *g, step_field field, int64_t rows);
/* A cache [requests, positions, ...] stored in pages. `table` is an i32 input [requests, pages].
 * Paging changes no value, so long as no two requests append to one page. */
node_id graph_paged_state(graph *g, const char *name, dtype type, shape s, node_id table,
                          int64_t page_length);
/* An input that lies as the caller says. Strides change no value. */
node_id graph_strided_input(graph *g, tensor_role role, const char *name, dtype type, shape s,
                            const input_stride strides[MAX_RANK]);
void graph_mark_output(graph *g, node_id x, const char *name);

node_id graph_real(graph *g, double value);
/* An i32 if it fits. */
node_id graph_integer(graph *g, int64_t value);
node_id graph_iota(graph *g, int64_t count);

/* Elementwise, with NumPy's broadcasting. Integers that meet reals become reals. */
node_id graph_unary(graph *g, op_kind op, node_id a);
node_id graph_binary(graph *g, op_kind op, node_id a, node_id b);
node_id graph_ternary(graph *g, op_kind op, node_id a, node_id b, node_id c);
/* Between real types, see precision.h. A real saturates at an integer type's ends, and an i64
 * wraps. */
node_id graph_cast(graph *g, node_id x, dtype type);

node_id graph_allreduce(graph *g, node_id x);

/* Negative axes count from the end. */
node_id graph_reshape(graph *g, node_id x, shape s);
/* `order` lists the operand's axes in their new order. */
node_id graph_transpose(graph *g, node_id x, shape order);
node_id graph_slice(graph *g, node_id x, int axis, int64_t start, int64_t count);
/* Repeats each element `times` times along the axis. */
node_id graph_repeat(graph *g, node_id x, int axis, int64_t times);
node_id graph_concat(graph *g, node_id a, node_id b, int axis);
/* Replaces the axis by the axes of `indices`, which are clamped into range. */
node_id graph_gather(graph *g, node_id x, int axis, node_id indices);

/* [..., M, K] by [..., K, N], broadcasting the leading axes. */
node_id graph_matmul(graph *g, node_id a, node_id b);
/* OP_SUM, OP_MAX or OP_ARGMAX (the first largest; see op_tops). The axis stays, with extent 1. */
node_id graph_reduce(graph *g, op_kind op, node_id x, int axis);
/* The cache with `values[row]` at `[requests[row], positions[row]]`. A row whose indices are out of
 * range is dropped, and no two rows may name one place. The cache must be a state input that has no
 * other use. */
node_id graph_append(graph *g, node_id cache, node_id requests, node_id positions, node_id values);

static inline const node *graph_node(const graph *g, node_id id) {
    return &g->nodes.at[id];
}

/* The first building error, if any; then derives every shape again and checks the use of state. */
fata_status graph_check(const graph *g, fata_error *err);
/* The same. `culprit` is the append at fault, or 0 when the fault lies elsewhere. */
fata_status graph_find_fault(const graph *g, node_id *culprit, fata_error *err);
/* In the format that program_parse reads. */
void graph_print(const graph *g, strbuf *out);

#endif
