/* Lays a program out on each rank's GPU. */
#include <stdlib.h>

#include "backend/cuda/runtime/program_state.h"
#include "backend/cuda/runtime/wide.h"
#include "base/util.h"

/* Its workspace and its control block are mapped by other processes. */
static bool is_exported(const cuda_program *p) {
    return p->kernel.gpu->base.processes.count && !p->kernel.gpu->device.apart;
}

fata_status program_place(backend *b, const void *from, int64_t bytes, void *address,
                          fata_error *err) {
    void *memory = NULL;
    TRY(b->calls->allocate(b, bytes, &memory, err));
    memcpy(address, &memory, sizeof memory);
    return from ? b->calls->upload(b, memory, from, bytes, err) : FATA_OK;
}

static fata_status place_shared(cuda_program *p, fata_error *err) {
    cuda_backend *gpu = p->kernel.gpu;
    launch_args *args = &p->args;
    int64_t bytes = p->kernel.workspace_bytes;
    int64_t control_bytes = CONTROL_HEAD_BYTES + step_words(p->shape) * (int64_t)sizeof(int);
    if (!is_exported(p)) {
        TRY(program_place(&gpu->base, NULL, bytes, &args->workspace, err));
        return program_place(&gpu->base, NULL, control_bytes, &args->control, err);
    }
    TRY(link_allocate(gpu, bytes, (void **)args->workspaces, err));
    TRY(link_allocate(gpu, control_bytes, (void **)args->controls, err));
    args->workspace = args->workspaces[args->rank];
    args->control = args->controls[args->rank];
    return FATA_OK;
}

static int64_t clock_count(const cuda_program *p) {
    return p->kernel.wide ? (int64_t)p->records.step_records * program_workers(p)
                          : p->records.count;
}

static fata_status place_records(cuda_program *p, void *const *addresses, bool profile,
                                 fata_error *err) {
    backend *b = &p->kernel.gpu->base;
    const record_table *r = &p->records;
    launch_args *args = &p->args;
    if (p->kernel.wide) {
        TRY(wide_connect(p, addresses, err));
    } else {
        p->records = records_build(p->kernel.plan, args->rank, addresses, p->kernel.record_words,
                                   !args->loops, &p->arena);
    }
    args->barriers = r->barriers;
    args->step_records = r->step_records;
    TRY(program_place(b, r->words, (int64_t)r->count * p->kernel.record_words * 4, &args->records,
                      err));
    TRY(program_place(b, r->ranges,
                      (int64_t)sizeof(record_range) * r->launches * r->ranges_a_launch,
                      &args->ranges, err));
    TRY(program_begin_counts(p, err));
    return program_place(b, NULL, profile ? clock_count(p) * (int64_t)sizeof(task_clock) : 0,
                         &args->clocks, err);
}

static fata_status place_mailbox(cuda_program *p, fata_error *err) {
    backend *b = &p->kernel.gpu->base;
    launch_args *args = &p->args;
    int64_t posts = (int64_t)MAILBOX_STEPS * p->shape.outputs;
    int64_t bytes =
        (int64_t)sizeof(mailbox) + posts * (int64_t)(sizeof(int) + sizeof(token_scores));
    return p->rank_count ? b->calls->allocate_mapped(b, bytes, (void **)&args->host, err) : FATA_OK;
}

/* Only rank 0 chooses tokens. */
static fata_status load_rank(cuda_program *p, int rank, void *const *addresses,
                             const program_options *options, fata_error *err) {
    const cuda_backend *gpu = p->kernel.gpu;
    p->unloads_together = !options->unloads_alone;
    bool by_stage = options->cut || gpu->device.apart;
    TRY(cuda_kernel_load(&p->kernel, options->profile, err));
    p->shape = step_shape_of(p->kernel.plan->mugraph);
    p->packed = ARENA_NEW(&p->arena, int, step_words(p->shape));
    p->has_tokens = options->next_tokens >= 0;
    p->args = (launch_args){
        .next_tokens = p->has_tokens && rank == 0 ? addresses[options->next_tokens] : NULL,
        .sampler = rank ? (sampler_memory){0} : options->sampler,
        .loops = !by_stage,
        .timeout_ms = gpu->device.timeout_ms,
        .rank = rank,
    };
    TRY(place_shared(p, err));
    TRY(place_mailbox(p, err));
    if (gpu->device.apart) {
        p->traffic =
            traffic_plan(p->kernel.plan, &gpu->base.processes, p->args.workspace, &p->arena);
    }
    return FATA_OK;
}

