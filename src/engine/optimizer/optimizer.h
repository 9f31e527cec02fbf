/* The two kinds of thing that fata_optimize takes. */
#ifndef FATA_ENGINE_OPTIMIZER_OPTIMIZER_H
#define FATA_ENGINE_OPTIMIZER_OPTIMIZER_H

#include "compile/tuner.h"
#include "search/tuning.h"

typedef struct {
    fata_optimization *options;
    arena arena;
    budget budget;
    double seconds; /* The budget. */
    strbuf report;
    tuning result;
    int64_t search_ns;
} optimizer;

/* Finds the result's place, and sets `options->reused` if what is stored there serves. */
fata_status optimizer_look_up(optimizer *o, const graph *g, const compile_target *target,
                              const backend *device, fata_error *err);
/* Starts the budget. */
tuner_setup optimizer_begin(optimizer *o);

/* Both fill in `result`. */
fata_status optimize_program(optimizer *o, const char *path, fata_error *err);
fata_status optimize_model(optimizer *o, const char *name, fata_error *err);

#endif
