/* Optimizes a model's decode step. All buckets share one recipe, so that a request's sums do not
 * depend on its batch mates; each has its own launch settings. */
#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "engine/lifecycle.h"
#include "engine/measure.h"
#include "engine/optimizer/optimizer.h"
#include "ir/precision.h"

enum {
    CONTEXT = 512,
    GPU_STEPS = 16,
    CPU_STEPS = 2,
    CANDIDATES = 4,
    CHECKED_TOKENS = 4,
    TUNED_BUCKETS = 5, /* Those of 1 to LEAST_BATCH rows. */
};

/* New kernels must save LEAST_GAIN of a one-row step, and may slow another bucket by at most
 * NOISE. */
static const double LEAST_GAIN = 0.01;
static const double NOISE = 0.001;
/* The error of eager PyTorch's logits is at least this many times that of rounding them. */
static const double EAGER_ROUNDINGS = 4;

typedef struct {
    fata_model *model;
    int rows;
} timed_bucket;

static fata_status load_bucket(fata_model *m, const plan *p, bucket *out, fata_error *err) {
    *out = (bucket){.plan = *p};
    return m->backend->calls->load(m->backend, p, m->tensors.addresses, &m->options, &out->program,
                                   err);
}

static fata_status time_plan(void *user, const plan *p, double *ns, fata_error *err) {
    const timed_bucket *s = user;
    fata_model *m = s->model;
    int steps = MIN(m->device.on_gpu ? GPU_STEPS : CPU_STEPS, m->info.context);
    int firsts[LEAST_BATCH];
    for (int row = 0; row < LEAST_BATCH; row++) {
        firsts[row] = MIN(CONTEXT, m->info.context - steps);
    }
    bucket b;
    TRY(load_bucket(m, p, &b, err));
    double ms = 0;
    fata_status status = engine_time_steps(m, &b, s->rows, firsts, steps, STEP_ARGMAX, &ms, err);
    m->backend->calls->unload(b.program);
    *ns = ms * 1e6;
    return status;
}

static fata_status read_logits(fata_model *m, const plan *p, int count, float *logits,
                               fata_error *err) {
    int32_t tokens[CHECKED_TOKENS];
    for (int i = 0; i < count; i++) {
        tokens[i] = engine_some_token(m, i);
    }
    bucket b;
    TRY(load_bucket(m, p, &b, err));
    fata_status status = engine_feed(m, &b, tokens, count, logits, err);
    m->backend->calls->unload(b.program);
    return status;
}

/* The relative error that a candidate's logits may have against those of the default kernels. */
static double tolerance_of(const graph *g) {
    arena scratch = {0};
    dtype type = precision_coarsest(g, precision_infer(g, &scratch));
    arena_free(&scratch);
    return EAGER_ROUNDINGS * precision_allowed_error(type, 0);
}

static fata_status check_plan(void *user, const plan *p, const plan *baseline, bool *right,
                              strbuf *account, fata_error *err) {
    fata_model *m = ((timed_bucket *)user)->model;
    *right = true;
    if (p == baseline) {
        return FATA_OK;
    }
    int count = MIN(CHECKED_TOKENS, m->info.context);
    size_t values = (size_t)count * (size_t)m->info.vocabulary;
    float *logits = calloc(2 * values, sizeof *logits);
    if (!logits) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %zu logits", 2 * values);
    }
    fata_status status;
    TRY_OR_DONE(read_logits(m, baseline, count, logits, err));
    TRY_OR_DONE(read_logits(m, p, count, logits + values, err));
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < values; i++) {
        error += pow(logits[values + i] - logits[i], 2);
        norm += pow(logits[i], 2);
    }
    *right = sqrt(error) <= tolerance_of(m->buckets[0].step.graph) * sqrt(norm);
    strbuf_printf(account, "; logits within %.1e of the default's",
                  error > 0 ? sqrt(error / norm) : 0);
done:
    free(logits);
    return status;
}

static compile_target target_of(const fata_model *m, int index) {
    return target_for_bucket(m->backend->target, m->buckets[index].shape);
}

