/* Optimizes a tensor program on a device or, for a GPU that is absent, by the cost model. */
#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda.h"
#include "compile/autotune.h"
#include "engine/device.h"
#include "engine/optimizer/optimizer.h"
#include "ir/infer.h"
#include "ir/text/parse.h"

static fata_status optimize_for(optimizer *o, const graph *g, compile_target target,
                                backend *runner, bool times, fata_error *err) {
    target = target_for_calls(target);
    TRY(optimizer_look_up(o, g, &target, times ? runner : NULL, err));
    if (o->options->reused) {
        return FATA_OK;
    }
    tuner_setup setup = optimizer_begin(o);
    setup.graph = g;
    setup.target = &target;
    setup.drops_baseline = o->options->no_default;
    tuner_result found;
    TRY(autotune_run(setup, runner, times, &o->arena, &found, err));
    o->result.recipe = found.recipe;
    o->result.launches[o->result.launch_count++] = found.launch;
    o->result.verdict = found.verdict;
    o->result.before_ns = found.before_ns;
    o->result.after_ns = found.after_ns;
    o->search_ns = found.search_ns;
    return FATA_OK;
}

/* Candidates are checked on random inputs, which cannot be drawn for a scalar or for strides that
 * overlap. */
static fata_status check_drawable(const graph *g, fata_error *err) {
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (n->op == OP_INPUT && (n->role == ROLE_SCALAR || input_may_overlap(n))) {
            return FAIL(err, FATA_UNSUPPORTED,
                        "the optimizer takes no scalars and no strides that overlap, as %s",
                        n->name);
        }
    }
    return FATA_OK;
}

fata_status optimize_program(optimizer *o, const char *path, fata_error *err) {
    const fata_optimization *options = o->options;
    graph *g;
    opened_device device = {0};
    cuda_device absent;
    TRY(program_read(path, &o->arena, &g, err));
    TRY(check_drawable(g, err));
    if (options->arch) {
        /* One thread stands in for all the GPU's workers. */
        TRY(cuda_describe(options->arch, &absent, err));
        TRY(cpu_open(&(cpu_options){.routines = device_cpu_routines(), .shuffle_seed = 1},
                     &device.backend, err));
    } else {
        TRY(device_open(options->device, options->threads, &device, err));
    }
    if (device.fallback.message[0]) {
        strbuf_printf(&o->report, "running on the CPU: %s\n", device.fallback.message);
    }
    compile_target target = options->arch ? cuda_target(&absent) : device.backend->target;
    fata_status status = optimize_for(o, g, target, device.backend, !options->arch, err);
    device.backend->calls->close(device.backend);
    return status;
}
