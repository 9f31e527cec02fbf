#include "backend/cpu/program.h"

#include <inttypes.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "backend/cpu/code.h"
#include "backend/sampler.h"
#include "base/random.h"
#include "base/util.h"
#include "plan/traffic.h"

/* A checked plan cannot deadlock, so this is far above any task of a busy machine. */
enum { WAIT_LIMIT_S = 600, TURNS_BETWEEN_CLOCKS = 1 << 16, NO_TASK = -1 };
enum { MOST_TIMED_CALLS = 16, TIMING_NS = 100000000 };

typedef struct {
    char *memory;
    /* Tasks that have ended in this step. The padding keeps it on a cache line of its own. */
    char before[64];
    atomic_int ended;
    char after[64];
} worker_state;

typedef struct {
    arena arena;
    cpu_backend *backend;
    const plan *plan;
    program_options options;
    cpu_code *codes;
    int grid_rows;   /* That their grids are divided for. */
    bool has_shares; /* Some grid has more than one. */
    char ***params;  /* By kernel. */
    const int *next_tokens;
    char *workspace;
    char *scratch;
    worker_state *workers;
    int first_worker, own_workers; /* This process's. */
    stage_traffic *traffic;
    int end_stage; /* The threads stop before it. */
    task_time *times;
    int head_stage;
    step_shape shape;
    int *packed;            /* The descriptor, as the kernels read it. */
    const step_state *step; /* Of the run. */
    int *tokens;            /* By output. */
    token_scores *scores;
    int drawing_threads;
    atomic_int stuck; /* The task that timed out. */
    uint64_t draws;
} cpu_program;

static char *address_of(cpu_program *p, int tensor, void *const *addresses) {
    const tensor_layout *layout = &p->plan->mugraph->tensors.at[tensor].layout;
    if (layout->role == ROLE_EDGE) {
        return p->workspace + p->plan->buffers.at[p->plan->buffer_of[tensor]].offset_bytes;
    }
    return layout->role == ROLE_STEP && p->packed
               ? (char *)(p->packed + step_field_offset(p->shape, (int)layout->field))
               : addresses[tensor];
}

static void bind_tensors(cpu_program *p, void *const *addresses) {
    const mugraph *m = p->plan->mugraph;
    for (int k = 0; k < m->kernels.count; k++) {
        for (int i = 0; i < m->codes.at[m->kernels.at[k].code]->params.count; i++) {
            p->params[k][i] = address_of(p, m->kernels.at[k].args[i], addresses);
        }
    }
}

static void divide_grids(cpu_program *p, int rows) {
    const mugraph *m = p->plan->mugraph;
    p->grid_rows = rows;
    p->has_shares = false;
    for (cpu_code *code = p->codes; code < p->codes + m->codes.count; code++) {
        for (cpu_pass *pass = code->passes.at; pass < code->passes.at + code->passes.count;
             pass++) {
            grid_divide(pass->kernel, rows, m->launch.separate ? p->backend->threads : 1,
                        &pass->grid);
            p->has_shares |= pass->grid.shares > 1;
        }
    }
}

