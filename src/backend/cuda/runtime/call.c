#include "backend/cuda/runtime/call.h"

#include <stdlib.h>

#include "backend/cuda/codegen/emit_call.h"
#include "backend/cuda/runtime/tiles.h"
#include "base/util.h"

enum {
    TIMED_RUNS = 9,
    /* A run of slower calls is cut short. */
    LONGEST_RUN_MS = 20,
};

typedef struct {
    call_head head;
    void *tensors[(MOST_ARGUMENT_BYTES - sizeof(call_head)) / sizeof(void *)];
} call_args;

typedef struct {
    cuda_kernel kernel;
    call_args args;
    int blocks;
    launch_attribute attributes[3];
    unsigned attribute_count;
    cuda_tiles tiles; /* If each kernel is a launch of its own. */
} cuda_called;

static void choose_attributes(cuda_called *p) {
    const plan *pl = p->kernel.plan;
    int cluster = pl->mugraph->launch.cluster;
    if (cluster) {
        p->attributes[p->attribute_count++] =
            (launch_attribute){CU_LAUNCH_CLUSTER, .value = {cluster, 1, 1}};
    }
    /* A cooperative launch waits until all its blocks fit, so two cannot starve each other. */
    if (call_polls(pl)) {
        p->attributes[p->attribute_count++] =
            (launch_attribute){CU_LAUNCH_COOPERATIVE, .value = {1}};
    }
    if (p->kernel.gpu->device.arch >= FIRST_EARLY_LAUNCH_ARCH) {
        p->attributes[p->attribute_count++] = (launch_attribute){CU_LAUNCH_EARLY, .value = {1}};
    }
}

static fata_status prepare_megakernel(cuda_called *p, fata_error *err) {
    const plan *pl = p->kernel.plan;
    cuda_backend *gpu = p->kernel.gpu;
    backend *b = &gpu->base;
    call_head *head = &p->args.head;
    int count = mugraph_outer_count(pl->mugraph);
    if (count > COUNT_OF(p->args.tensors)) {
        return FAIL(err, FATA_UNSUPPORTED, "the program has %d inputs and outputs; a GPU takes %d",
                    count, COUNT_OF(p->args.tensors));
    }
    TRY(cuda_kernel_load(&p->kernel, false, err));
    call_control control = {.arrivals =
                                (unsigned)(FIRST_EPOCH * call_fences(pl) * call_blocks(pl))};
    for (int worker = 0; worker < MAX_WORKERS; worker++) {
        control.calls[worker] = (unsigned)FIRST_EPOCH;
    }
    TRY(b->calls->allocate(b, sizeof control, (void **)&head->control, err));
    TRY(b->calls->upload(b, head->control, &control, sizeof control, err));
    head->timeout_ms = gpu->device.timeout_ms;
    p->blocks = call_blocks(pl);
    choose_attributes(p);
    return cuda_fault_open(gpu, &head->fault, &head->patience_cycles, err);
}

static bool is_separate(const cuda_called *p) {
    return p->kernel.plan->mugraph->launch.separate;
}

static fata_status prepare_call(cuda_called *p, fata_error *err) {
    backend *b = &p->kernel.gpu->base;
    TRY(cuda_enter(p->kernel.gpu, err));
    TRY(is_separate(p) ? tiles_load(&p->tiles, &p->kernel, err) : prepare_megakernel(p, err));
    return b->calls->allocate(b, p->kernel.plan->workspace_bytes, (void **)&p->args.head.workspace,
                              err);
}

fata_status cuda_call_load(backend *b, const plan *pl, program **out, fata_error *err) {
    cuda_called *p = xcalloc(1, sizeof *p);
    p->kernel = (cuda_kernel){.gpu = (cuda_backend *)b, .plan = pl};
    fata_status status = prepare_call(p, err);
    if (status != FATA_OK) {
        cuda_call_unload((program *)p);
        return status;
    }
    *out = (program *)p;
    return FATA_OK;
}

void cuda_call_unload(program *opaque) {
    cuda_called *p = (cuda_called *)opaque;
    backend *b = &p->kernel.gpu->base;
    tiles_unload(&p->tiles, &p->kernel);
    b->calls->release(b, p->args.head.workspace);
    b->calls->release(b, p->args.head.control);
    cuda_fault_close(p->kernel.gpu, p->args.head.fault);
    free(p);
}

