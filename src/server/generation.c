/* Three kinds of thread share the work. A job thread runs read_params. The model's thread runs the
 * engine's callbacks (on_* and stops_apply), which advance the grammar's matcher and post to the
 * mailbox. Everything else, including the handle_* functions that receive those posts, runs on the
 * event loop's thread, which frees a generation once none of its sequences is running.
 *
 * A choice costs memory only once it is submitted to the engine. So choices are held back until the
 * engine will soon have a batch row for them. */
#include "server/generation.h"

#include <event2/buffer.h>
#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>
#include <time.h>

#include "app/memory.h"
#include "chat/messages.h"
#include "server/access.h"
#include "server/budget.h"

enum { MAX_UNSENT_MB = 64 };
/* Room beyond --max-requests for requests that generate nothing, such as counting tokens. */
enum { SPARE_REQUESTS = 16 };
/* With this many batches in the engine, a free batch row never has to wait for the event loop. */
enum { SUBMITTED_BATCHES = 2 };

typedef struct generation generation;

/* One choice while it is in the engine, from its submission to its end. */
typedef struct {
    generation *owner;
    choice *choice;
    fata_request request; /* The engine owns it until it has ended. */
    bool is_decoding;     /* For the model's thread: it has had a token. */
    /* A second reader, for the model's thread: stops_apply and on_mask must know at once where the
     * reply is, and cannot wait for the event loop. */
    fata_reader *lookahead;
    budget budget;
    double last_token_at;
    size_t unsent_bytes;
} sequence;

struct generation {
    server *server;
    http_exchange *exchange; /* NULL once it has been answered, or the client has gone. */
    atomic_bool is_abandoned;
    const endpoint *handlers;
    worker_job job;
    struct evbuffer *body;
    api_error error;
    response response;
    sequence *sequences[MAX_CHOICES]; /* By choice; NULL unless it is in the engine. */
    int next_choice, unsubmitted, running;
    size_t unsent_bytes;
    buffer output;
};

static void submit_waiting(generation *g);

static void sequence_free(sequence *seq) {
    fata_reader_close(seq->lookahead);
    free(seq);
}

static void generation_free(generation *g) {
    server *s = g->server;
    for (int i = 0; i < g->response.choice_count; i++) {
        choice_free(&g->response.choices[i]);
    }
    free(g->response.choices);
    s->held_replies -= g->response.choice_count;
    params_close(&g->response.params);
    buffer_close(&g->output);
    free(g);
    s->generations--;
    server_check_idle(s);
}

/* Detaches the exchange, and cancels the sequences that still run. */
static void abandon(void *user) {
    generation *g = user;
    g->exchange = NULL;
    g->is_abandoned = true;
    g->server->unsubmitted_replies -= g->unsubmitted;
    g->unsubmitted = 0;
    for (int i = 0; i < g->response.choice_count; i++) {
        if (g->sequences[i]) {
            fata_cancel(g->server->served.model, &g->sequences[i]->request);
        }
    }
}

static void send_output(generation *g) {
    http_write_chunk(g->exchange, buffer_view(&g->output));
    buffer_clear(&g->output);
}

static void fail(generation *g) {
    if (g->exchange) {
        if (g->exchange->is_streaming && g->handlers->put_stream_failure) {
            g->handlers->put_stream_failure(buffer_stream(&g->output), &g->response, &g->error);
            send_output(g);
        }
        http_reply_error(g->exchange, &g->error);
        abandon(g);
    }
}

static void finish(generation *g) {
    response *resp = &g->response;
    if (g->exchange) {
        fprintf(buffer_stream(&g->exchange->note),
                " prompt=%" PRId64 " cached=%" PRId64 " generated=%" PRId64, resp->prompt_tokens,
                resp->cached_tokens, resp->reply_tokens);
        if (resp->params.streams) {
            g->handlers->put_stream_end(buffer_stream(&g->output), resp);
            send_output(g);
            http_end_stream(g->exchange);
        } else {
            g->handlers->put_body(buffer_stream(&g->output), resp);
            http_reply(g->exchange, STATUS_OK, JSON_TYPE, buffer_view(&g->output));
        }
    }
    generation_free(g);
}

/* Bounds the memory that a slow client or a huge unstreamed response can hold. */
static void check_unsent(sequence *seq) {
    generation *g = seq->owner;
    g->unsent_bytes -= seq->unsent_bytes;
    seq->unsent_bytes = choice_unsent_bytes(seq->choice);
    g->unsent_bytes += seq->unsent_bytes;
    if (g->unsent_bytes + http_backlog_bytes(g->exchange) > (size_t)MAX_UNSENT_MB << 20) {
        api_error_set(&g->error, STATUS_BAD_REQUEST,
                      "more than %d MB of the response are unsent; ask for less, or stream it and "
                      "read faster",
                      MAX_UNSENT_MB);
        fail(g);
    }
}

