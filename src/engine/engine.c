#include "engine/engine.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/util.h"
#include "compile/compile.h"
#include "engine/scheduler/prefill.h"
#include "engine/scheduler/rank_commands.h"
#include "engine/scheduler/scheduler.h"
#include "engine/state/memory_budget.h"
#include "engine/state/packing.h"
#include "model/sharding.h"
#include "plan/traffic.h"
#include "verify/verify.h"

void engine_read_proofs(fata_model *m) {
    const char *doubt =
        m->proofs.length ? strstr(m->proofs.text, verdict_name(FATA_NOT_PROVED)) : NULL;
    if (doubt && !m->is_unproved) {
        m->is_unproved = true;
        engine_fall_back(m, "the kernels run unverified",
                         arena_strndup(&m->source.arena, doubt, strcspn(doubt, "\n")));
    }
    strbuf_free(&m->proofs);
}

fata_status engine_plan_bucket(fata_model *m, int index, fata_error *err) {
    bucket *b = &m->buckets[index];
    if (!b->planned) {
        arena_free(&b->arena);
        TRY(model_build_step(&m->source, 1 << index, &b->arena, &b->step, err));
        const compile_target *target = &m->backend->target;
        if (index == 0 && m->tuned) {
            m->tuning = tuning_locate(b->step.graph, target, &m->source.arena);
            TRY(tuning_read(&m->tuning, &m->source.arena, err));
        }
        TRY(compile_tuned(&m->tuning, index, b->step.graph, target,
                          (compile_settings){.report = &m->proofs}, &b->arena, &b->plan, err));
        engine_read_proofs(m);
        b->planned = true;
    }
    return FATA_OK;
}

/* A twin must leave room for the pool that was asked for, or else for one whole context. */
static fata_status choose_formats(fata_model *m, const fata_model_options *options,
                                  fata_error *err) {
    if (!m->source.formats.automatic || !m->device.on_gpu || options->config_json) {
        return FATA_OK;
    }
    arena scratch = {0};
    step_graph step;
    fata_status status = model_build_step(&m->source, 1, &scratch, &step, err);
    if (status == FATA_OK) {
        double tokens = options->kv_tokens     ? options->kv_tokens
                        : options->max_context ? options->max_context
                                               : (double)step.positions;
        double room = memory_usable_bytes(m);
        for (node_id id = 1; id < step.graph->nodes.count; id++) {
            const node *n = graph_node(step.graph, id);
            if (n->page_table) {
                room -= tokens * (double)shape_elements(&n->shape) * dtype_table[n->type].bytes /
                        (double)(n->shape.dims[0] * n->shape.dims[1]);
            }
        }
        packing_choose(&step, room, &m->source.formats);
    }
    arena_free(&scratch);
    return status;
}

static fata_status check_options(const fata_model_options *options, fata_error *err) {
    if (options->kv_tokens < 0) {
        return FAIL(err, FATA_INVALID, "kv_tokens is %d, expected 0 or more", options->kv_tokens);
    }
    if (options->max_context < 0 || options->max_context == 1) {
        return FAIL(err, FATA_INVALID, "max_context is %d, expected 0, or 2 or more",
                    options->max_context);
    }
    if (!options->config_json && (options->weights || options->weight_count)) {
        return FAIL(err, FATA_INVALID, "weights are given, but config_json is NULL");
    }
    if (options->config_json && device_is_auto(options->device)) {
        return FAIL(err, FATA_INVALID,
                    "the device is auto, expected that of the weights: cpu, cuda or cuda:N");
    }
    return FATA_OK;
}

/* Needs the first bucket's plan. */
static fata_status size_pool(fata_model *m, const fata_model_options *options, fata_error *err) {
    int64_t limit = m->buckets[0].step.positions;
    if (options->max_context > limit) {
        return FAIL(err, FATA_INVALID, "max_context is %d, but the model's limit is %" PRId64,
                    options->max_context, limit);
    }
    m->max_context = options->max_context ? options->max_context : limit;
    m->kv_tokens = options->kv_tokens
                       ? options->kv_tokens
                       : MIN(memory_default_kv_tokens(m), STEP_ROWS * m->max_context);
    return FATA_OK;
}

