#include "compile/compile.h"

#include <math.h>

/* Kernels of one stage run side by side if the workers suffice. */
double compile_estimate_ns(const compile_target *target, const mugraph *m) {
    double total = 0;
    for (int k = 0; k < m->kernels.count;) {
        double longest = 0;
        double all = 0;
        int blocks = 0;
        for (int stage = m->kernels.at[k].stage;
             k < m->kernels.count && m->kernels.at[k].stage == stage; k++) {
            const block_graph *b = m->codes.at[m->kernels.at[k].code];
            double ns = target->estimate_ns(target->device, b, &m->launch);
            longest = fmax(longest, ns);
            all += ns;
            blocks += block_count(b);
        }
        total += blocks <= target->fuse.workers ? longest : all;
    }
    return total;
}

fata_status compile_mugraph(const mugraph *m, const compile_target *target, arena *a, plan *out,
                            fata_error *err) {
    TRY(mugraph_check(m, err));
    plan_target workers = {.workers = target->fuse.workers};
    if (target->plan_loads) {
        TRY(target->plan_loads(target->device, m, a, &workers, err));
    }
    TRY(plan_build(m, &workers, a, out, err));
    return plan_check(out, err);
}

fata_status compile_graph(const graph *g, const compile_target *target, arena *a, plan *out,
                          fata_error *err) {
    TRY(graph_check(g, err));
    mugraph *m = ARENA_NEW(a, mugraph, 1);
    fuse_graph(g, &target->fuse, a, m);
    return compile_mugraph(m, target, a, out, err);
}
