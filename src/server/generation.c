/* An errand reads the request. The model's thread only posts what it finds, and runs the matchers.
 * All else happens on the event loop's thread, which frees a generation once nothing is running.
 *
 * A reply costs memory only from when it is submitted, and that waits until the engine is about to
 * have a row for it. */
#include "server/generation.h"

#include <event2/buffer.h>
#include <inttypes.h>
#include <math.h>
#include <stdatomic.h>
#include <time.h>

#include "grammar/matcher.h"
#include "server/access.h"

enum { MAX_UNSENT_MB = 64 };
/* Enough that a row never waits for the event loop. */
enum { ENOUGH_SUBMITTED = 2 * FATA_MAX_BATCH };

typedef struct generation generation;

/* The engine's side of a choice, from its submission to its end. */
typedef struct {
    generation *owner;
    choice *choice;
    fata_request request; /* The engine's until it has ended. */
    matcher *matcher;     /* May be NULL. */
    /* The model's thread splits the reply too, since it must know at once which part a token is in.
     * `found` is the marker that the last token was, or MARKS. */
    splitter lookahead;
    marker found;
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
    run *runs[MAX_CHOICES]; /* By choice; NULL unless it is in the engine. */
    int next_choice, unsubmitted, running;
    size_t unsent_bytes;
    buffer output;
};

static void feed(generation *g);

static void run_free(run *r) {
    matcher_free(r->matcher);
    split_free(&r->lookahead);
    free(r);
}

static void generation_free(generation *g) {
    server *s = g->server;
    for (int i = 0; i < g->answer.choice_count; i++) {
        choice_free(&g->answer.choices[i]);
    }
    free(g->answer.choices);
    s->held_replies -= g->answer.choice_count;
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
    g->server->unsubmitted_replies -= g->unsubmitted;
    g->unsubmitted = 0;
    for (int i = 0; i < g->answer.choice_count; i++) {
        if (g->runs[i]) {
            fata_cancel(g->server->service.model, &g->runs[i]->request);
        }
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

/* `found` follows the text, unless it is MARKS. */
static void take_piece(run *r, int32_t token, slice text, marker found) {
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
        if (found < MARKS) {
            split_push_marker(&r->choice->split, found);
        }
        if (g->answer.order.gives_context && token >= 0) {
            token_list_add(&r->choice->tokens, (token_list){&token, 1});
        }
        send_piece(r);
    }
    feed(g);
}

static void take_token(void *target, int32_t token, slice text) {
    take_piece(target, token, text, MARKS);
}

/* The text is any that was held back for a stop string, and then the token's own. */
static void take_marker(void *target, int32_t token, slice text) {
    run *r = target;
    const service *s = r->owner->answer.service;
    slice own = token_bytes(s->tokenizer, token);
    text.length -= slice_ends(text, own) ? own.length : 0;
    take_piece(r, token, text, marker_of(&s->markers, token));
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
    g->runs[r->choice->index] = NULL;
    run_free(r);
    g->running--;
    g->server->submitted_replies--;
    feed(g);
    if (g->running == 0) {
        finish(g);
    }
}

/* Stop strings apply only to content. */
static bool stops_apply(void *user, int32_t token) {
    run *r = user;
    r->found = split_find_marker(&r->lookahead, token);
    if (r->found < MARKS) {
        split_push_marker(&r->lookahead, r->found);
        return false;
    }
    /* Any other special token belongs to no part, and may end the reply anywhere. */
    slice text = token_bytes(r->owner->answer.service->tokenizer, token);
    if (text.length == 0 || r->lookahead.state == SPLIT_PLAIN) {
        return true;
    }
    /* One token may hold both the white space after a marker and the first word of the content. */
    slice lead = {text.at, split_find_content(&r->lookahead, text)};
    const order *o = &r->owner->answer.order;
    bool applies = lead.length < text.length;
    for (size_t i = 0; i < o->stop_count && applies; i++) {
        applies = slice_find(lead, o->stops[i]) == lead.length;
    }
    return applies;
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
        letter_fn take = token >= 0 && r->found < MARKS ? take_marker : take_token;
        mailbox_post(r->owner->server->mail, take, r, token, (slice){text, length});
    }
    return r->lookahead.state != SPLIT_STOPPED;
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
    sampling.seed += (uint64_t)index;
    run *r = NEW(run, 1);
    *r = (run){.owner = g, .choice = c, .lookahead = split_new(&o->split)};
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
        .stops_apply = stops_apply,
        .cache_salt = text_view(&o->cache_salt).at,
    };
    fata_error err;
    if (!problem_check(&g->problem, "", fata_submit(s->model, &r->request, &err), &err)) {
        bool is_long = prompt->count >= (size_t)fata_info(s->model)->context;
        g->problem.code = is_long ? "context_length_exceeded" : NULL;
        run_free(r);
        return false;
    }
    g->runs[index] = r;
    g->running++;
    g->server->submitted_replies++;
    text_add(&c->split.content, text_view(&prompt->echo));
    if (scores && o->echoes) {
        g->kind->add_score(c, s, &(token_score){.token = prompt->tokens[0], .logprob = NAN});
    }
    return true;
}

/* Every generation has one reply at least in the engine, whose tokens and end bring it here. */
static void feed(generation *g) {
    server *s = g->server;
    while (g->unsubmitted > 0 && (g->running == 0 || s->submitted_replies < ENOUGH_SUBMITTED)) {
        g->unsubmitted--;
        s->unsubmitted_replies--;
        if (!submit(g, g->next_choice++ % g->answer.choice_count)) {
            fail(g);
        }
        workers_wake(s->workers);
    }
}

/* A request for more replies than the limit is served alone, or it could never be. */
static bool check_replies(const server *s, int replies, problem *p) {
    int limit = s->options.max_replies;
    if (s->held_replies > 0 && s->held_replies + replies > limit) {
        problem_set(p, STATUS_TOO_MANY,
                    "the server holds %d replies, and has no room for %d more; its limit is %d",
                    s->held_replies, replies, limit);
        p->code = "queue_full";
    }
    return !p->status;
}

/* How many replies a request wants is known only once it has been read. */
bool generation_check_room(const server *s, problem *p) {
    if (s->generations >= s->options.max_replies) {
        problem_set(p, STATUS_TOO_MANY, "the server holds %d requests, which is its limit",
                    s->generations);
        p->code = "queue_full";
    }
    return check_replies(s, 1, p);
}

static void admit(generation *g) {
    server *s = g->server;
    answer *a = &g->answer;
    int count = a->order.prompt_count * a->order.copies;
    if (!check_replies(s, count, &g->problem)) {
        fail(g);
        return;
    }
    a->choices = NEW(choice, count);
    a->choice_count = g->unsubmitted = count;
    s->held_replies += count;
    s->unsubmitted_replies += count;
    /* A bad prompt goes first, so that the engine refuses it before a stream has begun. */
    g->next_choice = order_find_bad_prompt(&a->order, a->service) * a->order.copies;
    feed(g);
}

static void take_order(void *target, int32_t is_good, slice bytes) {
    (void)bytes;
    generation *g = target;
    if (!is_good) {
        fail(g);
    } else if (g->exchange) {
        admit(g);
    }
    if (g->exchange && g->answer.order.streams) {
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
    order_set_client(&g->answer.order, access_client(e));
    random_id(g->answer.id);
    s->generations++;
    exchange_watch(e, abandon, g);
    workers_send(s->workers, &g->errand);
}
