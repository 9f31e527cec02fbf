/* The compiler's public calls, which need no device and no weights. fata_compile shows one level of
 * a program or of a model's step, and fata_verify compares two programs. */
#include "compile/compile.h"
#include "api/arguments.h"
#include "api/loop.h"
#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda.h"
#include "base/util.h"
#include "engine/device.h"
#include "ir/text/manifest_text.h"
#include "ir/text/parse.h"
#include "model/model.h"
#include "passes/canonical/canonical.h"
#include "passes/shard/merge.h"
#include "verify/verify.h"

enum { VERIFY_SEED = 1 };

typedef enum {
    EMIT_MANIFEST,
    EMIT_GRAPH,
    EMIT_CANONICAL,
    EMIT_MUGRAPH,
    EMIT_DOT,
    EMIT_TILES,
    EMIT_PLAN,
    EMIT_CUDA,
    EMIT_CUBIN
} emit_level;

typedef struct {
    emit_level level;
    int rows;
    int bucket; /* Of a model: its index in the target's list. */
    bool warns;
    cuda_device device;
    compile_target target;
    tuning tuning;
    strbuf bytes, warnings, report;
} emission;

static fata_status find_level(const char *name, emit_level *out, fata_error *err) {
    static const char *const names[] = {"manifest", "graph", "canonical", "mugraph", "dot",
                                        "tiles",    "plan",  "cuda",      "cubin"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        if (strcmp(name, names[i]) == 0) {
            *out = (emit_level)i;
            return FATA_OK;
        }
    }
    return FAIL(err, FATA_INVALID,
                "emit is \"%s\", expected manifest, graph, canonical, mugraph, dot, tiles, plan, "
                "cuda or cubin",
                name);
}

static fata_status read_options(const fata_compile_options *options, emission *e, fata_error *err) {
    TRY(find_level(options->emit ? options->emit : "cuda", &e->level, err));
    TRY(device_check_ranks(options->ranks, err));
    e->rows = options->rows ? options->rows : 1;
    const char *arch = options->arch ? options->arch : "sm_90";
    if (strcmp(arch, "cpu") != 0) {
        TRY(cuda_describe(arch, &e->device, err));
        e->target = cuda_target(&e->device);
    } else if (e->level >= EMIT_CUDA) {
        return FAIL(err, FATA_INVALID,
                    "the CPU has no CUDA code; emit graph, canonical, mugraph, dot or plan");
    } else {
        e->target = cpu_target(0);
    }
    return FATA_OK;
}

static fata_status emit_cubin(emission *e, const plan *p, fata_error *err) {
    strbuf source = {0};
    fata_status status = cuda_emit(&e->device, p, false, &source, err);
    if (status == FATA_OK) {
        status = cuda_compile(&e->device, source.text, &e->bytes, &e->report, err);
    }
    strbuf_free(&source);
    return status;
}

static fata_status emit(emission *e, const graph *g, arena *a, fata_error *err) {
    if (e->level <= EMIT_CANONICAL) {
        graph_print(e->level == EMIT_GRAPH ? g : canonical_form(g, a), &e->bytes);
        return FATA_OK;
    }
    plan p;
    TRY(tuning_read(&e->tuning, a, err));
    compile_settings settings = {.unverified = e->level < EMIT_CUDA, .report = &e->report};
    TRY(compile_tuned(&e->tuning, e->bucket, g, &e->target, settings, a, &p, err));
    if (e->warns && e->target.warn) {
        e->target.warn(e->target.device, p.mugraph, &e->warnings);
    }
    switch (e->level) {
    case EMIT_MUGRAPH:
        mugraph_print(p.mugraph, &e->bytes);
        return FATA_OK;
    case EMIT_DOT:
        mugraph_print_dot(p.mugraph, &e->bytes);
        return FATA_OK;
    case EMIT_TILES:
        if (e->target.device != &e->device) {
            cpu_print_tiles(&e->target, p.mugraph, &e->bytes);
            return FATA_OK;
        }
        return cuda_print_tiles(&e->device, &p, &e->bytes, err);
    case EMIT_PLAN:
        plan_print(&p, &e->bytes);
        /* A wide step's estimates are those of its tiles. */
        if (!p.mugraph->launch.wide_rows) {
            strbuf_printf(&e->bytes, "estimate_ns=%.0f\n",
                          compile_estimate_ns(&e->target, p.mugraph));
        }
        return FATA_OK;
    case EMIT_CUDA:
        return cuda_emit(&e->device, &p, false, &e->bytes, err);
    default:
        return emit_cubin(e, &p, err);
    }
}

static void emit_manifest(emission *e, const manifest *m, const fata_compile_options *options) {
    manifest_print(m, &e->bytes);
    if (e->rows != 1 || options->weight_format || options->lora || options->ranks > 1) {
        strbuf_puts(&e->warnings, "a manifest holds no rows, weight format, adapter or ranks; give "
                                  "them again when the model runs\n");
    }
}

/* Rows that only a prefill bucket has name that bucket. */
static fata_status find_bucket(emission *e, bool prefill, fata_error *err) {
    const step_shape *offered = e->target.buckets;
    for (e->bucket = 0; offered[e->bucket].rows; e->bucket++) {
        if (offered[e->bucket].rows == e->rows && (offered[e->bucket].is_prefill || !prefill)) {
            return FATA_OK;
        }
    }
    strbuf lists[2] = {0};
    for (const step_shape *s = offered; s->rows; s++) {
        strbuf *list = &lists[s->is_prefill];
        strbuf_printf(list, "%s%d", list->length ? ", " : "", s->rows);
    }
    error_set(err, "rows is %d, expected one of %s for a decode step; prefill steps have %s",
              e->rows, lists[0].text, lists[1].length ? lists[1].text : "no kernels here");
    strbuf_free(&lists[0]);
    strbuf_free(&lists[1]);
    return FATA_INVALID;
}

