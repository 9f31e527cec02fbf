#include "engine/scheduler/sequence.h"

#include <stdlib.h>

#include "base/util.h"
#include "engine/engine.h"
#include "engine/sized.h"
#include "engine/tokenizer.h"

/* Far above any token's text, so that the buffer never grows while decoding. */
enum { TEXT_BUFFER_BYTES = 4096 };

static fata_status check_request(const fata_model *m, const fata_request *r, fata_error *err) {
    if (!r->prompt || r->prompt_count == 0) {
        return FAIL(err, FATA_INVALID, "the prompt has no tokens");
    }
    if (r->prompt_count >= (size_t)m->info.context) {
        return FAIL(err, FATA_INVALID,
                    "the prompt has %zu tokens, but the context holds %d, the reply included%s",
                    r->prompt_count, m->info.context,
                    m->info.context < m->max_context
                        ? "; a larger KV cache (kv_tokens, --kv-tokens) holds more"
                        : "");
    }
    if (r->max_tokens < 0) {
        return FAIL(err, FATA_INVALID, "max_tokens is %d, expected 0 or more", r->max_tokens);
    }
    if (r->min_tokens < 0) {
        return FAIL(err, FATA_INVALID, "min_tokens is %d, expected 0 or more", r->min_tokens);
    }
    if (r->max_tokens && r->min_tokens > r->max_tokens) {
        return FAIL(err, FATA_INVALID, "min_tokens is %d, but max_tokens is %d", r->min_tokens,
                    r->max_tokens);
    }
    if (r->stop_count && !r->tokenizer) {
        return FAIL(err, FATA_INVALID, "stop strings need a tokenizer");
    }
    return engine_check_tokens(m, r->prompt, r->prompt_count, err);
}

/* Reallocates `tokens` for `count` elements. The first call copies the caller's prompt. */
static fata_status resize_tokens(sequence *seq, int count, fata_error *err) {
    int32_t *tokens = calloc((size_t)count, sizeof *tokens);
    if (!tokens) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %d tokens", count);
    }
    memcpy(tokens, seq->tokens ? seq->tokens : seq->request.prompt,
           (size_t)seq->length * sizeof *tokens);
    free(seq->tokens);
    seq->tokens = tokens;
    return FATA_OK;
}

static fata_status read_tokens(const fata_model *m, sequence *seq, fata_error *err) {
    const fata_request *r = &seq->request;
    const generation_config *g = &m->source.generation;
    seq->salt = prefix_cache_salt(r->cache_salt);
    seq->length = seq->prompt_count = (int)r->prompt_count;
    seq->scored = r->score_prompt ? 0 : seq->prompt_count - 1;
    int context_left = m->info.context - seq->length;
    int wanted = r->max_tokens ? r->max_tokens : g->max_new_tokens;
    if (!wanted && g->max_length) {
        wanted = g->max_length - seq->length;
        if (wanted <= 0) {
            return FAIL(err, FATA_INVALID,
                        "the prompt has %d tokens, but max_length in the model's generation config "
                        "is %d; give max_tokens",
                        seq->length, g->max_length);
        }
    }
    wanted = wanted ? MAX(wanted, r->min_tokens) : context_left;
    seq->max_length = seq->length + MIN(wanted, context_left);
    return resize_tokens(seq, seq->length, err);
}

static fata_status read_stop_tokens(const fata_model *m, sequence *seq, fata_error *err) {
    const fata_request *r = &seq->request;
    if (r->stop_token_count == 0) {
        return FATA_OK;
    }
    if (!r->stop_tokens) {
        return FAIL(err, FATA_INVALID, "stop_token_count is %zu, but stop_tokens is NULL",
                    r->stop_token_count);
    }
    seq->stop_tokens = calloc(r->stop_token_count, sizeof *seq->stop_tokens);
    if (!seq->stop_tokens) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %zu stop tokens", r->stop_token_count);
    }
    for (size_t i = 0; i < r->stop_token_count; i++) {
        int32_t token = seq->stop_tokens[i] = r->stop_tokens[i];
        if (token < 0 || token >= m->info.vocabulary) {
            return FAIL(err, FATA_INVALID, "a stop token is %d, but the vocabulary has ids 0 to %d",
                        token, m->info.vocabulary - 1);
        }
    }
    return FATA_OK;
}

