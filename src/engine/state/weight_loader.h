/* Loads a weight from its source (a checkpoint, external weights, or random values) into its layout
 * on the device. A matrix whose format changes is converted on the device, a slice at a time. */
#ifndef FATA_ENGINE_STATE_WEIGHT_LOADER_H
#define FATA_ENGINE_STATE_WEIGHT_LOADER_H

#include "backend/backend.h"
#include "base/pool.h"
#include "model/step_graph.h"

enum { SLICE_BYTES = 128 << 20 };

typedef struct {
    void *memory;
    int64_t bytes;
} staging_buffer;

/* The caller sets the first two fields and zeroes the rest, which are allocated on demand. */
typedef struct {
    backend *backend;
    const graph *graph;
    staging_buffer stored;               /* One matrix, as its file has it. */
    staging_buffer host, plain, qblocks; /* `plain` and `qblocks` are in device memory. */
    pool *readers;
} weight_loader;

void weight_loader_close(weight_loader *l);

/* The seed of a tensor's random values. All ranks' shards of one tensor get the same. */
uint64_t weight_seed(const mu_tensor *tensor);
/* Whether the kernels can read the source's own bytes. */
bool weight_serves_in_place(const backend *b, const tensor_layout *layout,
                            const weight_source *source);

/* Loads one weight into `to`. That memory is zeroed, or holds a weight that is not packed from an
 * earlier call, or is the source itself for a weight that serves in place. `counts` is filled for a
 * packed one. */
fata_status weight_fill(weight_loader *l, const mu_tensor *tensor, const weight_source *source,
                        void *to, packed_counts *counts, fata_error *err);

#endif
