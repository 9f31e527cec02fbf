#include "cuda/program.h"

#include <assert.h>
#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/pool.h"
#include "base/util.h"
#include "cuda/records.h"

static_assert((int)MAILBOX_STEPS == (int)MAX_RUN_STEPS, "the mailbox holds one run");

enum {
    /* Without the megakernel, steps are queued this far ahead so that the GPU never idles. */
    STEPS_AHEAD = 3,
    /* The kernel's own watchdog gives the better message, so the host waits longer. */
    HOST_PATIENCE = 6,
    LOOKS_BETWEEN_QUERIES = 64,
};

typedef struct {
    cuda_kernel kernel;
    arena arena;
    record_table records;
    void *graph; /* Of one step, a launch a stage; or NULL. */
    launch_args args;
    bool failed; /* The last run did. It may even be queued still. */
} cuda_program;

static fata_status place(backend *b, const void *from, int64_t bytes, void *address,
                         fata_error *err) {
    void *memory = NULL;
    TRY(b->calls->allocate(b, bytes, &memory, err));
    memcpy(address, &memory, sizeof memory);
    return from ? b->calls->upload(b, memory, from, bytes, err) : FATA_OK;
}

static fata_status place_all(cuda_program *p, bool profile, fata_error *err) {
    backend *b = &p->kernel.gpu->base;
    const record_table *r = &p->records;
    launch_args *args = &p->args;
    int64_t count = r->count;
    TRY(place(b, r->words, count * p->kernel.record_words * 4, &args->records, err));
    TRY(place(b, r->ranges,
              (int64_t)sizeof(record_range) * r->launches * p->kernel.plan->worker_count,
              &args->ranges, err));
    TRY(place(b, NULL, p->kernel.plan->workspace_bytes, &args->workspace, err));
    TRY(place(b, NULL, sizeof(control_block), &args->control, err));
    TRY(place(b, NULL, profile ? count * (int64_t)sizeof(task_clock) : 0, &args->clocks, err));
    return driver_check(
        p->kernel.gpu->cu->host_allocate((void **)&args->host, sizeof(mailbox), CU_HOST_MAPPED),
        "pin host memory", err);
}

/* A cooperative launch fails where the blocks could not all run at once, and so cannot hang. */
static int launch(void *user, int which) {
    const cuda_program *p = user;
    launch_args args = p->args;
    args.ranges += (ptrdiff_t)which * p->kernel.plan->worker_count;
    unsigned blocks = (unsigned)p->kernel.plan->worker_count;
    if (args.loops || args.barriers > 1 ||
        (args.sampler.logits && which == p->records.launches - 1)) {
        return p->kernel.gpu->cu->launch_together(
            p->kernel.function, blocks, 1, 1, p->kernel.threads, 1, 1,
            (unsigned)p->kernel.shared_bytes, p->kernel.gpu->stream, (void *[]){&args});
    }
    return p->kernel.gpu->cu->launch(p->kernel.function, blocks, 1, 1, p->kernel.threads, 1, 1,
                                     (unsigned)p->kernel.shared_bytes, p->kernel.gpu->stream,
                                     (void *[]){&args}, NULL);
}

fata_status cuda_program_load(backend *b, const plan *pl, void *const *addresses,
                              const program_options *options, program **out, fata_error *err) {
    cuda_program *p = xcalloc(1, sizeof *p);
    p->kernel = (cuda_kernel){.gpu = (cuda_backend *)b, .plan = pl};
    fata_status status;
    TRY_OR_DONE(cuda_kernel_load(&p->kernel, options->profile, err));
    p->records = records_build(pl, addresses, p->kernel.record_words, options->cut, &p->arena);
    p->args = (launch_args){
        .next_tokens = options->next_tokens < 0 ? NULL : addresses[options->next_tokens],
        .sampler = options->sampler,
        .barriers = p->records.barriers,
        .loops = !options->cut,
        .timeout_ms = p->kernel.gpu->device.timeout_ms,
    };
    TRY_OR_DONE(place_all(p, options->profile, err));
    if (options->cut) {
        TRY_OR_DONE(cuda_capture(p->kernel.gpu, launch, p, p->records.launches, &p->graph, err));
    }
    *out = (program *)p;
done:
    if (status != FATA_OK) {
        cuda_program_unload((program *)p);
    }
    return status;
}