/* The workspace has the plan's buffers, and then the table that a kernel's passes hand on. */
static fata_status prepare_codes(cpu_program *p, fata_error *err) {
    const mugraph *m = p->plan->mugraph;
    const cpu_backend *cpu = p->backend;
    arena *a = &p->arena;
    const cpu_traits traits = {cpu->threads, simd_has_pairs(cpu->simd),
                               cpu->multiply_rounded != NULL, p->options.rounds};
    p->codes = code_compile_all(m, traits, a);
    int64_t thread_bytes = BUFFER_ALIGNMENT;
    int64_t table_bytes = BUFFER_ALIGNMENT;
    for (int i = 0; i < m->codes.count; i++) {
        thread_bytes = MAX(thread_bytes, round_up(p->codes[i].memory_bytes, BUFFER_ALIGNMENT));
        table_bytes = MAX(table_bytes, round_up(p->codes[i].table_bytes, BUFFER_ALIGNMENT));
    }
    int threads = cpu->shuffle_seed ? 1 : p->own_workers;
    int64_t workspace_bytes = p->plan->workspace_bytes + table_bytes;
    p->workspace = aligned_alloc(BUFFER_ALIGNMENT, (size_t)workspace_bytes);
    /* Lanes past a row's end are computed too. They start as zeros, which slow no processor down.
     */
    p->scratch = calloc((size_t)(threads * thread_bytes + BUFFER_ALIGNMENT), 1);
    if (!p->workspace || !p->scratch) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %" PRId64 " bytes of activations",
                    workspace_bytes + threads * thread_bytes);
    }
    char *aligned = p->scratch + -(uintptr_t)p->scratch % BUFFER_ALIGNMENT;
    for (int w = 0; w < p->own_workers; w++) {
        p->workers[p->first_worker + w].memory = aligned + w % threads * thread_bytes;
    }
    p->params = ARENA_NEW(a, char **, m->kernels.count);
    for (int k = 0; k < m->kernels.count; k++) {
        int count = m->codes.at[m->kernels.at[k].code]->params.count;
        p->params[k] = ARENA_NEW(a, char *, count + 1);
        p->params[k][count] = p->workspace + p->plan->workspace_bytes;
    }
    divide_grids(p, 0);
    return FATA_OK;
}

fata_status cpu_program_load(backend *b, const plan *pl, void *const *addresses,
                             const program_options *options, program **out, fata_error *err) {
    const mugraph *m = pl->mugraph;
    const cpu_backend *cpu = (cpu_backend *)b;
    int workers = m->launch.separate ? cpu->threads : pl->worker_count;
    int own = m->launch.separate ? workers : workers / MAX(b->processes.count, 1);
    if (!cpu->shuffle_seed && own != cpu->threads) {
        return FAIL(err, FATA_INVALID, "the plan is for %d workers, but there are %d threads",
                    pl->worker_count, cpu->threads);
    }
    cpu_program *p = xcalloc(1, sizeof *p);
    arena *a = &p->arena;
    *p = (cpu_program){.backend = (cpu_backend *)b, .plan = pl, .options = *options};
    p->first_worker = m->launch.separate ? 0 : b->processes.rank * own;
    p->own_workers = own;
    p->workers = ARENA_NEW(a, worker_state, workers);
    for (int w = 0; w < workers; w++) {
        /* Another process's results arrive before any task needs them, so its workers count as
         * ended. */
        p->workers[w].ended = INT32_MAX;
    }
    fata_status status = prepare_codes(p, err);
    if (status != FATA_OK) {
        cpu_program_unload((program *)p);
        return status;
    }
    p->head_stage = mugraph_head_stage(m);
    if (!m->launch.called || m->launch.prefill_rows) {
        p->shape = step_shape_of(m);
        p->packed = ARENA_NEW(a, int, step_words(p->shape));
        p->tokens = ARENA_NEW(a, int, p->shape.outputs);
        p->scores = ARENA_NEW(a, token_scores, p->shape.outputs);
        bind_tensors(p, addresses);
    }
    p->traffic = traffic_plan(pl, &b->processes, p->workspace, a);
    p->next_tokens = options->next_tokens < 0 ? NULL : addresses[options->next_tokens];
    p->times = options->profile ? ARENA_NEW(a, task_time, pl->tasks.count) : NULL;
    *out = (program *)p;
    return FATA_OK;
}

void cpu_program_unload(program *opaque) {
    cpu_program *p = (cpu_program *)opaque;
    free(p->workspace);
    free(p->scratch);
    arena_free(&p->arena);
    free(p);
}

static bool has_ended(cpu_program *p, int id) {
    const task *t = &p->plan->tasks.at[id];
    return atomic_load_explicit(&p->workers[t->worker].ended, memory_order_acquire) > t->place;
}

