/* fata perplexity: how well a model predicts a text, over windows that do not overlap. */
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "app/json_write.h"
#include "app/log.h"
#include "cli/commands/commands.h"
#include "cli/io.h"
#include "cli/model.h"
#include "cli/progress.h"

enum { DEFAULT_WINDOW = 2048 };

typedef struct {
    token_list text;
    size_t prefix; /* The count of leading tokens, such as BOS, that begin every window. */
    size_t window; /* In tokens, including the prefix. */
    size_t length; /* The length of the current window. */
    size_t windows, scored;
    double loss; /* The sum, in nats. */
} scoring;

static double perplexity_of(const scoring *s) {
    return exp(s->loss / (double)s->scored);
}

/* The prefix is found as the tokens that the tokenizer also puts before an empty text. */
static bool read_text(const arguments *args, scoring *s) {
    buffer file = {0};
    fata_tokenizer *tokenizer = NULL;
    token_list empty = {0}, *text = &s->text;
    fata_error err;
    bool ok = buffer_read_file(&file, args->other) && open_tokenizer(args, &tokenizer) &&
              succeeded(fata_tokenize(tokenizer, "", 0, &empty.tokens, &empty.count, &err), &err);
    if (ok && fata_tokenize(tokenizer, file.bytes, strip_bom_and_crlf(file.bytes, file.length),
                            &text->tokens, &text->count, &err) != FATA_OK) {
        ok = FAILURE("%s: %s", args->other, err.message);
    }
    s->prefix = ok ? token_list_common_prefix(empty, *text) : 0;
    if (ok && (text->count < 2 || text->count == s->prefix)) {
        ok = FAILURE("%s is too short: no token of it follows another", args->other);
    }
    fata_free(empty.tokens);
    fata_tokenizer_close(tokenizer);
    buffer_close(&file);
    return ok;
}

static bool choose_window(const arguments *args, const fata_model *model, scoring *s) {
    /* A request needs one position for the token that it generates. */
    int32_t max = fata_info(model)->context - 1;
    int32_t window = args->context ? args->context : max < DEFAULT_WINDOW ? max : DEFAULT_WINDOW;
    s->window = (size_t)window;
    return (window <= max && s->window > s->prefix) ||
           FAILURE("--context is %d; expected %zu to %d for this model and KV cache", window,
                   s->prefix > 1 ? s->prefix + 1 : 2, max);
}

static void on_logprobs(void *user, const fata_logprobs *logprobs) {
    scoring *s = user;
    size_t position = (size_t)logprobs->position;
    if (position >= s->prefix && position < s->length) {
        s->loss -= logprobs->logprob;
        s->scored++;
    }
}

/* On a terminal, each window's line replaces the last. A log gets a line for each tenth of the
 * text. */
static void report(const scoring *s, progress *bar, size_t before, size_t done) {
    char line[128];
    snprintf(line, sizeof line, "%zu of %zu tokens: perplexity %.4f", done, s->text.count,
             perplexity_of(s));
    if (isatty(STDERR_FILENO)) {
        progress_line(bar, line);
    } else if (10 * done / s->text.count > 10 * before / s->text.count) {
        fprintf(stderr, "%s\n", line);
    }
}

static bool score_windows(fata_model *model, scoring *s) {
    int32_t *tokens = calloc(s->window, sizeof *tokens);
    if (!tokens) {
        return FAILURE("out of memory");
    }
    memcpy(tokens, s->text.tokens, s->prefix * sizeof *tokens);
    progress bar = {0};
    fata_error err;
    fata_status status = FATA_OK;
    size_t stride = s->window - s->prefix;
    for (size_t at = s->prefix; at < s->text.count && status == FATA_OK; at += stride) {
        size_t count = s->text.count - at < stride ? s->text.count - at : stride;
        memcpy(tokens + s->prefix, s->text.tokens + at, count * sizeof *tokens);
        s->length = s->prefix + count;
        fata_request request = {
            .size = sizeof request,
            .prompt = tokens,
            .prompt_count = s->length,
            .max_tokens = 1,
            .sampling = &(fata_sampling){.size = sizeof(fata_sampling)},
            .score_prompt = true,
            .on_logprobs = on_logprobs,
            .user = s,
        };
        status = fata_generate(model, (fata_request *[]){&request}, 1, &err);
        if (status == FATA_OK) {
            s->windows++;
            report(s, &bar, at, at + count);
        }
    }
    progress_end(&bar);
    free(tokens);
    return succeeded(status, &err);
}

static void print_json(const scoring *s) {
    fputs("{\"perplexity\": ", stdout);
    json_put_number(stdout, perplexity_of(s));
    printf(", \"tokens\": %zu, \"scored_tokens\": %zu, \"windows\": %zu, \"context\": %zu}\n",
           s->text.count, s->scored, s->windows, s->window);
}

static void print_text(const scoring *s) {
    printf("perplexity %.4f over %zu tokens, in windows of %zu\n", perplexity_of(s), s->scored,
           s->window);
}

static bool perplexity(const arguments *args) {
    scoring s = {0};
    fata_model *model = NULL;
    bool ok = read_text(args, &s) && open_model(args, &model) && choose_window(args, model, &s) &&
              score_windows(model, &s);
    if (ok) {
        (args->json ? print_json : print_text)(&s);
        ok = flush_stdout() && save_profile(args, model);
    }
    fata_model_close(model);
    fata_free(s.text.tokens);
    return ok;
}

static const flag flags[] = {
    {"context", 0, "N", "Tokens in a window (default: 2048, if they fit)", flag_number,
     FIELD(context), 2, MAX_TOKENS},
    {"json", 0, NULL, "Print the figures as JSON", flag_switch, FIELD(json)},
    {0},
};

const command perplexity_command = {
    .name = "perplexity",
    .summary = "Measure how well a model predicts a text file",
    .operands = {"MODEL", "FILE"},
    .flags = flags,
    .groups = {&model_flags},
    .run = perplexity,
};
