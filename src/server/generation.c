/* An errand reads the request. The model's thread only posts what it finds, and runs the matchers.
 * All else happens on the event loop's thread, which frees a generation once nothing is running. */
#include "server/generation.h"

#include <event2/buffer.h>
#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>
#include <time.h>

#include "server/matcher.h"

enum { MAX_UNSENT_MB = 64 };

typedef struct generation generation;

/* The engine's side of a choice. */
typedef struct {
    generation *owner;
    choice *choice;
    fata_request request; /* The engine's until it has ended. */
    matcher *matcher;     /* May be NULL. */
    double last_token_at;
    size_t unsent_bytes;
} run;

struct generation {
    server *server;
    exchange *exchange; /* NULL once it has been answered, or the client has gone. */
    atomic_bool is_abandoned;
    const endpoint *kind;
    errand errand;
    struct evbuffer *body;
    problem problem;
    answer answer;
    run *runs;
    int running;
    size_t unsent_bytes;
    buffer output;
};

static void generation_free(generation *g) {
    server *s = g->server;
    for (int i = 0; i < g->answer.choice_count; i++) {
        choice_free(&g->answer.choices[i]);
        matcher_free(g->runs[i].matcher);
    }
    free(g->answer.choices);
    free(g->runs);
    order_close(&g->answer.order);
    buffer_close(&g->output);
    free(g);
    s->generations--;
    server_check_idle(s);
}

/* Lets go of the exchange, and cancels what still runs. */
static void abandon(void *user) {
    generation *g = user;
    g->exchange = NULL;
    g->is_abandoned = true;
    for (int i = 0; i < g->answer.choice_count; i++) {
        fata_cancel(g->server->service.model, &g->runs[i].request);
    }
}

static void fail(generation *g) {
    if (g->exchange) {
        exchange_refuse(g->exchange, &g->problem);
        abandon(g);
    }
}

static void send_output(generation *g) {
    exchange_write(g->exchange, text_view(&g->output));
    text_clear(&g->output);
}

static void finish(generation *g) {
    answer *a = &g->answer;
    if (g->exchange) {
        fprintf(text_stream(&g->exchange->note),
                " prompt=%" PRId64 " cached=%" PRId64 " generated=%" PRId64, a->prompt_tokens,
                a->cached_tokens, a->reply_tokens);
        if (a->order.streams) {
            g->kind->put_tail(text_stream(&g->output), a);
            send_output(g);
            exchange_end_stream(g->exchange);
        } else {
            g->kind->put_whole(text_stream(&g->output), a);
            exchange_reply(g->exchange, STATUS_OK, JSON_TYPE, text_view(&g->output));
        }
    }
    generation_free(g);
}

static void check_unsent(run *r) {
    generation *g = r->owner;
    g->unsent_bytes -= r->unsent_bytes;
    r->unsent_bytes = choice_unsent_bytes(r->choice);
    g->unsent_bytes += r->unsent_bytes;
    if (g->unsent_bytes + exchange_backlog_bytes(g->exchange) > (size_t)MAX_UNSENT_MB << 20) {
        problem_set(&g->problem, STATUS_BAD_REQUEST,
                    "more than %d MB of the response are unsent; ask for less, or stream it and "
                    "read faster",
                    MAX_UNSENT_MB);
        fail(g);
    }
}

static void send_piece(run *r) {
    generation *g = r->owner;
    if (g->answer.order.streams) {
        g->kind->put_piece(text_stream(&g->output), &g->answer, r->choice);
        choice_mark_sent(r->choice);
        send_output(g);
    }
    check_unsent(r);
}

/* The engine gives one token at least, even where only the prompt's scores are wanted. */
static bool wants_reply(const generation *g) {
    return g->answer.order.max_tokens != 0;
}

static void take_token(void *target, int32_t token, slice text) {
    run *r = target;
    generation *g = r->owner;
    metrics *m = &g->server->metrics;
    if (token >= 0) {
        double now = now_seconds();
        bool is_first = r->last_token_at == 0;
        histogram_add(is_first ? &m->first_token : &m->between_tokens,
                      now - (is_first ? g->answer.begun : r->last_token_at));
        r->last_token_at = now;
        m->reply_tokens++;
    }
    if (g->exchange && wants_reply(g)) {
        split_push(&r->choice->split, text);
        send_piece(r);
    }
}

static void take_score(void *target, int32_t number, slice bytes) {
    (void)number;
    run *r = target;
    generation *g = r->owner;
    token_score score;
    memcpy(&score, bytes.at, sizeof score);
    if (g->exchange && (wants_reply(g) || (size_t)score.position < r->choice->prompt->count)) {
        g->kind->add_score(r->choice, g->answer.service, &score);
        check_unsent(r);
    }
}

static void count_usage(generation *g, const run *r) {
    answer *a = &g->answer;
    const fata_request *request = &r->request;
    if (r->choice->index % a->order.copies == 0 && request->token_count > 0) {
        a->prompt_tokens += (int64_t)request->prompt_count;
        a->cached_tokens += request->cached_tokens;
        g->server->metrics.prompt_tokens += (int64_t)request->prompt_count;
        g->server->metrics.cached_tokens += request->cached_tokens;
    }
    a->reply_tokens += wants_reply(g) ? request->token_count : 0;
    a->prompt_ms += request->prompt_ms;
    a->decode_ms += request->decode_ms;
}

