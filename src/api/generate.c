/* The public calls that run tokens through a model: requests, and fata_logits. */
#include "api/arguments.h"
#include "engine/measure.h"
#include "engine/runner.h"
#include "engine/scheduler/queue.h"
#include "engine/scheduler/scheduler.h"

fata_status fata_submit(fata_model *model, fata_request *request, fata_error *err) {
    REQUIRE(model);
    REQUIRE(request);
    sequence *seq;
    TRY(sequence_new(model, request, &seq, err));
    return queue_add(model->queue, seq, err);
}

void fata_cancel(fata_model *model, fata_request *request) {
    if (model) {
        queue_cancel(model->queue, request);
    }
}

void fata_interrupt(fata_model *model) {
    if (model) {
        model->queue->changed = true;
    }
}

fata_status fata_advance(fata_model *model, size_t *unfinished, fata_error *err) {
    REQUIRE(model);
    fata_status status = check_outside_callback(model, __func__, err);
    status = status == FATA_OK ? scheduler_advance(model, err) : status;
    if (unfinished) {
        *unfinished = model->queue->count;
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
    wait_group awaited = {.left = count};
    sequence *sequences = NULL;
    sequence **end = &sequences;
    for (size_t i = 0; i < count; i++, end = &(*end)->next) {
        fata_status status = sequence_new(model, requests[i], end, err);
        if (status != FATA_OK) {
            if (count > 1) {
                error_prefix(err, "request %zu", i);
            }
            sequence_free_list(sequences);
            return status;
        }
        (*end)->awaited = &awaited;
    }
    TRY(queue_add(model->queue, sequences, err));
    while (awaited.left > 0) {
        fata_error cause;
        fata_status status = scheduler_advance(model, &cause);
        if (status != FATA_OK) {
            queue_fail(model->queue, &awaited, status, &cause);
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

fata_status fata_logits(fata_model *model, const int32_t *tokens, size_t count, float *logits,
                        fata_error *err) {
    REQUIRE(model);
    if (count == 0) {
        return FATA_OK;
    }
    REQUIRE(tokens);
    REQUIRE(logits);
    if (count > (size_t)model->info.context) {
        return FAIL(err, FATA_INVALID, "there are %zu tokens, but the context holds %d", count,
                    model->info.context);
    }
    TRY(engine_check_tokens(model, tokens, count, err));
    TRY(check_idle(model, __func__, err));
    const bucket *single;
    TRY(engine_bucket(model, 1, &single, err));
    return engine_feed(model, single, tokens, (int)count, logits, err);
}
