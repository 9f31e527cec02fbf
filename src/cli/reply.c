#include "cli/reply.h"

#include <signal.h>
#include <string.h>

#include "app/json_write.h"
#include "app/log.h"
#include "app/tokens.h"
#include "cli/model.h"
#include "cli/sampling.h"

/* A signal handler can reach nothing but a global. */
static volatile sig_atomic_t interrupted;

static void on_interrupt(int number) {
    (void)number;
    interrupted = 1;
}

/* The first Ctrl-C is noticed only at the next token. In case none comes, SA_RESETHAND lets a
 * second one end the program. */
static fata_status generate_until_interrupted(fata_model *model, fata_request *request,
                                              fata_error *err) {
    struct sigaction ours = {.sa_handler = on_interrupt,
                             .sa_flags = (int)(SA_RESTART | SA_RESETHAND)};
    struct sigaction before;
    interrupted = 0;
    sigaction(SIGINT, NULL, &before);
    if (before.sa_handler != SIG_IGN) {
        sigaction(SIGINT, &ours, NULL);
    }
    fata_status status = fata_generate(model, &request, 1, err);
    sigaction(SIGINT, &before, NULL);
    return status;
}

typedef struct {
    bool streams, write_failed;
    buffer text;         /* All that is shown. */
    buffer *answer;      /* The same, without the reasoning that `reader` finds. */
    fata_reader *reader; /* May be NULL. */
    bool is_reasoning;
    buffer tokens;   /* An array of int32_t. */
    buffer logprobs; /* Objects in JSON, with commas between them. */
} reply;

/* Tags that are special tokens have no text, so the reasoning would run into the answer. */
static bool hides_tags(const fata_tokenizer *tokenizer) {
    const char *tag = fata_reply_form_of(tokenizer)->reasoning_end;
    token_list ids = {0};
    if (tag) {
        fata_tokenize_bare(tokenizer, tag, strlen(tag), &ids.tokens, &ids.count, NULL);
    }
    bool hides = false;
    for (size_t i = 0; i < ids.count; i++) {
        hides |= token_bytes(tokenizer, ids.tokens[i]).length == 0;
    }
    fata_free(ids.tokens);
    return hides;
}

static void show(reply *r, strview text) {
    buffer_add(&r->text, text);
    if (r->streams && !r->write_failed && text.length > 0) {
        print_safely(text.at, text.length);
        r->write_failed = !flush_stdout();
    }
}

static void add_part(reply *r, bool is_reasoning, strview text) {
    if (is_reasoning != r->is_reasoning) {
        show(r, strview_of(is_reasoning ? "<think>\n" : "\n</think>\n\n"));
        r->is_reasoning = is_reasoning;
    }
    show(r, text);
    if (!is_reasoning) {
        buffer_add(r->answer, text);
    }
}

static void add_events(reply *r) {
    for (fata_event e; fata_reader_next(r->reader, &e);) {
        add_part(r, e.kind == FATA_EVENT_REASONING, (strview){e.text, e.length});
    }
}

static bool on_token(void *user, int32_t token, const char *text, size_t length) {
    reply *r = user;
    if (token >= 0) {
        fwrite(&token, sizeof token, 1, r->tokens.stream);
    }
    if (r->reader) {
        fata_reader_push(r->reader, token, text, length);
        add_events(r);
    } else {
        add_part(r, false, (strview){text, length});
    }
    return !interrupted && !r->write_failed;
}

/* Leaves the object open. */
static void put_logprob(FILE *out, bool is_first, int32_t token, float logprob) {
    fprintf(out, "%s{\"token\": %d, \"logprob\": ", is_first ? "" : ", ", token);
    json_put_number(out, logprob);
}

static void on_logprobs(void *user, const fata_logprobs *logprobs) {
    FILE *out = ((reply *)user)->logprobs.stream;
    put_logprob(out, ftell(out) == 0, logprobs->token, logprobs->logprob);
    fputs(", \"top\": [", out);
    for (int32_t i = 0; i < logprobs->top_count; i++) {
        put_logprob(out, i == 0, logprobs->top_tokens[i], logprobs->top_logprobs[i]);
        fputc('}', out);
    }
    fputs("]}", out);
}

/* The first token is not counted, since its time is part of prompt_ms. */
static double tokens_per_second(const fata_request *request) {
    return request->decode_ms > 0 ? 1000 * (request->token_count - 1) / request->decode_ms : 0;
}

static bool print_string(const buffer *text) {
    buffer quoted;
    bool ok = buffer_open(&quoted);
    if (ok) {
        json_put_string(quoted.stream, text->bytes, text->length);
        ok = buffer_sync(&quoted);
    }
    if (ok) {
        print_safely(quoted.bytes, quoted.length);
    }
    buffer_close(&quoted);
    return ok;
}

