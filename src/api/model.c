/* The public calls on a model as a whole. Those that run requests are in generate.c. */
#include "api/arguments.h"
#include "compile/profile.h"
#include "engine/follower.h"
#include "engine/lifecycle.h"
#include "engine/scheduler/queue.h"
#include "engine/warmup.h"

static fata_status check_options(const fata_model_options *options, fata_error *err) {
    if (options->kv_tokens < 0) {
        return FAIL(err, FATA_INVALID, "kv_tokens is %d, expected 0 or more", options->kv_tokens);
    }
    if (options->max_context < 0 || options->max_context == 1) {
        return FAIL(err, FATA_INVALID, "max_context is %d, expected 0, or 2 or more",
                    options->max_context);
    }
    if (options->max_batch < 0 || options->max_batch > FATA_MAX_BATCH) {
        return FAIL(err, FATA_INVALID, "max_batch is %d, expected 0 to %d", options->max_batch,
                    FATA_MAX_BATCH);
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

fata_status fata_model_open(const char *name, const fata_model_options *options, fata_model **out,
                            fata_error *err) {
    REQUIRE(out);
    *out = NULL;
    REQUIRE(name);
    fata_model_options own;
    TRY(sized_read(&own, sizeof own, options, "fata_model_options", err));
    TRY(check_options(&own, err));
    return engine_open(name, &own, true, out, err);
}

void fata_model_close(fata_model *model) {
    if (model) {
        engine_close(model);
    }
}

fata_status fata_follow(fata_model *model, fata_error *err) {
    REQUIRE(model);
    if (model->backend->processes.rank == 0 || model->is_following) {
        return FAIL(err, FATA_INVALID, "fata_follow is for ranks above 0, once for each model");
    }
    return follower_run(model, err);
}

const fata_model_info *fata_info(const fata_model *model) {
    return model ? &model->info : NULL;
}

fata_status fata_update_weights(fata_model *model, const fata_weight *weights, size_t count,
                                fata_error *err) {
    REQUIRE(model);
    TRY(check_idle(model, __func__, err));
    if (!model->has_external_weights) {
        return FAIL(err, FATA_INVALID, "%s: the model was not opened on external weights",
                    __func__);
    }
    return engine_update_weights(model, weights, count, err);
}

fata_status fata_update_generation_config(fata_model *model, const char *text, fata_error *err) {
    REQUIRE(model);
    REQUIRE(text);
    TRY(check_idle(model, __func__, err));
    return model_set_generation(&model->source, text, err);
}

fata_status fata_usage(const fata_model *model, fata_model_usage *usage, fata_error *err) {
    REQUIRE(model);
    REQUIRE(usage);
    fata_model_usage own;
    TRY(sized_read(&own, sizeof own, usage, "fata_model_usage", err));
    own.running = model->queue->running_count;
    own.waiting = (int32_t)model->queue->count - own.running;
    own.pages = own.held_pages = 0;
    for (const page_pool *p = model->kv.pools; p < model->kv.pools + KV_KINDS; p++) {
        own.pages += p->count;
        own.held_pages += p->count - p->free_count;
    }
    sized_write(usage, &own, sizeof own);
    return FATA_OK;
}

fata_status fata_prepare(fata_model *model, fata_error *err) {
    REQUIRE(model);
    TRY(check_outside_callback(model, __func__, err));
    return warmup_run(model, err);
}

fata_status fata_profile(fata_model *model, char **trace_json, char **table, fata_error *err) {
    REQUIRE(model);
    REQUIRE(trace_json);
    REQUIRE(table);
    *trace_json = *table = NULL;
    const bucket *b = model->last_run;
    if (!model->options.profile) {
        return FAIL(err, FATA_INVALID, "the model was opened without the option profile");
    }
    if (!b) {
        return FAIL(err, FATA_INVALID, "the model has not run a step yet");
    }
    return profile_last_step(model->backend, &b->plan, b->program, trace_json, table, err);
}
