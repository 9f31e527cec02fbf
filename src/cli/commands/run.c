/* fata run: answers one prompt, or chats on a terminal. */
#include <poll.h>
#include <string.h>
#include <sys/stat.h>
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

/* The caller closes `input` in any case. */
static bool read_stdin(buffer *input, strview *text) {
    if (!buffer_read_stdin(input)) {
        return false;
    }
    size_t length = strip_bom_and_crlf(input->bytes, input->length);
    *text = (strview){input->bytes, without_newline(input->bytes, length)};
    return true;
}

static bool answer_stdin(const arguments *args, chat *c, fata_model **model) {
    buffer input;
    strview text;
    bool ok = read_stdin(&input, &text) && answer(args, c, model, text.at, text.length);
    buffer_close(&input);
    return ok;
}

/* A pipe may be one that a script has left open, so a long wait is explained. */
static bool has_piped_input(void) {
    enum { SILENT_WAIT_MS = 1000 };
    struct stat file;
    if (fstat(STDIN_FILENO, &file) != 0 || !(S_ISFIFO(file.st_mode) || S_ISREG(file.st_mode))) {
        return false;
    }
    if (poll(&(struct pollfd){.fd = STDIN_FILENO, .events = POLLIN}, 1, SILENT_WAIT_MS) == 0) {
        log_line("waiting for the text of stdin; give the prompt as --prompt to do without it");
    }
    return true;
}

/* Piped text comes first, as in `cat notes | fata run MODEL "Summarise this."`. */
static bool answer_operand(const arguments *args, chat *c, fata_model **model) {
    buffer input = {0};
    buffer prompt = {0};
    strview piped = {0};
    bool ok = (!has_piped_input() || read_stdin(&input, &piped)) && buffer_open(&prompt);
    if (ok && piped.length > 0) {
        buffer_add(&prompt, piped);
        fputs("\n\n", prompt.stream);
    }
    if (ok) {
        fputs(args->other, prompt.stream);
        ok = buffer_sync(&prompt) && answer(args, c, model, prompt.bytes, prompt.length);
    }
    buffer_close(&prompt);
    buffer_close(&input);
    return ok;
}

static const char chat_help[] = "/clear  Forget the messages so far\n"
                                "/bye    End the chat, as Ctrl-D does\n"
                                "/help   Show this\n"
                                "Ctrl-C ends a reply. A pasted text is one message.\n";

static bool is_command(const char *line, const char *name) {
    return strview_equals(strview_trim_end(strview_of(line)), strview_of(name));
}

/* A turn that fails is left out of the history, and the chat goes on. */
static bool take_turns(const arguments *args, chat *c, fata_model **model, editor *e) {
    bool ok = true;
    for (const char *line; (line = editor_read(e));) {
        size_t length = without_newline(line, strlen(line));
        if (is_command(line, "/bye")) {
            return ok;
        }
        if (is_command(line, "/help") || is_command(line, "/?")) {
            fputs(chat_help, stderr);
        } else if (is_command(line, "/clear")) {
            if (!chat_clear(c)) {
                return false;
            }
            fputs("The chat starts anew.\n", stderr);
        } else if (length > 0 && !answer(args, c, model, line, length)) {
            ok = false;
        }
    }
    fputc('\n', stderr);
    return ok;
}

static bool answer_lines(const arguments *args, chat *c, fata_model **model) {
    editor e = {0};
    bool ok = open_model(args, model) && editor_open(&e);
    if (ok) {
        fputs("Ctrl-C ends a reply, and Ctrl-D the chat. /help lists the commands.\n", stderr);
        ok = take_turns(args, c, model, &e);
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
    } else if (ok && args->other) {
        ok = answer_operand(args, &c, &model);
    } else if (ok) {
        ok = isatty(STDIN_FILENO) ? answer_lines(args, &c, &model) : answer_stdin(args, &c, &model);
    }
    chat_close(&c);
    fata_model_close(model);
    fata_tokenizer_close(tokenizer);
    return ok;
}

static bool check(const arguments *args) {
    if (args->prompt && args->other) {
        return FAILURE("unexpected argument '%s' beside --prompt", args->other);
    }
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
    .operands = {"MODEL", "[PROMPT]"},
    .flags = flags,
    .groups = {&sampling_flags, &model_flags, &tokenizer_flags},
    .check = check,
    .run = run,
};
