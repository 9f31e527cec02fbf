/* Renders chat templates for the Python tests. Each line of the input is a JSON object with
 * `variables`, and either a model's `folder` or a bare `template`. Each line of the output has the
 * `status`, and the `text`: the rendering, the error, or null for a model with no template. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "jinja/jinja.h"
#include "tokenizer/chat.h"

static fata_status render_folder(const json *request, rendered_chat *out, fata_error *err) {
    const char *folder = json_string(json_get(request, "folder"), NULL);
    chat_template *t = NULL;
    tokenizer *tokens = NULL;
    TRY(chat_template_open(folder, &t, err));
    fata_status status = t ? tokenizer_open(folder, &tokens, err) : FATA_OK;
    if (tokens) {
        status = chat_template_render(t, tokens, json_get(request, "variables"), out, err);
    }
    tokenizer_close(tokens);
    chat_template_close(t);
    return status;
}

static fata_status render_source(const json *request, rendered_chat *out, fata_error *err) {
    size_t length = 0;
    const char *source = json_string(json_get(request, "template"), &length);
    jinja_template *t = NULL;
    TRY(jinja_template_new(source, length, &t, err));
    fata_status status = jinja_render(t, NULL, json_get(request, "variables"), NULL, out, err);
    jinja_template_free(t);
    return status;
}

static void answer(const char *line, size_t length) {
    fata_error err;
    json *request = NULL;
    rendered_chat chat = {0};
    fata_status status = json_parse(line, length, &request, &err);
    if (status == FATA_OK) {
        status =
            (json_has(request, "folder") ? render_folder : render_source)(request, &chat, &err);
    }
    if (status != FATA_OK) {
        strbuf_puts(&chat.text, err.message);
    }
    strbuf quoted = {0};
    if (chat.text.text) {
        json_write_string(&quoted, chat.text.text, chat.text.length);
    }
    printf("{\"status\": %d, \"text\": %s}\n", (int)status, quoted.text ? quoted.text : "null");
    strbuf_free(&quoted);
    rendered_chat_free(&chat);
    json_free(request);
}

int main(void) {
    char *line = NULL;
    size_t capacity = 0;
    while (getline(&line, &capacity, stdin) > 0) {
        answer(line, strcspn(line, "\n"));
    }
    free(line);
    return 0;
}
