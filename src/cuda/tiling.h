/* How each block graph runs on a device: by which primitive, at which sizes, and how shared memory
 * is divided between their scratch and the ring. */
#ifndef FATA_CUDA_TILING_H
#define FATA_CUDA_TILING_H

#include "cuda/cuda.h"
#include "ir/forms.h"

enum { MAX_SIDES = 2 };

/* The arguments of the Contraction primitive. */
typedef struct {
    contraction_form form;
    dtype type;
    int rows, chunk, chunks, panel, tiles;
    expr_id sides[MAX_SIDES];
    int side_count;
} contraction_tiling;

/* The arguments of the Attention primitive. */
typedef struct {
    attention_form form;
    int members;      /* Of an item. */
    int member_tiles; /* Items to a serial point. */
    int items, items_at_once;
    int fresh_keys, fresh_values;
} attention_tiling;

typedef struct {
    enum { TILED_BY_LOOPS, TILED_CONTRACTION, TILED_ATTENTION } kind;
    load loads; /* Of each task. */
    contraction_tiling contraction;
    attention_tiling attention;
} code_tiling;

typedef struct {
    code_tiling *codes;
    int scratch_bytes, ring_slots, shared_bytes;
    int in_flight;
    int record_words;
} kernel_tiling;

/* Lives in `a`. */
fata_status tiling_choose(const cuda_device *device, const mugraph *m, arena *a, kernel_tiling *out,
                          fata_error *err);

/* The indices over which an append's rows run within a block. */
index_set append_rows(const block_graph *b, const store *append);

#endif