static bool earlier_stages_ended(cpu_program *p, int stage) {
    const plan *pl = p->plan;
    for (int w = 0; w < pl->worker_count; w++) {
        int next = atomic_load_explicit(&p->workers[w].ended, memory_order_acquire);
        if (next < pl->lists[w].tasks.count &&
            plan_kernel(pl, pl->lists[w].tasks.at[next])->stage < stage) {
            return false;
        }
    }
    return true;
}

static bool is_ready(cpu_program *p, int id) {
    const plan *pl = p->plan;
    const task *t = &pl->tasks.at[id];
    for (int i = 0; i < t->waits.count; i++) {
        const id_list *producers = &pl->events.at[t->waits.at[i]].producers;
        for (int j = 0; j < producers->count; j++) {
            if (!has_ended(p, producers->at[j])) {
                return false;
            }
        }
    }
    /* A worker also passes the fences of stages in which it has no task. */
    int passed = t->place ? plan_kernel(pl, pl->lists[t->worker].tasks.at[t->place - 1])->stage : 0;
    for (int stage = plan_kernel(pl, id)->stage; stage > passed; stage--) {
        if (pl->fenced[stage] || p->options.cut) {
            return earlier_stages_ended(p, stage);
        }
    }
    return true;
}

static bool wait_until_ready(cpu_program *p, int id) {
    int64_t deadline_ns = 0;
    for (int64_t turns = 0; !is_ready(p, id); pool_pause(&turns)) {
        if (turns % TURNS_BETWEEN_CLOCKS == TURNS_BETWEEN_CLOCKS - 1) {
            deadline_ns = deadline_ns ? deadline_ns : clock_ns() + WAIT_LIMIT_S * 1000000000LL;
            if (clock_ns() > deadline_ns) {
                p->stuck = id;
            }
            if (p->stuck != NO_TASK) {
                return false;
            }
        }
    }
    return true;
}

static bool run_task(cpu_program *p, int id) {
    const task *t = &p->plan->tasks.at[id];
    const cpu_code *code = &p->codes[plan_kernel(p->plan, id)->code];
    worker_state *worker = &p->workers[t->worker];
    int64_t begin_ns = p->times ? clock_ns() : 0;
    if (!wait_until_ready(p, id)) {
        return false;
    }
    int64_t ready_ns = p->times ? clock_ns() : 0;
    tile_context c = {p->backend->simd, p->backend->multiply_rounded, p->params[t->kernel],
                      worker->memory};
    for (const cpu_pass *pass = code->passes.at; pass < code->passes.at + code->passes.count;
         pass++) {
        kernel_run_block(pass->kernel, &pass->grid, t->block, &c);
    }
    atomic_store_explicit(&worker->ended, t->place + 1, memory_order_release);
    if (p->times) {
        p->times[id] = (task_time){begin_ns, clock_ns(), ready_ns - begin_ns, 0};
    }
    return true;
}

static void run_list(void *user, int thread) {
    cpu_program *p = user;
    const id_list *tasks = &p->plan->lists[p->first_worker + thread].tasks;
    for (int place = p->workers[p->first_worker + thread].ended; place < tasks->count; place++) {
        int id = tasks->at[place];
        if (plan_kernel(p->plan, id)->stage >= p->end_stage || !run_task(p, id)) {
            return;
        }
    }
}

/* Sets `end_stage` past the next stage that has messages, or else past the last of `stages`. */
static bool next_stretch(cpu_program *p, int stages) {
    if (p->end_stage == stages) {
        return false;
    }
    while (++p->end_stage < stages && !p->traffic[p->end_stage - 1].messages.count) {
    }
    return true;
}

static fata_status end_stretch(cpu_program *p, int rows, fata_error *err) {
    stage_traffic *t = &p->traffic[p->end_stage - 1];
    traffic_trim(t, rows);
    return t->messages.count ? mpi_exchange(p->backend->base.processes.channel, t->messages.at,
                                            t->messages.count, false, err)
                             : FATA_OK;
}

