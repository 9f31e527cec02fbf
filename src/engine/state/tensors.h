/* A model's memory on its device: one allocation a rank, in which all buckets find their inputs and
 * outputs. A back end may round each allocation up by megabytes. */
#ifndef FATA_ENGINE_STATE_TENSORS_H
#define FATA_ENGINE_STATE_TENSORS_H

#include "backend/backend.h"
#include "model/builder.h"

typedef struct {
    backend *backend;
    const mugraph *mugraph; /* Borrowed. */
    int64_t pages;
    void *memories[MAX_RANKS];
    void **addresses; /* By tensor of the µGraph. Outputs have room for STEP_ROWS rows. Another
                         process's are NULL. */
    void **prefill_addresses; /* The same, but for matrices that have a plain prefill_copy. */
    packed_counts *counts;    /* By tensor too. */
    void *page_tables[MAX_RANKS];
    bool *in_place; /* By tensor: a weight that is read where its source has it. */
    int64_t weight_bytes, kv_bytes;
    int64_t copied_bytes; /* Of lent weights. */
    int caches;
} model_tensors;

/* Allocates for `m`, the µGraph of `step`, and fills in the weights. It borrows those that
 * the kernels can read as they lie, and never writes them. `prefill_copies` is as in format_choice.
 * Close `out` after a failure too. */
fata_status tensors_open(backend *b, const step_graph *step, const mugraph *m, int64_t pages,
                         bool prefill_copies, model_tensors *out, fata_error *err);
void tensors_close(model_tensors *t);

/* Takes the lent weights of `step`, whose graph equals the first. Sets `*moved` if an address
 * changes, also on failure. */
fata_status tensors_update(model_tensors *t, const step_graph *step, bool *moved, fata_error *err);

/* What reading all of a weight takes. */
double tensors_streamed_bytes(const model_tensors *t, int tensor);

fata_status tensors_randomize_kv(const model_tensors *t, fata_error *err);

#endif