/* A wide step's records hold addresses in the other ranks' workspaces, so they come last. */
static fata_status connect_rank(cuda_program *p, const cuda_program *first, void *const *addresses,
                                bool profile, fata_error *err) {
    p->args.host = first->args.host;
    for (int rank = 0; rank < first->rank_count && !is_exported(p); rank++) {
        p->args.workspaces[rank] = first->ranks[rank]->args.workspace;
        p->args.controls[rank] = first->ranks[rank]->args.control;
    }
    TRY(place_records(p, addresses, profile, err));
    TRY(cuda_enter(p->kernel.gpu, err));
    return p->args.loops || p->traffic ? FATA_OK
                                       : cuda_capture(p->kernel.gpu, program_launch, p,
                                                      p->records.launches, &p->graph, err);
}

fata_status cuda_program_load(backend *b, const plan *pl, void *const *addresses,
                              const program_options *options, program **out, fata_error *err) {
    cuda_program *first = xcalloc(1, sizeof *first);
    fata_status status = FATA_OK;
    for (int i = 0; i < cuda_own_ranks(b, pl); i++) {
        cuda_program *p = i ? xcalloc(1, sizeof *p) : first;
        p->kernel = (cuda_kernel){.gpu = cuda_rank(b, i), .plan = pl};
        first->ranks[first->rank_count++] = p;
        TRY_OR_DONE(load_rank(p, b->processes.rank + i, addresses, options, err));
    }
    for (int i = 0; i < first->rank_count; i++) {
        TRY_OR_DONE(connect_rank(first->ranks[i], first, addresses, options->profile, err));
    }
    *out = (program *)first;
done:
    if (peers_settle(&b->processes, status) != FATA_OK) {
        cuda_program_unload((program *)first);
    }
    return status;
}

static void unload_rank(cuda_program *p) {
    cuda_backend *gpu = p->kernel.gpu;
    backend *b = &gpu->base;
    const void *memory[] = {p->args.records, p->args.ranges, p->args.clocks, p->args.maps};
    cuda_kernel_unload(&p->kernel);
    for (int i = 0; i < COUNT_OF(memory); i++) {
        b->calls->release(b, (void *)memory[i]);
    }
    if (is_exported(p)) {
        link_release(gpu, (void **)p->args.workspaces, p->unloads_together);
        link_release(gpu, (void **)p->args.controls, p->unloads_together);
    } else {
        b->calls->release(b, p->args.workspace);
        b->calls->release(b, p->args.control);
    }
    b->calls->release_mapped(b, p->rank_count ? p->args.host : NULL);
    if (p->graph) {
        gpu->cu->instance_free(p->graph);
    }
    arena_free(&p->arena);
    free(p);
}

/* The driver does not promise that freeing waits for a kernel that is still queued, and the ranks'
 * kernels write to each other's memory. */
static void stop_ranks(const cuda_program *first) {
    *(volatile int *)&first->args.host->stop = 1;
    for (int rank = 0; rank < first->rank_count; rank++) {
        const cuda_backend *gpu = first->ranks[rank]->kernel.gpu;
        cuda_enter(gpu, NULL);
        gpu->cu->stream_wait(gpu->stream);
    }
}

void cuda_program_unload(program *opaque) {
    cuda_program *first = (cuda_program *)opaque;
    if (first->failed && first->args.host) {
        stop_ranks(first);
    }
    for (int rank = first->rank_count - 1; rank >= 0; rank--) {
        unload_rank(first->ranks[rank]);
    }
}

/* A wide step's task lasts from its first worker's start to its last one's end. Its waits are the
 * workers' mean. */
static fata_status read_times(const cuda_program *p, task_time *times, fata_error *err) {
    backend *b = &p->kernel.gpu->base;
    int64_t count = clock_count(p);
    int sharers = p->kernel.wide ? program_workers(p) : 1;
    task_clock *clocks = xcalloc((size_t)count, sizeof *clocks);
    fata_status status =
        b->calls->download(b, clocks, p->args.clocks, count * (int64_t)sizeof *clocks, err);
    for (int i = 0, last = NOT_A_TASK; i < count; i++) {
        const task_clock *c = &clocks[i];
        int id = p->records.task_of[i / sharers];
        if (id == NOT_A_TASK) {
            continue;
        }
        task_time *t = &times[id];
        *t = id == last ? *t : (task_time){.begin_ns = INT64_MAX};
        last = id;
        /* Only the global timer compares across SMs, and only cycles resolve a short wait. */
        double ns_a_cycle = (double)(c->end_ns - c->begin_ns) / MAX(c->cycles, 1) / sharers;
        t->begin_ns = MIN(t->begin_ns, (int64_t)c->begin_ns);
        t->end_ns = MAX(t->end_ns, (int64_t)c->end_ns);
        t->wait_ns += (int64_t)(c->wait_cycles * ns_a_cycle);
        t->load_ns += (int64_t)(c->load_cycles * ns_a_cycle);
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
