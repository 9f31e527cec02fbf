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

/* Of one rank. The first is the program's handle, and has the mailbox that all use. */
typedef struct cuda_program {
    cuda_kernel kernel;
    struct cuda_program *ranks[MAX_RANKS]; /* Of the first. */
    int rank_count;
    arena arena;
    record_table records;
    void *graph; /* Of one step, a launch a stage; or NULL. */
    launch_args args;
    bool failed; /* The last run did. It may even be queued still. */
} cuda_program;

static int workers_of(const cuda_program *p) {
    return p->kernel.plan->worker_count / mugraph_ranks(p->kernel.plan->mugraph);
}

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
    TRY(place(b, r->ranges, (int64_t)sizeof(record_range) * r->launches * workers_of(p),
              &args->ranges, err));
    TRY(place(b, NULL, p->kernel.plan->workspace_bytes, &args->workspace, err));
    TRY(place(b, NULL, sizeof(control_block), &args->control, err));
    TRY(place(b, NULL, profile ? count * (int64_t)sizeof(task_clock) : 0, &args->clocks, err));
    return args->rank ? FATA_OK
                      : driver_check(
                            p->kernel.gpu->cu->host_allocate((void **)&args->host, sizeof(mailbox),
                                                             CU_HOST_MAPPED | CU_HOST_PORTABLE),
                            "pin host memory", err);
}

