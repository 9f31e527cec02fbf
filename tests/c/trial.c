#include "trial.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "backend/cpu/code.h"
#include "backend/cpu/cpu.h"
#include "backend/cpu/simd/simd.h"
#include "base/util.h"
#include "compile/compile.h"
#include "compile/image.h"
#include "ir/precision.h"
#include "reference_run.h"
#include "tile/check.h"
#include "trial_judge.h"

/* This much poison lies behind every tensor. */
enum { GUARD_BYTES = 256 };

const char *const routine_names[ROUTINE_SETS] = {"portable", "avx2", "avx512"};

const compile_target gpu_like_target = {.fuse = {.workers = 132,
                                                 .output_tile = 8,
                                                 .position_tile = 8,
                                                 .position_bytes = 2048,
                                                 .copies_weights = true}};

/* An input or an output of the µGraph. */
typedef struct {
    const mu_tensor *tensor;
    int64_t count, bytes;
    int64_t *offsets; /* Of each element. */
    char *image;      /* The host's copy of its memory, with the guard. */
    double *found;    /* Its elements after the last run. */
    double *before;   /* State: its elements before that run. */
    double *expected; /* State: those with the reference's appends. */
} binding;

typedef struct {
    const sample *sample;
    const trial_options *options;
    backend *backend;
    arena arena;
    plan plan;
    program *program;
    binding *bindings;
    void **addresses;
    int count, first_output;
    /* The sample's graph with each append made an input, and those appends again at its end. */
    graph judged;
    node_id *appends; /* By state input: the append at the end, or 0. */
    LIST(int) tokens; /* One a row, for each step of the last run. */
    dtype coarsest;
    double eager_error; /* The largest so far. */
} trial;

static fata_status bind(trial *t, int tensor, fata_error *err) {
    binding *b = &t->bindings[tensor];
    b->tensor = &t->plan.mugraph->tensors.at[tensor];
    const tensor_layout *layout = &b->tensor->layout;
    if (layout->role == ROLE_STEP) {
        return FATA_OK;
    }
    const graph *g = t->sample->graph;
    node_id table = layout->page_length ? graph_node(g, b->tensor->node)->page_table : 0;
    b->count = shape_elements(&layout->shape);
    b->bytes = image_bytes(layout);
    b->image = arena_alloc(&t->arena, (size_t)b->bytes + GUARD_BYTES, 1);
    b->offsets = ARENA_NEW(&t->arena, int64_t, b->count);
    const double *pages = table ? t->sample->values.at[table] : NULL;
    for (int64_t i = 0; i < b->count; i++) {
        b->offsets[i] = image_offset(layout, pages, i);
    }
    int64_t written = layout->role >= ROLE_STATE ? b->count : 0;
    b->found = ARENA_NEW(&t->arena, double, written);
    b->before = ARENA_NEW(&t->arena, double, written);
    b->expected = ARENA_NEW(&t->arena, double, written);
    return t->backend->calls->allocate(t->backend, b->bytes + GUARD_BYTES, &t->addresses[tensor],
                                       err);
}

/* Poisons an output. A decoy input has its reals in reverse order. */
static fata_status upload(trial *t, int tensor, bool decoy, fata_error *err) {
    binding *b = &t->bindings[tensor];
    const tensor_layout *layout = &b->tensor->layout;
    if (layout->role == ROLE_STEP) {
        return FATA_OK;
    }
    memset(b->image, layout->role == ROLE_OUTPUT ? IMAGE_POISON : 0, (size_t)b->bytes);
    memset(b->image + b->bytes, IMAGE_POISON, GUARD_BYTES);
    for (int64_t i = 0; i < b->count && layout->role != ROLE_OUTPUT; i++) {
        int64_t from = decoy && !dtype_is_integer(layout->type) ? b->count - 1 - i : i;
        double value = t->sample->values.at[b->tensor->node][from];
        dtype_store(layout->type, b->image, b->offsets[i], value);
        if (layout->role == ROLE_STATE) {
            b->found[i] = value;
        }
    }
    return t->backend->calls->upload(t->backend, t->addresses[tensor], b->image,
                                     b->bytes + GUARD_BYTES, err);
}

