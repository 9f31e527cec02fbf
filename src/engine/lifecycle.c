#include "engine/lifecycle.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/util.h"
#include "engine/rank_commands.h"
#include "engine/runner.h"
#include "engine/scheduler/queue.h"
#include "engine/scheduler/scheduler.h"
#include "engine/state/memory_budget.h"
#include "engine/state/packing.h"
#include "engine/warmup.h"
#include "model/sharding.h"
#include "plan/traffic.h"

/* Resolves the weight format "auto". */
static fata_status choose_formats(fata_model *m, const fata_model_options *options,
                                  fata_error *err) {
    if (!m->source.formats.automatic || !m->device.on_gpu || options->config_json) {
        return FATA_OK;
    }
    arena scratch = {0};
    step_graph step;
    fata_status status = model_build_step(&m->source, 1, &scratch, &step, err);
    if (status == FATA_OK) {
        packing_choose(&step, &m->source.formats);
    }
    arena_free(&scratch);
    return status;
}

static int64_t longest_window(const graph *g) {
    int64_t longest = 0;
    for (node_id id = 1; id < g->nodes.count; id++) {
        longest = MAX(longest, graph_node(g, id)->window);
    }
    return longest;
}

/* Needs the first bucket's plan. */
static fata_status size_kv_cache(fata_model *m, const fata_model_options *options,
                                 fata_error *err) {
    int64_t limit = m->buckets[0].step.positions;
    if (options->max_context > limit) {
        return FAIL(err, FATA_INVALID, "max_context is %d, but the model's limit is %" PRId64,
                    options->max_context, limit);
    }
    m->max_context = options->max_context ? options->max_context : limit;
    int32_t *batch = &m->info.max_batch;
    *batch =
        MIN(options->max_batch ? options->max_batch : FATA_MAX_BATCH, engine_widest(m, false).rows);
    m->kv_sizes =
        (kv_sizes){limit, longest_window(m->buckets[0].step.graph), .ahead = MAX_RUN_STEPS};
    for (int i = 0; i < m->bucket_count; i++) {
        m->kv_sizes.ahead = MAX(m->kv_sizes.ahead, m->buckets[i].shape.rows);
    }
    int64_t window_pages = INT64_MAX;
    m->kv_tokens =
        options->kv_tokens ? options->kv_tokens : memory_default_kv_tokens(m, &window_pages);
    m->kv_tokens = MIN(m->kv_tokens, memory_most_kv_tokens(m));
    /* A small KV cache would not fill the wide steps, which take memory and time to compile. */
    int64_t short_request = MIN(2 * PAGE_TOKENS, m->max_context);
    if (!options->max_batch) {
        *batch = (int32_t)MIN(*batch, MAX(m->kv_tokens / short_request, LEAST_BATCH));
    }
    m->kv_sizes.pages = kv_pages_needed(&m->kv_sizes, m->kv_tokens, *batch);
    m->kv_sizes.pages.of[KV_WINDOW] = MIN(m->kv_sizes.pages.of[KV_WINDOW], window_pages);
    return FATA_OK;
}

static fata_status plan_first_bucket(fata_model *m, fata_error *err) {
    arena scratch = {0};
    step_graph step;
    fata_status status = FATA_OK;
    if (m->tuned) {
        TRY_OR_DONE(model_build_bucket(&m->source, decode_shape(1), NULL, &scratch, &step, err));
        m->tuning = tuning_locate(step.graph, &m->backend->target, &m->source.arena);
        TRY_OR_DONE(tuning_read(&m->tuning, &m->source.arena, err));
    }
    for (int i = 0; i < m->bucket_count; i++) {
        m->buckets[i].planned = false;
    }
    status = engine_plan_bucket(m, &m->buckets[0], &m->proofs, err);
    engine_read_proofs(m);
done:
    arena_free(&scratch);
    return status;
}

/* Only loading shows which matrices pack badly, so it is repeated with those left as stored. */
static fata_status load_tensors(fata_model *m, const fata_model_options *options, fata_error *err) {
    bucket *first = &m->buckets[0];
    do {
        tensors_close(&m->tensors);
        /* All buckets lay their tensors out alike, so the first one's plan serves for all. */
        TRY(plan_first_bucket(m, err));
        const peers *processes = &m->backend->processes;
        TRY(processes->count
                ? traffic_agree(&first->plan, step_fingerprint(&first->step), processes, err)
                : FATA_OK);
        TRY(memory_check(m, err));
        TRY(size_kv_cache(m, options, err));
        engine_limit_buckets(m, m->info.max_batch);
        if (options->compile_ahead) {
            warmup_start(m);
        }
        TRY(tensors_open(m->backend, &first->step, first->plan.mugraph, m->kv_sizes.pages,
                         &m->tensors, err));
        if (packing_has_failed(m)) {
            warmup_cancel(m);
        }
    } while (packing_keep_failed(m));
    return FATA_OK;
}