static void take_end(void *target, int32_t number, slice text) {
    (void)number, (void)text;
    run *r = target;
    generation *g = r->owner;
    count_usage(g, r);
    if (r->request.finish == FATA_FINISH_FAILED) {
        problem_set(&g->problem, STATUS_FAILED, "%s", r->request.error.message);
        if (r->request.status != FATA_INVALID) {
            server_note_failure(g->server, slice_of(r->request.error.message));
        }
        fail(g);
    } else if (matcher_failure(r->matcher)) {
        problem_set(&g->problem, STATUS_BAD_REQUEST, "%s", matcher_failure(r->matcher));
        fail(g);
    } else if (g->exchange) {
        split_finish(&r->choice->split);
        r->choice->has_ended = true;
        r->choice->was_cut = r->request.finish == FATA_FINISH_LENGTH || !wants_reply(g);
        send_piece(r);
    }
    matcher_free(r->matcher);
    r->matcher = NULL;
    if (--g->running == 0) {
        finish(g);
    }
}

static bool on_token(void *user, int32_t token, const char *text, size_t length) {
    run *r = user;
    if (r->matcher && token >= 0) {
        matcher_take(r->matcher, token);
    }
    if (matcher_failure(r->matcher)) {
        return false;
    }
    if (token >= 0 || length > 0) {
        mailbox_post(r->owner->server->mail, take_token, r, token, (slice){text, length});
    }
    return true;
}

static void on_logprobs(void *user, const fata_logprobs *given) {
    run *r = user;
    token_score score = {given->position, given->token, given->top_count,
                         .logprob = given->logprob};
    for (int32_t i = 0; i < given->top_count; i++) {
        score.top_tokens[i] = given->top_tokens[i];
        score.top_logprobs[i] = given->top_logprobs[i];
    }
    mailbox_post(r->owner->server->mail, take_score, r, 0, (slice){(char *)&score, sizeof score});
}

static bool on_mask(void *user, uint32_t *allowed) {
    return matcher_mask(((run *)user)->matcher, allowed);
}

static void on_end(void *user) {
    run *r = user;
    mailbox_post(r->owner->server->mail, take_end, r, 0, slice_of(""));
}

static bool submit(generation *g, int index) {
    answer *a = &g->answer;
    const service *s = a->service;
    order *o = &a->order;
    order_prompt *prompt = &o->prompts[index / o->copies];
    choice *c = &a->choices[index];
    *c = (choice){.index = index, .prompt = prompt, .split = split_new(&o->split)};
    bool scores = o->top_scores != NO_SCORES;
    fata_sampling sampling = *fata_info(s->model)->sampling;
    sampling_override(&o->sampling, &sampling);
    sampling.seed += (uint64_t)(index % o->copies);
    run *r = &g->runs[index];
    *r = (run){.owner = g, .choice = c};
    r->matcher = o->grammar.root ? matcher_new(&o->grammar, &s->vocabulary) : NULL;
    r->request = (fata_request){
        .size = sizeof r->request,
        .prompt = prompt->tokens,
        .prompt_count = prompt->count,
        .max_tokens = o->max_tokens == ALL_TOKENS ? 0 : o->max_tokens + !wants_reply(g),
        .ignore_eos = o->ignore_eos,
        .tokenizer = s->tokenizer,
        .on_token = on_token,
        .user = r,
        .sampling = &sampling,
        .stops = (const char *const *)o->stops,
        .stop_count = o->stop_count,
        .speculate = s->speculates,
        .on_logprobs = scores ? on_logprobs : NULL,
        .top_logprobs = scores ? o->top_scores : 0,
        .score_prompt = scores && o->echoes,
        .on_end = on_end,
        .on_mask = r->matcher ? on_mask : NULL,
    };
    fata_error err;
    if (!problem_check(&g->problem, "", fata_submit(s->model, &r->request, &err), &err)) {
        bool is_long = prompt->count >= (size_t)fata_info(s->model)->context;
        g->problem.code = is_long ? "context_length_exceeded" : NULL;
        return false;
    }
    g->running++;
    text_add(&c->split.content, text_view(&prompt->echo));
    if (scores && o->echoes) {
        g->kind->add_score(c, s, &(token_score){.token = prompt->tokens[0], .logprob = NAN});
    }
    return true;
}

static void take_order(void *target, int32_t is_good, slice bytes) {
    (void)bytes;
    generation *g = target;
    answer *a = &g->answer;
    if (g->exchange && is_good) {
        a->choice_count = a->order.prompt_count * a->order.copies;
        a->choices = NEW(choice, a->choice_count);
        g->runs = NEW(run, a->choice_count);
        for (int i = 0; i < a->choice_count && is_good; i++) {
            is_good = submit(g, i);
        }
        workers_wake(g->server->workers);
    }
    if (!is_good) {
        fail(g);
    } else if (g->exchange && a->order.streams) {
        exchange_begin_stream(g->exchange);
    }
    if (g->running == 0) {
        finish(g);
    }
}

static void read_order(void *user) {
    generation *g = user;
    fields request = {.problem = &g->problem};
    if (!g->is_abandoned) {
        request.object = document_parse(exchange_flatten(g->body), "the body", &g->problem);
    }
    evbuffer_free(g->body);
    bool is_good = request.object && g->kind->read(&g->answer.order, g->answer.service, &request);
    json_object_put(request.object);
    mailbox_post(g->server->mail, take_order, g, is_good, slice_of(""));
}

void generation_start(exchange *e, const endpoint *kind) {
    server *s = e->server;
    generation *g = NEW(generation, 1);
    g->server = s;
    g->exchange = e;
    g->kind = kind;
    g->errand = (errand){.run = read_order, .user = g};
    g->body = must(evbuffer_new());
    evbuffer_add_buffer(g->body, evhttp_request_get_input_buffer(e->request));
    g->answer = (answer){.service = &s->service, .created = time(NULL), .begun = e->begun};
    order_open(&g->answer.order);
    random_id(g->answer.id);
    s->generations++;
    exchange_watch(e, abandon, g);
    workers_send(s->workers, &g->errand);
}
