/* A model's tensors on its device: the weights, the pages of the KV cache, the page tables and the
 * outputs. All buckets share them. Each rank has a single allocation, since a back end may round
 * every allocation up by megabytes. */
#ifndef FATA_ENGINE_STATE_TENSORS_H
#define FATA_ENGINE_STATE_TENSORS_H

#include "backend/backend.h"
#include "engine/state/kv_cache.h"
#include "model/step_graph.h"

typedef struct {
    backend *backend;
    const graph *graph;     /* Borrowed. */
    const mugraph *mugraph; /* Borrowed. */
    page_counts pages;      /* Of the KV cache. */
    void *memories[MAX_RANKS];
    /* By tensor of the µGraph, and NULL for the tensors of another process. Outputs are large
     * enough for any bucket. */
    void **addresses;
    packed_counts *counts; /* By tensor: how well a matrix has packed. */
    void *page_tables[MAX_RANKS][KV_KINDS];
    bool *in_place; /* By tensor: whether kernels read the weight's source, with no copy. */
    int64_t weight_bytes, kv_bytes;
    int64_t copied_bytes; /* Of the external weights that had to be copied. */
    int caches;           /* The number of state tensors: each layer's keys and its values. */
} model_tensors;

/* The kind of a paged state of the graph, or of the states of a page table. */
kv_kind tensor_kv_kind(const graph *g, const mu_tensor *tensor);

/* Caches that are given the same values hold the same, and so share their memory. Returns the first
 * state of the graph that is such a twin of this tensor, or the tensor's own node. */
node_id tensor_first_twin(const graph *g, const mu_tensor *tensor);

/* Allocates the tensors of `m`, the µGraph of `step`, and loads the weights. A weight that the
 * kernels can read in place is borrowed, and never written.
 * Close `out` after a failure too. */
fata_status tensors_open(backend *b, const step_graph *step, const mugraph *m, page_counts pages,
                         model_tensors *out, fata_error *err);
void tensors_close(model_tensors *t);

/* The addresses for the µGraph of any bucket, in `a`. Buckets differ only in their step inputs. */
void **tensors_bind(const model_tensors *t, const mugraph *m, arena *a);

/* Switches to the external weights of `step`, whose graph must equal the one at opening. Sets
 * `*moved` if an address changes, also on failure. */
fata_status tensors_update(model_tensors *t, const step_graph *step, bool *moved, fata_error *err);

/* The bytes that a kernel streams to read the whole of a weight. */
double tensors_streamed_bytes(const model_tensors *t, int tensor);

/* Fills the KV cache with random values, so that steps can be timed at any context. */
fata_status tensors_randomize_kv(const model_tensors *t, fata_error *err);

#endif
