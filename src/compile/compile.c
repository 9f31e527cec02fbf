#include "compile/compile.h"

#include <math.h>

#include "compile/proof.h"
#include "passes/canonical/canonical.h"
#include "passes/fuse/launches.h"
#include "passes/widen/widen.h"

static bool is_sound(const compile_target *target, const mugraph *m) {
    arena scratch = {0};
    bool sound = mugraph_check(m, NULL) == FATA_OK &&
                 (!target->plan_loads || target->plan_loads(target->device, m, &scratch,
                                                            &(plan_target){0}, NULL) == FATA_OK);
    arena_free(&scratch);
    return sound;
}

/* A call is one megakernel or a launch for each kernel, whichever the cost model prefers. */
static void fuse_by_default(const graph *g, const compile_target *target, arena *a, mugraph *m) {
    fuse_graph(g, &target->fuse, a, m);
    if (target->calls == CALLS_MEGAKERNEL || !target->fuse.called || target->fuse.prefill_rows) {
        return;
    }
    compile_target separate = target_for_launches(*target);
    mugraph launches;
    fuse_launches(g, &separate.fuse, &(cost_model){target->estimate_ns, target->device}, a,
                  &launches);
    if (is_sound(&separate, &launches) &&
        (target->calls == CALLS_SEPARATE || !is_sound(target, m) ||
         compile_estimate_ns(&separate, &launches) < compile_estimate_ns(target, m))) {
        *m = launches;
    }
}

static fata_status make_kernels(const graph *g, const compile_target *target,
                                const compile_settings *settings, arena *a, mugraph *m,
                                fata_error *err) {
    const recipe *r = settings->recipe;
    const launch_shape *l = &settings->launch;
    if (!r || !(r->pieces.count || r->most_splits || l->cluster || l->ring_slots || l->in_flight ||
                l->loaders)) {
        fuse_by_default(g, target, a, m);
        return FATA_OK;
    }
    recipe own = *r;
    own.most_splits = target->fuse.most_splits ? target->fuse.most_splits : r->most_splits;
    TRY(recipe_apply(&own, g, &target->fuse, a, m, err));
    m->launch = settings->launch;
    m->launch.called = target->fuse.called;
    return m->launch.cluster <= target->largest_cluster
               ? FATA_OK
               : FAIL(err, FATA_UNSUPPORTED, "the device has no clusters of %d", m->launch.cluster);
}

/* The caller knows inputs and outputs by the nodes of its own graph. */
static void name_outer_nodes(const graph *written, mugraph *m) {
    mu_tensor *tensor = m->tensors.at;
    for (node_id id = 1; id < written->nodes.count; id++) {
        if (graph_node(written, id)->op == OP_INPUT) {
            tensor++->node = id;
        }
    }
    for (int i = 0; i < written->outputs.count; i++) {
        tensor++->node = written->outputs.at[i].node;
    }
}

fata_status compile_graph(const graph *written, const compile_target *target,
                          compile_settings settings, arena *a, plan *out, fata_error *err) {
    TRY(graph_check(written, err));

    /* Graph to graph: one spelling for each thing. */
    bool as_written = settings.recipe && settings.recipe->as_written;
    const graph *g = as_written ? written : canonical_form(written, a);

    /* Graph to µGraph: which operators share a kernel, and each kernel's grid. */
    mugraph *m = ARENA_NEW(a, mugraph, 1);
    TRY(make_kernels(g, target, &settings, a, m, err));
    TRY(mugraph_check(m, err));

    /* µGraph to µGraph: for many rows, each product's operand is stored once. */
    mugraph *fused = m;
    if (target->wide.rows) {
        m = ARENA_NEW(a, mugraph, 1);
        widen(fused, target->wide.rows, !target->wide.is_prefill, a, m);
        TRY(mugraph_check(m, err));
    }

    /* µGraph to plan: which worker runs each block, and what it loads and waits for. */
    plan_target workers = {.workers = m->launch.separate ? 1 : target->fuse.workers};
    if (target->plan_loads && !m->launch.separate && !m->launch.wide_rows) {
        TRY(target->plan_loads(target->device, m, a, &workers, err));
    }
    TRY(plan_build(m, &workers, a, out, err));
    TRY(plan_check(out, err));
    out->fused = fused;

    /* The kernels compute the graph. This takes longest, so it comes last. */
    TRY(settings.unverified ? FATA_OK : proof_of_stages(g, fused, settings.report, err));
    name_outer_nodes(written, m);
    return FATA_OK;
}

/* A program's tuning of format 1 may be for a primitive that is gone, and is then far slower than
 * the default. */
static bool is_overtaken(const tuning *t, const graph *g, const compile_target *target,
                         const plan *stored) {
    arena scratch = {0};
    plan usual;
    bool overtaken =
        t->format == 1 && target->fuse.called && target->calls != CALLS_MEGAKERNEL &&
        compile_graph(g, target, COMPILE_UNVERIFIED, &scratch, &usual, NULL) == FATA_OK &&
        compile_estimate_ns(target, stored->mugraph) >
            1.5 * compile_estimate_ns(target, usual.mugraph);
    arena_free(&scratch);
    return overtaken;
}

fata_status compile_tuned(const tuning *t, int bucket, const graph *g, const compile_target *target,
                          compile_settings settings, arena *a, plan *out, fata_error *err) {
    if (t->launch_count) {
        compile_settings stored = settings;
        stored.recipe = &t->recipe;
        stored.launch = bucket < t->launch_count ? t->launches[bucket] : (launch_shape){0};
        fata_status status = compile_graph(g, target, stored, a, out, err);
        if (status == FATA_OK ? !is_overtaken(t, g, target, out) : !tuning_is_outdated(t, g)) {
            return tuning_blame(t, status, err);
        }
    }
    return compile_graph(g, target, settings, a, out, err);
}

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
        total += blocks <= target->fuse.workers && !m->launch.separate ? longest : all;
    }
    return total;
}
