/* Greedy decoding of a batch. A request takes pages for its longest reply before it starts, so
 * requests that the pool cannot hold together go in waves, and none is ever cut short by another.
 */
#include "base/util.h"
#include "engine/engine.h"
#include "engine/text.h"

/* Far above any token's text, so that the buffer never grows while decoding. */
enum { TEXT_ROOM_BYTES = 4096 };

typedef struct {
    fata_request request;
    int limit;      /* Of the reply's tokens. */
    int32_t end_id; /* The tokenizer's, or NO_TOKEN. */
    detokenizer *detokenizer;
} job;

/* Requests that decode side by side. Each one's row is also its row of the page table. */
typedef struct {
    fata_model *model;
    job *jobs;
    int count;
    step_state state; /* Follows the tokens that were delivered. */
    strbuf text;
    int64_t begin_ns; /* Of the call, and later by the time spent compiling. */
} wave;

static fata_status read_job(const fata_model *m, const fata_request *request, job *j,
                            fata_error *err) {
    const fata_request *r = &j->request;
    TRY(sized_read(&j->request, sizeof j->request, request, "fata_request", err));
    if (!r->prompt || r->prompt_count == 0) {
        return FAIL(err, FATA_INVALID, "the prompt has no tokens");
    }
    if (r->prompt_count >= (size_t)m->info.context) {
        return FAIL(err, FATA_INVALID,
                    "the prompt has %zu tokens, but the context holds %d, the reply included%s",
                    r->prompt_count, m->info.context,
                    m->info.context < m->buckets[0].step.positions
                        ? "; a larger KV pool (kv_tokens, --kv-tokens) holds more"
                        : "");
    }
    if (r->max_tokens < 0) {
        return FAIL(err, FATA_INVALID, "max_tokens is %d, expected 0 or more", r->max_tokens);
    }
    TRY(engine_check_tokens(m, r->prompt, r->prompt_count, err));
    int room = m->info.context - (int)r->prompt_count;
    j->limit = r->max_tokens ? MIN(r->max_tokens, room) : room;
    j->end_id = r->tokenizer ? tokenizer_eos_id(r->tokenizer->tokenizer) : NO_TOKEN;
    j->request.finish = FATA_FINISH_LENGTH;
    j->request.token_count = 0;
    j->request.prompt_ms = j->request.decode_ms = 0;
    return FATA_OK;
}

/* Passes on a token and the wave's text. Returns whether the caller wants more. */
static bool notify(wave *w, const fata_request *r, int32_t token) {
    bool more = !r->on_token || r->on_token(r->user, token, w->text.text, w->text.length);
    strbuf_truncate(&w->text, 0);
    return more;
}

/* Feeds all but the prompt's last token, which is the first step of decoding. */
static fata_status feed_prompt(wave *w, const bucket *wide, int request, fata_error *err) {
    fata_request *r = &w->jobs[request].request;
    int count = (int)r->prompt_count - 1;
    for (int first = 0; first < count; first += STEP_ROWS) {
        if (first > 0 && !notify(w, r, NO_TOKEN)) {
            r->finish = FATA_FINISH_CANCELLED;
            return FATA_OK;
        }
        step_state state = state_idle();
        for (int row = 0; row < MIN(STEP_ROWS, count - first); row++) {
            state_set_row(&state, row, request, first + row, r->prompt[first + row], 1);
        }
        TRY(engine_run(w->model, wide, &state, 1, NULL, NULL, err));
    }
    state_set_row(&w->state, request, request, count, r->prompt[count], w->jobs[request].limit);
    w->state.ends[request] = !r->ignore_eos;
    return FATA_OK;
}

/* The device has one short list of ids for all rows. The host watches for any others. */
static void share_end_ids(wave *w) {
    step_state *s = &w->state;
    int32_t common = w->jobs[0].end_id;
    for (int row = 1; row < w->count; row++) {
        common = w->jobs[row].end_id == common ? common : NO_TOKEN;
    }
    if (common != NO_TOKEN) {
        s->end_ids[s->end_id_count++] = common;
    }
    const model_source *source = &w->model->source;
    for (int i = 0; i < source->end_ids.count && s->end_id_count < STEP_END_IDS; i++) {
        s->end_ids[s->end_id_count++] = source->end_ids.at[i];
    }
}

