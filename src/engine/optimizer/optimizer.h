/* One run of fata_optimize, on a tensor program (program.c) or a model (model.c). */
#ifndef FATA_ENGINE_OPTIMIZER_OPTIMIZER_H
#define FATA_ENGINE_OPTIMIZER_OPTIMIZER_H

#include "compile/tuner.h"
#include "search/tuning.h"

typedef struct {
    fata_optimization *options;
    arena arena;
    budget budget;
    double seconds; /* The time budget. */
    strbuf report;
    tuning result;
    int64_t search_ns;
} optimizer;

/* Finds the file for this graph's result. If it holds one that makes a new search needless, loads
 * that and sets `options->reused`. `device` is NULL where only the cost model ranks candidates. */
fata_status optimizer_look_up(optimizer *o, const graph *g, const compile_target *target,
                              const backend *device, fata_error *err);
/* Starts the clock on the time budget. */
tuner_setup optimizer_begin(optimizer *o);

/* Both fill in `result`. */
fata_status optimize_program(optimizer *o, const char *path, fata_error *err);
fata_status optimize_model(optimizer *o, const char *name, fata_error *err);

#endif
