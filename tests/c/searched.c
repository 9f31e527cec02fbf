#include "searched.h"

#include <math.h>

#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda.h"
#include "base/util.h"
#include "compile/compile.h"
#include "compile/reference_check.h"
#include "passes/canonical/canonical.h"
#include "search/search.h"
#include "trial.h"
#include "verify/verify.h"

enum { CPU_PICKS = 4, GPU_PICKS = 2 };

typedef struct {
    sample *sample;
    uint64_t seed;
    backend *backend;
    compile_target target;
    precision precision;
    int picks;
} searched;

/* Pick 0 is each piece's best. With all picks, each is the candidate of that rank. */
static recipe pick(const searched *s, const search_result *found, int which, launch_shape *launch) {
    recipe r = {0};
    for (int i = 0; i < found->count; i++) {
        uint64_t bits = which ? random_bits(s->seed, (uint64_t)which * 1000 + (uint64_t)i) : 0;
        bits = s->picks == MAX_CANDIDATES ? (uint64_t)which : bits;
        const candidate *c = &found->at[i].best[bits % (uint64_t)found->at[i].count];
        LIST_PUSH(&s->sample->arena, r.pieces, c->recipe);
        launch->cluster = c->cluster;
    }
    return r;
}

static launch_shape pick_launch(const searched *s, int which) {
    int count = 0;
    while (s->target.launches && s->target.launches[count].in_flight) {
        count++;
    }
    launch_shape launch = count && which
                              ? s->target.launches[(s->seed + (uint64_t)which) % (uint64_t)count]
                              : (launch_shape){0};
    return launch.called ? launch : (launch_shape){0};
}

static fata_status call_errors(const searched *s, reference_check *r, const plan *p,
                               check_error *errors, fata_error *err) {
    program *loaded;
    TRY(s->backend->calls->load(s->backend, p, NULL, &(program_options){.next_tokens = -1}, &loaded,
                                err));
    fata_status status = reference_check_run(r, loaded, errors, err);
    s->backend->calls->unload(loaded);
    return status;
}

/* A rewrite may overflow on large values; the optimizer then rejects it. */
static bool accepts(const check_error *own, const check_error *of_default) {
    return reference_check_accepts(own[ROUND_PLAIN], of_default[ROUND_PLAIN]) &&
           !own[ROUND_PLAIN].spoilt &&
           reference_check_accepts(own[ROUND_SHORT], of_default[ROUND_SHORT]) &&
           !own[ROUND_SHORT].spoilt;
}

static fata_status check_call(const searched *s, const recipe *r, launch_shape launch,
                              fata_error *err) {
    const graph *g = canonical_form(s->sample->graph, &s->sample->arena);
    compile_target target = target_for_calls(s->target);
    plan p;
    plan fused;
    verdict found;
    TRY(compile_graph(g, &target, (compile_settings){r, launch, .unverified = true},
                      &s->sample->arena, &p, err));
    TRY(compile_graph(g, &target,
                      (compile_settings){&(recipe){0}, (launch_shape){0}, .unverified = true},
                      &s->sample->arena, &fused, err));
    verify_stages(g, p.mugraph, s->seed, &found);
    verdict plain = {.verdict = FATA_EQUAL};
    if (found.verdict == FATA_NOT_PROVED) {
        verify_stages(g, fused.mugraph, s->seed, &plain);
    }
    /* Small extents cannot follow a sum that is split by a reshape. */
    if (found.verdict != FATA_EQUAL && plain.verdict == FATA_EQUAL && !found.exhausted &&
        !plain.needs_small_extents) {
        return FAIL(err, FATA_INVALID, "the verifier rejects a rewrite: %s", found.detail);
    }
    reference_check *inputs = reference_check_new(g, p.mugraph, s->backend, s->seed);
    check_error own[ROUND_COUNT];
    check_error of_default[ROUND_COUNT] = {0};
    fata_status status = call_errors(s, inputs, &p, own, err);
    /* A call's inputs are drawn with no regard to the program's conditioning. */
    if (status == FATA_OK && !accepts(own, of_default)) {
        status = call_errors(s, inputs, &fused, of_default, err);
    }
    reference_check_free(inputs);
    TRY(status);
    return accepts(own, of_default)
               ? FATA_OK
               : FAIL(err, FATA_INVALID,
                      "a call's error is %g, %g times the allowed; the default's is %g",
                      own[ROUND_PLAIN].norm, own[ROUND_PLAIN].excess, of_default[ROUND_PLAIN].norm);
}

static fata_status check_picks(const searched *s, budget *b, bool called, fata_error *err) {
    compile_target target = called ? target_for_calls(s->target) : s->target;
    arena *a = &s->sample->arena;
    search_result found = search_graph(canonical_form(s->sample->graph, a), &target, b, a);
    for (int which = 0; which < (called ? s->picks : s->picks / 2); which++) {
        launch_shape launch = pick_launch(s, which);
        recipe r = pick(s, &found, which + (!called && s->seed % 2), &launch);
        trial_options options = {s->backend, &target, &r, .precision = s->precision};
        fata_status status =
            called ? check_call(s, &r, launch, err) : trial_run(s->sample, &options, err);
        if (status != FATA_OK) {
            error_prefix(err, "pick %d as a %s", which, called ? "call" : "step");
            return status;
        }
    }
    return FATA_OK;
}

static fata_status check(const searched *s, fata_error *err) {
    budget b = {.deadline_ns = INT64_MAX, .prunes = true};
    TRY(graph_check(s->sample->graph, err));
    TRY(pool_new(1, &b.threads, err));
    fata_status status = check_picks(s, &b, true, err);
    if (status == FATA_OK && s->sample->runs.count) {
        status = check_picks(s, &b, false, err);
    }
    pool_free(b.threads);
    return status;
}

fata_status searched_run_cpu(sample *s, uint64_t seed, fata_error *err) {
    cuda_device device;
    searched run = {s, seed, .precision = PRECISION_FLOAT, .picks = CPU_PICKS};
    TRY(cuda_describe("sm_90", &device, err));
    TRY(cpu_open(&(cpu_options){.shuffle_seed = seed + 1}, &run.backend, err));
    run.target = seed % 3 ? cuda_target(&device) : cpu_target(1 + (int)(seed % 7));
    fata_status status = check(&run, err);
    run.backend->calls->close(run.backend);
    return status;
}

fata_status searched_run_cuda(sample *s, uint64_t seed, backend *gpu, fata_error *err) {
    return check(&(searched){s, seed, gpu, gpu->target, PRECISION_TENSOR_CORE, GPU_PICKS}, err);
}

fata_status searched_run_all(graph *g, backend *gpu, fata_error *err) {
    sample s = {.graph = g};
    fata_status status =
        check(&(searched){&s, 1, gpu, gpu->target, PRECISION_TENSOR_CORE, MAX_CANDIDATES}, err);
    arena_free(&s.arena);
    return status;
}