static void send_delta(sequence *seq) {
    generation *g = seq->owner;
    if (g->response.params.streams) {
        g->handlers->put_delta(buffer_stream(&g->output), &g->response, seq->choice);
        choice_mark_sent(seq->choice);
        send_output(g);
    }
    check_unsent(seq);
}

/* A request with max_tokens 0 wants only the prompt's logprobs. The engine still generates one
 * token, which is dropped. */
static bool wants_reply(const generation *g) {
    return g->response.params.max_tokens != 0;
}

/* `queued_bytes` is what the choice's events held before the token. */
static void count_token(choice *c, const request_params *params, int32_t token,
                        size_t queued_bytes) {
    const event_queue *q = &c->parser.events;
    c->token_count++;
    c->last_token = token;
    if (q->bytes > queued_bytes && q->at[q->count - 1].kind == FATA_EVENT_REASONING) {
        c->reasoning_tokens = c->token_count;
    }
    if (params->returns_tokens) {
        token_list_add(&c->tokens, (token_list){&token, 1});
    }
}

/* `token` is -1 for text that the engine releases without a new token. */
static void handle_token(void *target, int32_t token, strview text) {
    sequence *seq = target;
    generation *g = seq->owner;
    metrics *m = &g->server->metrics;
    if (token >= 0) {
        double now = now_seconds();
        bool is_first = seq->last_token_at == 0;
        histogram_add(is_first ? &m->first_token : &m->between_tokens,
                      now - (is_first ? g->response.begun : seq->last_token_at));
        seq->last_token_at = now;
        m->reply_tokens++;
    }
    if (g->exchange && wants_reply(g)) {
        size_t queued_bytes = seq->choice->parser.events.bytes;
        output_parser_push(&seq->choice->parser, token, text);
        if (token >= 0) {
            count_token(seq->choice, &g->response.params, token, queued_bytes);
        }
        send_delta(seq);
    }
    submit_waiting(g);
}

static void handle_logprobs(void *target, int32_t number, strview bytes) {
    (void)number;
    sequence *seq = target;
    generation *g = seq->owner;
    token_logprobs entry;
    memcpy(&entry, bytes.at, sizeof entry);
    if (g->exchange && (wants_reply(g) || (size_t)entry.position < seq->choice->prompt->count)) {
        g->handlers->add_logprobs(seq->choice, g->response.served, &entry);
        check_unsent(seq);
    }
}

static void count_usage(generation *g, const sequence *seq) {
    response *resp = &g->response;
    const fata_request *request = &seq->request;
    if (seq->choice->index % resp->params.choices_per_prompt == 0 && request->token_count > 0) {
        resp->prompt_tokens += (int64_t)request->prompt_count;
        resp->cached_tokens += request->cached_tokens;
        g->server->metrics.prompt_tokens += (int64_t)request->prompt_count;
        g->server->metrics.cached_tokens += request->cached_tokens;
    }
    resp->reply_tokens += wants_reply(g) ? request->token_count : 0;
    resp->reasoning_tokens += seq->choice->reasoning_tokens;
    resp->prompt_ms += request->prompt_ms;
    resp->decode_ms += request->decode_ms;
}

static void handle_end(void *target, int32_t number, strview text) {
    (void)number, (void)text;
    sequence *seq = target;
    generation *g = seq->owner;
    count_usage(g, seq);
    if (seq->request.finish == FATA_FINISH_FAILED) {
        api_error_set(&g->error, STATUS_FAILED, "%s", seq->request.error.message);
        if (seq->request.status != FATA_INVALID) {
            server_note_failure(g->server, strview_of(seq->request.error.message));
        }
        fail(g);
    } else if (g->exchange) {
        output_parser_finish(&seq->choice->parser);
        seq->choice->has_ended = true;
        seq->choice->hit_token_limit = seq->request.finish == FATA_FINISH_LENGTH || !wants_reply(g);
        int32_t matched = seq->request.matched_stop;
        matched = matched < 0 ? fata_reader_matched_stop(seq->lookahead) : matched;
        seq->choice->matched_stop = matched < 0 ? NULL : g->response.params.stops[matched];
        send_delta(seq);
    }
    g->sequences[seq->choice->index] = NULL;
    sequence_free(seq);
    g->running--;
    g->server->submitted_replies--;
    submit_waiting(g);
    if (g->running == 0) {
        finish(g);
    }
}

/* Stop strings apply only to content, and not to reasoning or tool calls. */
static bool stops_apply(void *user, int32_t token) {
    return fata_reader_stops_apply(((sequence *)user)->lookahead, token);
}