void cuda_program_unload(program *opaque) {
    cuda_program *p = (cuda_program *)opaque;
    backend *b = &p->kernel.gpu->base;
    const driver *cu = p->kernel.gpu->cu;
    const void *memory[] = {p->args.records, p->args.ranges, p->args.workspace, p->args.control,
                            p->args.clocks};
    if (p->failed && p->args.host) {
        /* The driver does not promise that freeing waits for a kernel that is still queued. */
        *(volatile int *)&p->args.host->stop = 1;
        cu->stream_wait(p->kernel.gpu->stream);
    }
    cuda_kernel_unload(&p->kernel);
    for (int i = 0; i < COUNT_OF(memory); i++) {
        b->calls->release(b, (void *)memory[i]);
    }
    if (p->args.host) {
        cu->host_release(p->args.host);
    }
    if (p->graph) {
        cu->instance_free(p->graph);
    }
    arena_free(&p->arena);
    free(p);
}

/* Zeroes the tags and the epoch together. */
static fata_status reset(cuda_program *p, fata_error *err) {
    static const char doing[] = "reset the kernel";
    const cuda_backend *gpu = p->kernel.gpu;
    TRY(driver_check(gpu->cu->fill(p->args.control, 0, sizeof(control_block), gpu->stream), doing,
                     err));
    return driver_check(
        gpu->cu->fill(p->args.workspace, 0, (size_t)p->kernel.plan->workspace_bytes, gpu->stream),
        doing, err);
}

/* Names the earliest task that a worker was held at. */
static fata_status explain_fault(cuda_program *p, fata_error *err) {
    backend *b = &p->kernel.gpu->base;
    control_block control;
    TRY(b->calls->download(b, &control, p->args.control, sizeof control, err));
    int earliest = INT32_MAX;
    for (int w = 0; w < p->kernel.plan->worker_count; w++) {
        int task_id = control.stuck[w] ? p->records.task_of[control.stuck[w] - 1] : NOT_A_TASK;
        earliest = task_id == NOT_A_TASK ? earliest : MIN(earliest, task_id);
    }
    if (earliest == INT32_MAX) {
        return FAIL(err, FATA_DEVICE, "the barrier between steps made no progress for %d ms",
                    p->args.timeout_ms);
    }
    return plan_timed_out(p->kernel.plan, earliest, p->args.timeout_ms, err);
}

/* The host's copy of a run. It advances the descriptor just as the kernel does. */
typedef struct {
    step_state *state;
    step_fn on_step;
    void *user;
    int ahead; /* Steps that are queued, and whose tokens have not come. */
    bool stops;
} run;

static bool take_step(const cuda_program *p, run *r) {
    int tokens[STEP_ROWS];
    if (r->state->steps_left == 0) {
        return false;
    }
    const volatile int *posted = p->args.host->tokens[r->state->steps_left - 1];
    for (int row = 0; row < STEP_ROWS; row++) {
        tokens[row] = posted[row];
        if (tokens[row] == MAILBOX_PENDING) {
            return false;
        }
    }
    atomic_thread_fence(memory_order_acquire);
    r->state->steps_left--;
    r->ahead--;
    bool goes_on = false;
    for (int row = 0; row < STEP_ROWS && p->args.next_tokens; row++) {
        goes_on |= step_advance(r->state, row, tokens[row]);
    }
    if (p->args.next_tokens && r->on_step &&
        !r->on_step(r->user, tokens, p->args.host->scores[r->state->steps_left])) {
        *(volatile int *)&p->args.host->stop = 1;
        goes_on = false;
    }
    r->stops |= !goes_on;
    return true;
}

