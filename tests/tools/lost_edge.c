/* Has a called program's first kernel write the wrong edge, so that its readers on the GPU wait in
 * vain. Prints what two calls of that say, and then the result of the right plan. */
#include <stdio.h>

#include "backend/cuda/cuda.h"
#include "compile/compile.h"
#include "gpu.h"

enum { WIDTH = 64, TENSORS = 3 };

static graph *three_products(arena *a) {
    static const char *const scopes[] = {"first", "second", "third"};
    graph *g = graph_new(a);
    node_id x = graph_input(g, ROLE_INPUT, "x", DTYPE_F32, SHAPE(1, WIDTH));
    node_id w = graph_input(g, ROLE_WEIGHT, "w", DTYPE_F32, SHAPE(WIDTH, WIDTH));
    for (int i = 0; i < 3; i++) {
        graph_scope(g, "%s", scopes[i]);
        x = graph_matmul(g, x, w);
    }
    graph_mark_output(g, x, "y");
    return g;
}

static int *stored_tensor(const mugraph *m, int kernel) {
    const mu_kernel *k = &m->kernels.at[kernel];
    return &k->args[m->codes.at[k->code]->stores.at[0].param];
}

static fata_status call_twice(backend *gpu, const plan *p, void *const *addresses,
                              fata_error *err) {
    program *loaded;
    TRY(gpu->calls->load(gpu, p, NULL, &(program_options){.next_tokens = -1}, &loaded, err));
    for (int call = 0; call < 2; call++) {
        bool ran = gpu->calls->call(loaded, addresses, NULL, err) == FATA_OK &&
                   gpu->calls->wait(loaded, NULL, err) == FATA_OK;
        puts(ran ? "ran" : err->message);
    }
    gpu->calls->unload(loaded);
    return FATA_OK;
}

static fata_status try_both(backend *gpu, arena *a, void **addresses, fata_error *err) {
    plan p;
    compile_target target = target_for_calls(gpu->target);
    target.calls = CALLS_MEGAKERNEL;
    TRY(compile_graph(three_products(a), &target, COMPILE_UNVERIFIED, a, &p, err));
    float values[WIDTH * WIDTH];
    for (int i = 0; i < WIDTH * WIDTH; i++) {
        values[i] = 1;
    }
    for (int i = 0; i < TENSORS; i++) {
        TRY(gpu->calls->allocate(gpu, sizeof values, &addresses[i], err));
        TRY(gpu->calls->upload(gpu, addresses[i], values, sizeof values, err));
    }
    int *edge = stored_tensor(p.mugraph, 0);
    int right = *edge;
    *edge = *stored_tensor(p.mugraph, 1);
    TRY(call_twice(gpu, &p, addresses, err));
    *edge = right;
    TRY(call_twice(gpu, &p, addresses, err));
    TRY(gpu->calls->download(gpu, values, addresses[TENSORS - 1], sizeof values, err));
    printf("%g %g\n", values[0], values[WIDTH - 1]);
    return FATA_OK;
}

int main(void) {
    fata_error err;
    backend *gpu;
    if (cuda_open(0, &gpu, &err) != FATA_OK) {
        fprintf(stderr, "%s\n", err.message);
        return gpu_failure_status();
    }
    arena a = {0};
    void *addresses[TENSORS] = {0};
    fata_status status = try_both(gpu, &a, addresses, &err);
    if (status != FATA_OK) {
        fprintf(stderr, "%s\n", err.message);
    }
    for (int i = 0; i < TENSORS; i++) {
        gpu->calls->release(gpu, addresses[i]);
    }
    gpu->calls->close(gpu);
    arena_free(&a);
    return status != FATA_OK;
}
