/* Compiles and loads every kernel ahead of time, so that the first requests do not wait for
 * that. */
#ifndef FATA_ENGINE_WARMUP_H
#define FATA_ENGINE_WARMUP_H

#include "engine/engine.h"

/* As fata_prepare. */
fata_status warmup_run(fata_model *m, fata_error *err);

/* The slow part of warmup_run. It needs no device, so the buckets are planned and compiled on
 * parallel threads. */
fata_status warmup_compile(fata_model *m, fata_error *err);

/* Begins the same in the background, if threads can be had. Until warmup_wait or warmup_cancel,
 * nothing may change the model's source or its buckets. */
void warmup_start(fata_model *m);
/* Both do nothing if it is not running. The second leaves out the buckets that have not begun. */
void warmup_wait(fata_model *m);
void warmup_cancel(fata_model *m);

#endif