/* Only loading shows which matrices pack badly. */
static fata_status load_tensors(fata_model *m, const fata_model_options *options, fata_error *err) {
    bucket *first = &m->buckets[0];
    do {
        tensors_close(&m->tensors);
        first->planned = false;
        /* Any bucket's plan gives the layouts of all. */
        TRY(engine_plan_bucket(m, 0, err));
        const peers *processes = &m->backend->processes;
        TRY(processes->count
                ? traffic_agree(&first->plan, step_fingerprint(&first->step), processes, err)
                : FATA_OK);
        TRY(memory_check(m, err));
        TRY(size_pool(m, options, err));
        TRY(tensors_open(m->backend, &first->step, first->plan.mugraph,
                         pages_needed(m->kv_tokens, first->step.positions),
                         m->source.formats.prefill_copies, &m->tensors, err));
    } while (packing_keep_failed(m));
    return FATA_OK;
}

/* All processes take rank 0's size of pool. */
static fata_status open_device(fata_model *m, fata_model_options *options, fata_error *err) {
    TRY(options->mpi ? device_join(options->device, options->threads, options->ranks,
                                   options->no_megakernel, &m->device, err)
                     : device_open_ranks(options->device, options->threads, options->ranks,
                                         &m->device, err));
    m->backend = m->device.backend;
    return peers_broadcast(&m->backend->processes, 0, &options->kv_tokens,
                           sizeof options->kv_tokens, err);
}

static bool has_f32_cache(const mugraph *kernels) {
    bool found = false;
    for (int i = 0; i < kernels->tensors.count; i++) {
        const tensor_layout *layout = &kernels->tensors.at[i].layout;
        found |= layout->role == ROLE_STATE && layout->type == DTYPE_F32;
    }
    return found;
}

static fata_status open_model(fata_model *m, const char *name, fata_model_options *options,
                              fata_error *err) {
    format_choice formats;
    TRY(check_options(options, err));
    TRY(formats_read(options->weight_format, &formats, err));
    TRY(open_device(m, options, err));
    m->borrows = options->config_json != NULL;
    if (m->borrows && m->backend->rank_count > 1) {
        return FAIL(err, FATA_UNSUPPORTED, "weights that are lent cannot be spread over ranks");
    }
    TRY(options->config_json
            ? model_open_external(name, options, &m->source, err)
            : model_open(name, true, options->progress, options->user, &m->source, err));
    if (m->device.fallback.message[0]) {
        engine_fall_back(m, "running on the CPU", m->device.fallback.message);
    }
    TRY(model_adapt(&m->source, options->lora, err));
    m->source.formats = formats;
    m->source.report = &m->proofs;
    m->source.asked_context = options->max_context;
    TRY(choose_formats(m, options, err));
    m->source.ranks = m->backend->rank_count;
    TRY(load_tensors(m, options, err));
    const step_graph *step = &m->buckets[0].step;
    const mugraph *layouts = m->buckets[0].plan.mugraph;
    if (m->device.on_gpu && has_f32_cache(layouts)) {
        engine_fall_back(m, "running as slow loops",
                         "tensor cores would round a float32 model; for speed, convert it to "
                         "bfloat16 or float16");
    }
    TRY(pages_open(&m->pages, m->tensors.pages, step->positions, !options->no_prefix_cache, err));
    m->info.rank = m->backend->processes.rank;
    const float *logits = m->tensors.addresses[mugraph_find_tensor(layouts, STEP_LOGITS)];
    TRY(m->info.rank ? FATA_OK
                     : sampling_open(m->backend, logits, step->vocabulary, &m->sampling, err));

    m->options = (program_options){.cut = options->no_megakernel,
                                   .profile = options->profile,
                                   .next_tokens = mugraph_find_tensor(layouts, STEP_NEXT),
                                   .sampler = m->sampling.memory};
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
    queue_open(&m->queue);
    fata_model_options own = *options;
    fata_status status = memory_advise(m, open_model(m, name, &own, err), err);
    if (status != FATA_OK) {
        device_fail(&m->device);
        fata_model_close(m);
        return status;
    }
    *out = m;
    return FATA_OK;
}

fata_status fata_model_open(const char *name, const fata_model_options *options, fata_model **out,
                            fata_error *err) {
    REQUIRE(out);
    *out = NULL;
    REQUIRE(name);
    fata_model_options own;
    TRY(sized_read(&own, sizeof own, options, "fata_model_options", err));
    return engine_open(name, &own, true, out, err);
}

