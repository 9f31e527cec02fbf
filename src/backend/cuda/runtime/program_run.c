/* Launches a program's steps, and follows the tokens that they post. */
#include <assert.h>
#include <inttypes.h>
#include <stdatomic.h>

#include "backend/cuda/runtime/wide.h"
#include "base/util.h"

static_assert((int)MAILBOX_STEPS == (int)MAX_RUN_STEPS, "the mailbox holds one run");
static_assert(CONTROL_HEAD_BYTES % LINE_BYTES == 0, "the descriptor has lines of its own");

enum {
    /* Without the megakernel, steps are queued this far ahead so that the GPU never idles. */
    STEPS_AHEAD = 3,
    /* The kernel's own watchdog gives the better message, so the host waits longer. */
    HOST_PATIENCE = 6,
    LOOKS_BETWEEN_QUERIES = 64,
};

fata_status program_begin_counts(const cuda_program *p, fata_error *err) {
    backend *b = &p->kernel.gpu->base;
    control_block control = {.epoch = (unsigned)FIRST_EPOCH};
    for (int rank = 0; rank < MOST_RANKS; rank++) {
        control.passed[rank] = control.epoch * (unsigned)p->args.barriers;
    }
    control.arrivals = control.passed[0] * (unsigned)program_workers(p);
    return b->calls->upload(b, p->args.control, &control, CONTROL_HEAD_BYTES, err);
}

/* A cooperative launch fails where the blocks could not all run at once, and so cannot hang.
 * Samplers wait for each other too, under the test for `logits` in sampled_among. */
int program_launch(void *user, int which) {
    const cuda_program *p = user;
    launch_args args = p->args;
    args.ranges += (ptrdiff_t)which * p->records.ranges_a_launch;
    unsigned blocks = (unsigned)program_workers(p);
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

/* Calls the function for each rank in turn, with its GPU current. */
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

static int send_step(const cuda_program *p, const void *packed) {
    return p->kernel.gpu->cu->upload(&p->args.control->step, packed,
                                     (size_t)step_words(p->shape) * sizeof(int),
                                     p->kernel.gpu->stream);
}

static int send_tables(const cuda_program *p, const void *state) {
    return p->kernel.wide ? wide_send_tables(p, state) : 0;
}

static int start(const cuda_program *p, const void *unused) {
    (void)unused;
    return p->graph ? p->kernel.gpu->cu->instance_launch(p->graph, p->kernel.gpu->stream)
                    : program_launch((void *)p, 0);
}

/* Resets the tags and the counters together, before any peer can write to them. */
static fata_status reset(const cuda_program *first, fata_error *err) {
    for (int rank = 0; rank < first->rank_count; rank++) {
        const cuda_program *p = first->ranks[rank];
        const cuda_backend *gpu = p->kernel.gpu;
        size_t bytes = (size_t)p->kernel.workspace_bytes;
        TRY(program_begin_counts(p, err));
        TRY(cuda_finish(gpu, gpu->cu->fill(p->args.workspace, 0, bytes, gpu->stream),
                        "reset the kernel", err));
    }
    return FATA_OK;
}

/* Names the earliest task that a worker was stuck at. */
static fata_status explain_fault(const cuda_program *first, fata_error *err) {
    int earliest = INT32_MAX;
    for (int rank = 0; rank < first->rank_count; rank++) {
        const cuda_program *p = first->ranks[rank];
        backend *b = &p->kernel.gpu->base;
        control_block control;
        TRY(b->calls->download(b, &control, p->args.control, CONTROL_HEAD_BYTES, err));
        for (int w = 0; w < program_workers(p); w++) {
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

/* The first output marks the end of a step that uses none. */
static int awaited_tokens(const step_state *state) {
    return MAX(state->outputs, 1);
}

static bool take_step(const cuda_program *p, run *r) {
    int tokens[MOST_STEP_OUTPUTS];
    if (r->state->steps_left == 0) {
        return false;
    }
    const volatile int *posted =
        mailbox_tokens(p->args.host, p->shape.outputs, r->state->steps_left - 1);
    for (int output = 0; output < awaited_tokens(r->state); output++) {
        tokens[output] = posted[output];
        if (tokens[output] == MAILBOX_PENDING) {
            return false;
        }
    }
    atomic_thread_fence(memory_order_acquire);
    r->state->steps_left--;
    r->ahead--;
    bool goes_on = false;
    for (int output = 0; output < r->state->outputs && p->has_tokens; output++) {
        goes_on |= step_advance(r->state, output, tokens[output]);
    }
    if (p->has_tokens && r->on_step &&
        !r->on_step(r->user, tokens,
                    mailbox_scores(p->args.host, p->shape.outputs, r->state->steps_left))) {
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
        /* Query the stream before reading the mailbox, so that no token that the kernel posted
         * before it ended is missed. */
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

/* A rank in another process learns how many steps ran only after the run has ended. */
static fata_status follow_rank_0(const cuda_program *p, run *r, int steps, fata_error *err) {
    TRY(peers_broadcast(&p->kernel.gpu->base.processes, 0,
                        mailbox_tokens(p->args.host, p->shape.outputs, 0),
                        (int64_t)sizeof(int) * steps * p->shape.outputs, err));
    while (take_step(p, r)) {
    }
    return FATA_OK;
}

/* For ranks that cannot map each other's memory: each kernel runs a stage at a time, and the hosts
 * pass the messages and advance the steps. */
static fata_status run_apart(cuda_program *p, run *r, fata_error *err) {
    static const char doing[] = "run a step";
    cuda_backend *gpu = p->kernel.gpu;
    mailbox *host = p->args.host;
    for (bool goes_on = true; goes_on && r->state->steps_left > 0; r->state->steps_left--) {
        step_pack(r->state, p->shape, p->packed);
        p->packed[offsetof(step_state, steps_left) / sizeof(int)] = 1;
        TRY(driver_check(send_step(p, p->packed), doing, err));
        for (int stage = 0; stage < p->records.launches; stage++) {
            TRY(driver_check(program_launch(p, stage), doing, err));
            TRY(link_exchange(gpu, &p->traffic[stage].messages, err));
        }
        TRY(cuda_finish(gpu, 0, doing, err));
        if (host->fault) {
            return explain_fault(p, err);
        }
        if (!p->has_tokens) {
            break;
        }
        TRY(backend_end_step(&gpu->base, r->state, mailbox_tokens(host, p->shape.outputs, 0),
                             mailbox_scores(host, p->shape.outputs, 0), r->on_step, r->user,
                             &goes_on, err));
    }
    p->failed = false;
    return FATA_OK;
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
        TRY(reset(p, err));
    }
    p->failed = true;
    host->stop = host->fault = 0;
    run r = {.state = state, .on_step = on_step, .user = user};
    TRY(each_rank(p, send_tables, state, "start a step", err));
    if (p->traffic) {
        return run_apart(p, &r, err);
    }
    int steps = state->steps_left;
    for (int step = 0; step < steps; step++) {
        for (int output = 0; output < awaited_tokens(state); output++) {
            mailbox_tokens(host, p->shape.outputs, step)[output] = MAILBOX_PENDING;
        }
    }
    step_pack(state, p->shape, p->packed);
    TRY(each_rank(p, send_step, p->packed, "start a step", err));
    if (!p->graph) {
        TRY(each_rank(p, start, NULL, "launch the kernel", err));
    }
    TRY(follow(p, &r, err));
    p->failed = *(volatile int *)&host->fault != 0;
    if (p->failed) {
        return explain_fault(p, err);
    }
    return gpu->base.processes.count ? follow_rank_0(p, &r, steps, err) : FATA_OK;
}