/* Half the time, the worker that is drawn runs as far as it can, so that workers drift far
 * apart. */
static void run_shuffled(cpu_program *p) {
    const plan *pl = p->plan;
    int w = 0;
    for (int left = pl->tasks.count; left > 0;) {
        uint64_t draw = random_bits(p->backend->shuffle_seed, p->draws++);
        int next = p->workers[w].ended;
        if (next < pl->lists[w].tasks.count && is_ready(p, pl->lists[w].tasks.at[next])) {
            left -= run_task(p, pl->lists[w].tasks.at[next]);
            if (draw >> 63) {
                continue;
            }
        }
        w = (int)(draw % (uint64_t)pl->worker_count);
    }
}

static fata_status run_step(cpu_program *p, fata_error *err) {
    p->stuck = NO_TASK;
    for (int w = 0; w < p->own_workers; w++) {
        p->workers[p->first_worker + w].ended = 0;
    }
    if (p->backend->shuffle_seed) {
        run_shuffled(p);
        return FATA_OK;
    }
    for (p->end_stage = 0; p->stuck == NO_TASK && next_stretch(p, p->plan->mugraph->stage_count);) {
        pool_run(p->backend->pool, run_list, p);
        TRY(end_stretch(p, 0, err));
    }
    return p->stuck == NO_TASK ? FATA_OK
                               : plan_timed_out(p->plan, p->stuck, WAIT_LIMIT_S * 1000, err);
}

/* The shares of all a stretch's kernels are numbered in one sequence. */
typedef struct {
    cpu_program *program;
    int first_stage;
    atomic_int taken, ended;
} launch_call;

/* A free thread takes the next share, and starts it once all earlier kernels have ended.
 * It must wait, since the plan is for one worker and lets a kernel overwrite what earlier ones
 * read. */
static void run_shares(void *user, int worker) {
    launch_call *call = user;
    const cpu_program *p = call->program;
    const mugraph *m = p->plan->mugraph;
    int share = call->taken++;
    for (int k = 0, first = 0; k < m->kernels.count; k++) {
        const mu_kernel *kernel = &m->kernels.at[k];
        if (kernel->stage < call->first_stage || kernel->stage >= p->end_stage ||
            !peers_hold(&p->backend->base.processes, kernel->owner)) {
            continue;
        }
        const cpu_code *code = &p->codes[kernel->code];
        tile_context c = {p->backend->simd, p->backend->multiply_rounded, p->params[k],
                          p->workers[worker].memory};
        for (const cpu_pass *pass = code->passes.at; pass < code->passes.at + code->passes.count;
             pass++) {
            for (; share < first + pass->grid.shares; share = call->taken++) {
                for (int64_t turns = 0; call->ended < first;) {
                    pool_pause(&turns);
                }
                kernel_run_share(pass->kernel, &pass->grid, share - first, &c);
                call->ended++;
            }
            first += pass->grid.shares;
        }
    }
}

static fata_status run_launches(cpu_program *p, int rows, int stages, fata_error *err) {
    for (int first = p->end_stage = 0; next_stretch(p, stages); first = p->end_stage) {
        launch_call call = {p, .first_stage = first};
        if (p->has_shares) {
            pool_run(p->backend->pool, run_shares, &call);
        } else {
            run_shares(&call, 0);
        }
        TRY(end_stretch(p, rows, err));
    }
    return FATA_OK;
}

fata_status cpu_program_call(program *opaque, void *const *addresses, void *stream,
                             fata_error *err) {
    cpu_program *p = (cpu_program *)opaque;
    const mugraph *m = p->plan->mugraph;
    (void)stream;
    bind_tensors(p, addresses);
    return m->launch.separate ? run_launches(p, 0, m->stage_count, err) : run_step(p, err);
}

fata_status cpu_program_wait(program *p, void *stream, fata_error *err) {
    (void)p, (void)stream, (void)err;
    return FATA_OK;
}