void fata_model_close(fata_model *model) {
    if (!model) {
        return;
    }
    scheduler_close(model);
    strbuf_free(&model->proofs);
    rank_commands_close(model);
    for (int i = 0; i < BUCKET_COUNT; i++) {
        if (model->buckets[i].program) {
            model->backend->calls->unload(model->buckets[i].program);
        }
        arena_free(&model->buckets[i].arena);
    }
    engine_prefill_close(model);
    sampling_close(&model->sampling);
    tensors_close(&model->tensors);
    pages_close(&model->pages);
    device_close(&model->device, NULL);
    model_close(&model->source);
    free(model);
}

const fata_model_info *fata_info(const fata_model *model) {
    return model ? &model->info : NULL;
}

void engine_fall_back(fata_model *m, const char *effect, const char *cause) {
    /* Nobody has read what was said while the model opened. */
    const char *unread = m->info.device ? NULL : m->info.fallback;
    m->info.fallback = arena_printf(&m->source.arena, "%s%s%s: %s", unread ? unread : "",
                                    unread ? "; " : "", effect, cause);
}

fata_status engine_bucket(fata_model *m, int rows, const bucket **out, fata_error *err) {
    int index = bucket_index(rows);
    bucket *b = &m->buckets[index];
    if (!b->program) {
        int64_t begin_ns = clock_ns();
        TRY(rank_commands_send(m, &(order){COMMAND_BUCKET, .index = index}, NULL, err));
        TRY(peers_settle(&m->backend->processes, engine_plan_bucket(m, index, err)));
        program *loaded;
        fata_status status = m->backend->calls->load(m->backend, &b->plan, m->tensors.addresses,
                                                     &m->options, &loaded, err);
        TRY(peers_settle(&m->backend->processes, memory_advise(m, status, err)));
        b->program = loaded;
        m->compile_ns += clock_ns() - begin_ns;
    }
    *out = b;
    return FATA_OK;
}

int64_t engine_clock_ns(const fata_model *m) {
    return clock_ns() - m->compile_ns;
}

fata_status engine_check_idle(fata_model *m, const char *function, fata_error *err) {
    if (m->advancing || m->queue.count > 0) {
        return FAIL(err, FATA_INVALID, "%s: the model has requests that are unfinished", function);
    }
    return FATA_OK;
}

static fata_status upload_slot(fata_model *m, int slot, fata_error *err) {
    page_slot *s = &m->pages.slots[slot];
    const int32_t *fresh = s->table + s->uploaded;
    order o = {COMMAND_PAGES, slot, s->uploaded, .count = s->held - s->uploaded};
    TRY(rank_commands_send(m, &o, fresh, err));
    for (int rank = 0; rank < m->backend->rank_count; rank++) {
        backend *b = m->backend->ranks[rank];
        int32_t *table = m->tensors.page_tables[rank];
        TRY(table ? b->calls->upload(b, table + slot * m->pages.width + o.first, fresh,
                                     o.count * (int64_t)sizeof *table, err)
                  : FATA_OK);
    }
    s->uploaded = s->held;
    return FATA_OK;
}

fata_status engine_upload_pages(fata_model *m, fata_error *err) {
    for (int slot = 0; slot < STEP_ROWS; slot++) {
        const page_slot *s = &m->pages.slots[slot];
        TRY(s->uploaded < s->held ? upload_slot(m, slot, err) : FATA_OK);
    }
    return FATA_OK;
}

fata_status engine_run(fata_model *m, const bucket *b, step_state *state, int steps,
                       step_fn on_step, void *user, fata_error *err) {
    state->steps_left = MIN(steps, MAX_RUN_STEPS);
    m->last_run = b;
    TRY(rank_commands_send(m, &(order){COMMAND_RUN, (int)(b - m->buckets), .state = *state}, NULL,
                           err));
    return backend_run(m->backend, b->program, state, on_step, user, err);
}

fata_status engine_check_tokens(const fata_model *m, const int32_t *tokens, size_t count,
                                fata_error *err) {
    for (size_t i = 0; i < count; i++) {
        if (tokens[i] < 0 || tokens[i] >= m->info.vocabulary) {
            return FAIL(err, FATA_INVALID, "token %zu is %d, but the vocabulary has ids 0 to %d", i,
                        tokens[i], m->info.vocabulary - 1);
        }
    }
    return FATA_OK;
}

fata_status engine_explain_token(int token, int position, fata_error *err) {
    if (token == STEP_ALL_BANNED) {
        return FAIL(err, FATA_INVALID, "the biases and the mask leave no token for position %d",
                    position);
    }
    return FAIL(err, FATA_INVALID,
                "the logits for position %d are not finite; a weight is damaged, or an activation "
                "overflows",
                position);
}
