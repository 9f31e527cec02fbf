#include "engine/scheduler/job.h"

#include <stdlib.h>

#include "base/util.h"
#include "engine/engine.h"
#include "engine/speculation/drafts.h"
#include "engine/text.h"

/* Far above any token's text, so that the buffer never grows while decoding. */
enum { TEXT_ROOM_BYTES = 4096 };

static fata_status check_request(const fata_model *m, const fata_request *r, fata_error *err) {
    if (!r->prompt || r->prompt_count == 0) {
        return FAIL(err, FATA_INVALID, "the prompt has no tokens");
    }
    if (r->prompt_count >= (size_t)m->info.context) {
        return FAIL(err, FATA_INVALID,
                    "the prompt has %zu tokens, but the context holds %d, the reply included%s",
                    r->prompt_count, m->info.context,
                    m->info.context < m->max_context
                        ? "; a larger KV pool (kv_tokens, --kv-tokens) holds more"
                        : "");
    }
    if (r->max_tokens < 0) {
        return FAIL(err, FATA_INVALID, "max_tokens is %d, expected 0 or more", r->max_tokens);
    }
    if (r->stop_count && !r->tokenizer) {
        return FAIL(err, FATA_INVALID, "stop strings need a tokenizer");
    }
    return engine_check_tokens(m, r->prompt, r->prompt_count, err);
}

/* Makes `tokens` this long. */
static fata_status resize_tokens(job *j, int count, fata_error *err) {
    int32_t *tokens = calloc((size_t)count, sizeof *tokens);
    if (!tokens) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %d tokens", count);
    }
    memcpy(tokens, j->tokens ? j->tokens : j->request.prompt, (size_t)j->known * sizeof *tokens);
    free(j->tokens);
    j->tokens = tokens;
    return FATA_OK;
}

static fata_status read_tokens(const fata_model *m, job *j, fata_error *err) {
    const fata_request *r = &j->request;
    const generation_config *g = &m->source.generation;
    j->salt = pages_salt(r->cache_salt);
    j->known = j->prompt_count = (int)r->prompt_count;
    j->scored = r->score_prompt ? 0 : j->prompt_count - 1;
    int room = m->info.context - j->known;
    int wanted = r->max_tokens ? r->max_tokens : g->max_new_tokens;
    if (!wanted && g->max_length) {
        wanted = g->max_length - j->known;
        if (wanted <= 0) {
            return FAIL(err, FATA_INVALID,
                        "the prompt has %d tokens, but max_length in the model's generation config "
                        "is %d; give max_tokens",
                        j->known, g->max_length);
        }
    }
    j->most = j->known + (wanted ? MIN(wanted, room) : room);
    return resize_tokens(j, j->known, err);
}

/* The model's own stop strings are a way in which it ends, as its end ids are. */
static fata_status read_stops(const fata_model *m, job *j, fata_error *err) {
    const fata_request *r = &j->request;
    const generation_config *g = &m->source.generation;
    j->end_id = r->tokenizer ? tokenizer_eos_id(r->tokenizer->tokenizer) : NO_TOKEN;
    size_t own_count = r->ignore_eos ? 0 : (size_t)g->stop_strings.count;
    if (own_count && !r->tokenizer) {
        return j->most == j->known + 1
                   ? FATA_OK
                   : FAIL(err, FATA_INVALID,
                          "stop_strings in the model's generation config need a tokenizer");
    }
    TRY(stops_add(&j->stops, r->stops, r->stop_count, false, err));
    return stops_add(&j->stops, g->stop_strings.at, own_count, true, err);
}

static fata_status open_text(job *j, fata_error *err) {
    const fata_request *r = &j->request;
    TRY(stops_start(&j->stops, r->tokenizer, j->tokens, j->prompt_count, err));
    j->text.capacity = TEXT_ROOM_BYTES + j->stops.longest_bytes;
    j->text.text = calloc(j->text.capacity, 1);
    if (!j->text.text) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %zu bytes of text", j->text.capacity);
    }
    j->detokenizer = r->tokenizer ? detokenizer_new(r->tokenizer->tokenizer, true) : NULL;
    return FATA_OK;
}

static fata_status read_request(const fata_model *m, job *j, fata_error *err) {
    fata_request *r = &j->request;
    TRY(sized_read(r, sizeof *r, j->origin, "fata_request", err));
    TRY(check_request(m, r, err));
    TRY(sampling_params_open(m, r, &j->params, err));
    r->token_count = r->cached_tokens = r->drafted_tokens = r->accepted_tokens = 0;
    r->prompt_ms = r->decode_ms = 0;
    r->status = FATA_OK;
    r->error.message[0] = 0;
    TRY(read_tokens(m, j, err));
    return read_stops(m, j, err);
}

fata_status job_new(const fata_model *m, fata_request *request, job **out, fata_error *err) {
    job *j = xcalloc(1, sizeof *j);
    j->origin = request;
    j->slot = NO_SLOT;
    j->credit = DRAFTS_FIRST_CREDIT;
    j->submitted_ns = engine_clock_ns(m);
    fata_status status = read_request(m, j, err);
    if (status != FATA_OK) {
        job_free(j);
        return status;
    }
    *out = j;
    return FATA_OK;
}

void job_free(job *j) {
    free(j->tokens);
    sampling_params_close(&j->params);
    lookup_close(&j->lookup);
    stops_close(&j->stops);
    strbuf_free(&j->text);
    detokenizer_free(j->detokenizer);
    free(j);
}

void job_end(job *j, fata_finish finish) {
    if (!j->ended) {
        j->ended = true;
        j->request.finish = finish;
    }
}