static bool on_mask(void *user, uint32_t *allowed) {
    sequence *seq = user;
    const response *resp = &seq->owner->response;
    return budget_mask(&seq->budget, &resp->params, resp->served, fata_reader_part(seq->lookahead),
                       allowed);
}

/* A step gives one token to each reply that decodes, so this wakes the event loop once a step. A
 * first token does not wait, since it may come from a prefill and not from a step. */
static void flush_after_step(sequence *seq) {
    server *s = seq->owner->server;
    mailbox_flush_every(s->mail, seq->is_decoding ? s->decoding_replies : 1);
    s->decoding_replies += !seq->is_decoding;
    seq->is_decoding = true;
}

static bool on_token(void *user, int32_t token, const char *text, size_t length) {
    sequence *seq = user;
    if (token >= 0 || length > 0) {
        mailbox_stage(seq->owner->server->mail, handle_token, seq, token, (strview){text, length});
    }
    if (token >= 0) {
        flush_after_step(seq);
    }
    return fata_reader_part(seq->lookahead) != FATA_PART_STOPPED;
}

static void on_logprobs(void *user, const fata_logprobs *given) {
    sequence *seq = user;
    token_logprobs entry = {given->position, given->token, given->top_count,
                            .logprob = given->logprob};
    for (int32_t i = 0; i < given->top_count; i++) {
        entry.top_tokens[i] = given->top_tokens[i];
        entry.top_logprobs[i] = given->top_logprobs[i];
    }
    mailbox_stage(seq->owner->server->mail, handle_logprobs, seq, 0,
                  (strview){(char *)&entry, sizeof entry});
}

static void on_end(void *user) {
    sequence *seq = user;
    server *s = seq->owner->server;
    s->decoding_replies -= seq->is_decoding;
    mailbox_stage(s->mail, handle_end, seq, 0, strview_of(""));
    mailbox_flush(s->mail);
}

/* Agents shorten their chat when they find certain words in an error. These are Anthropic's words
 * and OpenAI's, with OpenAI's code. */
static void refuse(generation *g, const encoded_prompt *prompt, fata_status status,
                   const fata_error *err) {
    int32_t context = fata_info(g->response.served->model)->context;
    if (prompt->count >= (size_t)context) {
        api_error_set(&g->error, STATUS_BAD_REQUEST,
                      "prompt is too long: %zu tokens > %d maximum. This model's maximum context "
                      "length is %d tokens: %s",
                      prompt->count, context - 1, context, err->message);
        g->error.code = "context_length_exceeded";
    }
    api_error_check(&g->error, "", status, err);
}

static bool submit(generation *g, int index) {
    response *resp = &g->response;
    const served_model *s = resp->served;
    request_params *params = &resp->params;
    encoded_prompt *prompt = &params->prompts[index / params->choices_per_prompt];
    choice *c = &resp->choices[index];
    *c = (choice){
        .index = index, .prompt = prompt, .parser = output_parser_new(&params->parser_config)};
    bool wants_logprobs = params->top_logprobs != NO_LOGPROBS;
    fata_sampling sampling = *fata_info(s->model)->sampling;
    sampling_override(&params->sampling, &sampling);
    sampling.seed += (uint64_t)index;
    sequence *seq = NEW(sequence, 1);
    *seq = (sequence){.owner = g, .choice = c};
    bool has_budget = params->reasoning_end.count > 0;
    seq->lookahead =
        params->stop_count || has_budget ? fata_reader_twin(params->parser_config.reader) : NULL;
    seq->request = (fata_request){
        .size = sizeof seq->request,
        .prompt = prompt->tokens,
        .prompt_count = prompt->count,
        .max_tokens =
            params->max_tokens == NO_TOKEN_LIMIT ? 0 : params->max_tokens + !wants_reply(g),
        .ignore_eos = params->ignore_eos,
        .tokenizer = s->tokenizer,
        .on_token = on_token,
        .user = seq,
        .sampling = &sampling,
        .stops = (const char *const *)params->stops,
        .stop_count = params->stop_count,
        .speculate = s->speculates,
        .on_logprobs = wants_logprobs ? on_logprobs : NULL,
        .top_logprobs = wants_logprobs ? params->top_logprobs : 0,
        .score_prompt = wants_logprobs && params->echoes,
        .on_mask = has_budget ? on_mask : NULL,
        .on_end = on_end,
        .grammar = params->grammar.compiled,
        .stops_apply = stops_apply,
        .cache_salt = buffer_view(&params->cache_salt).at,
        .stop_tokens = params->stop_tokens.tokens,
        .stop_token_count = params->stop_tokens.count,
        .min_tokens = params->min_tokens,
    };
    fata_error err;
    fata_status status = fata_submit(s->model, &seq->request, &err);
    if (status != FATA_OK) {
        refuse(g, prompt, status, &err);
        sequence_free(seq);
        return false;
    }
    g->sequences[index] = seq;
    g->running++;
    g->server->submitted_replies++;
    events_add(&c->parser.events, FATA_EVENT_CONTENT, buffer_view(&prompt->echo));
    if (wants_logprobs && params->echoes) {
        g->handlers->add_logprobs(c, s,
                                  &(token_logprobs){.token = prompt->tokens[0], .logprob = NAN});
    }
    return true;
}