static fata_status upload_from(trial *t, int first, bool decoy, fata_error *err) {
    for (int tensor = first; tensor < t->count; tensor++) {
        TRY(upload(t, tensor, decoy, err));
    }
    return FATA_OK;
}

/* Takes the elements out of the image, which must leave only zero gaps and the guard. */
static fata_status download(trial *t, int tensor, fata_error *err) {
    binding *b = &t->bindings[tensor];
    dtype type = b->tensor->layout.type;
    TRY(t->backend->calls->download(t->backend, b->image, t->addresses[tensor],
                                    b->bytes + GUARD_BYTES, err));
    if (t->options->last_output && tensor == t->count - 1) {
        strbuf_append(t->options->last_output, b->image, (size_t)b->bytes);
    }
    for (int64_t i = 0; i < b->count; i++) {
        b->before[i] = b->expected[i] = b->found[i];
        b->found[i] = dtype_load(type, b->image, b->offsets[i]);
        dtype_store(type, b->image, b->offsets[i], 0);
    }
    for (int64_t i = 0; i < b->bytes + GUARD_BYTES; i++) {
        if ((unsigned char)b->image[i] != (i < b->bytes ? 0 : IMAGE_POISON)) {
            return FAIL(err, FATA_INVALID, "%s: byte %" PRId64 " is no element's, but was written",
                        b->tensor->name, i);
        }
    }
    return FATA_OK;
}

static void detach_appends(trial *t) {
    const graph *g = t->sample->graph;
    t->appends = ARENA_NEW(&t->arena, node_id, g->nodes.count);
    t->judged.outputs = g->outputs;
    for (node_id id = 0; id < g->nodes.count; id++) {
        LIST_PUSH(&t->arena, t->judged.nodes, *graph_node(g, id));
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (graph_node(g, id)->op == OP_APPEND) {
            t->judged.nodes.at[id].op = OP_INPUT;
            t->appends[graph_node(g, id)->args[0]] = t->judged.nodes.count;
            LIST_PUSH(&t->arena, t->judged.nodes, *graph_node(g, id));
        }
    }
}

static double **reference_inputs(trial *t, const step_state *step) {
    const graph *g = t->sample->graph;
    double **values = ARENA_NEW(&t->arena, double *, t->judged.nodes.count);
    for (const binding *b = t->bindings; b < t->bindings + t->first_output; b++) {
        const tensor_layout *layout = &b->tensor->layout;
        node_id id = b->tensor->node;
        if (layout->role == ROLE_STEP) {
            values[id] = ARENA_NEW(&t->arena, double, step->rows);
            for (int row = 0; row < step->rows; row++) {
                values[id][row] = step->fields[layout->field][row];
            }
        } else {
            values[id] = layout->role == ROLE_STATE ? b->expected : t->sample->values.at[id];
        }
        for (node_id user = id; user < g->nodes.count && t->appends[id]; user++) {
            const node *n = graph_node(g, user);
            values[user] = n->op == OP_APPEND && n->args[0] == id ? b->found : values[user];
        }
    }
    return values;
}

static bool *idle_elements(trial *t, const binding *b, const step_state *step) {
    bool *skipped = ARENA_NEW(&t->arena, bool, b->count);
    for (int64_t i = 0; i < b->count && t->sample->decodes; i++) {
        skipped[i] = !step->remaining[i / (b->count / b->tensor->layout.shape.dims[0])];
    }
    return skipped;
}

static comparison comparison_of(const trial *t, const binding *b, const double *found,
                                const bool *skipped) {
    return (comparison){b->tensor->name,
                        b->tensor->layout.type,
                        t->options->precision,
                        b->count,
                        found,
                        skipped,
                        precision_allowed_error(t->coarsest, t->eager_error)};
}