/* The stop strings of the generation config count as the model's own end, like its end ids, so
 * ignore_eos turns them off too. */
static fata_status read_stops(const fata_model *m, sequence *seq, fata_error *err) {
    const fata_request *r = &seq->request;
    const generation_config *g = &m->source.generation;
    seq->end_id = r->tokenizer ? tokenizer_eos_id(r->tokenizer->tokenizer) : NO_TOKEN;
    size_t own_count = r->ignore_eos ? 0 : (size_t)g->stop_strings.count;
    if (own_count && !r->tokenizer) {
        return seq->max_length == seq->length + 1
                   ? FATA_OK
                   : FAIL(err, FATA_INVALID,
                          "stop_strings in the model's generation config need a tokenizer");
    }
    TRY(stops_add(&seq->stops, r->stops, r->stop_count, false, err));
    return stops_add(&seq->stops, g->stop_strings.at, own_count, true, err);
}

static fata_status open_text(sequence *seq, fata_error *err) {
    const fata_request *r = &seq->request;
    const tokenizer *t = r->tokenizer ? r->tokenizer->tokenizer : NULL;
    TRY(stops_start(&seq->stops, t, seq->tokens, seq->prompt_count, err));
    seq->text.capacity = TEXT_BUFFER_BYTES + seq->stops.longest_bytes;
    seq->text.text = calloc(seq->text.capacity, 1);
    if (!seq->text.text) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %zu bytes of text", seq->text.capacity);
    }
    seq->detokenizer = t ? detokenizer_new(t, true) : NULL;
    return FATA_OK;
}

static fata_status read_request(const fata_model *m, sequence *seq, fata_error *err) {
    fata_request *r = &seq->request;
    TRY(sized_read(r, sizeof *r, seq->origin, "fata_request", err));
    TRY(check_request(m, r, err));
    TRY(sampling_params_open(m, r, &seq->params, err));
    r->token_count = r->cached_tokens = r->drafted_tokens = r->accepted_tokens = 0;
    r->prompt_ms = r->decode_ms = 0;
    r->matched_stop = -1;
    r->status = FATA_OK;
    r->error.message[0] = 0;
    TRY(read_tokens(m, seq, err));
    TRY(read_stop_tokens(m, seq, err));
    return read_stops(m, seq, err);
}

static void sequence_free(sequence *seq) {
    free(seq->tokens);
    free(seq->stop_tokens);
    sampling_params_close(&seq->params);
    matcher_free(seq->matcher);
    lookup_close(&seq->lookup);
    stops_close(&seq->stops);
    strbuf_free(&seq->text);
    detokenizer_free(seq->detokenizer);
    free(seq);
}

fata_status sequence_new(const fata_model *m, fata_request *request, sequence **out,
                         fata_error *err) {
    sequence *seq = xcalloc(1, sizeof *seq);
    seq->origin = request;
    seq->slot = NO_SLOT;
    seq->submitted_ns = engine_clock_ns(m);
    fata_status status = read_request(m, seq, err);
    if (status != FATA_OK) {
        sequence_free(seq);
        return status;
    }
    *out = seq;
    return FATA_OK;
}

void sequence_free_list(sequence *list) {
    while (list) {
        sequence *next = list->next;
        sequence_free(list);
        list = next;
    }
}

void sequence_end(sequence *seq, fata_finish finish) {
    if (!seq->ended) {
        seq->ended = true;
        seq->request.finish = finish;
    }
}

