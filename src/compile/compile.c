#include "compile/compile.h"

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
