/* fata run: answers one prompt, or chats on a terminal. */
#include <string.h>
#include <unistd.h>

#include "app/log.h"
#include "cli/chat.h"
#include "cli/commands/commands.h"
#include "cli/editor.h"
#include "cli/io.h"
#include "cli/model.h"
#include "cli/reply.h"
#include "cli/sampling.h"

/* Opens `*model` if it is not open yet. Loading takes long, so the prompt is checked first. */
static bool answer(const arguments *args, chat *c, fata_model **model, const char *text,
                   size_t length) {
    token_list input = {0};
    buffer reply = {0};
    bool ok = chat_prompt(c, text, length, &input) && (*model || open_model(args, model)) &&
              buffer_open(&reply) && reply_generate(args, *model, c->tokenizer, &input, &reply);
    if (ok) {
        chat_remember(c, "user", text, length);
        chat_remember(c, "assistant", reply.bytes, reply.length);
    }
    buffer_close(&reply);
    fata_free(input.tokens);
    return ok && save_profile(args, *model);
}

static size_t without_newline(const char *text, size_t length) {
    return length > 0 && text[length - 1] == '\n' ? length - 1 : length;
}

static bool answer_stdin(const arguments *args, chat *c, fata_model **model) {
    buffer input;
    bool ok = buffer_read_stdin(&input) &&
              answer(args, c, model, input.bytes,
                     without_newline(input.bytes, strip_bom_and_crlf(input.bytes, input.length)));
    buffer_close(&input);
    return ok;
}

/* A turn that fails is left out of the history, and the chat goes on. */
static bool answer_lines(const arguments *args, chat *c, fata_model **model) {
    editor e = {0};
    bool ok = open_model(args, model) && editor_open(&e);
    if (ok) {
        fputs("Ctrl-C ends a reply, and Ctrl-D the chat.\n", stderr);
        for (const char *line; (line = editor_read(&e));) {
            size_t length = without_newline(line, strlen(line));
            if (length > 0 && !answer(args, c, model, line, length)) {
                ok = false;
            }
        }
        fputc('\n', stderr);
    }
    editor_close(&e);
    return ok;
}

static bool run(const arguments *args) {
    fata_tokenizer *tokenizer = NULL;
    fata_model *model = NULL;
    chat c = {0};
    bool ok = open_tokenizer(args, &tokenizer) && chat_open(&c, args, tokenizer);
    if (ok && args->prompt) {
        ok = answer(args, &c, &model, args->prompt, strlen(args->prompt));
    } else if (ok) {
        ok = isatty(STDIN_FILENO) ? answer_lines(args, &c, &model) : answer_stdin(args, &c, &model);
    }
    chat_close(&c);
    fata_model_close(model);
    fata_tokenizer_close(tokenizer);
    return ok;
}

static bool check(const arguments *args) {
    if (args->logprobs.is_set && !args->json) {
        return FAILURE("--logprobs needs --json");
    }
    return !(args->raw && args->system) ||
           FAILURE("--system needs the chat template, which --raw skips");
}

static const flag flags[] = {
    {"prompt", 'p', "TEXT", "The prompt (default: stdin; a chat on a terminal)", flag_text,
     FIELD(prompt)},
    {"system", 0, "TEXT", "The system message", flag_text, FIELD(system)},
    {"raw", 0, NULL, "Skip the chat template", flag_switch, FIELD(raw)},
    {"max-tokens", 'n', "N", "The longest reply (default: the model's limit)", flag_number,
     FIELD(max_tokens), 1, MAX_TOKENS},
    {"ignore-eos", 0, NULL, "Go on past end-of-sequence tokens", flag_switch, FIELD(ignore_eos)},
    {"stop", 0, "TEXT", "End the reply before this text. Repeatable", flag_texts, FIELD(stops)},
    {"speculate", 0, NULL, "Draft tokens from the prompt; the reply is the same", flag_switch,
     FIELD(speculate)},
    {"logprobs", 0, "N", "In --json: each token's, and the N likeliest", flag_optional_number,
     FIELD(logprobs), 0, FATA_MAX_TOP_LOGPROBS},
    {"json", 0, NULL, "Print the text, token ids and timings as JSON", flag_switch, FIELD(json)},
    {0},
};

const command run_command = {
    .name = "run",
    .summary = "Answer a prompt, or chat",
    .operands = {"MODEL"},
    .flags = flags,
    .groups = {&sampling_flags, &model_flags},
    .check = check,
    .run = run,
};
