#include "cli/chat.h"

#include <string.h>

#include "app/json_write.h"
#include "app/log.h"

static void put_message(FILE *out, const char *role, const char *text, size_t length) {
    fprintf(out, "{\"role\": \"%s\", \"content\": ", role);
    json_put_string(out, text, length);
    fputc('}', out);
}

void chat_remember(chat *c, const char *role, const char *text, size_t length) {
    put_message(c->history.stream, role, text, length);
    fputc(',', c->history.stream);
}

bool chat_open(chat *c, const arguments *args, const fata_tokenizer *tokenizer) {
    *c = (chat){.tokenizer = tokenizer, .system = args->system, .raw = args->raw};
    if (!c->raw && !fata_has_chat_template(tokenizer)) {
        if (args->system) {
            return FAILURE("--system needs a chat template, and %s has none", args->model);
        }
        log_line("%s has no chat template, so it continues the text as with --raw", args->model);
        c->raw = true;
    }
    return chat_clear(c);
}

bool chat_clear(chat *c) {
    buffer_close(&c->history);
    if (!buffer_open(&c->history)) {
        return false;
    }
    if (c->system) {
        chat_remember(c, "system", c->system, strlen(c->system));
    }
    return true;
}

void chat_close(chat *c) {
    buffer_close(&c->history);
}

bool chat_prompt(chat *c, const char *text, size_t length, token_list *out) {
    fata_error err;
    if (c->raw) {
        return succeeded(fata_tokenize(c->tokenizer, text, length, &out->tokens, &out->count, &err),
                         &err);
    }
    buffer json;
    if (!buffer_sync(&c->history) || !buffer_open(&json)) {
        return false;
    }
    fprintf(json.stream, "{\"messages\": [%s", c->history.bytes);
    put_message(json.stream, "user", text, length);
    fputs("]}", json.stream);
    bool ok = buffer_sync(&json);
    if (ok && fata_tokenize_chat(c->tokenizer, json.bytes, json.length, &out->tokens, &out->count,
                                 &err) != FATA_OK) {
        ok = FAILURE("cannot put the prompt into the chat template: %s", err.message);
    }
    buffer_close(&json);
    return ok;
}
