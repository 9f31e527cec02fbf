/* fata_loop: the caller's own decode step, which loops on the device over the caller's tensors. It
 * is loaded and run like a model's step, so it gets the same kind of persistent kernel. */
#include "api/loop.h"

#include <inttypes.h>
#include <stdlib.h>

#include "api/arguments.h"
#include "base/util.h"
#include "compile/compile.h"
#include "compile/profile.h"
#include "engine/device.h"
#include "engine/engine.h"
#include "ir/text/parse.h"
#include "passes/shard/merge.h"
#include "plan/traffic.h"

struct fata_loop {
    arena arena;
    opened_device device;
    plan plan;
    program_options options;
    program *loaded;
    int64_t rows;
    bool has_run;
};

/* Its index among the outputs, or -1. */
static int find_next(const graph *g) {
    for (int i = 0; i < g->outputs.count; i++) {
        if (strcmp(g->outputs.at[i].name, STEP_NEXT) == 0) {
            return i;
        }
    }
    return -1;
}

static fata_status check_input(const node *n, int64_t rows, fata_error *err) {
    if (n->role == ROLE_STEP) {
        return n->shape.dims[0] == rows
                   ? FATA_OK
                   : FAIL(err, FATA_INVALID, "%s has %" PRId64 " rows, but next has %" PRId64,
                          n->name, n->shape.dims[0], rows);
    }
    bool in_memory = n->role == ROLE_INPUT || n->role == ROLE_WEIGHT || n->role == ROLE_STATE;
    if (!in_memory || n->page_table) {
        return FAIL(err, FATA_UNSUPPORTED, "%s is a %s%s, which a loop does not take", n->name,
                    n->page_table ? "paged " : "", role_names[n->role]);
    }
    return FATA_OK;
}

fata_status loop_check(const graph *g, fata_error *err) {
    int index = find_next(g);
    const node *next = index < 0 ? NULL : graph_node(g, g->outputs.at[index].node);
    if (!next || next->type != DTYPE_I32) {
        return FAIL(err, FATA_INVALID, "a loop needs the output next, with one i32 a row");
    }
    int64_t rows = shape_elements(&next->shape);
    if (rows > MOST_LOOP_ROWS) {
        return FAIL(err, FATA_UNSUPPORTED, "next has %" PRId64 " rows, but a step holds at most %d",
                    rows, MOST_LOOP_ROWS);
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (graph_node(g, id)->op == OP_INPUT) {
            TRY(check_input(graph_node(g, id), rows, err));
        }
    }
    return FATA_OK;
}

/* Under MPI, the ranks exchange their programs as text, and each compiles the merged graph of
 * all. */
static fata_status merge_programs(fata_loop *loop, graph **g, fata_error *err) {
    const peers *processes = &loop->device.backend->processes;
    arena *a = &loop->arena;
    graph *graphs[MAX_RANKS];
    strbuf own = {0};
    graph_print(*g, &own);
    char *own_text = arena_strndup(a, own.text, own.length);
    int64_t length = (int64_t)own.length;
    int64_t lengths[MAX_RANKS];
    strbuf_free(&own);
    TRY(peers_gather(processes, &length, sizeof length, lengths, err));
    for (int rank = 0; rank < processes->count; rank++) {
        char *text = rank == processes->rank ? own_text : ARENA_NEW(a, char, lengths[rank]);
        TRY(peers_broadcast(processes, rank, text, lengths[rank], err));
        TRY(program_parse(text, (size_t)lengths[rank], a, &graphs[rank], err));
    }
    TRY(merge_graphs(graphs, processes->count, a, g, err));
    return loop_check(*g, err);
}

static uintptr_t end_of(const mu_tensor *t, const void *address) {
    int64_t bytes = layout_bytes(&t->layout);
    return (uintptr_t)address + (uintptr_t)bytes;
}

/* The kernel reads ahead of its writes, so an overlap would give results that depend on timing. */
static fata_status check_overlaps(const mugraph *m, void *const *addresses, fata_error *err) {
    const mu_tensor *tensors = m->tensors.at;
    int count = mugraph_outer_count(m);
    for (int w = 0; w < count; w++) {
        for (int t = 0; t < count && addresses[w] && tensors[w].writer != NO_KERNEL; t++) {
            if (t != w && addresses[t] &&
                (uintptr_t)addresses[t] < end_of(&tensors[w], addresses[w]) &&
                (uintptr_t)addresses[w] < end_of(&tensors[t], addresses[t])) {
                return FAIL(err, FATA_INVALID, "%s is written, and overlaps %s", tensors[w].name,
                            tensors[t].name);
            }
        }
    }
    return FATA_OK;
}