static fata_status follow(const cuda_program *p, run *r, fata_error *err) {
    const cuda_backend *gpu = p->kernel.gpu;
    int64_t patience_ns = (int64_t)HOST_PATIENCE * p->args.timeout_ms * 1000000;
    int64_t heard_ns = clock_ns();
    for (int64_t looks = 0;; pool_spin(&looks)) {
        for (; p->graph && !r->stops && !*(volatile int *)&p->args.host->fault &&
               r->ahead < MIN(STEPS_AHEAD, r->state->steps_left);
             r->ahead++) {
            TRY(driver_check(gpu->cu->instance_launch(p->graph, gpu->stream), "launch a step",
                             err));
        }
        /* Ask first: tokens that are posted before the kernel ends are then all taken. */
        int result =
            looks % LOOKS_BETWEEN_QUERIES ? CU_NOT_READY : gpu->cu->stream_query(gpu->stream);
        bool heard = false;
        while (take_step(p, r)) {
            heard = true;
        }
        if (result != CU_NOT_READY && !(result == 0 && p->graph && heard)) {
            return driver_check(result, "run the kernel", err);
        }
        heard_ns = heard ? clock_ns() : heard_ns;
        if (clock_ns() - heard_ns > patience_ns) {
            *(volatile int *)&p->args.host->stop = 1;
            return FAIL(err, FATA_DEVICE, "the GPU has not answered for %" PRId64 " ms",
                        patience_ns / 1000000);
        }
    }
}

fata_status cuda_program_run(program *opaque, step_state *state, step_fn on_step, void *user,
                             fata_error *err) {
    cuda_program *p = (cuda_program *)opaque;
    const cuda_backend *gpu = p->kernel.gpu;
    mailbox *host = p->args.host;
    assert(state->steps_left >= 0 && state->steps_left <= MAX_RUN_STEPS);
    TRY(cuda_enter(gpu, err));
    if (p->failed) {
        /* An old run would post its tokens into the new one's mailbox. */
        TRY(driver_check(gpu->cu->stream_query(gpu->stream),
                         "run while an earlier run is unfinished", err));
        TRY(reset(p, err));
    }
    p->failed = true;
    host->stop = host->fault = 0;
    for (int step = 0; step < state->steps_left; step++) {
        for (int row = 0; row < STEP_ROWS; row++) {
            host->tokens[step][row] = MAILBOX_PENDING;
        }
    }
    TRY(driver_check(gpu->cu->upload(p->args.control, state, sizeof *state, gpu->stream),
                     "start a step", err));
    if (!p->graph) {
        TRY(driver_check(launch(p, 0), "launch the kernel", err));
    }
    TRY(follow(p, &(run){.state = state, .on_step = on_step, .user = user}, err));
    p->failed = *(volatile int *)&host->fault != 0;
    return p->failed ? explain_fault(p, err) : FATA_OK;
}

fata_status cuda_program_task_times(program *opaque, task_time *times, fata_error *err) {
    const cuda_program *p = (cuda_program *)opaque;
    backend *b = &p->kernel.gpu->base;
    int count = p->records.count;
    task_clock *clocks = xcalloc((size_t)count, sizeof *clocks);
    fata_status status =
        b->calls->download(b, clocks, p->args.clocks, count * (int64_t)sizeof *clocks, err);
    for (int record = 0; record < count; record++) {
        const task_clock *c = &clocks[record];
        if (p->records.task_of[record] != NOT_A_TASK) {
            /* Only the global timer compares across SMs, and only cycles resolve a short wait. */
            double ns_a_cycle = (double)(c->end_ns - c->begin_ns) / MAX(c->cycles, 1);
            times[p->records.task_of[record]] = (task_time){
                (int64_t)c->begin_ns, (int64_t)c->end_ns, (int64_t)(c->wait_cycles * ns_a_cycle),
                (int64_t)(c->load_cycles * ns_a_cycle)};
        }
    }
    free(clocks);
    return status;
}