void sequence_fail(sequence *seq, fata_status status, const fata_error *cause) {
    if (!seq->ended) {
        seq->request.status = status;
        seq->request.error = *cause;
    }
    sequence_end(seq, FATA_FINISH_FAILED);
}

/* Calls on_token with the token and the first `bytes` of the pending text, and drops those
 * bytes. */
static void notify(sequence *seq, int32_t token, size_t bytes) {
    const fata_request *r = &seq->request;
    size_t length = stops_unmark(seq->text.text, bytes);
    if (r->on_token && !r->on_token(r->user, token, seq->text.text, length)) {
        seq->cancelled = true;
    }
    memmove(seq->text.text, seq->text.text + bytes, seq->text.length - bytes);
    strbuf_truncate(&seq->text, seq->text.length - bytes);
}

void sequence_report_progress(sequence *seq) {
    if (sequence_is_live(seq) && !sequence_decodes(seq)) {
        notify(seq, NO_TOKEN, 0);
    }
}

/* Passes on the text that was held back. */
static void flush(sequence *seq) {
    size_t seen = seq->text.length;
    if (seq->detokenizer) {
        detokenizer_finish(seq->detokenizer, &seq->text);
    }
    size_t bytes =
        stops_scan(&seq->stops, seq->text.text, seen, seq->text.length, seq->stops_apply);
    bytes = seq->stops.matched ? bytes : seq->text.length;
    if (bytes) {
        notify(seq, NO_TOKEN, bytes);
    }
}

/* Follows the latest token in the grammar, and fills the mask as on_mask does. */
static bool ask_grammar(const fata_model *m, sequence *seq, uint32_t *allowed) {
    if (seq->length > seq->prompt_count) {
        matcher_accept(seq->matcher, seq->tokens[seq->length - 1]);
    }
    bool may_end = false;
    fata_error err;
    if (matcher_mask(seq->matcher, allowed, m->info.vocabulary, &may_end, &err) != FATA_OK) {
        sequence_fail(seq, FATA_INVALID, &err);
    }
    return may_end;
}

/* Asks the grammar and the caller which tokens may come next. Returns false if the mask
 * allows nothing but an end. */
static bool ask_mask(const fata_model *m, sequence *seq) {
    const fata_request *r = &seq->request;
    if (!sequence_is_masked(seq)) {
        return true;
    }
    token_mask *mask = &seq->params.mask;
    uint32_t *allowed = mask_begin(mask);
    bool may_end = !r->grammar || ask_grammar(m, seq, allowed);
    may_end &= !r->on_mask || r->on_mask(r->user, allowed);
    /* Under ignore_eos the end ids end nothing, so the mask treats them like any other token. */
    const token_list *ends = &m->source.generation.end_ids;
    for (int i = -1; i < ends->count && !r->ignore_eos; i++) {
        mask_set_end(mask, i < 0 ? seq->end_id : ends->at[i], may_end);
    }
    bool goes_on = mask_finish(mask);
    sampling_post_mask(&m->sampling, seq->slot, seq->length - 1, mask->allowed);
    return goes_on;
}

fata_status sequence_start(const fata_model *m, sequence *seq, fata_error *err) {
    const fata_request *r = &seq->request;
    TRY(resize_tokens(seq, seq->max_length, err));
    TRY(r->speculate ? lookup_open(&seq->lookup, seq->tokens, seq->length, seq->max_length, err)
                     : FATA_OK);
    TRY(open_text(seq, err));
    seq->matcher = r->grammar ? matcher_new(r->grammar) : NULL;
    if (sequence_is_masked(seq)) {
        mask_open(&seq->params.mask, m->info.vocabulary);
    }
    if (!ask_mask(m, seq)) {
        sequence_end(seq, FATA_FINISH_STOP);
    }
    return FATA_OK;
}

