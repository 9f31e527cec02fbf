/* A block graph as a tile program that CPU threads interpret.
 *
 * A tile that an operator makes lies in its thread's scratch memory, and a load's stays in its
 * tensor: the caches take the place of registers. An operator evaluates its nodes in a sweep over
 * strips. A strip is a few rows along one index, small enough for the first cache, and each node is
 * one call of a SIMD routine for all of it. */
#ifndef FATA_CPU_TILES_KERNEL_H
#define FATA_CPU_TILES_KERNEL_H

#include "backend/cpu/simd/rounded.h"
#include "ir/expr.h"
#include "tile/reducers.h"

enum { STRIP_POINTS = 2048, SWEEP_ROOTS = 3 };

/* One node of a sweep. */
typedef struct {
    expr_id node;
    tile_id tile; /* That holds it, or 0. */
    bool is_mask; /* It is one of the masks of the loop around the operator. */
    int slot;     /* The buffer for its strip. */
    /* Unless 0, it is needed only where the select at `guard` of the sweep takes this operand. */
    expr_id branch;
    int guard;
} instruction;

typedef struct {
    LIST(instruction) code;
    /* What the operator takes from it: a value; a second value, factor or condition; and a limit.
     */
    expr_id roots[SWEEP_ROOTS];
    index_set indices;
    /* Along a strip's rows, and across them. Each may be NO_INDEX. */
    int inner, second;
    int width, height; /* The most in a strip. */
    bool may_cut;      /* A strip may end anywhere along its rows. */
} sweep;

/* A factor of a TILE_REDUCE that is a matrix, and is multiplied where it lies. */
typedef struct {
    expr_id load;
    int columns;      /* Its index that is not summed. */
    bool across;      /* Its memory runs along that one. */
    int64_t pitch;    /* Along the other. */
    int paged;        /* The index of the loop around it, if its steps lie apart; or NO_INDEX. */
    sweep address;    /* Of its first element, a point of its other indices at a time. */
    int rounded_rows; /* Unless 0, the other factor is rounded, this many rows at a time. */
    int64_t rows_offset_bytes, decoded_offset_bytes;
} direct_matrix;

/* What a tile operator needs on a CPU. */
typedef struct {
    sweep sweep;
    expr_id cutoff; /* Of its own index. */
    tile_id loop;   /* The innermost around it, or 0. */
    tile_id end;    /* Of a TILE_LOOP. */
    bool skipped;
    direct_matrix *matrix; /* With one, the sweep gives the other factor, as the operator's tile. */
    bool has_float_sums;   /* Of a product's TILE_CARRY. */
    /* Its tile: the index along which it lies, the strides in elements, and its place in scratch.
     * Accumulators of 64 bits are a second part: plain sums, totals and an argmax's choices. The
     * `elements` of a stream are the words of one column. */
    int inner;
    const int64_t *strides;
    int64_t elements, offset_bytes, second_offset_bytes;
} cpu_op;

/* What all schedules of one block graph share. */
typedef struct {
    tile_source source;
    const affine **offsets; /* By node, of the loads. */
    affine *store_offsets;
    index_set domain, reduced;
    index_set limited; /* Stores end early along these. */
    index_set repeats; /* Of the domain: each tile of these would compute some reducer again. */
} cpu_source;

typedef struct {
    const cpu_source *source;
    const tile_program *program;
    cpu_op *ops; /* By tile_id. */
    int slots;
    int64_t scratch_bytes;
    /* The least part of each of the grid's tiles that is worth a thread, or 0 to leave it whole. */
    int units[MAX_INDICES];
    double work_ns; /* Of one block, on one thread. */
} cpu_kernel;

/* schedules.c: lowers the block graph under several schedules, and keeps the one that the cost
 * model prefers. There always is one. The kernel lives in `a`. */
const cpu_kernel *kernel_compile(const block_graph *b, const tile_machine *machine, arena *a);

/* prepare.c: lays out the tiles and plans the sweeps. */
cpu_kernel *kernel_prepare(const cpu_source *source, const tile_program *p, arena *a);

/* sweeps.c */
typedef struct {
    cpu_kernel *kernel;
    arena *arena;
    int sweeps;
    int *listed;  /* By node: the last of those that has it. */
    int *numbers; /* By node: its place in that sweep. */
} sweep_planner;

/* Lists the nodes under the sweep's roots and under the atoms of `offset`, which may be NULL. Its
 * strips are single points. */
void sweep_list(sweep_planner *r, tile_id user, const affine *offset, sweep *s);
/* Gives it the fastest strips that run along one of `inners` and have all indices of `wanted`. */
void sweep_shape(const cpu_kernel *k, tile_id user, sweep *s, index_set inners, index_set wanted);

/* cost.c */
/* One sweep of the operator. */
double sweep_ns(const cpu_kernel *k, tile_id id, const sweep *s);
/* One run of an operator that has a matrix, less its sweep. */
double few_rows_ns(const cpu_kernel *k, tile_id id);
/* Fills in `work_ns`, and returns the time of all blocks on the machine's workers. */
double kernel_estimate_ns(cpu_kernel *k);

/* How an address moves along an index. */
typedef struct {
    bool linear;
    int64_t stride;
} movement;

movement affine_movement(const block_graph *b, const affine *form, int index);

/* Whether its sum must have the same bits along rows and along columns. */
static inline bool sums_in_order(const cpu_kernel *k, const tile_op *op) {
    return k->program->machine.one_order && op->kind == TILE_REDUCE &&
           tile_at(k->program, op->into)->reducer == OP_SUM;
}

/* Whether the node is a matrix by which the machine multiplies rounded operands. */
static inline bool takes_rounded(const tile_machine *machine, const block_graph *b, expr_id id) {
    const expr *e = block_expr(b, id);
    return machine->rounds && e->op == OP_LOAD &&
           !format_is_own(b->params.at[e->param].format.kind);
}

static inline int kernel_size(const cpu_kernel *k, int index) {
    return index == NO_INDEX ? 1 : axis_size(&k->program->schedule.axes[index]);
}

#endif