void job_fail(job *j, fata_status status, const fata_error *cause) {
    if (!j->ended) {
        j->request.status = status;
        j->request.error = *cause;
    }
    job_end(j, FATA_FINISH_FAILED);
}

/* Passes on a token and the first bytes of the text. */
static void notify(job *j, int32_t token, size_t bytes) {
    const fata_request *r = &j->request;
    size_t length = stops_unmark(j->text.text, bytes);
    if (r->on_token && !r->on_token(r->user, token, j->text.text, length)) {
        j->cancelled = true;
    }
    memmove(j->text.text, j->text.text + bytes, j->text.length - bytes);
    strbuf_truncate(&j->text, j->text.length - bytes);
}

void job_report_progress(job *j) {
    if (job_is_live(j) && !job_decodes(j)) {
        notify(j, NO_TOKEN, 0);
    }
}

/* Passes on the text that was held back. */
static void flush(job *j) {
    size_t seen = j->text.length;
    if (j->detokenizer) {
        detokenizer_finish(j->detokenizer, &j->text);
    }
    size_t bytes = stops_scan(&j->stops, j->text.text, seen, j->text.length, j->stops_apply);
    bytes = j->stops.matched ? bytes : j->text.length;
    if (bytes) {
        notify(j, NO_TOKEN, bytes);
    }
}

/* Asks the caller for the next token's mask, if it has one. Returns whether any token may come. */
static bool ask_mask(const fata_model *m, job *j) {
    const fata_request *r = &j->request;
    if (!r->on_mask) {
        return true;
    }
    token_mask *mask = &j->params.mask;
    bool may_end = r->on_mask(r->user, mask_begin(mask));
    /* Under ignore_eos they end nothing, and are tokens like any other. */
    const token_list *ends = &m->source.generation.end_ids;
    for (int i = -1; i < ends->count && !r->ignore_eos; i++) {
        mask_set_end(mask, i < 0 ? j->end_id : ends->at[i], may_end);
    }
    return mask_finish(mask);
}

fata_status job_start(const fata_model *m, job *j, fata_error *err) {
    const fata_request *r = &j->request;
    TRY(resize_tokens(j, j->most, err));
    TRY(r->speculate ? lookup_open(&j->lookup, j->tokens, j->known, j->most, err) : FATA_OK);
    TRY(open_text(j, err));
    if (r->on_mask) {
        mask_open(&j->params.mask, m->info.vocabulary);
    }
    if (!ask_mask(m, j)) {
        job_end(j, FATA_FINISH_STOP);
    }
    return FATA_OK;
}

static void deliver(const fata_model *m, job *j, int32_t token) {
    const generation_config *generation = &m->source.generation;
    fata_request *r = &j->request;
    double now_ms = (double)MAX(engine_clock_ns(m) - j->submitted_ns, 0) / 1e6;
    r->prompt_ms = r->token_count++ ? r->prompt_ms : now_ms;
    r->decode_ms = now_ms - r->prompt_ms;
    j->tokens[j->known++] = token;
    if (r->speculate) {
        lookup_push(&j->lookup, j->tokens, j->known);
    }

    bool is_end = !r->ignore_eos && (token == j->end_id || generation_is_end(generation, token));
    j->stops_apply = !r->stops_apply || r->stops_apply(r->user, token);
    size_t seen = j->text.length;
    if (j->detokenizer && !is_end) {
        detokenizer_push(j->detokenizer, token, &j->text);
    }
    stops_mark(&j->stops, token, &j->text);
    notify(j, token, stops_scan(&j->stops, j->text.text, seen, j->text.length, j->stops_apply));
    is_end = is_end || (!j->cancelled && !j->stops.matched && !ask_mask(m, j));
    bool is_last = (is_end || j->known == j->most) && !j->cancelled;
    if (is_last && !j->stops.matched) {
        flush(j);
    }
    /* A reply whose end was forced was cut short. */
    bool is_forced = j->known == j->most && token == generation->forced_eos_id && !r->on_mask;
    if ((is_end && !is_forced) || j->stops.matched) {
        job_end(j, FATA_FINISH_STOP);
    } else if (is_last) {
        job_end(j, FATA_FINISH_LENGTH);
    }
}

static void report_scores(const job *j, int32_t token, const token_scores *scores) {
    if (j->request.on_logprobs) {
        fata_logprobs logprobs = {.position = j->computed,
                                  .token = token,
                                  .logprob = scores->logprob,
                                  .top_count = j->params.settings.tops,
                                  .top_tokens = scores->top_tokens,
                                  .top_logprobs = scores->top_logprobs};
        j->request.on_logprobs(j->request.user, &logprobs);
    }
}

void job_take_row(const fata_model *m, job *j, int32_t token, const token_scores *scores) {
    bool is_scored = job_scores_at(j, j->computed++);
    if (token < 0 && (is_scored || j->computed == j->known)) {
        fata_error cause;
        job_fail(j, engine_explain_token(token, j->computed, &cause), &cause);
    } else if (is_scored) {
        j->scored++;
        report_scores(j, token, scores);
    } else if (j->computed == j->known) {
        report_scores(j, token, scores);
        deliver(m, j, token);
    }
}

void job_return(job *j) {
    fata_request r = j->request;
    sized_write(j->origin, &r, sizeof r);
    job_group *group = j->awaited;
    if (group && r.status != FATA_OK && !group->failed) {
        *group = (job_group){group->left, j->origin, r.status, r.error};
    }
    if (group) {
        group->left--;
    }
    job_free(j);
    if (r.on_end) {
        r.on_end(r.user);
    }
}