static bool is_callers(const fata_loop *loop, const mu_tensor *t) {
    return t->layout.role != ROLE_STEP && peers_hold(&loop->device.backend->processes, t->owner);
}

/* Fills in the address of each input and output that the caller has. */
static fata_status place_tensors(const fata_loop *loop, void *const *given, size_t given_count,
                                 void **addresses, fata_error *err) {
    const mugraph *m = loop->plan.mugraph;
    int count = mugraph_outer_count(m);
    size_t wanted = 0;
    for (int i = 0; i < count; i++) {
        wanted += is_callers(loop, &m->tensors.at[i]);
    }
    if (given_count != wanted) {
        return FAIL(err, FATA_INVALID,
                    "there are %zu addresses, but the program has %zu tensors beside the step's",
                    given_count, wanted);
    }
    for (int i = 0; i < count; i++) {
        const mu_tensor *t = &m->tensors.at[i];
        if (!is_callers(loop, t)) {
            continue;
        }
        addresses[i] = *given++;
        if (!addresses[i]) {
            return FAIL(err, FATA_INVALID, "the address of %s is NULL", t->name);
        }
        /* A mapped checkpoint aligns its tensors only to their elements. */
        int alignment = loop->device.on_gpu ? CALL_ALIGNMENT : dtype_table[t->layout.type].bytes;
        if ((uintptr_t)addresses[i] % (uintptr_t)alignment != 0) {
            return FAIL(err, FATA_INVALID, "the address of %s is no multiple of %d", t->name,
                        alignment);
        }
    }
    return check_overlaps(m, addresses, err);
}

static fata_status open_device(fata_loop *loop, const fata_loop_options *options, fata_error *err) {
    TRY(device_check_ranks(options->ranks, err));
    TRY(options->ranks > 1 ? device_join(options->device, options->threads, options->ranks, false,
                                         &loop->device, err)
                           : device_open(options->device, options->threads, &loop->device, err));
    int rank = loop->device.backend->processes.rank;
    return options->rank == rank
               ? FATA_OK
               : FAIL(err, FATA_INVALID, "the rank is given as %d, but this process is rank %d",
                      options->rank, rank);
}

static fata_status open_loop(fata_loop *loop, const char *path, void *const *given, size_t count,
                             const fata_loop_options *options, fata_error *err) {
    graph *g;
    /* The device comes first, so that the other ranks learn of any later failure. */
    TRY(open_device(loop, options, err));
    TRY(program_read(path, &loop->arena, &g, err));
    TRY(loop_check(g, err));
    backend *b = loop->device.backend;
    TRY(b->processes.count ? merge_programs(loop, &g, err) : FATA_OK);
    compile_target target = target_for_loops(b->target);
    TRY(compile_graph(g, &target, (compile_settings){0}, &loop->arena, &loop->plan, err));
    const mugraph *m = loop->plan.mugraph;
    void **addresses = ARENA_NEW(&loop->arena, void *, m->tensors.count);
    TRY(place_tensors(loop, given, count, addresses, err));
    TRY(traffic_agree(&loop->plan, 0, &b->processes, err));

    int next = mugraph_outer_count(m) - g->outputs.count + find_next(g);
    loop->rows = shape_elements(&m->tensors.at[next].layout.shape);
    loop->options =
        (program_options){.profile = options->profile, .next_tokens = next, .unloads_alone = true};
    return b->calls->load(b, &loop->plan, addresses, &loop->options, &loop->loaded, err);
}

fata_status fata_loop_open(const char *path, void *const *addresses, size_t count,
                           const fata_loop_options *options, fata_loop **out, fata_error *err) {
    REQUIRE(out);
    *out = NULL;
    REQUIRE(path);
    REQUIRE(addresses);
    fata_loop_options own;
    TRY(sized_read(&own, sizeof own, options, "fata_loop_options", err));
    /* The caller's addresses are of one device, so there is no falling back on another. */
    if (device_is_auto(own.device)) {
        return FAIL(err, FATA_INVALID, "a loop needs its device: cpu, cuda or cuda:N");
    }
    fata_loop *loop = xcalloc(1, sizeof *loop);
    fata_status status = open_loop(loop, path, addresses, count, &own, err);
    if (status != FATA_OK) {
        device_fail(&loop->device);
        fata_loop_close(loop);
        return status;
    }
    *out = loop;
    return FATA_OK;
}

void fata_loop_close(fata_loop *loop) {
    if (!loop) {
        return;
    }
    device_close(&loop->device, loop->loaded);
    arena_free(&loop->arena);
    free(loop);
}

