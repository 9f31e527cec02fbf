/* config.json, with any quantization_config, and generation_config.json. */
#include "backend/cpu/cpu.h"
#include "compile/compile.h"
#include "harness.h"
#include "model/model.h"

enum { MOST_COMPILED_NODES = 150 };

void fuzz(part input) {
    put_file("config.json", next_part(&input));
    put_file("generation_config.json", input);
    model_source m;
    arena a = {0};
    step_graph step;
    fata_error err;
    if (accepted(model_open(scratch_folder(), &(model_request){0}, &m, &err), err.message) &&
        accepted(model_build_step(&m, 2, &a, &step, &err), err.message) &&
        step.graph->nodes.count <= MOST_COMPILED_NODES) {
        compile_target target = cpu_target(3);
        accepted(compile_graph(step.graph, &target, COMPILE_UNVERIFIED, &a, &(plan){0}, &err),
                 err.message);
    }
    arena_free(&a);
    model_close(&m);
}
