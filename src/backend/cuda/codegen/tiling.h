/* How each block graph runs on a device: by which primitive, at which sizes, and how shared memory
 * is divided between their scratch and the ring. */
#ifndef FATA_CUDA_CODEGEN_TILING_H
#define FATA_CUDA_CODEGEN_TILING_H

#include "backend/cuda/cuda.h"
#include "ir/forms.h"

enum {
    MMA_ROWS = 16,
    COPY_ALIGNMENT_BYTES = 16,
    MAX_SIDES = 2,
    MOST_LOW_ROWS = 64,
    WIDEST_FLASH_ROW = 128,
    MOST_UNROLLED_TERMS = 64, /* Of a lane, in a reducer that a team folds. */
    MOST_UNROLLED_POINTS = 8, /* Of a lane, along a row. */
};

/* The arguments of the Contraction primitive. */
typedef struct {
    contraction_form form;
    dtype type;
    weight_format format;
    bool scaled;     /* The operand is brought into the range of f16. */
    bool transposed; /* The matrices are [K, N]. */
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
    int piece;                      /* Its positions. */
    int64_t key_pitch, value_pitch; /* In shared memory. */
} attention_tiling;

/* The arguments of the Flash primitive. */
typedef struct {
    attention_form form;
    dtype type;
    int members, member_tiles, items; /* As above. */
    int groups;                       /* Of a warp in a round. */
    expr_id key_sum;                  /* A sum along each key that the score needs, or 0. */
} flash_tiling;

/* How generic loops do a store: teams of threads take its points in turn. */
typedef struct {
    int inner;
    bool by_rows; /* A team folds the reducers once, and then its threads take the inner index. */
    int team;
    int64_t most_terms;
} store_tiling;

typedef struct {
    enum { TILED_BY_LOOPS, TILED_CONTRACTION, TILED_ATTENTION, TILED_FLASH } kind;
    int64_t scratch_bytes;
    load loads; /* Of each task. */
    contraction_tiling contraction;
    attention_tiling attention;
    flash_tiling flash;
} code_tiling;

typedef struct {
    code_tiling *codes;
    int scratch_bytes, slot_bytes, ring_slots, shared_bytes;
    int held_words; /* Of edges that stay within a cluster. */
    int in_flight, loaders;
    int deep_in_flight; /* The slots in flight for the long blocks of a lopsided contraction, or 0.
                         */
    bool bulk_copy;     /* As in cuda_device. */
    int record_words;
} kernel_tiling;

/* Of a block. Only a model's kernel has a watchdog. */
int tiling_threads(const kernel_tiling *t, bool called);

/* Lives in `a`. */
fata_status tiling_choose(const cuda_device *device, const mugraph *m, arena *a, kernel_tiling *out,
                          fata_error *err);

/* Whether the load is of this 16-bit type, and what it is multiplied by may be rounded to that. */
static inline bool suits_tensor_cores(const block_graph *b, expr_id id, dtype type) {
    const tensor_layout *layout = &b->params.at[block_expr(b, id)->param];
    return dtype_is_half(type) && layout->type == type && (!layout->exact || layout->format.kind);
}

/* The words of a task's record that a parameter takes. */
int param_words(const tensor_layout *layout, bool called);

void tile_code(const cuda_device *device, const block_graph *b, const launch_shape *launch,
               code_tiling *out);
store_tiling tile_store(const block_graph *b, const store *s, bool called);
/* Whether a lane that folds this reducer alone unrolls it, and fetches its loads ahead. */
bool is_short_reducer(const block_graph *b, const expr *reducer);

/* tile_contraction.c and tile_attention.c. Each returns the scratch that its primitive needs, or 0
 * if that cannot run the block graph. */
int64_t tile_contraction(const cuda_device *device, const block_graph *b,
                         const launch_shape *launch, contraction_tiling *t);
int64_t tile_attention(const cuda_device *device, const block_graph *b, const launch_shape *launch,
                       attention_tiling *t);
int64_t tile_flash(const cuda_device *device, const block_graph *b, const launch_shape *launch,
                   flash_tiling *t);
/* Whether the matrix's rows along n can be read in vectors, or in qblocks. */
bool rows_are_copyable(const block_graph *b, const contraction_form *form, expr_id weight);
/* The scratch that leaves the ring its share. */
int scratch_budget(const cuda_device *device, const launch_shape *launch, int64_t rows);

/* How far apart the Attention primitive keeps a cache's rows. */
int64_t row_pitch(const block_graph *b, const attention_cache *cache);
/* The indices over which an append's rows run within a block. */
index_set append_rows(const block_graph *b, const store *append);

#endif
