/* Reads a stretch of one prompt at once, through the model's graph with many rows. It rounds
 * otherwise than a step does, and its bits depend on where the stretch begins and ends. */
#ifndef FATA_ENGINE_SCHEDULER_PREFILL_H
#define FATA_ENGINE_SCHEDULER_PREFILL_H

#include "engine/engine.h"

/* Up to this many tokens, steps take about as long, and need no cuBLAS. */
enum { PREFILL_LEAST_ROWS = 32 };

/* Compiles the chunk's program on the first call. `*rows` is then PREFILL_ROWS, or 0 if this device
 * cannot run this model's chunks, and the model's info says why. */
fata_status engine_prefill_prepare(fata_model *m, int *rows, fata_error *err);

/* Adds `count` tokens, from the position `first` on, to the request's pages. These must have been
 * uploaded. */
fata_status engine_prefill(fata_model *m, int request, int first, const int32_t *tokens, int count,
                           fata_error *err);

/* Takes the addresses that the model's tensors have now. */
void engine_prefill_bind(fata_model *m);

void engine_prefill_close(fata_model *m);

#endif