static bool ends_reply(const fata_model *m, const sequence *seq, int32_t token) {
    for (size_t i = 0; i < seq->request.stop_token_count; i++) {
        if (token == seq->stop_tokens[i]) {
            return true;
        }
    }
    return !seq->request.ignore_eos &&
           (token == seq->end_id || generation_is_end(&m->source.generation, token));
}

/* Appends a sampled token, streams its text, and ends the sequence if it should stop there. */
static void deliver(const fata_model *m, sequence *seq, int32_t token) {
    const generation_config *generation = &m->source.generation;
    fata_request *r = &seq->request;
    double now_ms = (double)MAX(engine_clock_ns(m) - seq->submitted_ns, 0) / 1e6;
    r->prompt_ms = r->token_count++ ? r->prompt_ms : now_ms;
    r->decode_ms = now_ms - r->prompt_ms;
    seq->tokens[seq->length++] = token;
    if (r->speculate) {
        lookup_push(&seq->lookup, seq->tokens, seq->length);
    }

    bool is_end = ends_reply(m, seq, token);
    seq->stops_apply =
        (!r->stops_apply || r->stops_apply(r->user, token)) && r->token_count > r->min_tokens;
    size_t seen = seq->text.length;
    if (seq->detokenizer && !is_end) {
        detokenizer_push(seq->detokenizer, token, &seq->text);
    }
    stops_mark(&seq->stops, token, &seq->text);
    notify(seq, token,
           stops_scan(&seq->stops, seq->text.text, seen, seq->text.length, seq->stops_apply));
    is_end = is_end || (!seq->cancelled && !seq->stops.matched && !ask_mask(m, seq));
    bool is_last = (is_end || seq->length == seq->max_length) && !seq->cancelled;
    if (is_last && !seq->stops.matched) {
        flush(seq);
    }
    /* An end id that forced_eos_token_id put at the length limit still counts as FINISH_LENGTH. */
    bool is_forced = seq->length == seq->max_length && token == generation->forced_eos_id &&
                     !sequence_is_masked(seq);
    if ((is_end && !is_forced) || seq->stops.matched) {
        sequence_end(seq, FATA_FINISH_STOP);
    } else if (is_last) {
        sequence_end(seq, FATA_FINISH_LENGTH);
    }
}

static void report_scores(const sequence *seq, int32_t token, const token_scores *scores) {
    if (seq->request.on_logprobs) {
        fata_logprobs logprobs = {.position = seq->computed,
                                  .token = token,
                                  .logprob = scores->logprob,
                                  .top_count = seq->params.settings.tops,
                                  .top_tokens = scores->top_tokens,
                                  .top_logprobs = scores->top_logprobs};
        seq->request.on_logprobs(seq->request.user, &logprobs);
    }
}

void sequence_take_row(const fata_model *m, sequence *seq, int32_t token,
                       const token_scores *scores) {
    bool is_scored = sequence_scores_at(seq, seq->computed++);
    if (token < 0 && (is_scored || seq->computed == seq->length)) {
        fata_error cause;
        sequence_fail(seq, engine_explain_token(token, seq->computed, &cause), &cause);
    } else if (is_scored) {
        seq->scored++;
        report_scores(seq, token, scores);
    } else if (seq->computed == seq->length) {
        report_scores(seq, token, scores);
        deliver(m, seq, token);
    }
}

void sequence_return(sequence *seq) {
    fata_request r = seq->request;
    if (seq->stops.matched && seq->stops.matched_index < r.stop_count) {
        r.matched_stop = (int32_t)seq->stops.matched_index;
    }
    sized_write(seq->origin, &r, sizeof r);
    wait_group *group = seq->awaited;
    if (group && r.status != FATA_OK && !group->failed) {
        *group = (wait_group){group->left, seq->origin, r.status, r.error};
    }
    if (group) {
        group->left--;
    }
    sequence_free(seq);
    if (r.on_end) {
        r.on_end(r.user);
    }
}