/* Submits the choices that were held back, while the engine needs more. A generation always keeps
 * at least one in the engine, because only its tokens and its end lead to this being called
 * again. */
static void submit_waiting(generation *g) {
    server *s = g->server;
    int enough = SUBMITTED_BATCHES * fata_info(s->served.model)->max_batch;
    while (g->unsubmitted > 0 && (g->running == 0 || s->submitted_replies < enough)) {
        g->unsubmitted--;
        s->unsubmitted_replies--;
        if (!submit(g, g->next_choice++ % g->response.choice_count)) {
            fail(g);
        }
        workers_wake(s->workers);
    }
}

/* A request for more replies than the limit is admitted when the server is otherwise empty, since
 * it could never run otherwise. */
static bool check_replies(const server *s, int replies, api_error *error) {
    int limit = s->options.max_replies;
    if (s->held_replies > 0 && s->held_replies + replies > limit) {
        api_error_set(error, STATUS_TOO_MANY,
                      "the server holds %d replies, and has no room for %d more; its limit is %d",
                      s->held_replies, replies, limit);
        error->code = "queue_full";
    }
    return !error->status;
}

/* The number of choices is unknown until the body is parsed, so `admit` checks again. */
bool generation_check_capacity(const server *s, const endpoint *handlers, api_error *error) {
    if (!handlers->put_delta && s->generations < s->options.max_replies + SPARE_REQUESTS) {
        return true;
    }
    if (s->generations >= s->options.max_replies) {
        api_error_set(error, STATUS_TOO_MANY, "the server holds %d requests, which is its limit",
                      s->generations);
        error->code = "queue_full";
    }
    return check_replies(s, 1, error);
}

static void admit(generation *g) {
    server *s = g->server;
    response *resp = &g->response;
    int count = resp->params.prompt_count * resp->params.choices_per_prompt;
    resp->params.streams &= g->handlers->put_stream_end != NULL;
    if (!g->handlers->put_delta) {
        return;
    }
    if (!check_replies(s, count, &g->error)) {
        fail(g);
        return;
    }
    resp->choices = NEW(choice, count);
    resp->choice_count = g->unsubmitted = count;
    s->held_replies += count;
    s->unsubmitted_replies += count;
    /* A bad prompt goes first, so that the engine refuses it before a stream has begun. */
    g->next_choice =
        params_find_bad_prompt(&resp->params, resp->served) * resp->params.choices_per_prompt;
    submit_waiting(g);
}

static void handle_params(void *target, int32_t is_good, strview bytes) {
    (void)bytes;
    generation *g = target;
    if (!is_good) {
        fail(g);
    } else if (g->exchange) {
        admit(g);
    }
    if (g->exchange && g->response.params.streams) {
        http_begin_stream(g->exchange);
        if (g->handlers->put_stream_start) {
            g->handlers->put_stream_start(buffer_stream(&g->output), &g->response);
            send_output(g);
        }
    }
    if (g->running == 0) {
        finish(g);
    }
}

static void read_params(void *user) {
    generation *g = user;
    fields request = {.error = &g->error};
    if (!g->is_abandoned) {
        request.object = messages_parse_body(http_body_view(g->body), "the body", &g->error);
    }
    evbuffer_free(g->body);
    bool is_good =
        request.object && g->handlers->read(&g->response.params, g->response.served, &request);
    json_object_put(request.object);
    mailbox_post(g->server->mail, handle_params, g, is_good, strview_of(""));
}

void generation_start(http_exchange *e, const endpoint *handlers) {
    server *s = e->server;
    generation *g = NEW(generation, 1);
    g->server = s;
    g->exchange = e;
    g->handlers = handlers;
    g->job = (worker_job){.run = read_params, .user = g};
    g->body = must(evbuffer_new());
    evbuffer_add_buffer(g->body, evhttp_request_get_input_buffer(e->request));
    g->response = (response){.served = &s->served, .created = time(NULL), .begun = e->begun};
    params_open(&g->response.params);
    params_set_client(&g->response.params, access_client(e));
    random_id(g->response.id);
    s->generations++;
    http_watch_client(e, abandon, g);
    workers_enqueue(s->workers, &g->job);
}
