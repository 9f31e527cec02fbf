/* The hand-written device primitives: the template arguments of each, and the functions that
 * choose those for a block graph. */
#ifndef FATA_CUDA_CODEGEN_PRIMITIVES_H
#define FATA_CUDA_CODEGEN_PRIMITIVES_H

#include "backend/cuda/cuda.h"
#include "backend/cuda/device/abi.h"
#include "ir/order.h"

enum {
    MMA_ROWS = 16,
    MAX_SIDES = 2,
    MOST_LOW_ROWS = 64,
    MOST_UNROLLED_TERMS = 64, /* Of a lane, in a reducer that a team folds. */
};

/* The arguments of the Contraction primitive. */
typedef struct {
    contraction_form form;
    dtype type;
    weight_format format;
    sum_order order;
    bool scaled; /* The operand is brought into the range of f16. */
    int rows, chunk, chunks, panel, tiles, gang;
    /* Of a routed one: its block's pairs, the rows that it stores, and a batch's most outputs. */
    int pairs, stored_rows, outputs;
    expr_id sides[MAX_SIDES];
    int side_count;
    /* The operand's only reducer, if it is a sum like the sides; or 0. It is gathered first. */
    expr_id lead;
    int rows_at_once; /* Of a fetch of the operand. */
    /* Products of the operand with a few more rows, which the epilogue sums over. Every block
     * streams those rows too, each beside one of its matrices. */
    expr_id lows[MAX_MATRICES], low_matrices[MAX_MATRICES];
    int low_indices[MAX_MATRICES];
    int low_count, low_rows; /* The rows of the largest. */
    /* Loads of such products that another kernel made. All outputs share one copy of each. */
    expr_id commons[MAX_MATRICES];
    int common_count, common_values;
    int tail;      /* The columns, in whole qblocks, of a last chunk that has no slot of its own. */
    int ahead;     /* The tiles that are taken before the operand has come. */
    bool lopsided; /* A few blocks have two long tiles, and the rest one. */
} contraction_tiling;

/* The arguments of the Attention primitive. */
typedef struct {
    attention_form form;
    dtype type;
    int members;      /* Of an item. */
    int member_tiles; /* Items to a serial point. */
    int items, items_at_once;
    int fresh_keys, fresh_values;
    int strip;                      /* Its positions. */
    int64_t key_pitch, value_pitch; /* In shared memory. */
} attention_tiling;

/* tile_contraction.c and tile_attention.c. Each returns the scratch that its primitive needs, or 0
 * if that cannot run the block graph. */
int64_t tile_contraction(const cuda_device *device, const block_graph *b,
                         const launch_shape *launch, contraction_tiling *t);
int64_t tile_attention(const cuda_device *device, const block_graph *b, const launch_shape *launch,
                       attention_tiling *t);
/* The indices over which an append's rows run within a block. */
index_set append_rows(const block_graph *b, const store *append);

/* The shared memory that a primitive may take beside the ring. More rows need more scratch. The
 * ring takes whole slots, so scratch gets what those leave. A call has few hand-overs for the ring
 * to bridge. */
static inline int scratch_budget(const cuda_device *device, const launch_shape *launch,
                                 int64_t rows) {
    int room = device->shared_bytes - BOOKKEEPING_BYTES;
    int eighths = rows <= 2 ? 7 : rows <= 8 && !launch->called ? 6 : 5;
    return room - room / 8 * eighths / PLAIN_SLOT_BYTES * PLAIN_SLOT_BYTES;
}

#endif
