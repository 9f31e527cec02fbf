/* Chunked prefill: runs up to PREFILL_ROWS tokens of one prompt at once, through the model's graph
 * with that many rows, to fill the KV cache. A prefill chunk rounds differently from a decode step,
 * and on a GPU its bits depend on where it begins and ends. */
#ifndef FATA_ENGINE_SCHEDULER_PREFILL_H
#define FATA_ENGINE_SCHEDULER_PREFILL_H

#include "engine/engine.h"

/* Up to this many tokens, decode steps take about as long as a prefill chunk, and need no
 * cuBLAS. */
enum { PREFILL_LEAST_ROWS = 32 };

/* Compiles the prefill program on the first call. `*rows` is then PREFILL_ROWS, or 0 if this device
 * cannot run the program, in which case `fallback` in the model's info says why. */
fata_status engine_prefill_prepare(fata_model *m, int *rows, fata_error *err);

/* Runs one prefill chunk of `count` tokens, from the position `first` on. `request` is a slot of
 * the KV cache, which must hold pages for them that are in the device's page table. */
fata_status engine_prefill(fata_model *m, int request, int first, const int32_t *tokens, int count,
                           fata_error *err);

/* Points the prefill program at the model's tensors again, after external weights have moved. */
void engine_prefill_bind(fata_model *m);

void engine_prefill_close(fata_model *m);

#endif