static void free_computed(const trial *t, double **values) {
    for (node_id id = 1; id < t->judged.nodes.count; id++) {
        if (graph_node(&t->judged, id)->op != OP_INPUT) {
            free(values[id]);
        }
    }
}

static fata_status note_eager_error(trial *t, const step_state *step, double *const *exact,
                                    fata_error *err) {
    double **eager = reference_inputs(t, step);
    fata_status status = reference_run_eager(&t->judged, eager, err);
    for (const binding *b = t->bindings; b < t->bindings + t->count && status == FATA_OK; b++) {
        bool is_output = b->tensor->layout.role == ROLE_OUTPUT;
        node_id append = t->appends[b->tensor->node];
        node_id id = is_output ? b->tensor->node : graph_node(&t->judged, append)->args[3];
        if (id && !dtype_is_integer(b->tensor->layout.type)) {
            binding own = {b->tensor, .count = shape_elements(&graph_node(&t->judged, id)->shape)};
            bool *skipped =
                is_output ? idle_elements(t, b, step) : ARENA_NEW(&t->arena, bool, own.count);
            comparison c = comparison_of(t, &own, eager[id], skipped);
            t->eager_error = fmax(t->eager_error, relative_error(&c, exact[id]));
        }
    }
    free_computed(t, eager);
    return status;
}

static fata_status judge_output(trial *t, const binding *b, const double *found,
                                double *const *values, const step_state *step, fata_error *err) {
    const graph *g = t->sample->graph;
    const node *n = graph_node(g, b->tensor->node);
    comparison c = comparison_of(t, b, found, idle_elements(t, b, step));
    return n->op == OP_ARGMAX ? judge_argmax(&c, &graph_node(g, n->args[0])->shape, n->axis,
                                             values[n->args[0]], err)
                              : judge_values(&c, values[b->tensor->node], err);
}

/* Of the steps before a run's last, only the tokens and the appends can still be seen. */
static fata_status judge_step(trial *t, const step_state *step, const int *tokens, bool last,
                              fata_error *err) {
    fata_status status;
    double **values = reference_inputs(t, step);
    TRY_OR_DONE(reference_run(&t->judged, values, err));
    TRY_OR_DONE(note_eager_error(t, step, values, err));
    if (tokens) {
        double found[MOST_STEP_OUTPUTS];
        for (int row = 0; row < step->rows; row++) {
            found[row] = tokens[row];
        }
        TRY_OR_DONE(judge_output(t, &t->bindings[t->first_output], found, values, step, err));
    }
    for (binding *b = t->bindings; b < t->bindings + t->count; b++) {
        tensor_role role = b->tensor->layout.role;
        if (role == ROLE_OUTPUT && last) {
            TRY_OR_DONE(judge_output(t, b, b->found, values, step, err));
        } else if (role == ROLE_STATE && t->appends[b->tensor->node]) {
            memcpy(b->expected, values[t->appends[b->tensor->node]],
                   sizeof(double) * (size_t)b->count);
        }
    }
done:
    free_computed(t, values);
    return status;
}

/* What the reference leaves alone must not change at all, and does not dilute the error. */
static fata_status judge_state(const trial *t, const binding *b, fata_error *err) {
    bool *untouched = xcalloc((size_t)b->count, sizeof *untouched);
    for (int64_t i = 0; i < b->count; i++) {
        untouched[i] = b->expected[i] == b->before[i] && b->found[i] == b->before[i];
    }
    comparison c = comparison_of(t, b, b->found, untouched);
    fata_status status = judge_values(&c, b->expected, err);
    free(untouched);
    return status;
}

static bool has_work(const step_state *step) {
    int rows = 0;
    for (int row = 0; row < step->rows; row++) {
        rows += step->remaining[row] > 0;
    }
    return rows > 0 && step->steps_left > 0;
}

