/* The public calls that run requests. */
#include "engine/engine.h"
#include "engine/scheduler/prepare.h"
#include "engine/scheduler/scheduler.h"

static fata_status check_outside_callback(const fata_model *m, const char *function,
                                          fata_error *err) {
    return m->advancing ? FAIL(err, FATA_INVALID, "%s: called from a request's callback", function)
                        : FATA_OK;
}

fata_status fata_submit(fata_model *model, fata_request *request, fata_error *err) {
    REQUIRE(model);
    REQUIRE(request);
    job *j;
    TRY(job_new(model, request, &j, err));
    return queue_add(&model->queue, j, err);
}

void fata_cancel(fata_model *model, fata_request *request) {
    if (model) {
        queue_cancel(&model->queue, request);
    }
}

fata_status fata_advance(fata_model *model, size_t *unfinished, fata_error *err) {
    REQUIRE(model);
    fata_status status = check_outside_callback(model, __func__, err);
    status = status == FATA_OK ? scheduler_advance(model, err) : status;
    if (unfinished) {
        *unfinished = model->queue.count;
    }
    return status;
}

fata_status fata_generate(fata_model *model, fata_request *const *requests, size_t count,
                          fata_error *err) {
    REQUIRE(model);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(requests);
        REQUIRE(requests[i]);
    }
    TRY(check_outside_callback(model, __func__, err));
    job_group awaited = {.left = count};
    job *jobs = NULL;
    job **end = &jobs;
    for (size_t i = 0; i < count; i++, end = &(*end)->next) {
        fata_status status = job_new(model, requests[i], end, err);
        if (status != FATA_OK) {
            if (count > 1) {
                error_prefix(err, "request %zu", i);
            }
            jobs_free(jobs);
            return status;
        }
        (*end)->awaited = &awaited;
    }
    TRY(queue_add(&model->queue, jobs, err));
    while (awaited.left > 0) {
        fata_error cause;
        fata_status status = scheduler_advance(model, &cause);
        if (status != FATA_OK) {
            queue_fail(&model->queue, &awaited, status, &cause);
            scheduler_reap(model);
            return FAIL(err, status, "%s", cause.message);
        }
    }
    if (awaited.status == FATA_OK) {
        return FATA_OK;
    }
    error_set(err, "%s", awaited.error.message);
    for (size_t i = 0; i < count && count > 1; i++) {
        if (requests[i] == awaited.failed) {
            error_prefix(err, "request %zu", i);
        }
    }
    return awaited.status;
}

fata_status fata_usage(const fata_model *model, fata_model_usage *usage, fata_error *err) {
    REQUIRE(model);
    REQUIRE(usage);
    fata_model_usage own;
    TRY(sized_read(&own, sizeof own, usage, "fata_model_usage", err));
    own.running = model->queue.running_count;
    own.waiting = (int32_t)model->queue.count - own.running;
    own.pages = model->pages.count;
    own.held_pages = model->pages.count - model->pages.free_count;
    sized_write(usage, &own, sizeof own);
    return FATA_OK;
}

fata_status fata_prepare(fata_model *model, fata_error *err) {
    REQUIRE(model);
    TRY(check_outside_callback(model, __func__, err));
    return prepare_all(model, err);
}
