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

#endif