static fata_status tune_bucket(optimizer *o, fata_model *m, int index, const char *what,
                               tuner_setup setup, tuner_result *out, fata_error *err) {
    timed_bucket s = {m, m->buckets[index].shape.rows};
    step_graph step;
    TRY(model_build_step(&m->source, s.rows, &o->arena, &step, err));
    strbuf_printf(&o->report, "%d row%s, %s\n", s.rows, index ? "s" : "", what);
    compile_target target = target_of(m, index);
    setup.graph = step.graph;
    setup.target = &target;
    setup.backend = m->backend;
    setup.time = time_plan;
    setup.check = check_plan;
    setup.user = &s;
    TRY(tuner_run(&setup, &o->arena, out, err));
    o->search_ns += out->search_ns;
    return FATA_OK;
}

/* Searches for a recipe at one row, and keeps it only if it slows no other bucket. */
static fata_status tune_kernels(optimizer *o, fata_model *m, tuner_setup setup, fata_error *err) {
    tuner_result found;
    setup.least_gain = LEAST_GAIN;
    setup.candidates = CANDIDATES;
    /* Half of the time is left for the other buckets and the ring. */
    int64_t half_ns = (int64_t)(o->seconds * 1e9) / 2;
    setup.deadline_ns -= half_ns;
    TRY(tune_bucket(o, m, 0, "kernels", setup, &found, err));
    setup.deadline_ns += half_ns;
    tuner_result other = found;
    setup.least_gain = -NOISE;
    setup.candidates = 0;
    setup.challenger = &found.recipe;
    for (int index = 1; index < TUNED_BUCKETS && other.changed; index++) {
        TRY(tune_bucket(o, m, index, "the same kernels", setup, &other, err));
    }
    o->result.recipe = other.changed ? found.recipe : (recipe){0};
    o->result.verdict = found.verdict;
    o->result.before_ns = found.before_ns;
    o->result.after_ns = other.changed ? found.after_ns : found.before_ns;
    return FATA_OK;
}

static fata_status tune_model(optimizer *o, fata_model *m, fata_error *err) {
    TRY(optimizer_look_up(o, m->buckets[0].step.graph, &m->backend->target, m->backend, err));
    if (o->options->reused) {
        return FATA_OK;
    }
    if (m->info.fallback) {
        strbuf_printf(&o->report, "%s\n", m->info.fallback);
    }
    TRY(tensors_randomize_kv(&m->tensors, err));
    tuner_setup setup = optimizer_begin(o);
    TRY(tune_kernels(o, m, setup, err));
    setup.baseline = o->result.recipe;
    setup.least_gain = LEAST_GAIN;
    setup.tunes_launch = true;
    o->result.launch_count = TUNED_BUCKETS;
    o->budget.deadline_ns = setup.deadline_ns;
    /* A wide step has no launch settings. */
    for (int index = 0;
         index < TUNED_BUCKETS && m->backend->target.launches && !target_of(m, index).wide.rows &&
         budget_continues(&o->budget, "tuning the ring");
         index++) {
        tuner_result found;
        TRY(tune_bucket(o, m, index, "the ring", setup, &found, err));
        o->result.launches[index] = found.launch;
        if (index == 0) {
            o->result.after_ns *= found.after_ns / found.before_ns;
        }
    }
    return o->budget.cancelled ? FAIL(err, FATA_CANCELLED, "the optimization was cancelled")
                               : FATA_OK;
}

fata_status optimize_model(optimizer *o, const char *name, fata_error *err) {
    fata_model_options options = {
        .device = o->options->device,
        .threads = o->options->threads,
        .kv_tokens = LEAST_BATCH * (CONTEXT + 2 * FATA_BENCH_MARGIN),
        .max_batch = LEAST_BATCH,
        .weight_format = o->options->weight_format,
        .progress = o->options->progress,
        .user = o->options->user,
    };
    fata_model *m;
    TRY(engine_open(name, &options, false, &m, err));
    fata_status status = tune_model(o, m, err);
    engine_close(m);
    return status;
}