/* Returns whether the request goes on. */
static bool deliver(wave *w, job *j, int32_t token, double now_ms) {
    fata_request *r = &j->request;
    r->prompt_ms = r->token_count++ ? r->prompt_ms : now_ms;
    r->decode_ms = now_ms - r->prompt_ms;
    bool ends = !r->ignore_eos && (token == j->end_id || model_is_end(&w->model->source, token));
    if (j->detokenizer && !ends) {
        detokenizer_push(j->detokenizer, token, &w->text);
    }
    if (!notify(w, r, token)) {
        r->finish = ends ? FATA_FINISH_STOP : FATA_FINISH_CANCELLED;
        return false;
    }
    if (!ends && r->token_count < j->limit) {
        return true;
    }
    r->finish = ends ? FATA_FINISH_STOP : FATA_FINISH_LENGTH;
    if (j->detokenizer) {
        detokenizer_finish(j->detokenizer, &w->text);
    }
    if (w->text.length) {
        notify(w, r, NO_TOKEN);
    }
    return false;
}

static bool take_step(void *user, const int *tokens, const token_scores *scores) {
    wave *w = user;
    (void)scores;
    double now_ms = (double)(clock_ns() - w->begin_ns) / 1e6;
    bool device_agrees = true;
    for (int row = 0; row < w->count; row++) {
        /* A GPU may run a row for a few steps after the host has ended it. */
        if (w->state.remaining[row] == 0) {
            continue;
        }
        bool device_goes_on = step_advance(&w->state, row, tokens[row]);
        if (!deliver(w, &w->jobs[row], tokens[row], now_ms)) {
            state_clear_row(&w->state, row);
            device_agrees &= !device_goes_on;
        }
    }
    return device_agrees;
}

static fata_status run_wave(wave *w, fata_error *err) {
    fata_model *m = w->model;
    const bucket *decoding;
    const bucket *wide = NULL;
    int64_t compile_begin_ns = clock_ns();
    TRY(engine_bucket(m, w->count, &decoding, err));
    for (int row = 0; row < w->count; row++) {
        if (w->jobs[row].request.prompt_count > 1) {
            TRY(engine_bucket(m, STEP_ROWS, &wide, err));
        }
    }
    w->begin_ns += clock_ns() - compile_begin_ns;

    TRY(engine_upload_pages(m, err));
    w->state = state_idle();
    share_end_ids(w);
    for (int row = 0; row < w->count; row++) {
        TRY(feed_prompt(w, wide, row, err));
    }
    while (state_most_remaining(&w->state) > 0) {
        step_state state = w->state;
        TRY(engine_run(m, decoding, &state, state_most_remaining(&state), take_step, w, err));
    }
    return FATA_OK;
}

static fata_status run_waves(fata_model *m, job *jobs, int count, fata_error *err) {
    static const char room[TEXT_ROOM_BYTES] = {0};
    wave w = {.model = m, .jobs = jobs, .begin_ns = clock_ns()};
    strbuf_append(&w.text, room, sizeof room);
    strbuf_truncate(&w.text, 0);
    fata_status status = FATA_OK;
    for (; w.jobs < jobs + count && status == FATA_OK; w.jobs += w.count) {
        for (w.count = 0; w.jobs + w.count < jobs + count; w.count++) {
            const job *j = &w.jobs[w.count];
            if (!pages_take(&m->pages, w.count, (int64_t)j->request.prompt_count + j->limit)) {
                break;
            }
        }
        status = run_wave(&w, err);
        pages_release_all(&m->pages);
    }
    strbuf_free(&w.text);
    return status;
}

fata_status fata_generate(fata_model *model, fata_request *const *requests, size_t count,
                          fata_error *err) {
    REQUIRE(model);
    if (count > FATA_MAX_BATCH) {
        return FAIL(err, FATA_INVALID, "%zu requests, but a batch holds at most %d", count,
                    FATA_MAX_BATCH);
    }
    job jobs[FATA_MAX_BATCH] = {0};
    for (size_t i = 0; i < count; i++) {
        REQUIRE(requests);
        REQUIRE(requests[i]);
        fata_status status = read_job(model, requests[i], &jobs[i], err);
        if (status != FATA_OK && count > 1) {
            error_prefix(err, "request %zu", i);
        }
        TRY(status);
    }
    for (size_t i = 0; i < count; i++) {
        const fata_tokenizer *t = jobs[i].request.tokenizer;
        jobs[i].detokenizer = t ? detokenizer_new(t->tokenizer, true) : NULL;
    }
    fata_status status = run_waves(model, jobs, (int)count, err);
    for (size_t i = 0; i < count; i++) {
        sized_write(requests[i], &jobs[i].request, sizeof jobs[i].request);
        detokenizer_free(jobs[i].detokenizer);
    }
    return status;
}