static fata_status judge_run(trial *t, step_state step, fata_error *err) {
    int steps = t->sample->decodes ? t->tokens.count / step.rows : 1;
    if (steps != step.steps_left) {
        return FAIL(err, FATA_INVALID, "%d steps ran, expected %d", steps, step.steps_left);
    }
    for (int i = 0; i < steps; i++) {
        const int *tokens = t->sample->decodes ? t->tokens.at + (ptrdiff_t)i * step.rows : NULL;
        TRY(judge_step(t, &step, tokens, i == steps - 1, err));
        for (int row = 0; row < step.rows && tokens; row++) {
            if (!step.remaining[row] && tokens[row] != STEP_IDLE) {
                return FAIL(err, FATA_INVALID, "idle row %d gave token %d", row, tokens[row]);
            }
            step_advance(&step, row, tokens[row]);
        }
    }
    for (const binding *b = t->bindings; b < t->bindings + t->first_output; b++) {
        if (b->tensor->layout.role == ROLE_STATE) {
            TRY(judge_state(t, b, err));
        }
    }
    return FATA_OK;
}

static bool record_tokens(void *user, const int *tokens, const token_scores *scores) {
    trial *t = user;
    (void)scores;
    int64_t rows = t->bindings[t->first_output].count;
    for (int row = 0; row < rows; row++) {
        LIST_PUSH(&t->arena, t->tokens, tokens[row]);
    }
    return true;
}

/* Only a CPU can read the step where it lies. */
static fata_status call(trial *t, step_state *step, fata_error *err) {
    void **addresses = arena_copy(&t->arena, t->addresses, sizeof *addresses * (size_t)t->count);
    for (int i = 0; i < t->count; i++) {
        const tensor_layout *layout = &t->bindings[i].tensor->layout;
        addresses[i] = layout->role == ROLE_STEP ? step->fields[layout->field] : addresses[i];
    }
    return t->backend->calls->call(t->program, addresses, NULL, err);
}

static fata_status execute(trial *t, step_state step, fata_error *err) {
    t->tokens.count = 0;
    if (t->plan.mugraph->launch.called) {
        return call(t, &step, err);
    }
    step_fn on_step = t->sample->decodes ? record_tokens : NULL;
    /* A GPU may return early. */
    int launches = step.steps_left;
    do {
        TRY(t->backend->calls->run(t->program, &step, on_step, t, err));
    } while (--launches > 0 && has_work(&step));
    return FATA_OK;
}

static fata_status run_and_judge(trial *t, const step_state *run, fata_error *err) {
    TRY(upload_from(t, t->first_output, false, err));
    TRY(execute(t, *run, err));
    for (int tensor = 0; tensor < t->count; tensor++) {
        if (t->plan.mugraph->tensors.at[tensor].layout.role >= ROLE_STATE) {
            TRY(download(t, tensor, err));
        }
    }
    return judge_run(t, *run, err);
}

/* The CPU's tile programs pass the tile level's checker. */
static fata_status check_cpu_tiles(trial *t, fata_error *err) {
    const mugraph *m = t->plan.mugraph;
    const cpu_traits cpu = {t->backend->target.fuse.workers, .has_pairs = true};
    for (int i = 0; i < m->codes.count; i++) {
        cpu_code code = code_compile(m->codes.at[i], &m->launch, cpu, &t->arena);
        for (int pass = 0; pass < code.passes.count; pass++) {
            TRY(tile_check(code.passes.at[pass].kernel->program, NULL, err));
        }
    }
    return FATA_OK;
}