/* Under MPI, all ranks take rank 0's kv_tokens. */
static fata_status open_device(fata_model *m, fata_model_options *options, fata_error *err) {
    TRY(options->mpi ? device_join(options->device, options->threads, options->ranks,
                                   options->no_megakernel, &m->device, err)
                     : device_open_ranks(options->device, options->threads, options->ranks,
                                         &m->device, err));
    m->backend = m->device.backend;
    engine_list_buckets(m);
    return peers_broadcast(&m->backend->processes, 0, &options->kv_tokens,
                           sizeof options->kv_tokens, err);
}

static fata_status open_model(fata_model *m, const char *name, fata_model_options *options,
                              fata_error *err) {
    format_choice formats;
    TRY(formats_read(options->weight_format, &formats, err));
    TRY(activations_read(options->activations, &formats.activations, err));
    TRY(open_device(m, options, err));
    m->has_external_weights = options->config_json != NULL;
    if (m->has_external_weights && m->backend->rank_count > 1) {
        return FAIL(err, FATA_UNSUPPORTED, "tensor parallelism does not support external weights");
    }
    model_request request = {.with_weights = true,
                             .manifest = options->manifest,
                             .lora = options->lora,
                             .context = options->max_context,
                             .progress = options->progress,
                             .user = options->user};
    TRY(options->config_json ? model_open_external(name, options, &m->source, err)
                             : model_open(name, &request, &m->source, err));
    if (m->device.fallback.message[0]) {
        engine_report_fallback(m, "running on the CPU", m->device.fallback.message);
    }
    m->source.formats = formats;
    TRY(choose_formats(m, options, err));
    m->source.ranks = m->backend->rank_count;
    TRY(load_tensors(m, options, err));
    const step_graph *step = &m->buckets[0].step;
    const mugraph *layouts = m->buckets[0].plan.mugraph;
    TRY(kv_cache_open(&m->kv, m->kv_sizes, !options->no_prefix_cache, err));
    m->info.rank = m->backend->processes.rank;
    const float *logits = m->tensors.addresses[mugraph_find_tensor(layouts, STEP_LOGITS)];
    TRY(m->info.rank ? FATA_OK
                     : sampling_open(m->backend, logits, step->vocabulary, m->info.max_batch,
                                     &m->sampling, err));
    m->pacing = pacing_new(step->graph);

    m->options.cut = options->no_megakernel;
    m->options.rounds = activations_are_rounded(&formats, m->source.is_gguf, step);
    m->options.next_tokens = mugraph_find_tensor(layouts, STEP_NEXT);
    m->options.sampler = m->sampling.memory;
    m->info.device = m->backend->description;
    m->info.vocabulary = (int32_t)step->vocabulary;
    m->info.context = (int32_t)MIN(m->kv_tokens, m->max_context);
    m->info.weight_bytes = m->tensors.weight_bytes;
    m->info.weight_format = packing_describe(m);
    m->info.copied_bytes = m->tensors.copied_bytes;
    m->info.kv_bytes = m->tensors.kv_bytes;
    m->info.sampling = &m->source.generation.sampling;
    return FATA_OK;
}

fata_status engine_open(const char *name, const fata_model_options *options, bool tuned,
                        fata_model **out, fata_error *err) {
    fata_model *m = xcalloc(1, sizeof *m);
    m->tuned = tuned;
    m->queue = queue_new();
    fata_model_options own = *options;
    m->options.profile = own.profile;
    fata_status status = open_model(m, name, &own, err);
    if (status != FATA_OK) {
        warmup_cancel(m);
        memory_advise(m, status, err);
        device_fail(&m->device);
        engine_close(m);
        return status;
    }
    *out = m;
    return FATA_OK;
}

void engine_close(fata_model *m) {
    warmup_cancel(m);
    scheduler_close(m);
    strbuf_free(&m->proofs);
    rank_commands_close(m);
    engine_unload_buckets(m);
    for (int i = 0; i < m->bucket_count; i++) {
        arena_free(&m->buckets[i].arena);
    }
    free(m->buckets);
    sampling_close(&m->sampling);
    tensors_close(&m->tensors);
    kv_cache_close(&m->kv);
    device_close(&m->device, NULL);
    model_close(&m->source);
    free(m);
}

static bool graphs_are_equal(const graph *a, const graph *b) {
    strbuf texts[2] = {0};
    graph_print(a, &texts[0]);
    graph_print(b, &texts[1]);
    bool equal = strcmp(texts[0].text, texts[1].text) == 0;
    strbuf_free(&texts[0]);
    strbuf_free(&texts[1]);
    return equal;
}

/* `step` has been built over the new weights. */
static fata_status take_weights(fata_model *m, const step_graph *step, fata_error *err) {
    if (!graphs_are_equal(step->graph, m->buckets[0].step.graph)) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "the weights have other types or ties than at first; open the model again");
    }
    prefix_cache_clear(&m->kv.prefixes);
    bool moved = false;
    fata_status status = tensors_update(&m->tensors, step, &moved, err);
    if (moved) {
        engine_unload_buckets(m);
    }
    return status;
}

fata_status engine_update_weights(fata_model *m, const fata_weight *weights, size_t count,
                                  fata_error *err) {
    arena scratch = {0};
    step_graph step;
    fata_status status = model_build_over(&m->source, weights, count, &scratch, &step, err);
    status = status == FATA_OK ? take_weights(m, &step, err) : status;
    arena_free(&scratch);
    return status;
}
