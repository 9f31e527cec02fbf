/* The compiler's pipeline, from a graph to a checked plan. */
#ifndef FATA_COMPILE_COMPILE_H
#define FATA_COMPILE_COMPILE_H

#include "backend/backend.h"
#include "search/tuning.h"

/* A zeroed one asks for the default fuser's kernels, verified. */
typedef struct {
    const recipe *recipe; /* The search's kernels, or NULL for the default fuser's. */
    launch_shape launch;  /* Goes with the recipe. */
    bool unverified;      /* For a plan that is only printed or timed, and computes for no user. */
    strbuf *report;       /* Unless NULL, gets a line with the verifier's verdict. */
} compile_settings;

#define COMPILE_UNVERIFIED ((compile_settings){.unverified = true})

/* The plan and its µGraph live in `a`, and point to the graph's names. Graphs that differ only in
 * their rows get the same inputs and outputs, in the same order and layout. Those tensors name
 * nodes of `written`, and edges name nodes of its canonical form. */
fata_status compile_graph(const graph *written, const compile_target *target,
                          compile_settings settings, arena *a, plan *out, fata_error *err);

/* As compile_graph, with the recipe and the bucket's launch that a tuning has stored, if any. A
 * failure names the tuning's file and the fix. */
fata_status compile_tuned(const tuning *t, int bucket, const graph *g, const compile_target *target,
                          compile_settings settings, arena *a, plan *out, fata_error *err);

/* The cost model's time for one call or step. */
double compile_estimate_ns(const compile_target *target, const mugraph *m);

#endif
