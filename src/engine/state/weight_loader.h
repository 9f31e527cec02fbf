/* Brings a weight from its source into its layout on the device. A matrix that changes its format
 * passes through the device a slice at a time. */
#ifndef FATA_ENGINE_STATE_WEIGHT_LOADER_H
#define FATA_ENGINE_STATE_WEIGHT_LOADER_H

#include "backend/backend.h"
#include "base/pool.h"
#include "model/builder.h"

enum { SLICE_BYTES = 128 << 20 };

typedef struct {
    void *memory;
    int64_t bytes;
} staging;

/* The caller sets the first two, and zeroes the rest, which are made when they are needed. */
typedef struct {
    backend *backend;
    const graph *graph;
    staging stored;               /* One matrix, as its file has it. */
    staging host, plain, qblocks; /* The last two are the device's. */
    pool *readers;
} weight_loader;

void weight_loader_close(weight_loader *l);

uint64_t weight_seed(const mu_tensor *tensor);
/* Whether the kernels can read the source's own bytes. */
bool weight_serves_in_place(const backend *b, const tensor_layout *layout,
                            const weight_source *source);

/* `to` is zeroed, or holds an unpacked weight that this has filled before, or is the source's own
 * address. Unless NULL, `prefill_copy` gets the matrix in fuse_plain_layout. `counts` is filled for
 * a packed one. */
fata_status weight_fill(weight_loader *l, const mu_tensor *tensor, const weight_source *source,
                        void *to, void *prefill_copy, packed_counts *counts, fata_error *err);

#endif
