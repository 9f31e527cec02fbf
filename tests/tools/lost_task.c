/* Drops one task from a checked plan, so that its readers on the GPU wait in vain. Prints what two
 * runs of that say, and then the result of the whole plan in the same process. */
#include <stdio.h>

#include "backend/cuda/cuda.h"
#include "compile/compile.h"
#include "gpu.h"

enum { WIDTH = 64 };

static graph *two_products(arena *a) {
    graph *g = graph_new(a);
    node_id x = graph_input(g, ROLE_INPUT, "x", DTYPE_BF16, SHAPE(1, WIDTH));
    node_id w = graph_input(g, ROLE_WEIGHT, "w", DTYPE_BF16, SHAPE(WIDTH, WIDTH));
    graph_scope(g, "first");
    x = graph_matmul(g, x, w);
    graph_scope(g, "second");
    graph_mark_output(g, graph_cast(g, graph_matmul(g, x, w), DTYPE_F32), "y");
    return g;
}

static fata_status run_twice(backend *gpu, const plan *p, bool by_stage, void *const *addresses,
                             fata_error *err) {
    program *loaded;
    TRY(gpu->calls->load(gpu, p, addresses, &(program_options){.cut = by_stage, .next_tokens = -1},
                         &loaded, err));
    for (int run = 0; run < 2; run++) {
        fata_status status =
            gpu->calls->run(loaded, &(step_state){.steps_left = 1}, NULL, NULL, err);
        puts(status == FATA_OK ? "ran" : err->message);
    }
    gpu->calls->unload(loaded);
    return FATA_OK;
}

static fata_status try_both(backend *gpu, arena *a, bool by_stage, void **addresses,
                            fata_error *err) {
    plan p;
    TRY(compile_graph(two_products(a), &gpu->target, COMPILE_UNVERIFIED, a, &p, err));
    for (int i = 0; i < 3; i++) {
        random_fill ones = {.rows = 1,
                            .columns = (long long)WIDTH * WIDTH,
                            .column_stride = 1,
                            .mean = i < 2 ? 1 : 0,
                            .type = DTYPE_BF16};
        TRY(gpu->calls->allocate(gpu, ones.columns * 4, &addresses[i], err));
        TRY(gpu->calls->randomize(gpu, addresses[i], &ones, err));
    }
    worker_list whole = p.lists[1];
    p.lists[1].tasks.at++;
    p.lists[1].tasks.count--;
    p.lists[1].loads.at++;
    p.lists[1].loads.count--;
    TRY(run_twice(gpu, &p, by_stage, addresses, err));
    p.lists[1] = whole;
    TRY(run_twice(gpu, &p, by_stage, addresses, err));
    float y[WIDTH];
    TRY(gpu->calls->download(gpu, y, addresses[2], sizeof y, err));
    printf("%g %g\n", y[0], y[WIDTH - 1]);
    return FATA_OK;
}

int main(int argc, char **argv) {
    fata_error err;
    backend *gpu;
    if (cuda_open(0, &gpu, &err) != FATA_OK) {
        fprintf(stderr, "%s\n", err.message);
        return gpu_failure_status();
    }
    arena a = {0};
    void *addresses[4] = {0};
    fata_status status =
        try_both(gpu, &a, argc > 1 && strcmp(argv[1], "by-stage") == 0, addresses, &err);
    if (status != FATA_OK) {
        fprintf(stderr, "%s\n", err.message);
    }
    for (int i = 0; i < 3; i++) {
        gpu->calls->release(gpu, addresses[i]);
    }
    gpu->calls->close(gpu);
    arena_free(&a);
    return status != FATA_OK;
}