/* Checks that the row's steps stay inside every state. The kernel drops an append that is out of
 * range, which would give wrong tokens and no error. */
static fata_status check_positions(const mugraph *m, int row, int position, int steps,
                                   fata_error *err) {
    int64_t end = (int64_t)position + steps;
    if (position < 0 || end > INT32_MAX) {
        return FAIL(err, FATA_INVALID, "row %d is at position %d, expected 0 to %d", row, position,
                    INT32_MAX - steps);
    }
    int count = mugraph_outer_count(m);
    for (const mu_tensor *t = m->tensors.at; t < m->tensors.at + count; t++) {
        const int64_t *dims = t->layout.shape.dims;
        if (t->layout.role == ROLE_STATE && (row >= dims[0] || end > dims[1])) {
            return FAIL(err, FATA_INVALID,
                        "row %d reaches %" PRId64 " positions, but %s holds %" PRId64
                        " requests of %" PRId64,
                        row, end, t->name, dims[0], dims[1]);
        }
    }
    return FATA_OK;
}

static fata_status first_step(const fata_loop *loop, const fata_loop_request *request,
                              step_state *state, fata_error *err) {
    if (request->rows < 1 || request->rows > (size_t)loop->rows) {
        return FAIL(err, FATA_INVALID, "rows is %zu, expected 1 to %" PRId64, request->rows,
                    loop->rows);
    }
    if (request->steps < 0) {
        return FAIL(err, FATA_INVALID, "steps is %d, expected 0 or more", request->steps);
    }
    if (request->end_id_count > STEP_END_IDS) {
        return FAIL(err, FATA_UNSUPPORTED, "there are %zu end ids, but a loop takes at most %d",
                    request->end_id_count, STEP_END_IDS);
    }
    for (size_t i = 0; i < request->end_id_count; i++) {
        state->end_ids[state->end_id_count++] = request->end_ids[i];
    }
    for (int row = 0; row < (int)request->rows; row++) {
        int position = request->positions[row];
        TRY(check_positions(loop->plan.mugraph, row, position, request->steps, err));
        step_add_row(state, row, position, request->tokens[row]);
        step_add_output(state, request->steps, STEP_ARGMAX, true);
    }
    while (state->rows < loop->rows) {
        step_add_row(state, STEP_IDLE, STEP_IDLE, 0);
        step_add_output(state, 0, STEP_ARGMAX, false);
    }
    return FATA_OK;
}

typedef struct {
    fata_loop_request request;
    bool cancelled;
} run;

static bool report_step(void *user, const int *tokens, const token_scores *scores) {
    run *r = user;
    (void)scores;
    r->cancelled |= r->request.on_step && !r->request.on_step(r->request.user, tokens);
    return !r->cancelled;
}

static fata_status begin_run(const fata_loop *loop, const fata_loop_request *request, run *r,
                             step_state *state, fata_error *err) {
    REQUIRE(request);
    TRY(sized_read(&r->request, sizeof r->request, request, "fata_loop_request", err));
    REQUIRE(r->request.tokens);
    REQUIRE(r->request.positions);
    if (r->request.end_id_count > 0) {
        REQUIRE(r->request.end_ids);
    }
    return first_step(loop, &r->request, state, err);
}

fata_status fata_loop_run(fata_loop *loop, const fata_loop_request *request, fata_error *err) {
    REQUIRE(loop);
    run r = {0};
    step_state state;
    step_clear(&state);
    backend *b = loop->device.backend;
    TRY(peers_settle(&b->processes, begin_run(loop, request, &r, &state, err)));
    while (!r.cancelled && step_most_remaining(&state) > 0) {
        state.steps_left = MIN(step_most_remaining(&state), MAX_RUN_STEPS);
        TRY(backend_run(b, loop->loaded, &state, report_step, &r, err));
        loop->has_run = true;
        bool goes_on = !r.cancelled;
        TRY(peers_all(&b->processes, &goes_on, err));
        r.cancelled = !goes_on;
    }
    return r.cancelled ? FAIL(err, FATA_CANCELLED, "the loop was cancelled") : FATA_OK;
}

fata_status fata_loop_profile(fata_loop *loop, char **trace_json, char **table, fata_error *err) {
    REQUIRE(loop);
    REQUIRE(trace_json);
    REQUIRE(table);
    *trace_json = *table = NULL;
    if (!loop->options.profile) {
        return FAIL(err, FATA_INVALID, "the loop was opened without the option profile");
    }
    if (!loop->has_run) {
        return FAIL(err, FATA_INVALID, "the loop has not run a step yet");
    }
    return profile_last_step(loop->device.backend, &loop->plan, loop->loaded, trace_json, table,
                             err);
}