/* The fastest call, since other processes only ever add time. */
fata_status cpu_program_time_calls(program *opaque, void *const *addresses, int sets, double *ns,
                                   fata_error *err) {
    int count = mugraph_outer_count(((cpu_program *)opaque)->plan->mugraph);
    int64_t began_ns = clock_ns();
    int64_t best_ns = INT64_MAX;
    for (int i = 0; i < MOST_TIMED_CALLS && clock_ns() - began_ns < TIMING_NS; i++) {
        int64_t call_ns = clock_ns();
        TRY(cpu_program_call(opaque, addresses + (ptrdiff_t)(i % sets) * count, NULL, err));
        call_ns = clock_ns() - call_ns;
        best_ns = MIN(best_ns, call_ns);
    }
    *ns = (double)best_ns;
    return FATA_OK;
}

/* On the CPU one thread samples a row alone. */
static inline sampler_tally sampler_join(sampler_group *group, sampler_tally own) {
    (void)group;
    return own;
}

/* The host posts masks between steps, so none is ever late. */
static inline const unsigned *sampler_mask(const sampler_memory *m, int request, int position,
                                           sampler_group *group) {
    (void)position, (void)group;
    return m->posted_masks + (ptrdiff_t)request * m->mask_words;
}

static void draw_outputs(void *user, int worker) {
    cpu_program *p = user;
    for (int output = worker; output < p->step->outputs; output += p->drawing_threads) {
        if (p->step->source[output] != STEP_ARGMAX) {
            p->tokens[output] = sampler_run(&p->options.sampler, p->step, output,
                                            &(sampler_group){.stride = 1}, &p->scores[output]);
        }
    }
}

static void sample_outputs(cpu_program *p, int count) {
    p->drawing_threads = count > 1 && !p->backend->shuffle_seed ? p->own_workers : 1;
    if (p->drawing_threads > 1) {
        pool_run(p->backend->pool, draw_outputs, p);
    } else {
        draw_outputs(p, 0);
    }
    for (int output = 0; output < p->step->outputs; output++) {
        sampler_count(&p->options.sampler, p->step, output, p->tokens);
    }
}

static void choose_tokens(cpu_program *p) {
    const step_state *s = p->step;
    int sampled = 0;
    for (int output = 0; output < s->outputs; output++) {
        p->tokens[output] = s->remaining[output] ? p->next_tokens[output] : STEP_IDLE;
        sampled += p->options.sampler.logits && s->source[output] != STEP_ARGMAX;
    }
    if (sampled) {
        sample_outputs(p, sampled);
    }
    for (int output = 0; output < s->outputs; output++) {
        if (s->remaining[output]) {
            p->tokens[output] =
                sampler_vet(&p->options.sampler, output, p->next_tokens[output], p->tokens[output]);
        }
    }
}

fata_status cpu_program_run(program *opaque, step_state *state, step_fn on_step, void *user,
                            fata_error *err) {
    cpu_program *p = (cpu_program *)opaque;
    const mugraph *m = p->plan->mugraph;
    int stages = state->outputs ? m->stage_count : p->head_stage;
    p->step = state;
    if (state->rows != p->grid_rows) {
        divide_grids(p, state->rows);
    }
    for (bool goes_on = true; goes_on && state->steps_left > 0; state->steps_left--) {
        step_pack(state, p->shape, p->packed);
        TRY(m->launch.separate ? run_launches(p, state->rows, stages, err) : run_step(p, err));
        if (p->options.next_tokens < 0) {
            break;
        }
        if (peers_hold(&p->backend->base.processes, 0)) {
            choose_tokens(p);
        }
        TRY(backend_end_step(&p->backend->base, state, p->tokens, p->scores, on_step, user,
                             &goes_on, err));
    }
    return FATA_OK;
}

fata_status cpu_program_task_times(program *opaque, task_time *times, fata_error *err) {
    const cpu_program *p = (cpu_program *)opaque;
    (void)err;
    memcpy(times, p->times, sizeof *times * (size_t)p->plan->tasks.count);
    return FATA_OK;
}
