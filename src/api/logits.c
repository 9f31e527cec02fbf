/* Teacher forcing, through the same program that decodes one request. */
#include "engine/engine.h"

static fata_status feed(fata_model *m, const bucket *b, const int32_t *tokens, int count,
                        float *logits, fata_error *err) {
    TRY(engine_upload_pages(m, err));
    const void *row = m->tensors.addresses[mugraph_find_tensor(b->plan.mugraph, STEP_LOGITS)];
    int64_t vocabulary = m->info.vocabulary;
    for (int position = 0; position < count; position++) {
        step_state state = state_idle();
        state_set_row(&state, 0, 0, position, tokens[position], 1);
        TRY(engine_run(m, b, &state, 1, NULL, NULL, err));
        TRY(m->backend->calls->download(m->backend, logits + position * vocabulary, row,
                                        vocabulary * (int64_t)sizeof *logits, err));
    }
    return FATA_OK;
}

fata_status engine_feed(fata_model *m, const bucket *b, const int32_t *tokens, int count,
                        float *logits, fata_error *err) {
    pages_reserve(&m->pages, 0, count);
    fata_status status = feed(m, b, tokens, count, logits, err);
    pages_release(&m->pages, 0, NULL, 0);
    return status;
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
    TRY(engine_check_idle(model, __func__, err));
    const bucket *single;
    TRY(engine_bucket(model, 1, &single, err));
    return engine_feed(model, single, tokens, (int)count, logits, err);
}