static fata_status prepare(trial *t, fata_error *err) {
    const graph *g = t->sample->graph;
    const compile_target *target = t->options->target ? t->options->target : &t->backend->target;
    const recipe *kernels =
        t->options->recipe || target->fuse.called ? t->options->recipe : &(recipe){0};
    TRY(compile_graph(g, target, (compile_settings){kernels, (launch_shape){0}, .unverified = true},
                      &t->arena, &t->plan, err));
    TRY(target->calls == CALLS_SEPARATE ? check_cpu_tiles(t, err) : FATA_OK);
    for (node_id id = 1; id < g->nodes.count; id++) {
        t->first_output += graph_node(g, id)->op == OP_INPUT;
    }
    t->count = t->first_output + g->outputs.count;
    t->bindings = ARENA_NEW(&t->arena, binding, t->count);
    t->addresses = ARENA_NEW(&t->arena, void *, t->plan.mugraph->tensors.count);
    for (int tensor = 0; tensor < t->count; tensor++) {
        TRY(bind(t, tensor, err));
    }
    detach_appends(t);
    t->coarsest = precision_coarsest(g, precision_infer(g, &t->arena));
    program_options options = {.cut = t->options->cut,
                               .next_tokens = t->sample->decodes ? t->first_output : -1};
    return t->backend->calls->load(t->backend, &t->plan, t->addresses, &options, &t->program, err);
}

fata_status trial_run(const sample *s, const trial_options *options, fata_error *err) {
    trial t = {.sample = s, .options = options, .backend = options->backend};
    fata_status status;
    TRY_OR_DONE(prepare(&t, err));
    /* A run on other inputs leaves wrong values in every edge, for a stale read to find. */
    TRY_OR_DONE(upload_from(&t, 0, true, err));
    TRY_OR_DONE(execute(&t, s->runs.at[0], err));
    TRY_OR_DONE(upload_from(&t, 0, false, err));
    for (int i = 0; i < s->runs.count && status == FATA_OK; i++) {
        status = run_and_judge(&t, &s->runs.at[i], err);
        if (status != FATA_OK) {
            error_prefix(err, "run %d", i);
        }
    }
done:
    if (t.program) {
        t.backend->calls->unload(t.program);
    }
    for (int tensor = 0; tensor < t.count; tensor++) {
        if (t.addresses[tensor]) {
            t.backend->calls->release(t.backend, t.addresses[tensor]);
        }
    }
    arena_free(&t.arena);
    return status;
}

fata_status trial_run_cpu(const sample *s, int setup, uint64_t seed, fata_error *err) {
    static const int workers[CPU_SETUPS] = {3, 1, 2, 7, 132, 132};
    const char *name = routine_names[(seed + (uint64_t)setup) % ROUTINE_SETS];
    cpu_options cpu = {.threads = workers[setup],
                       .routines = simd_find(name) ? name : NULL,
                       .shuffle_seed = setup ? seed + 1 : 0};
    trial_options options = {.target = setup == CPU_SETUPS - 1 ? &gpu_like_target : NULL,
                             .cut = trial_cuts(seed)};
    TRY(cpu_open(&cpu, &options.backend, err));
    fata_status status = trial_run(s, &options, err);
    if (status != FATA_OK) {
        error_prefix(err, "setup %d (%s)", setup, options.backend->description);
    }
    options.backend->calls->close(options.backend);
    return status;
}

fata_status trial_call_cpu(const sample *s, uint64_t seed, fata_error *err) {
    static const int threads[] = {1, 3, 16, 132};
    const char *name = routine_names[seed % ROUTINE_SETS];
    cpu_options cpu = {.threads = threads[seed / ROUTINE_SETS % COUNT_OF(threads)],
                       .routines = simd_find(name) ? name : NULL};
    cpu.shuffle_seed = cpu.threads > 3;
    trial_options options = {.precision = PRECISION_TENSOR_CORE};
    TRY(cpu_open(&cpu, &options.backend, err));
    compile_target target = target_for_calls(options.backend->target);
    options.target = &target;
    fata_status status = trial_run(s, &options, err);
    if (status != FATA_OK) {
        error_prefix(err, "a call on %s", options.backend->description);
    }
    options.backend->calls->close(options.backend);
    return status;
}