static bool print_json(const reply *r, const fata_request *request) {
    static const char *const reasons[] = {
        [FATA_FINISH_STOP] = "stop",
        [FATA_FINISH_LENGTH] = "length",
        [FATA_FINISH_CANCELLED] = "cancelled",
        [FATA_FINISH_FAILED] = "failed",
    };
    fputs("{\"text\": ", stdout);
    if (!print_string(&r->text)) {
        return false;
    }
    fputs(", \"tokens\": ", stdout);
    json_put_ids(stdout, (const int32_t *)r->tokens.bytes, r->tokens.length / sizeof(int32_t));
    fputs(", \"prompt_tokens\": ", stdout);
    json_put_ids(stdout, request->prompt, request->prompt_count);
    if (request->on_logprobs) {
        printf(", \"logprobs\": [%s]", r->logprobs.bytes);
    }
    printf(", \"cached_tokens\": %d, \"drafted_tokens\": %d, \"accepted_tokens\": %d",
           request->cached_tokens, request->drafted_tokens, request->accepted_tokens);
    printf(", \"finish_reason\": \"%s\", \"timings\": {\"prompt_ms\": %.3f, \"decode_ms\": %.3f, "
           "\"tokens_per_s\": %.2f}}\n",
           reasons[request->finish], request->prompt_ms, request->decode_ms,
           tokens_per_second(request));
    return true;
}

static void print_speed(const fata_model *model, const fata_request *request) {
    if (request->finish == FATA_FINISH_LENGTH &&
        (int64_t)request->prompt_count + request->token_count >= fata_info(model)->context) {
        log_line("the context of %d tokens is full", fata_info(model)->context);
    }
    fprintf(stderr, "[%s: %zu prompt tokens in %.0f ms, %d reply tokens", fata_info(model)->device,
            request->prompt_count, request->prompt_ms, request->token_count);
    if (request->token_count > 1) {
        fprintf(stderr, " at %.1f tokens/s", tokens_per_second(request));
    }
    if (request->cached_tokens > 0) {
        fprintf(stderr, "; %d cached", request->cached_tokens);
    }
    if (request->speculate) {
        fprintf(stderr, "; %d of %d drafts accepted", request->accepted_tokens,
                request->drafted_tokens);
    }
    fputs("]\n", stderr);
}

static void reply_close(reply *r) {
    fata_reader_close(r->reader);
    buffer_close(&r->text);
    buffer_close(&r->logprobs);
    buffer_close(&r->tokens);
}

bool reply_generate(const arguments *args, fata_model *model, const fata_tokenizer *tokenizer,
                    const token_list *input, buffer *answer) {
    reply r = {.streams = !args->json, .answer = answer};
    fata_sampling sampling = *fata_info(model)->sampling;
    if (!sampling_apply(args, model, &sampling) || !buffer_open(&r.tokens) ||
        !buffer_open(&r.logprobs) || !buffer_open(&r.text)) {
        reply_close(&r);
        return false;
    }
    if (!args->raw && fata_has_chat_template(tokenizer) && hides_tags(tokenizer)) {
        fata_reader_options options = {sizeof options, .prompt = input->tokens,
                                       .prompt_count = input->count};
        fata_reader_open(tokenizer, &options, &r.reader, NULL);
    }
    fata_request request = {
        .size = sizeof request,
        .prompt = input->tokens,
        .prompt_count = input->count,
        .max_tokens = args->max_tokens,
        .ignore_eos = args->ignore_eos,
        .tokenizer = tokenizer,
        .on_token = on_token,
        .user = &r,
        .sampling = &sampling,
        .stops = args->stops.items,
        .stop_count = args->stops.count,
        .speculate = args->speculate,
        .on_logprobs = args->logprobs.is_set ? on_logprobs : NULL,
        .top_logprobs = args->logprobs.value,
    };
    fata_error err;
    const char *logged = fata_info(model)->fallback;
    fata_status status = generate_until_interrupted(model, &request, &err);
    fata_reader_finish(r.reader);
    add_events(&r);
    bool ok = !r.write_failed && buffer_sync(answer) && buffer_sync(&r.text) &&
              buffer_sync(&r.tokens) && buffer_sync(&r.logprobs);
    if (ok && r.streams && (status == FATA_OK || r.text.length > 0)) {
        fputc('\n', stdout);
    } else if (ok && status == FATA_OK) {
        ok = print_json(&r, &request);
    }
    ok = ok && flush_stdout() && succeeded(status, &err);
    log_fallback(model, logged);
    if (ok) {
        print_speed(model, &request);
    }
    reply_close(&r);
    return ok;
}
