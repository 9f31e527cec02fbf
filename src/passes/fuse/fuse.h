/* The default fuser: turns any graph into a µGraph by rules, with no search and no hints.
 *
 * A kernel is built around each matmul. What feeds it is recomputed in its prologue, and the
 * elementwise operators that follow are its epilogue. A softmax that feeds a matmul becomes one
 * reducer, cut over the grid and merged by a second kernel; so does an argmax after a matmul. */
#ifndef FATA_PASSES_FUSE_FUSE_H
#define FATA_PASSES_FUSE_FUSE_H

#include "ir/mugraph.h"

/* What the fuser knows of a back end. */
typedef struct {
    int workers;
    int output_tile;    /* A block's share of a matmul's outputs is a multiple of this. */
    int position_tile;  /* The most positions in a tile of keys: a power of two. */
    int position_bytes; /* The most bytes in such a tile. */
    int long_run;       /* The length to which tiles of a KV cache may grow, or 0. */
    /* Weights are Fata's own copies, so the fuser may choose their layout. */
    bool copies_weights;
    bool called;      /* As in launch_shape. */
    bool separate;    /* Likewise. */
    int prefill_rows; /* Likewise. */
    int most_splits;  /* Of the positions of attention; 0 leaves it to the fuser. */
    /* The distance in words between the splits' totals, in attention over a KV cache; or 0. */
    int total_pitch;
    bool tags_edges; /* A tag takes a byte of each word, so an exact edge needs two. */
    /* The highest LoRA rank whose second product fits in a matmul's epilogue. */
    int thin_outputs;
} fuse_target;

/* Roughly the time that a kernel adds to a call or a step. */
typedef struct {
    double (*ns)(const void *device, const block_graph *b, const launch_shape *launch);
    const void *device;
} cost_model;

/* `g` has passed graph_check. The result lives in `a`, and borrows the graph's names. */
void fuse_graph(const graph *g, const fuse_target *target, arena *a, mugraph *out);

#endif