static fata_status emit_model(emission *e, const char *name, const fata_compile_options *options,
                              fata_error *err) {
    fata_status status;
    TRY(find_bucket(e, options->prefill, err));
    model_source source;
    step_graph step;
    /* A manifest names the checkpoint's tensors, so only that level needs the checkpoint. */
    model_request request = {.with_weights = e->level == EMIT_MANIFEST,
                             .lora = options->lora,
                             .context = options->max_context,
                             .skips_empty_manifest = e->level == EMIT_MANIFEST,
                             .progress = options->progress,
                             .user = options->user};
    TRY_OR_DONE(model_open(name, &request, &source, err));
    TRY_OR_DONE(formats_read(options->weight_format, &source.formats, err));
    if (e->level == EMIT_MANIFEST) {
        emit_manifest(e, &source.manifest, options);
        goto done;
    }
    source.ranks = options->ranks;
    step_shape sizes = e->target.buckets[e->bucket];
    e->target = target_for_bucket(e->target, sizes);
    if (!sizes.is_prefill) {
        TRY_OR_DONE(model_build_step(&source, 1, &source.arena, &step, err));
        e->tuning = tuning_locate(step.graph, &e->target, &source.arena);
    }
    TRY_OR_DONE(model_build_bucket(&source, sizes, &e->report, &source.arena, &step, err));
    status = emit(e, step.graph, &source.arena, err);
done:
    model_close(&source);
    return status;
}

/* Stands in for an MPI job in which every rank runs this same loop. */
static fata_status merge_copies(graph **g, int ranks, arena *a, fata_error *err) {
    graph *copies[MAX_RANKS];
    for (int rank = 0; rank < ranks; rank++) {
        copies[rank] = *g;
    }
    return ranks > 1 ? merge_graphs(copies, ranks, a, g, err) : FATA_OK;
}

static fata_status emit_program(emission *e, const char *path, const fata_compile_options *options,
                                fata_error *err) {
    if (options->ranks > 1 && !options->loop) {
        return FAIL(err, FATA_INVALID, "ranks is %d, but a program that is called has one",
                    options->ranks);
    }
    if (e->level == EMIT_MANIFEST) {
        return FAIL(err, FATA_INVALID, "emit is \"manifest\", but only a model has one");
    }
    if (options->prefill) {
        return FAIL(err, FATA_INVALID, "prefill is set, but only a model has prefill steps");
    }
    if (e->rows != 1) {
        return FAIL(err, FATA_INVALID, "rows is %d, but a program states its own shapes", e->rows);
    }
    arena a = {0};
    graph *g;
    fata_status status;
    TRY_OR_DONE(program_read(path, &a, &g, err));
    if (options->loop) {
        TRY_OR_DONE(loop_check(g, err));
        TRY_OR_DONE(merge_copies(&g, options->ranks, &a, err));
        e->target = target_for_loops(e->target);
    } else {
        e->target = target_for_calls(e->target);
        e->tuning = tuning_locate(g, &e->target, &a);
    }
    status = emit(e, g, &a, err);
done:
    arena_free(&a);
    return status;
}

fata_status fata_compile(const char *name, const fata_compile_options *options, char **bytes,
                         size_t *size, char **report, fata_error *err) {
    REQUIRE(name);
    REQUIRE(bytes);
    REQUIRE(size);
    *bytes = NULL;
    *size = 0;
    if (report) {
        *report = NULL;
    }
    fata_compile_options own;
    /* A model's kernels are not the user's to change. */
    emission e = {.warns = report && names_program(name)};
    TRY(sized_read(&own, sizeof own, options, "fata_compile_options", err));
    TRY(read_options(&own, &e, err));

    fata_status status;
    TRY_OR_DONE(names_program(name) ? emit_program(&e, name, &own, err)
                                    : emit_model(&e, name, &own, err));
    *size = e.bytes.length;
    *bytes = strbuf_take(&e.bytes);
    if (report && (e.level == EMIT_CUBIN || e.warnings.length)) {
        strbuf_puts(&e.warnings, e.level == EMIT_CUBIN && e.report.text ? e.report.text : "");
        *report = strbuf_take(&e.warnings);
    }
done:
    strbuf_free(&e.bytes);
    strbuf_free(&e.warnings);
    strbuf_free(&e.report);
    return status;
}

fata_status fata_verify(const char *path_a, const char *path_b, fata_verdict *result, char **detail,
                        fata_error *err) {
    REQUIRE(path_a);
    REQUIRE(path_b);
    REQUIRE(result);
    *result = FATA_NOT_PROVED;
    if (detail) {
        *detail = NULL;
    }
    arena programs = {0};
    graph *a;
    graph *b;
    verdict found;
    fata_status status;
    TRY_OR_DONE(program_read(path_a, &programs, &a, err));
    TRY_OR_DONE(program_read(path_b, &programs, &b, err));
    TRY_OR_DONE(verify_programs(a, b, VERIFY_SEED, &found, err));
    *result = found.verdict;
    if (detail) {
        *detail = xstrdup(found.detail);
    }
done:
    arena_free(&programs);
    return status;
}