/* A cooperative launch fails where the blocks could not all run at once, and so cannot hang. */
static int launch(void *user, int which) {
    const cuda_program *p = user;
    launch_args args = p->args;
    args.ranges += (ptrdiff_t)which * workers_of(p);
    unsigned blocks = (unsigned)workers_of(p);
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

/* Only the first rank chooses tokens. */
static fata_status load_rank(cuda_program *p, int rank, void *const *addresses,
                             const program_options *options, fata_error *err) {
    TRY(cuda_kernel_load(&p->kernel, options->profile, err));
    p->records = records_build(p->kernel.plan, rank, addresses, p->kernel.record_words,
                               options->cut, &p->arena);
    p->args = (launch_args){
        .next_tokens = options->next_tokens < 0 || rank ? NULL : addresses[options->next_tokens],
        .sampler = rank ? (sampler_memory){0} : options->sampler,
        .barriers = p->records.barriers,
        .loops = !options->cut,
        .timeout_ms = p->kernel.gpu->device.timeout_ms,
        .rank = rank,
    };
    return place_all(p, options->profile, err);
}

static fata_status connect_rank(cuda_program *p, const cuda_program *first, fata_error *err) {
    p->args.host = first->args.host;
    for (int rank = 0; rank < first->rank_count; rank++) {
        p->args.workspaces[rank] = first->ranks[rank]->args.workspace;
        p->args.controls[rank] = first->ranks[rank]->args.control;
    }
    TRY(cuda_enter(p->kernel.gpu, err));
    return p->args.loops
               ? FATA_OK
               : cuda_capture(p->kernel.gpu, launch, p, p->records.launches, &p->graph, err);
}

fata_status cuda_program_load(backend *b, const plan *pl, void *const *addresses,
                              const program_options *options, program **out, fata_error *err) {
    cuda_program *first = xcalloc(1, sizeof *first);
    fata_status status = FATA_OK;
    for (int rank = 0; rank < mugraph_ranks(pl->mugraph); rank++) {
        cuda_program *p = rank ? xcalloc(1, sizeof *p) : first;
        p->kernel = (cuda_kernel){.gpu = cuda_rank(b, rank), .plan = pl};
        first->ranks[first->rank_count++] = p;
        TRY_OR_DONE(load_rank(p, rank, addresses, options, err));
    }
    for (int rank = 0; rank < first->rank_count; rank++) {
        TRY_OR_DONE(connect_rank(first->ranks[rank], first, err));
    }
    *out = (program *)first;
done:
    if (status != FATA_OK) {
        cuda_program_unload((program *)first);
    }
    return status;
}

static void unload_rank(cuda_program *p) {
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
    if (p->args.host && p->args.rank == 0) {
        cu->host_release(p->args.host);
    }
    if (p->graph) {
        cu->instance_free(p->graph);
    }
    arena_free(&p->arena);
    free(p);
}

void cuda_program_unload(program *opaque) {
    cuda_program *first = (cuda_program *)opaque;
    for (int rank = first->rank_count - 1; rank >= 0; rank--) {
        unload_rank(first->ranks[rank]);
    }
}

/* Does the same on each rank's GPU, in turn. */
static fata_status each_rank(const cuda_program *first,
                             int (*act)(const cuda_program *, const void *), const void *user,
                             const char *doing, fata_error *err) {
    for (int rank = 0; rank < first->rank_count; rank++) {
        TRY(first->rank_count > 1 ? cuda_enter(first->ranks[rank]->kernel.gpu, err) : FATA_OK);
        TRY(driver_check(act(first->ranks[rank], user), doing, err));
    }
    return FATA_OK;
}

/* The first result that is not success. */
static int query_ranks(const cuda_program *first) {
    int result = 0;
    for (int rank = 0; rank < first->rank_count && result == 0; rank++) {
        const cuda_backend *gpu = first->ranks[rank]->kernel.gpu;
        result = first->rank_count > 1 ? gpu->cu->context_set(gpu->context) : 0;
        result = result ? result : gpu->cu->stream_query(gpu->stream);
    }
    return result;
}

static int send_step(const cuda_program *p, const void *state) {
    return p->kernel.gpu->cu->upload(p->args.control, state, sizeof(step_state),
                                     p->kernel.gpu->stream);
}

static int start(const cuda_program *p, const void *unused) {
    (void)unused;
    return p->graph ? p->kernel.gpu->cu->instance_launch(p->graph, p->kernel.gpu->stream)
                    : launch((void *)p, 0);
}

/* Zeroes the tags and the epoch together, before any peer can write to them. */
static int reset(const cuda_program *p, const void *unused) {
    const cuda_backend *gpu = p->kernel.gpu;
    size_t bytes = (size_t)p->kernel.plan->workspace_bytes;
    (void)unused;
    int result = gpu->cu->fill(p->args.control, 0, sizeof(control_block), gpu->stream);
    result = result ? result : gpu->cu->fill(p->args.workspace, 0, bytes, gpu->stream);
    return result ? result : gpu->cu->stream_wait(gpu->stream);
}

/* Names the earliest task that a worker was held at. */
static fata_status explain_fault(const cuda_program *first, fata_error *err) {
    int earliest = INT32_MAX;
    for (int rank = 0; rank < first->rank_count; rank++) {
        const cuda_program *p = first->ranks[rank];
        backend *b = &p->kernel.gpu->base;
        control_block control;
        TRY(b->calls->download(b, &control, p->args.control, sizeof control, err));
        for (int w = 0; w < workers_of(p); w++) {
            int task_id = control.stuck[w] ? p->records.task_of[control.stuck[w] - 1] : NOT_A_TASK;
            earliest = task_id == NOT_A_TASK ? earliest : MIN(earliest, task_id);
        }
    }
    if (earliest == INT32_MAX) {
        return FAIL(err, FATA_DEVICE, "the barrier between steps made no progress for %d ms",
                    first->args.timeout_ms);
    }
    return plan_timed_out(first->kernel.plan, earliest, first->args.timeout_ms, err);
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
    int64_t patience_ns = (int64_t)HOST_PATIENCE * p->args.timeout_ms * 1000000;
    int64_t heard_ns = clock_ns();
    for (int64_t looks = 0;; pool_spin(&looks)) {
        for (; p->graph && !r->stops && !*(volatile int *)&p->args.host->fault &&
               r->ahead < MIN(STEPS_AHEAD, r->state->steps_left);
             r->ahead++) {
            TRY(each_rank(p, start, NULL, "launch a step", err));
        }
        /* Ask first: tokens that are posted before the kernel ends are then all taken. */
        int result = looks % LOOKS_BETWEEN_QUERIES ? CU_NOT_READY : query_ranks(p);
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
        TRY(driver_check(query_ranks(p), "run while an earlier run is unfinished", err));
        TRY(each_rank(p, reset, NULL, "reset the kernel", err));
    }
    p->failed = true;
    host->stop = host->fault = 0;
    for (int step = 0; step < state->steps_left; step++) {
        for (int row = 0; row < STEP_ROWS; row++) {
            host->tokens[step][row] = MAILBOX_PENDING;
        }
    }
    TRY(each_rank(p, send_step, state, "start a step", err));
    if (!p->graph) {
        TRY(each_rank(p, start, NULL, "launch the kernel", err));
    }
    TRY(follow(p, &(run){.state = state, .on_step = on_step, .user = user}, err));
    p->failed = *(volatile int *)&host->fault != 0;
    return p->failed ? explain_fault(p, err) : FATA_OK;
}

static fata_status read_times(const cuda_program *p, task_time *times, fata_error *err) {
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

fata_status cuda_program_task_times(program *opaque, task_time *times, fata_error *err) {
    const cuda_program *first = (cuda_program *)opaque;
    for (int rank = 0; rank < first->rank_count; rank++) {
        TRY(read_times(first->ranks[rank], times, err));
    }
    return FATA_OK;
}
