#include "backend/cuda/runtime/call.h"

#include <stdlib.h>

#include "backend/cuda/codegen/emit_call.h"
#include "backend/cuda/device/abi.h"
#include "base/util.h"

enum {
    /* No GPU's clock is faster, so no wait ends before its time. */
    CYCLES_A_MS = 3000000,
    TIMED_RUNS = 9,
    /* A run of slower calls is cut short. */
    LONGEST_RUN_MS = 20,
};

/* A kernel's argument has at most 4 KB. */
typedef struct {
    call_head head;
    void *tensors[(4096 - sizeof(call_head)) / sizeof(void *)];
} call_args;

typedef struct {
    cuda_kernel kernel;
    call_args args;
    int blocks;
    launch_attribute attributes[3];
    unsigned attribute_count;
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

static fata_status prepare_call(cuda_called *p, fata_error *err) {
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
    TRY(b->calls->allocate(b, pl->workspace_bytes, (void **)&head->workspace, err));
    call_control control = {.arrivals =
                                (unsigned)(FIRST_EPOCH * call_fences(pl) * call_blocks(pl))};
    for (int worker = 0; worker < MAX_WORKERS; worker++) {
        control.calls[worker] = (unsigned)FIRST_EPOCH;
    }
    TRY(b->calls->allocate(b, sizeof control, (void **)&head->control, err));
    TRY(b->calls->upload(b, head->control, &control, sizeof control, err));
    TRY(driver_check(gpu->cu->host_allocate((void **)&head->fault, sizeof(int), CU_HOST_MAPPED),
                     "pin host memory", err));
    *head->fault = 0;
    head->timeout_ms = gpu->device.timeout_ms;
    head->patience_cycles = (int64_t)head->timeout_ms * CYCLES_A_MS;
    p->blocks = call_blocks(pl);
    choose_attributes(p);
    return FATA_OK;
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
    cuda_kernel_unload(&p->kernel);
    b->calls->release(b, p->args.head.workspace);
    b->calls->release(b, p->args.head.control);
    if (p->args.head.fault) {
        p->kernel.gpu->cu->host_release(p->args.head.fault);
    }
    free(p);
}

/* A call that timed out has still advanced its counters and written every tag, so the next call can
 * run. */
static fata_status take_fault(const cuda_called *p, fata_error *err) {
    volatile int *fault = p->args.head.fault;
    int kernel = *fault - 1;
    if (kernel < 0) {
        return FATA_OK;
    }
    *fault = 0;
    return FAIL(err, FATA_DEVICE, "kernel %s made no progress for %d ms, so a launch gave garbage",
                p->kernel.plan->mugraph->kernels.at[kernel].name, p->args.head.timeout_ms);
}

static int launch(cuda_called *p, void *const *addresses, void *stream) {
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