static fata_status take_fault(const cuda_called *p, fata_error *err) {
    return cuda_fault_take(&p->kernel, is_separate(p) ? p->tiles.head.fault : p->args.head.fault,
                           err);
}

static int launch_separately(const cuda_called *p, void *const *addresses, void *stream) {
    const plan *pl = p->kernel.plan;
    int result = 0;
    for (int k = 0; k < pl->mugraph->kernels.count && !result; k++) {
        const mu_kernel *kernel = &pl->mugraph->kernels.at[k];
        void *tensors[MOST_LAUNCH_TENSORS];
        for (int i = 0; i < pl->mugraph->codes.at[kernel->code]->params.count; i++) {
            tensors[i] = plan_address(pl, kernel->args[i], addresses, p->args.head.workspace);
        }
        result = tiles_queue(&p->tiles, &p->kernel, k, tensors, stream);
    }
    return result;
}

static int launch(cuda_called *p, void *const *addresses, void *stream) {
    if (is_separate(p)) {
        return launch_separately(p, addresses, stream);
    }
    memcpy(p->args.tensors, addresses,
           sizeof(void *) * (size_t)mugraph_outer_count(p->kernel.plan->mugraph));
    launch_config config = {
        .grid = {(unsigned)p->blocks, 1, 1},
        .block = {p->kernel.threads, 1, 1},
        .shared_bytes = (unsigned)p->kernel.shared_bytes,
        .stream = stream,
        .attributes = p->attributes,
        .attribute_count = p->attribute_count,
    };
    return p->kernel.gpu->cu->launch_with(&config, p->kernel.function, (void *[]){&p->args}, NULL);
}

fata_status cuda_call(program *opaque, void *const *addresses, void *stream, fata_error *err) {
    cuda_called *p = (cuda_called *)opaque;
    TRY(cuda_enter(p->kernel.gpu, err));
    TRY(take_fault(p, err));
    return driver_check(launch(p, addresses, stream), "launch the kernel", err);
}

fata_status cuda_call_wait(program *opaque, void *stream, fata_error *err) {
    const cuda_called *p = (cuda_called *)opaque;
    TRY(cuda_enter(p->kernel.gpu, err));
    TRY(driver_check(p->kernel.gpu->cu->stream_wait(stream), "run the kernel", err));
    return take_fault(p, err);
}

typedef struct {
    cuda_called *program;
    void *const *addresses;
    void *graph;
} call_run;

static int launch_set(void *user, int set) {
    const call_run *run = user;
    const cuda_kernel *k = &run->program->kernel;
    return launch(run->program,
                  run->addresses + (ptrdiff_t)set * mugraph_outer_count(k->plan->mugraph),
                  k->gpu->stream);
}

static int replay(void *user, int ordinal) {
    const call_run *run = user;
    const cuda_backend *gpu = run->program->kernel.gpu;
    (void)ordinal;
    return gpu->cu->instance_launch(run->graph, gpu->stream);
}

static fata_status time_sets(call_run *run, int sets, int runs, double *ms, fata_error *err) {
    const cuda_backend *gpu = run->program->kernel.gpu;
    TRY(cuda_capture(gpu, launch_set, run, sets, &run->graph, err));
    fata_status status = cuda_time(gpu, replay, run, runs, ms, err);
    gpu->cu->instance_free(run->graph);
    TRY(status);
    return take_fault(run->program, err);
}

fata_status cuda_call_time(program *opaque, void *const *addresses, int sets, double *ns,
                           fata_error *err) {
    call_run run = {(cuda_called *)opaque, addresses, NULL};
    double ms;
    TRY(cuda_enter(run.program->kernel.gpu, err));
    TRY(time_sets(&run, 1, 1, &ms, err));
    if (ms < LONGEST_RUN_MS) {
        sets = ms * sets > LONGEST_RUN_MS ? (int)(LONGEST_RUN_MS / ms) : sets;
        TRY(time_sets(&run, sets, TIMED_RUNS, &ms, err));
        ms /= sets;
    }
    *ns = ms * 1e6;
    return FATA_OK;
}
